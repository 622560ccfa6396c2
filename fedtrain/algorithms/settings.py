"""The flags that every method has. An algorithm or aggregator declares its own, on its class."""

import dataclasses

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, setting

# This setting collects the open-ended flags `--<client|server>_<optimizer>_<argument>`.
OPTIMIZER_ARGUMENTS = "optimizer_arguments"


@dataclasses.dataclass(frozen=True)
class RoundSettings:
    """Who takes part in a round, and for how much each counts."""

    clients_per_round: int = setting(
        10, "Clients sampled in each round.", aliases=["train_clients_per_round"], minimum=1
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

    def __post_init__(self) -> None:
        if self.client_dropout_rate == 1:
            raise UsageError("With --client_dropout_rate=1 no client ever reports. Set it below 1.")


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
        "fedavg, fedsgd, fedprox, scaffold, mime_lite, or your own as file.py:Class.",
        on_change=OnChange.NEEDS_NEW_RUN,
    )


@dataclasses.dataclass(frozen=True)
class AggregatorChoice:
    aggregator: str = setting(
        "mean",
        "mean, median, trimmed_mean or krum, after any of zeroing and clipping, as in "
        "clipping+median. robust is zeroing+clipping.",
    )
