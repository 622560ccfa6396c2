"""All of a run's settings as one frozen object, and their form in a checkpoint."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from fedtrain.algorithms.settings import TrainingSettings
from fedtrain.checkpoint import changes
from fedtrain.checkpoint.settings import CheckpointSettings, WarmStartSettings
from fedtrain.cli import flags
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange, setting
from fedtrain.data import named
from fedtrain.data.settings import DataSettings
from fedtrain.engines.settings import EngineSettings
from fedtrain.hooks.settings import HookSettings
from fedtrain.models.catalog import BUILT_IN
from fedtrain.storage.folder import RunFolder, open_folder

# Stands in a run's settings for a model or data that a program passed as an object.
FROM_PYTHON = "<python>"
# These speak for one job, so `resume` and config.flags do not repeat them.
ONE_JOB_FLAGS = ("allow_config_change", "allow_fresh_start", "max_wall_secs")


@dataclasses.dataclass(frozen=True)
class RunSettings:
    """The run and its model."""

    root_output_dir: str = setting(
        "runs",
        "The folder that holds runs: a path, or an s3:// or gs:// address.",
        on_change=OnChange.FREE,
    )
    exp_name: str | None = setting(
        None,
        "The run's own folder there. Default: made from --data, --model and --baseline.",
        aliases=["experiment_name"],
        on_change=OnChange.FREE,
    )
    model: str | None = setting(
        None,
        f"{', '.join(BUILT_IN)}, a .keras file, or file.py:function. Default: 2nn; for text, an "
        "LSTM; for tags, linear.",
        on_change=OnChange.NEEDS_NEW_RUN,
    )
    total_rounds: int = setting(
        100, "The last round. Raise it to extend a run.", minimum=0, on_change=OnChange.FREE
    )
    seed: int = setting(
        0,
        "Decides the initial weights, cohorts, shuffling, dropout and noise.",
        minimum=0,
        on_change=OnChange.NEEDS_NEW_RUN,
    )

    def __post_init__(self) -> None:
        name = self.exp_name or "default"
        if os.path.isabs(name) or {".", ".."} & set(name.split("/")):
            raise UsageError(
                f"--exp_name={name} must name a folder inside --root_output_dir. "
                "Put the path in that flag, and a plain name in this one."
            )


@dataclasses.dataclass(frozen=True)
class Config:
    """The flags of `fedtrain train`, checked."""

    run: RunSettings
    data: DataSettings
    training: TrainingSettings
    hooks: HookSettings
    checkpoints: CheckpointSettings
    warm_start: WarmStartSettings
    engine: EngineSettings

    @classmethod
    def from_flags(cls, *layers: Mapping[str, Any]) -> "Config":
        """Takes values by flag name. A later layer overrides an earlier one."""
        values = merge(*layers)
        return cls(*(flags.build(part, values) for part in SETTINGS))

    def __post_init__(self) -> None:
        if self.engine.ray_address and self.engine.engine != "ray":
            raise UsageError("--ray_address needs --engine=ray. Add that, or leave this out.")
        own = {
            "baseline": self.hooks.baseline != "none",
            "finetune_epochs": self.hooks.finetune_epochs,
        }
        for flag, is_used in own.items():
            if is_used and self.engine.engine == "tff":
                raise UsageError(f"--{flag} does not run on --engine=tff. Use --engine=local.")

    @property
    def name(self) -> str:
        if self.run.exp_name:
            return self.run.exp_name
        parts = [_stem(self.data.data), _stem((self.run.model or "").rpartition(":")[2])]
        parts.append("" if self.hooks.baseline == "none" else self.hooks.baseline)
        return "_".join(filter(None, parts)) or "run"

    @property
    def folder(self) -> RunFolder:
        return open_folder(self.run.root_output_dir, self.name)

    def values(self) -> dict[str, Any]:
        """Returns every setting by flag name, with paths that hold in any working directory."""
        values = {}
        for part in dataclasses.asdict(self).values():
            values.update(part)
        values["exp_name"] = self.name
        values["hooks"] = tuple(map(user_code.absolute, self.hooks.hooks))
        for name in ("model", "algorithm"):
            values[name] = values[name] and user_code.absolute(values[name])
        for name in ("data", "test_data", "data_cache_dir"):
            if values[name] not in (None, FROM_PYTHON, *named.NAMES):
                values[name] = os.path.abspath(os.path.expanduser(values[name]))
        return values

    def to_check(self, saved: Mapping[str, Any]) -> changes.Config:
        """Returns each setting, and what it means if that differs from the `saved` one."""
        values = self.values()
        on_change = {name: option.on_change for name, option in OPTIONS.items()}
        if self.hooks.early_stopping_patience or self.hooks.stop_at is not None:
            on_change["rounds_per_eval"] = OnChange.NEEDS_CONSENT
        if "tff" in (self.engine.engine, saved.get("engine")):  # Its optimizers' state differs.
            on_change["engine"] = OnChange.NEEDS_NEW_RUN
        for name in ("model", "algorithm"):
            if _without_place(values[name]) == _without_place(saved.get(name)):
                on_change[name] = OnChange.FREE
        return {
            name: (list(value) if isinstance(value, tuple) else value, on_change[name])
            for name, value in values.items()
        }


SETTINGS: tuple[type, ...] = tuple(field.type for field in dataclasses.fields(Config))  # type: ignore[misc]
OPTIONS = flags.options_of(*SETTINGS)
ALIASES = {alias: option.name for option in OPTIONS.values() for alias in option.aliases}


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Joins layers of values, resolves aliases, and gathers the optimizers' own flags."""
    values: dict[str, Any] = {}
    arguments: dict[str, str] = {}
    for layer in layers:
        for name, value in layer.items():
            if name == flags.OPTIMIZER_ARGUMENTS:
                arguments.update(entry.partition("=")[::2] for entry in OPTIONS[name].parse(value))
            elif name in OPTIONS or name in ALIASES:
                values[ALIASES.get(name, name)] = value
            elif flags.is_optimizer_argument(name, OPTIONS):
                arguments[name] = "none" if value is None else flags.text_of(value)
            else:
                raise flags.unknown_flag(name, OPTIONS)
    entries = tuple(f"{name}={text}" for name, text in sorted(arguments.items()))
    return {**values, flags.OPTIMIZER_ARGUMENTS: entries}


def repeatable(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a checkpoint's settings that are flags of a later job too."""
    return {n: value for n, value in saved.items() if n in OPTIONS and n not in ONE_JOB_FLAGS}


def _stem(path: str) -> str:
    name = os.path.basename(os.path.abspath(path)) if path else ""
    return re.sub(r"[^\w-]+", "_", name.partition(".")[0]).strip("_")


def _without_place(reference: str | None) -> str | None:
    """A user's file may move. Its function's name and its model's layers must stay."""
    if reference and reference.endswith(".keras"):
        return ".keras"
    return f":{reference.rpartition(':')[2]}" if reference and ":" in reference else reference
