"""The flags of checkpointing and of warm starts."""

import dataclasses
import re
from typing import Any

from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, setting

DEFAULT_PREFIX = "ckpt_"
_WARM_START_PARTS = ("optimizer", "schedule", "metrics")


def _free(default: Any, help: str, **options: Any) -> Any:
    return setting(default, help, on_change=OnChange.FREE, **options)


@dataclasses.dataclass(frozen=True)
class CheckpointSettings:
    """When to save, what to keep, and what to do about damage. `fedtrain.run` takes these too."""

    rounds_per_checkpoint: int = _free(
        25, "Save every this many rounds; with 0, --checkpoint_every_secs alone decides.", minimum=0
    )
    checkpoint_every_secs: float = _free(
        600.0, "Also save once this long has passed since the last save; 0 is never.", minimum=0
    )
    checkpoint_prefix: str = _free(DEFAULT_PREFIX, "A checkpoint's name, before its round.")
    keep_checkpoints: int = _free(
        5, "How many of the newest checkpoints to keep, besides the first. At least 2.", minimum=2
    )
    keep_every: int = _free(
        0,
        "Also keep each checkpoint whose round is a multiple of this; 0 is none.",
        minimum=0,
        added_later=True,
    )
    on_corrupt: str = _free(
        "delete",
        "What to do with a corrupt checkpoint that is newer than the one resumed from.",
        choices=("delete", "quarantine", "fail"),
    )
    allow_config_change: bool = _free(
        False, "Resume although hyperparameters differ from the checkpoint's, and record that."
    )
    allow_fresh_start: bool = _free(
        False, "Go back to round 0 when every later checkpoint is damaged, instead of stopping."
    )
    max_wall_secs: float = _free(
        0.0,
        "Save and exit as if preempted (status 143) before this job has run so long; 0 is never.",
        minimum=0,
    )
    lease_secs: float = _free(
        30.0,
        "On an object store, how long a silent job keeps its hold on the run folder.",
        minimum=0.1,
    )

    def __post_init__(self) -> None:
        if re.search(r"[/\\\0]|^\.(lease|fedtrain)-", self.checkpoint_prefix):
            raise UsageError(
                f"--checkpoint_prefix={self.checkpoint_prefix} cannot start a checkpoint's name. "
                f"Use plain text without slashes, such as {DEFAULT_PREFIX}."
            )


@dataclasses.dataclass(frozen=True)
class WarmStartSettings:
    """Where a new run's first state comes from. Ignored once the run has checkpoints."""

    init_from: str | None = _free(
        None, "Start from a run, a checkpoint, a .keras file or a .weights.h5 file."
    )
    init_keep: tuple[str, ...] = _free(
        (),
        "What comes along with the weights; the rest is reset. Any of optimizer (its state, and "
        "its settings unless flags override them), schedule (the place in the learning-rate "
        "schedules) and metrics (round numbers, results, hook state and training time).",
    )
    init_strict: bool = _free(
        True, "Refuse missing, unexpected or mis-shaped weights; if off, take those that fit."
    )
    init_rename: tuple[str, ...] = _free(
        (), "Rename the source's weights first: PATTERN=REPLACEMENT, as in Python's re.sub."
    )

    def __post_init__(self) -> None:
        for part in self.init_keep:
            if part not in _WARM_START_PARTS:
                raise UsageError(
                    f"--init_keep takes any of {', '.join(_WARM_START_PARTS)}, not {part!r}."
                )
        for rule in self.init_rename:
            pattern, equals, replacement = rule.rpartition("=")
            try:
                if not equals:
                    raise re.error("there is no '='")
                re.sub(pattern, replacement, "")
            except (re.error, IndexError) as error:
                raise UsageError(
                    f"--init_rename={rule} is not PATTERN=REPLACEMENT: {error}."
                ) from None
        if not self.init_from and (self.init_keep or self.init_rename):
            raise UsageError("--init_keep and --init_rename need --init_from.")
