"""A run's settings on the console and in its folder, and its final model."""

import json
import logging
import shlex
import textwrap
from collections.abc import Mapping
from typing import Any

from fedtrain.algorithms.personal import Split
from fedtrain.algorithms.settings import OPTIMIZER_ARGUMENTS
from fedtrain.assembly import own_flags
from fedtrain.assembly.config import ESCAPED, OPTIONS, Config, repeatable
from fedtrain.checkpoint import changes
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import Row
from fedtrain.core.arrays import LARGE_BYTES
from fedtrain.core.csv_text import csv_bytes, csv_line
from fedtrain.core.errors import UsageError
from fedtrain.core.frozen import Borrow
from fedtrain.core.settings import text_of
from fedtrain.core.state import ModelWeights
from fedtrain.core.user_code import FROM_PYTHON
from fedtrain.loop.views import RESULTS_FILE, View
from fedtrain.models import saving
from fedtrain.models.arguments import is_model_flag
from fedtrain.models.weight_layers import count_parameters
from fedtrain.storage.ownership import OwnFiles, marked
from fedtrain.storage.staging import scratch_folder

MODEL_FILE = "model.keras"
FLAGS_FILE = "config.flags"

_WEIGHTS_FILE = "model.weights.h5"
_ALWAYS_SHOWN = (
    *("total_rounds", "algorithm", "clients_per_round", "client_epochs_per_round"),
    *("client_batch_size", "client_optimizer", "client_learning_rate", "server_optimizer"),
    *("server_learning_rate", "seed"),
)
_SHOWN_ELSEWHERE = ("root_output_dir", "exp_name", "data", "model", OPTIMIZER_ARGUMENTS)
_log = logging.getLogger(__name__)


def describe_settings(
    config: Config, given: Mapping[str, Any], settings: changes.Config, model: Any
) -> str:
    """Returns the lines that open a run: the model, the main settings, and all that were given."""
    values, defaults = config.values(), Config.from_flags().values()
    changed = [name for name in given if values.get(name) != defaults.get(name)]
    others = [*config.model_flags, *settings.get(own_flags.TEXTS, [()])[0]]
    values |= {name: settings[name][0] for name in others}
    shown = dict.fromkeys([*_ALWAYS_SHOWN, *changed, *others])
    entries = [
        f"{name}={shlex.quote(text_of(values[name]))}"
        for name in shown
        if name not in _SHOWN_ELSEWHERE
    ]
    lines = textwrap.fill(
        " ".join(["Settings:", *entries, *values[OPTIMIZER_ARGUMENTS]]),
        width=100,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    trainable, fixed = (
        count_parameters(weights)
        for weights in (model.trainable_weights, model.non_trainable_weights)
    )
    size = f"{trainable + fixed:,} parameters" + (f" ({trainable:,} trainable)" if fixed else "")
    return f"Model: {config.run.model}, with {size}.\n{lines}\nRun folder: {config.folder}"


class SettingsFiles(View):
    """hparams.csv and config.flags."""

    def names(self, saved: Checkpoint) -> dict[str, bool]:
        return dict.fromkeys(("hparams.csv", FLAGS_FILE), "model" in saved.config)

    def start(self, files: OwnFiles | None, checkpoint: Checkpoint) -> None:
        if files:
            files.write("hparams.csv", csv_bytes(_table(checkpoint.settings)))
            files.write(FLAGS_FILE, _flags(checkpoint.config).encode())


def _texts(settings: dict[str, Any]) -> dict[str, str]:
    texts = {name: text_of(value) for name, value in settings.items()}
    texts.pop(OPTIMIZER_ARGUMENTS, None)
    return texts | dict(entry.split("=", 1) for entry in settings.get(OPTIMIZER_ARGUMENTS, ()))


def _table(settings: dict[str, Any]) -> str:
    return "".join(map(csv_line, [("name", "value"), *_texts(settings).items()]))


def _flags(config: dict[str, Any]) -> str:
    """Returns a flagfile for `fedtrain train` and, if a binary made the run, for that too."""
    lines = {
        name: [("# " if text.startswith(FROM_PYTHON) else "") + _flag(name, text)]
        for name, text in _texts(repeatable(config)).items()
        if text or name not in OPTIONS or OPTIONS[name].default
    }
    unknown = [name for name in lines if is_model_flag(name) and FROM_PYTHON in config["model"]]
    for key, texts in config.get(own_flags.TEXTS, {}).items():
        name = key.removeprefix(own_flags.PREFIX)
        # Where a binary has a flag of one of our older names, it takes none of our flags.
        if texts and (name not in OPTIONS or OPTIONS[name].added_later):
            lines[name] = [_flag(name, text) for text in texts]
            unknown.append(name)
    last = [f"--undefok={','.join(unknown)}"] if unknown else []
    return "".join(f"{line}\n" for each in (*lines.values(), last) for line in each)


def _flag(name: str, text: str) -> str:
    """absl reads a flagfile line by line, and strips each."""
    if text.isprintable() and text == text.rstrip():
        return f"--{name}={text}"
    return f"--{ESCAPED}={name}={json.dumps(text)}"


class FinalModel(View):
    """model.keras, which a run has once it is finished."""

    def __init__(self, model: Any, borrow: Borrow | None = None) -> None:
        """With a backend's `borrow`, the model's large weights take no memory beside the run's."""
        self._model, self._borrow = model, borrow
        self._variables = model.trainable_weights

    def names(self, saved: Checkpoint) -> dict[str, bool]:
        # Release 0.1.0, which gave runs no id, did not mark its models either.
        return {MODEL_FILE: saved.finished or saved.run_id is None}

    def start(self, files: OwnFiles | None, checkpoint: Checkpoint) -> None:
        self._files = files
        self._follow(checkpoint.state.model)
        if files is None:
            return
        if checkpoint.path is None and files.folder.entry(MODEL_FILE):
            files.set_aside(MODEL_FILE, "no checkpoint accounts for")
        elif not checkpoint.finished:  # It is of an earlier end, which the run now goes past.
            for name in (MODEL_FILE, _WEIGHTS_FILE):
                files.remove(name, also=saving.holding(checkpoint.state.model))
            if files.folder.entry(MODEL_FILE):
                files.set_aside(MODEL_FILE, "is not as fedtrain wrote it")

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        self._follow(checkpoint.state.model)

    def _follow(self, weights: ModelWeights) -> None:
        for variable, weight in zip(self._variables, weights.trainable.values(), strict=True):
            if self._borrow and weight.nbytes >= LARGE_BYTES:
                variable.assign(self._borrow(weight))

    def finish(self, checkpoint: Checkpoint) -> None:
        if (files := self._files) is None:
            return
        _log.info("Results: %s", files.folder.location(RESULTS_FILE))
        is_current = saving.holding(checkpoint.state.model)
        name, content = self._model_file(checkpoint)
        if name == _WEIGHTS_FILE:
            files.claim([name], "take the model with `fedtrain export`", also=is_current)
        # The rest of such a file holds the time at which it was saved.
        if not (files.is_ours(name, also=is_current) and is_current(files.folder.read(name))):
            files.write(name, content)
        _log.info("Model:   %s", files.folder.location(name))
        if (split := Split.of(checkpoint.state)).gives_own_models:
            lack = ", whose personal weights are untrained" if split.personal else ""
            _log.info(
                "That is the server's%s. `fedtrain export --client=ID` gives a client's.", lack
            )

    def _model_file(self, checkpoint: Checkpoint) -> tuple[str, bytes]:
        checkpoint.state.model.assign_weights_to(self._model)
        with scratch_folder() as scratch:
            path = scratch / MODEL_FILE
            try:
                saving.save_keras(self._model, path)
            except UsageError as error:
                _log.warning("%s\nOnly its weights are saved.", error)
                path = scratch / _WEIGHTS_FILE
                self._model.save_weights(path)
            return path.name, marked(path)
