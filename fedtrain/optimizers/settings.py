"""The flags of each side's optimizer: which one, its arguments, and its rate in each round."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, options_of, setting
from fedtrain.optimizers import catalog

SCHEDULES = ("constant", "exp_decay", "inv_lin_decay", "inv_sqrt_decay", "cosine")


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """What the two sides have in common. Defaults that depend on the optimizer are filled in."""

    name: ClassVar[str]  # The side, with which its flags begin.

    optimizer: str = "sgd"
    learning_rate: float | None = None
    lr_schedule: str = setting("constant", "How the rate falls by round.", choices=SCHEDULES)
    lr_warmup_steps: int | None = setting(
        None, "Rounds over which the rate first rises.", minimum=0
    )
    lr_decay_steps: int | None = setting(
        None, "Rounds in one period of the rate's decay; for cosine, its whole length.", minimum=1
    )
    lr_decay_rate: float | None = setting(
        None,
        "Strength of the rate's decay; for cosine, the share that it ends at.",
        minimum=0,
        finite=True,
    )
    lr_staircase: bool = setting(False, "Lower the rate only after whole periods.")
    # From the flags --<side>_<optimizer>_<argument>.
    given_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.learning_rate is None:
            object.__setattr__(self, "learning_rate", self.default_rate)
        self._check_schedule()

    @property
    def default_rate(self) -> float:
        return catalog.rule_of(self.optimizer).default_rates[self.name]

    @property
    def arguments(self) -> dict[str, Any]:
        """What the optimizer's constructor is given."""
        return dict(self.given_arguments)

    @property
    def has_schedule(self) -> bool:
        return self.lr_schedule != "constant" or bool(self.lr_warmup_steps)

    def rate(self, round_num: int) -> float:
        """Returns the rate of a round: a linear warm-up, then a decay. The first round is 1."""
        base, warmup = self.learning_rate or 0.0, self.lr_warmup_steps or 0
        if round_num <= warmup:
            return base * round_num / warmup
        periods = (round_num - 1 - warmup) / (self.lr_decay_steps or 1)
        return base * self._decay(math.floor(periods) if self.lr_staircase else periods)

    def _decay(self, periods: float) -> float:
        rate = self.lr_decay_rate or 0.0
        match self.lr_schedule:
            case "exp_decay":
                return rate**periods
            case "inv_lin_decay":
                return 1 / (1 + rate * periods)
            case "inv_sqrt_decay":
                return 1 / math.sqrt(1 + rate * periods)
            case "cosine":
                return rate + (1 - rate) * (1 + math.cos(math.pi * min(periods, 1))) / 2
        return 1.0

    def _check_schedule(self) -> None:
        kind, rate, flag = self.lr_schedule, self.lr_decay_rate, f"--{self.name}_lr"
        chosen = f"{flag}_schedule={kind}"
        if kind == "constant":
            if self.lr_decay_steps is not None or rate is not None or self.lr_staircase:
                raise UsageError(
                    f"{chosen} has no decay. Choose another schedule, or remove "
                    f"{flag}_decay_steps, {flag}_decay_rate and {flag}_staircase."
                )
        elif self.lr_decay_steps is None:
            raise UsageError(f"{chosen} needs {flag}_decay_steps, a number of rounds.")
        elif kind != "cosine" and not rate:
            raise UsageError(f"{chosen} needs {flag}_decay_rate, above 0.")
        elif kind in ("cosine", "exp_decay") and (rate or 0) > 1:
            raise UsageError(f"{chosen} would raise the rate. Set {flag}_decay_rate to 1 or less.")
        elif kind == "cosine" and self.lr_staircase:
            raise UsageError(f"{chosen} has a single period. Remove {flag}_staircase.")


@dataclasses.dataclass(frozen=True)
class ClientOptimizerSettings(OptimizerSettings):
    name = "client"

    optimizer: str = setting(
        "sgd",
        "The optimizer of local steps. It starts afresh for each client in each round.",
        choices=catalog.CLIENT_OPTIMIZERS,
        on_change=OnChange.NEEDS_NEW_RUN,
    )
    learning_rate: float | None = setting(
        None,
        "The rate of local steps. Default: 0.1 for sgd and adagrad, otherwise 0.001.",
        minimum=0,
        finite=True,
    )


@dataclasses.dataclass(frozen=True)
class ServerOptimizerSettings(OptimizerSettings):
    """Its last two flags are short for arguments of those optimizers that list them."""

    name = "server"

    optimizer: str = setting(
        "sgd",
        "The optimizer that applies the combined update.",
        choices=catalog.SERVER_OPTIMIZERS,
        on_change=OnChange.NEEDS_NEW_RUN,
    )
    learning_rate: float | None = setting(
        None,
        "The rate of the server's step. Default: 1 for sgd (0.1 under fedsgd) and flars, 0.1 for "
        "adagrad, otherwise 0.01.",
        minimum=0,
        finite=True,
    )
    momentum: float | None = setting(
        None, "The momentum of sgd (default 0) or flars (default 0.9).", minimum=0, maximum=1
    )
    max_ratio: float = setting(
        0.1,
        "For flars: the cap on each tensor's trust ratio.",
        flag="max_ratio",
        minimum=0,
        positive=True,
        finite=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        defaults = catalog.rule_of(self.optimizer).short_flags
        if self.momentum is None:
            object.__setattr__(self, "momentum", defaults.get("momentum", 0.0))
        for option in options_of(type(self)).values():
            name, value = option.field, getattr(self, option.field)
            takers = catalog.with_short_flag(name)
            if takers and name not in defaults and value and value != option.default:
                raise UsageError(
                    f"--{option.name}={value} has no effect without --server_optimizer="
                    f"{' or '.join(takers)}. Add that, or remove it."
                )
            # The long flag wins only over a default, which a resumed run cannot tell from a flag.
            long = self.given_arguments.get(name, value)
            if name in defaults and value not in (long, defaults[name]):
                raise UsageError(
                    f"--server_{self.optimizer}_{name}={long} contradicts "
                    f"--{option.name}={value}. Keep one of them."
                )

    @property
    def arguments(self) -> dict[str, Any]:
        short = {name: getattr(self, name) for name in catalog.rule_of(self.optimizer).short_flags}
        return {**short, **self.given_arguments}
