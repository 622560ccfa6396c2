"""The flags that every method has. An algorithm or aggregator declares its own, on its class."""

import dataclasses
import re

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, setting

# This setting collects the open-ended flags `--<client|server>_<optimizer>_<argument>`.
OPTIMIZER_ARGUMENTS = "optimizer_arguments"


@dataclasses.dataclass(frozen=True)
class RoundSettings:
    """Who takes part in a round, and for how much each counts."""

    clients_per_round: int = setting(
        10,
        "Clients sampled in each round. With fewer than 10 clients, the default is all of them.",
        aliases=["train_clients_per_round"],
        minimum=1,
    )
    client_dropout_rate: float = setting(
        0.0, "The chance that a sampled client never reports.", minimum=0, maximum=1
    )
    client_weighting: str | None = setting(
        None,
        "What a client's update is weighted by. Default: examples, but uniform for scaffold, "
        "feddyn, median, trimmed_mean, krum, power_of_choice, --buffer_size and differential "
        "privacy.",
        choices=["examples", "tokens", "uniform"],
    )
    max_non_finite_rounds: int = setting(
        10,
        "Stop after this many rounds in a row in which training gave NaN or infinity.",
        on_change=OnChange.FREE,
        minimum=1,
    )

    def __post_init__(self) -> None:
        if self.client_dropout_rate == 1:
            raise UsageError("With --client_dropout_rate=1 no client ever reports. Set it below 1.")


@dataclasses.dataclass(frozen=True)
class SamplerChoice:
    sampler: str = setting(
        "uniform",
        "uniform, poisson, power_of_choice, min_separation, or your own as file.py:Class. A "
        "private run cannot change it.",
        added_later=True,
    )


@dataclasses.dataclass(frozen=True)
class ClockSettings:
    """How long clients take, in simulated time, and whether the server waits for them."""

    client_profiles: str | None = setting(
        None,
        "Simulate a clock. Give lognormal, or a table with the columns client and "
        "secs_per_example, and perhaps bytes_per_sec, available_from and available_until.",
        added_later=True,
    )
    round_deadline_secs: float | None = setting(
        None,
        "Clients that would take longer than this, in simulated time, do not report.",
        minimum=0,
        positive=True,
        finite=True,
        added_later=True,
    )
    buffer_size: int | None = setting(
        None,
        "Asynchronous rounds (FedBuff): --clients_per_round are at work, and the server steps "
        "when this many have reported.",
        minimum=1,
        added_later=True,
    )

    def __post_init__(self) -> None:
        for name in ("round_deadline_secs", "buffer_size"):
            if getattr(self, name) and not self.client_profiles:
                raise UsageError(
                    f"--{name} needs to know how long clients take. Add "
                    "--client_profiles=lognormal, or a table of your own."
                )
        if self.round_deadline_secs and self.buffer_size:
            raise UsageError(
                "With --buffer_size the server waits for no client, so --round_deadline_secs has "
                "no round to end. Drop one of the two."
            )


@dataclasses.dataclass(frozen=True)
class LocalTraining:
    """How a client goes through its examples."""

    epochs: int = setting(
        1, "Passes over a client's examples.", flag="client_epochs_per_round", minimum=1
    )
    batch_size: int = setting(
        20,
        "Examples in a client's batch; -1 for all of them.",
        flag="client_batch_size",
        aliases=["batch_size"],
        minimum=-1,
        positive=True,
    )
    max_elements: int | None = setting(
        None,
        "The most examples that a client processes in a round, over all epochs.",
        flag="max_elements_per_client",
        minimum=1,
    )
    clip_norm: float | None = setting(
        None,
        "Clip each client step's gradients to this global norm.",
        flag="client_clip_norm",
        minimum=0,
        positive=True,
        finite=True,
    )


@dataclasses.dataclass(frozen=True)
class OptimizerArguments:
    optimizer_arguments: tuple[str, ...] = setting(
        (), "The --<client|server>_<optimizer>_<argument> flags, as in --server_adam_beta_2=0.99."
    )


@dataclasses.dataclass(frozen=True)
class AlgorithmChoice:
    algorithm: str = setting(
        "fedavg",
        "fedavg, fedsgd, fedprox, scaffold, mime_lite, fednova, feddyn, moon, fedsam, fedper, "
        "fedrep, fedbn, ditto, or your own as file.py:Class.",
        on_change=OnChange.NEEDS_NEW_RUN,
    )
    personal_layers: str | None = setting(
        None,
        "Weights whose names match this regular expression stay with each client. Default: none, "
        "but the last layer for fedper and fedrep.",
        on_change=OnChange.NEEDS_NEW_RUN,
        added_later=True,
    )

    def __post_init__(self) -> None:
        try:
            re.compile(self.personal_layers or "")
        except re.error as error:
            raise UsageError(
                f"--personal_layers={self.personal_layers} is not a regular expression: {error}. "
                "An example: 'head|dense_2'."
            ) from None


@dataclasses.dataclass(frozen=True)
class AggregatorChoice:
    aggregator: str = setting(
        "mean",
        "mean, median, trimmed_mean, krum or geometric_median, after any of zeroing, clipping and "
        "top_k, as in clipping+median. robust is zeroing+clipping. Your own is file.py:Class.",
    )


@dataclasses.dataclass(frozen=True)
class AttackChoice:
    attack: str = setting(
        "none",
        "none, label_flip, sign_flip, ipm, alie, backdoor, or your own as file.py:Class.",
        added_later=True,
    )
    attacker_fraction: float | None = setting(
        None,
        "The share of all clients that attack. Default: 0.2.",
        minimum=0,
        maximum=1,
        added_later=True,
    )

    def __post_init__(self) -> None:
        if self.attack == "none" and self.attacker_fraction:
            raise UsageError(
                f"--attacker_fraction={self.attacker_fraction} has no effect without --attack. "
                "Add that, or remove it."
            )
        if self.attack != "none" and self.attacker_fraction is None:
            object.__setattr__(self, "attacker_fraction", 0.2)
