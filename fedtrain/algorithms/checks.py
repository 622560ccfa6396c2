"""Refuses training settings that make no sense, before anything is loaded or written."""

import dataclasses
import math
import numbers
from typing import TYPE_CHECKING

from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task
from fedtrain.optimizers import catalog as choosing

if TYPE_CHECKING:
    from fedtrain.algorithms.settings import TrainingSettings

ALGORITHMS = ("fedavg", "fedsgd", "fedprox", "scaffold", "mime_lite")
STAGES = ("zeroing", "clipping")
COMBINERS = ("mean", "median", "trimmed_mean", "krum")

_NEVER_ZERO = (
    "client_batch_size",
    "client_clip_norm",
    "max_ratio",
    "zeroing_norm",
    "clipping_norm",
    "dp_clip_norm",
    "dp_delta",
)


def check_values(settings: "TrainingSettings") -> None:
    """Checks each setting alone. Python callers do not pass through the command line's checks."""
    for field in dataclasses.fields(settings):
        value, rules = getattr(settings, field.name), field.metadata
        if value is None:
            continue
        flag = f"--{field.name}={value}"
        if rules["minimum"] is not None:
            is_whole = field.type in (int, int | None)
            if not isinstance(value, numbers.Integral if is_whole else numbers.Real):
                kind = "a whole number" if is_whole else "a number"
                raise UsageError(f"--{field.name} takes {kind}, not {value!r}.")
        if rules["choices"] and value not in rules["choices"]:
            raise UsageError(f"{flag} is unknown. Choose from: {', '.join(rules['choices'])}.")
        if rules["minimum"] is not None and not rules["minimum"] <= value < math.inf:
            raise UsageError(f"{flag} must be a finite number of at least {rules['minimum']}.")
        if rules["maximum"] is not None and value > rules["maximum"]:
            raise UsageError(f"{flag} must be at most {rules['maximum']}.")
        if field.name in _NEVER_ZERO and value == 0:
            raise UsageError(f"{flag} must be above 0. Leave the flag out for its default.")
    if settings.client_dropout_rate == 1:
        raise UsageError("With --client_dropout_rate=1 no client ever reports. Set it below 1.")
    if settings.byzantine_fraction >= 0.5:
        raise UsageError(
            "No aggregator withstands half of the clients. Lower --byzantine_fraction."
        )


def check_combination(settings: "TrainingSettings") -> None:
    _check_algorithm(settings)
    for side in ("client", "server"):
        _check_optimizer(settings, side)
        _check_schedule(settings, side)
    _check_aggregator(settings)
    _check_privacy(settings)
    _check_unused(settings)
    if (reason := uniform_because_of(settings)) and settings.weighting != "uniform":
        raise UsageError(
            f"{reason} counts every client the same. "
            f"Remove --client_weighting={settings.weighting}, or set it to uniform."
        )


def check_task(settings: "TrainingSettings", task: Task) -> None:
    if settings.weighting == "tokens" and task.kind != "next_token":
        raise UsageError(
            f"--client_weighting=tokens is for text, and this data poses a {task.kind} task. "
            "Use examples or uniform."
        )


def uniform_because_of(settings: "TrainingSettings") -> str | None:
    """Returns the flag, if any, that rules out weighting clients."""
    if settings.is_private:
        return "--dp_noise_multiplier"
    if settings.aggregators[-1] != "mean":
        return f"--aggregator={settings.aggregator}"
    return "--algorithm=scaffold" if settings.algorithm == "scaffold" else None


def refuse_extras(sender: str, guard: str) -> UsageError:
    return UsageError(
        f"With {sender}, clients send more than their update, and that would bypass {guard}. "
        "Drop one of the two."
    )


def _check_algorithm(settings: "TrainingSettings") -> None:
    name = settings.algorithm
    if name not in ALGORITHMS and ":" not in name:
        raise UsageError(
            f"--algorithm={name} is unknown. Choose from: {', '.join(ALGORITHMS)}; or give your "
            "own as file.py:Class. FedAdam and its kin, and FLARS, are set by --server_optimizer."
        )
    if settings.server_optimizer == "flars" and name != "fedavg":
        raise UsageError(
            "--server_optimizer=flars decides what clients send, so it cannot be combined with "
            f"--algorithm={name}. Drop one of the two."
        )
    plain_sgd = settings.client_optimizer == "sgd" and not any(
        settings.arguments("client").values()
    )
    if name == "scaffold" and not plain_sgd:
        raise UsageError(
            "--algorithm=scaffold infers gradients from plain SGD steps. Use "
            "--client_optimizer=sgd with no arguments; --server_optimizer may be any other."
        )
    if name == "fedsgd" and (
        not plain_sgd
        or settings.client_epochs_per_round != 1
        or settings.client_lr_schedule != "constant"
        or settings.client_lr_warmup_steps
    ):
        raise UsageError(
            "With --algorithm=fedsgd clients take no steps, so they have no optimizer, epochs or "
            "schedule. Remove those --client_* flags, and use the --server_* ones."
        )


def _check_optimizer(settings: "TrainingSettings", side: str) -> None:
    name, arguments = getattr(settings, f"{side}_optimizer"), settings.arguments(side)
    if not choosing.needs_keras(side, name, arguments):  # Keras's are checked when it is loaded.
        choosing.build_optimizer(side, name, arguments)


def _check_schedule(settings: "TrainingSettings", side: str) -> None:
    kind, steps, rate, staircase = (
        getattr(settings, f"{side}_lr_{name}")
        for name in ("schedule", "decay_steps", "decay_rate", "staircase")
    )
    flag = f"--{side}_lr_schedule={kind}"
    if kind == "constant":
        if steps is not None or rate is not None or staircase:
            raise UsageError(
                f"{flag} has no decay. Choose another schedule, or remove --{side}_lr_decay_steps, "
                f"--{side}_lr_decay_rate and --{side}_lr_staircase."
            )
    elif steps is None:
        raise UsageError(f"{flag} needs --{side}_lr_decay_steps, a number of rounds.")
    elif kind != "cosine" and not rate:
        raise UsageError(f"{flag} needs --{side}_lr_decay_rate, above 0.")
    elif kind in ("cosine", "exp_decay") and (rate or 0) > 1:
        raise UsageError(f"{flag} would raise the rate. Set --{side}_lr_decay_rate to 1 or less.")
    elif kind == "cosine" and staircase:
        raise UsageError(f"{flag} has a single period. Remove --{side}_lr_staircase.")


def _check_aggregator(settings: "TrainingSettings") -> None:
    *stages, combiner = settings.aggregators
    if combiner not in COMBINERS or len({*stages} & {*STAGES}) != len(stages):
        raise UsageError(
            f"--aggregator={settings.aggregator} is not a chain of aggregators. Give any of "
            f"{' and '.join(STAGES)} (robust is both), once each, then at most one of "
            f"{', '.join(COMBINERS)}, joined by +. An example: clipping+median."
        )
    if combiner != "mean" and (sender := _sender_of_extras(settings)):
        raise refuse_extras(sender, f"--aggregator={settings.aggregator}")
    if combiner == "krum":
        cohort = settings.clients_per_round
        attackers = math.floor(round(settings.byzantine_fraction * cohort, 9))
        if cohort < 2 * attackers + 3:
            raise UsageError(
                f"Krum needs {2 * attackers + 3} clients a round to withstand {attackers}, and "
                f"has {cohort}. Raise --clients_per_round, or lower --byzantine_fraction."
            )
        if settings.krum_selected > cohort - attackers:
            raise UsageError(
                f"--krum_selected={settings.krum_selected} would let attackers in. With {cohort} "
                f"clients a round, set it to {cohort - attackers} or less."
            )


def _check_privacy(settings: "TrainingSettings") -> None:
    if not settings.is_private:
        return
    if settings.aggregators != ("mean",):
        raise UsageError(
            "--dp_noise_multiplier clips and averages by itself, and its epsilon would not cover "
            f"--aggregator={settings.aggregator}. Remove that flag; --dp_clip_norm sets the clip."
        )
    if sender := _sender_of_extras(settings):
        raise refuse_extras(sender, "the noise of --dp_noise_multiplier")


def _sender_of_extras(settings: "TrainingSettings") -> str | None:
    if settings.algorithm in ("scaffold", "mime_lite"):
        return f"--algorithm={settings.algorithm}"
    return "--server_optimizer=flars" if settings.server_optimizer == "flars" else None


def _check_unused(settings: "TrainingSettings") -> None:
    """Refuses a flag that would be silently ignored."""
    links = settings.aggregators
    needs = {
        "proximal_strength": (settings.algorithm == "fedprox", "--algorithm=fedprox"),
        "server_momentum": (
            settings.server_optimizer in ("sgd", "flars"),
            "--server_optimizer=sgd or flars",
        ),
        "max_ratio": (settings.server_optimizer == "flars", "--server_optimizer=flars"),
        "zeroing_norm": ("zeroing" in links, "--aggregator=zeroing or robust"),
        "clipping_norm": ("clipping" in links, "--aggregator=clipping or robust"),
        "byzantine_fraction": (
            links[-1] in ("trimmed_mean", "krum"),
            "--aggregator=trimmed_mean or krum",
        ),
        "krum_selected": (links[-1] == "krum", "--aggregator=krum"),
        "dp_clip_norm": (settings.is_private, "--dp_noise_multiplier"),
        "dp_delta": (settings.is_private, "--dp_noise_multiplier"),
    }
    for name, (used, needed) in needs.items():
        value = getattr(settings, name)
        if not used and value and value != getattr(type(settings), name):
            raise UsageError(
                f"--{name}={value} has no effect without {needed}. Add that, or remove it."
            )
