"""A run's settings on the console and in its folder, and its final model."""

import io
import json
import logging
import math
import shlex
import tempfile
import textwrap
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedtrain.algorithms.settings import OPTIMIZER_ARGUMENTS
from fedtrain.assembly import own_flags
from fedtrain.assembly.config import ESCAPED, OPTIONS, Config, repeatable
from fedtrain.assembly.process import FROM_PYTHON
from fedtrain.checkpoint import changes
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.core.csv_text import csv_line
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import text_of
from fedtrain.loop.views import RESULTS_FILE, View
from fedtrain.models import saving
from fedtrain.models.arguments import is_model_flag
from fedtrain.storage.folder import RunFolder

MODEL_FILE = "model.keras"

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
        sum(math.prod(weight.shape) for weight in weights)
        for weights in (model.trainable_weights, model.non_trainable_weights)
    )
    size = f"{trainable + fixed:,} parameters" + (f" ({trainable:,} trainable)" if fixed else "")
    return f"Model: {config.run.model}, with {size}.\n{lines}\nRun folder: {config.folder}"


class SettingsFiles(View):
    """hparams.csv and config.flags."""

    def start(self, folder: RunFolder | None, checkpoint: Checkpoint) -> None:
        if folder is None:
            return
        files = {
            "hparams.csv": _table(checkpoint.settings),
            "config.flags": _flags(checkpoint.config),
        }
        for name, text in files.items():
            content = text.encode(errors="replace")
            if _read(folder, name) != content:
                folder.write(name, content)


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

    def __init__(self, model: Any) -> None:
        self._model = model

    def start(self, folder: RunFolder | None, checkpoint: Checkpoint) -> None:
        self._folder = folder
        if folder is None or not folder.entry(MODEL_FILE):
            return
        if checkpoint.path is None:
            moved_to = folder.set_aside(MODEL_FILE)
            _log.warning("Moved a %s that no checkpoint accounts for to %s.", MODEL_FILE, moved_to)
        elif not checkpoint.finished:  # It is of an earlier end, which the run now goes past.
            folder.remove(MODEL_FILE)

    def finish(self, checkpoint: Checkpoint) -> None:
        if self._folder is None:
            return
        checkpoint.state.model.assign_weights_to(self._model)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, MODEL_FILE)
            try:
                saving.save_keras(self._model, path)
            except UsageError as error:
                _log.warning("%s\nOnly its weights are saved.", error)
                path = path.with_name(_WEIGHTS_FILE)
                self._model.save_weights(path)
            found = _weights_in(_read(self._folder, path.name))
            if found is None or found != _weights_in(path.read_bytes()):
                self._folder.publish(path.name, path)
        _log.info("Results: %s", self._folder.location(RESULTS_FILE))
        _log.info("Model:   %s", self._folder.location(path.name))


def _read(folder: RunFolder, name: str) -> bytes:
    try:
        return folder.read(name)
    except FileNotFoundError:
        return b""


def _weights_in(keras_file: bytes) -> bytes | None:
    """The rest of such a file holds the time at which it was saved."""
    try:
        with zipfile.ZipFile(io.BytesIO(keras_file)) as archive:
            return None if archive.testzip() else archive.read(_WEIGHTS_FILE)
    except (zipfile.BadZipFile, KeyError, OSError, ValueError, NotImplementedError, EOFError):
        return None
