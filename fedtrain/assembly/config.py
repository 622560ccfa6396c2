"""All of a run's settings as one frozen object, and their form in a checkpoint."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

from fedtrain.algorithms import catalog
from fedtrain.algorithms.aggregators.accounting import assumptions_in
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.settings import OPTIMIZER_ARGUMENTS
from fedtrain.assembly import own_classes
from fedtrain.backends.settings import BackendSettings
from fedtrain.checkpoint import changes
from fedtrain.checkpoint.settings import CheckpointSettings, WarmStartSettings
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.core.settings import (
    OnChange,
    Options,
    build,
    flag_names,
    options_of,
    setting,
    text_of,
    values_of,
)
from fedtrain.core.user_code import FROM_PYTHON
from fedtrain.data import named
from fedtrain.data.profiles import LOGNORMAL
from fedtrain.data.settings import DataSettings
from fedtrain.engines.settings import EngineSettings
from fedtrain.hooks.settings import HookSettings
from fedtrain.models import keras_optimizer
from fedtrain.models.arguments import is_model_flag
from fedtrain.models.catalog import BUILT_IN
from fedtrain.optimizers.catalog import is_argument_flag
from fedtrain.storage.folder import RunFolder, open_folder

# These speak for one job, so `resume` and config.flags do not repeat them.
ONE_JOB_FLAGS = ("allow_config_change", "allow_fresh_start", "max_wall_secs")
# The key, among a run's settings, of the `--model_<argument>` flags that were given.
MODEL_FLAGS_GIVEN = "_model_flags_given"
CLASS_FLAGS_GIVEN = "_class_flags_given"  # Likewise, for the arguments of the user's classes.
ESCAPED = "escaped_flag"  # Sets another flag, from JSON.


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
        "The run's own folder, inside --root_output_dir. Default: made from --data, --model and "
        "--baseline, as in mnist_cnn.",
        aliases=["experiment_name"],
        on_change=OnChange.FREE,
    )
    model: str | None = setting(
        None,
        f"{', '.join(BUILT_IN)}, a .keras file, or file.py:function. Default: 2nn; for text, an "
        "LSTM; for tags, linear. The function's keyword arguments are flags, as in --model_width.",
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
    baseline: str = setting(
        "none",
        "Train a baseline on the same split instead: each client alone, all data pooled, or "
        "the majority class. none is federated training.",
        on_change=OnChange.NEEDS_NEW_RUN,
        choices=("none", "alone", "pooled", "majority"),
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
    method: Method
    hooks: HookSettings
    checkpoints: CheckpointSettings
    warm_start: WarmStartSettings
    backend: BackendSettings
    engine: EngineSettings
    model_flags: Mapping[str, Any]  # As they were given: only the model's code has their types.
    class_flags: Mapping[str, Any]  # Likewise, for the user's classes.

    @classmethod
    def from_flags(
        cls, *layers: Mapping[str, Any], own: own_classes.Made | None = None
    ) -> "Config":
        """Takes values by flag name, later layers over earlier ones, and the user's instances."""
        values = merge(*layers)
        made = (own.instances, own.values) if own else ()
        return cls(
            run=build(RunSettings, values),
            data=build(DataSettings, values),
            method=catalog.choose_method(values, keras_optimizer.from_settings, *made),
            hooks=build(HookSettings, values),
            checkpoints=build(CheckpointSettings, values),
            warm_start=build(WarmStartSettings, values),
            backend=build(BackendSettings, values),
            engine=build(EngineSettings, values),
            model_flags={name: value for name, value in values.items() if is_model_flag(name)},
            class_flags={name: value for name, value in values.items() if is_class_flag(name)},
        )

    def __post_init__(self) -> None:
        if self.engine.engine == "tff" and self.backend.backend != "tensorflow":
            raise UsageError(
                "--engine=tff is TensorFlow Federated, which runs on TensorFlow alone. Leave out "
                f"that flag or --backend={self.backend.backend}."
            )
        in_use = {
            "baseline": self.run.baseline != "none",
            "finetune_epochs": self.hooks.finetune_epochs,
            "client_profiles": self.method.clock.client_profiles,
            "sampler": self.method.needs_population,
            "attack": self.method.attacking.attack != "none",
            "personal_layers": self.method.personal_layers,
        }
        for flag, is_used in in_use.items():
            if is_used and self.engine.engine == "tff":
                raise UsageError(f"--{flag} does not run on --engine=tff. Use --engine=local.")
        if self.run.baseline != "none" and in_use["attack"]:
            raise UsageError(
                f"--baseline={self.run.baseline} has no server to attack. Leave out --attack."
            )
        if self.run.baseline != "none" and self.method.needs_population:
            raise UsageError(
                f"--baseline={self.run.baseline} has no server to choose clients or wait for them. "
                "Leave out --sampler and --client_profiles."
            )

    @property
    def name(self) -> str:
        if self.run.exp_name:
            return self.run.exp_name
        parts = [_stem(self.data.data), _stem((self.run.model or "").rpartition(":")[2])]
        parts.append("" if self.run.baseline == "none" else self.run.baseline)
        return "_".join(filter(None, parts)) or "run"

    @property
    def folder(self) -> RunFolder:
        return open_folder(self.run.root_output_dir, self.name)

    @property
    def class_arguments(self) -> dict[str, Any]:
        """Those of the user's classes by flag name, given or not, once the classes are loaded."""
        return {n: value for n, value in self.method.other_flags.items() if n not in OPTIONS}

    def values(self) -> dict[str, Any]:
        """Returns every setting by flag name, with paths that hold in any working directory."""
        parts = self.run, self.data, self.hooks, self.checkpoints, self.warm_start
        found = values_of(*parts, self.backend, self.engine) | self.method.flags()
        values = {name: found[name] for name in OPTIONS} | self.class_arguments
        values["exp_name"] = self.name
        values["hooks"] = tuple(map(user_code.absolute, self.hooks.hooks))
        values["model"] = values["model"] and user_code.absolute(values["model"])
        for name in catalog.OWN_CLASSES:
            values[name] = values[name] and own_classes.as_text(
                name, values[name], user_code.absolute
            )
        of_data = ("data", "test_data", "data_cache_dir")
        paths = [name for name in of_data if values[name] not in (None, FROM_PYTHON, *named.NAMES)]
        if _is_table(values["client_profiles"]):
            paths.append("client_profiles")
        for name in paths:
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
        if all(_is_table(each.get("client_profiles")) for each in (values, saved)):
            on_change["client_profiles"] = OnChange.FREE  # It may move. Its content is compared.
        if assumptions_in(values) and assumptions_in(saved):  # Their epsilons could not be added.
            on_change["sampler"] = OnChange.NEEDS_NEW_RUN
        if _without_place(values["model"]) == _without_place(saved.get("model")):
            on_change["model"] = OnChange.FREE
        for name in catalog.OWN_CLASSES:
            now, then = (
                own_classes.as_text(name, each.get(name), _without_place)
                for each in (values, saved)
            )
            if now and now == then:
                on_change[name] = OnChange.FREE
        if self.backend.backend == "jax":  # Its default is known only once the model is built.
            values["clients_per_block"] = values["clients_per_block"] or saved.get(
                "clients_per_block"
            )
        before = with_later_defaults(saved)
        return {
            name: (_as_saved(value), on_change[name], before.get(name, _as_saved(value)))
            for name, value in values.items()
            if name in OPTIONS
        }


SECTIONS = (
    *(RunSettings, DataSettings, *catalog.SECTIONS, HookSettings),
    *(CheckpointSettings, WarmStartSettings, BackendSettings, EngineSettings),
)
OPTIONS = options_of(*SECTIONS)
FLAG_NAMES = flag_names(OPTIONS)
_RECORDED = ("data_fingerprint", "model_fingerprint", "profiles_fingerprint", "from_python")


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Joins layers of values, resolves aliases, and gathers the optimizers' own flags.

    Where a class of the user's is named, other names are kept for it.
    """
    prefixes = own_classes.prefixes_in({k: v for layer in layers for k, v in layer.items()})
    negations = tuple(f"no{prefix}" for prefix in prefixes)
    values: dict[str, Any] = {}
    arguments: dict[str, str] = {}
    for layer in layers:
        for name, value in layer.items():
            if name == OPTIMIZER_ARGUMENTS:
                arguments.update(entry.partition("=")[::2] for entry in OPTIONS[name].parse(value))
            elif name in FLAG_NAMES:
                values[FLAG_NAMES[name]] = value
            elif is_model_flag(name):
                values[name] = value
            elif is_argument_flag(name):
                arguments[name] = "none" if value is None else text_of(value)
            elif name.startswith(negations) and text_of(value) == "true":
                values[name.removeprefix("no")] = False
            elif prefixes:
                values[name] = value
            else:
                raise unknown_flag(name, OPTIONS)
    entries = tuple(f"{name}={text}" for name, text in sorted(arguments.items()))
    return {**values, OPTIMIZER_ARGUMENTS: entries}


def unknown_flag(name: str, options: Options) -> UsageError:
    hint = did_you_mean(name, flag_names(options), prefix="--") or " --help lists the flags."
    return UsageError(f"There is no flag --{name}.{hint}")


def with_later_defaults(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's settings, with the defaults of flags that came after it was saved.

    Only `fedtrain train` records its flags. Another program's checkpoint says nothing of them.
    """
    later = {name: _as_saved(o.default) for name, o in OPTIONS.items() if name not in saved}
    return {**saved, **later} if "model" in saved else dict(saved)


def repeatable(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a checkpoint's settings that are flags of a later job too."""
    names = {*OPTIONS, *saved.get(MODEL_FLAGS_GIVEN, ()), *saved.get(CLASS_FLAGS_GIVEN, ())}
    names -= set(ONE_JOB_FLAGS)
    return {name: value for name, value in saved.items() if name in names}


def is_open_ended(name: str) -> bool:
    """Whether a flag is an argument of an optimizer or of the model, which no class declares."""
    return is_argument_flag(name) or is_model_flag(name)


def is_ours(name: str) -> bool:
    """Whether fedtrain has a flag of that name, or records something under it."""
    return name in FLAG_NAMES or is_open_ended(name) or name in _RECORDED


def is_class_flag(name: str) -> bool:
    """Whether a name that was given can only be an argument of a class of the user's."""
    return name not in FLAG_NAMES and not is_open_ended(name)


def _as_saved(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _is_table(profiles: str | None) -> bool:
    return profiles not in (None, LOGNORMAL)


def _stem(path: str) -> str:
    name = os.path.basename(os.path.abspath(path)) if path else ""
    return re.sub(r"[^\w-]+", "_", name.partition(".")[0]).strip("_")


def _without_place(reference: str | None) -> str | None:
    """A user's file may move. Its function's name and its model's layers must stay."""
    if reference and reference.endswith(".keras"):
        return ".keras"
    return f":{reference.rpartition(':')[2]}" if reference and ":" in reference else reference
