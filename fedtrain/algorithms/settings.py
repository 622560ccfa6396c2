"""The flags that say what a round does."""

import dataclasses
from typing import Any, Literal, cast

from fedtrain.algorithms import checks
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, setting
from fedtrain.optimizers import catalog as choosing
from fedtrain.optimizers import schedules

Weighting = Literal["examples", "tokens", "uniform"]


def _schedule(side: str) -> Any:
    return setting("constant", f"How the {side} rate falls by round.", choices=schedules.KINDS)


def _warmup(side: str) -> Any:
    return setting(None, f"Rounds over which the {side} rate first rises.", minimum=0)


def _decay_steps(side: str) -> Any:
    text = f"Rounds in one period of the {side} rate's decay; for cosine, its whole length."
    return setting(None, text, minimum=1)


def _decay_rate(side: str) -> Any:
    text = f"Strength of the {side} rate's decay; for cosine, the share that it ends at."
    return setting(None, text, minimum=0)


def _staircase(side: str) -> Any:
    return setting(False, f"Lower the {side} rate only after whole periods.")


@dataclasses.dataclass(frozen=True)
class TrainingSettings:
    """Rounds, optimizers, algorithm and aggregator.

    Defaults that depend on other settings are filled in, so that a run records what it used.
    """

    clients_per_round: int = setting(
        10, "Clients sampled in each round.", aliases=["train_clients_per_round"], minimum=1
    )
    client_epochs_per_round: int = setting(1, "Passes over a client's examples.", minimum=1)
    client_batch_size: int = setting(
        20, "Examples in a client's batch; -1 for all of them.", aliases=["batch_size"], minimum=-1
    )
    max_elements_per_client: int | None = setting(
        None, "The most examples that a client processes in a round, over all epochs.", minimum=1
    )
    client_dropout_rate: float = setting(
        0.0, "The chance that a sampled client never reports.", minimum=0, maximum=1
    )
    client_weighting: str | None = setting(
        None,
        "What a client's update is weighted by. Default: examples, but uniform for scaffold, "
        "median, trimmed_mean, krum and differential privacy.",
        choices=["examples", "tokens", "uniform"],
    )
    max_non_finite_rounds: int = setting(
        10,
        "Stop after this many rounds in a row in which training gave NaN or infinity.",
        on_change=OnChange.FREE,
        minimum=1,
    )

    client_optimizer: str = setting(
        "sgd",
        "The optimizer of local steps. It starts afresh for each client in each round.",
        choices=choosing.CLIENT_OPTIMIZERS,
        on_change=OnChange.NEEDS_NEW_RUN,
    )
    client_learning_rate: float | None = setting(
        None, "Default: 0.1 for sgd and adagrad, otherwise 0.001.", minimum=0
    )
    client_clip_norm: float | None = setting(
        None, "Clip each client step's gradients to this global norm.", minimum=0
    )
    client_lr_schedule: str = _schedule("client")
    client_lr_warmup_steps: int | None = _warmup("client")
    client_lr_decay_steps: int | None = _decay_steps("client")
    client_lr_decay_rate: float | None = _decay_rate("client")
    client_lr_staircase: bool = _staircase("client")

    server_optimizer: str = setting(
        "sgd",
        "The optimizer that applies the combined update.",
        choices=choosing.SERVER_OPTIMIZERS,
        on_change=OnChange.NEEDS_NEW_RUN,
    )
    server_learning_rate: float | None = setting(
        None,
        "Default: 1 for sgd (0.1 under fedsgd) and flars, 0.1 for adagrad, otherwise 0.01.",
        minimum=0,
    )
    server_momentum: float | None = setting(
        None, "For sgd (default 0) and flars (default 0.9).", minimum=0, maximum=1
    )
    max_ratio: float = setting(0.1, "For flars: the cap on each tensor's trust ratio.", minimum=0)
    server_lr_schedule: str = _schedule("server")
    server_lr_warmup_steps: int | None = _warmup("server")
    server_lr_decay_steps: int | None = _decay_steps("server")
    server_lr_decay_rate: float | None = _decay_rate("server")
    server_lr_staircase: bool = _staircase("server")
    optimizer_arguments: tuple[str, ...] = setting(
        (), "The --<client|server>_<optimizer>_<argument> flags, as in --server_adam_beta_2=0.99."
    )

    algorithm: str = setting(
        "fedavg",
        "fedavg, fedsgd, fedprox, scaffold, mime_lite, or your own as file.py:Class.",
        on_change=OnChange.NEEDS_NEW_RUN,
    )
    proximal_strength: float | None = setting(
        None, "For fedprox: the pull towards the server's weights. Default: 0.01.", minimum=0
    )

    aggregator: str = setting(
        "mean",
        "mean, median, trimmed_mean or krum, after any of zeroing and clipping, as in "
        "clipping+median. robust is zeroing+clipping.",
    )
    zeroing_norm: float | None = setting(
        None, "For zeroing: a fixed bound on an update's entries. Default: adaptive.", minimum=0
    )
    clipping_norm: float | None = setting(
        None, "For clipping: a fixed bound on an update's norm. Default: adaptive.", minimum=0
    )
    byzantine_fraction: float = setting(
        0.2, "For trimmed_mean and krum: the share of bad clients to withstand.", minimum=0
    )
    krum_selected: int = setting(1, "For krum: average this many of the best updates.", minimum=1)
    quantization_bits: int | None = setting(
        None, "Round updates at random to this many bits an entry.", minimum=1, maximum=16
    )
    dp_noise_multiplier: float | None = setting(
        None, "Simulate differential privacy, with noise of this many times the clip.", minimum=0
    )
    dp_clip_norm: float | None = setting(
        None, "For differential privacy: a fixed clip. Default: adaptive.", minimum=0
    )
    dp_delta: float = setting(1e-5, "The delta at which epsilon is reported.", minimum=0, maximum=1)

    def __post_init__(self) -> None:
        checks.check_values(self)
        for name, default in self._dependent_defaults().items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        checks.check_combination(self)

    @property
    def weighting(self) -> Weighting:
        return cast(Weighting, self.client_weighting)

    @property
    def is_private(self) -> bool:
        return self.dp_noise_multiplier is not None

    @property
    def aggregators(self) -> tuple[str, ...]:
        """The links that `aggregator` names, ending with the one that combines."""
        text = self.aggregator.replace("robust", "zeroing+clipping").replace(",", "+")
        names = tuple(name.strip() for name in text.split("+"))
        return (*names, "mean") if names[-1] in checks.STAGES else names

    def schedule(self, side: str) -> schedules.Schedule:
        """Returns the rates of the "client" or "server" side."""
        return schedules.Schedule(
            base=getattr(self, f"{side}_learning_rate"),
            kind=getattr(self, f"{side}_lr_schedule"),
            warmup_rounds=getattr(self, f"{side}_lr_warmup_steps") or 0,
            decay_rounds=getattr(self, f"{side}_lr_decay_steps") or 1,
            decay_rate=getattr(self, f"{side}_lr_decay_rate") or 0.0,
            staircase=getattr(self, f"{side}_lr_staircase"),
        )

    def arguments(self, side: str) -> dict[str, Any]:
        """Returns the constructor arguments that flags give to one side's optimizer."""
        given = self._given_arguments(side)
        if side == "client":
            return given
        shorthands: dict[str, Any] = {}
        if self.server_optimizer in ("sgd", "flars"):
            shorthands["momentum"] = self.server_momentum
        if self.server_optimizer == "flars":
            shorthands["max_ratio"] = self.max_ratio
        # The long spelling wins only over a default, which a resumed run cannot tell from a flag.
        defaults = {"momentum": self._dependent_defaults()["server_momentum"], "max_ratio": 0.1}
        for name, value in shorthands.items():
            if name in given and value not in (given[name], defaults[name]):
                raise UsageError(
                    f"--server_{self.server_optimizer}_{name}={given[name]} contradicts the "
                    f"{name} of {value} that another flag gives. Keep one of them."
                )
        return shorthands | given

    def _given_arguments(self, side: str) -> dict[str, Any]:
        chosen = {"client": self.client_optimizer, "server": self.server_optimizer}
        return choosing.parse_arguments(self.optimizer_arguments, chosen)[side]

    def _dependent_defaults(self) -> dict[str, Any]:
        server_rates = {"sgd": 0.1 if self.algorithm == "fedsgd" else 1.0, "flars": 1.0}
        return {
            "client_learning_rate": 0.1 if self.client_optimizer in ("sgd", "adagrad") else 0.001,
            "server_learning_rate": server_rates.get(
                self.server_optimizer, 0.1 if self.server_optimizer == "adagrad" else 0.01
            ),
            "server_momentum": 0.9 if self.server_optimizer == "flars" else 0.0,
            "proximal_strength": 0.01 if self.algorithm == "fedprox" else None,
            "client_weighting": "uniform" if checks.uniform_because_of(self) else "examples",
        }
