"""A run's model at one round, for `export`, `evaluate` and `predict`."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fedtrain.algorithms.personal import Split
from fedtrain.assembly.config import with_later_defaults
from fedtrain.assembly.run_files import MODEL_FILE
from fedtrain.assembly.saved_clients import SavedClients
from fedtrain.backends import catalog as backends
from fedtrain.backends.protocol import Backend
from fedtrain.backends.settings import BACKENDS
from fedtrain.checkpoint import reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import as_list
from fedtrain.core.settings import build, setting
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.core.user_code import FROM_PYTHON
from fedtrain.data import inference
from fedtrain.data.clients import Task
from fedtrain.data.settings import DataSettings
from fedtrain.evaluation.evaluator import Evaluator
from fedtrain.hooks.selection import BestRecord, best_model
from fedtrain.models import arguments
from fedtrain.models.building import build_model, weights_of
from fedtrain.models.model_fn import ModelFn, layers_fingerprint
from fedtrain.storage.folder import RunFolder, open_folder, split_location
from fedtrain.storage.staging import scratch_folder

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    """Which model."""

    round: str = setting(
        "latest", "latest, best (by the run's --best_metric), or a round that has a checkpoint."
    )
    client: str | None = setting(None, "Take this client's model, if clients have their own.")
    model: str | None = setting(
        None, "For a model of your own that has moved: its file.py:function or .keras file."
    )
    algorithm: str | None = setting(
        None,
        "For an algorithm of your own that makes clients' models and has moved: its file.py:Class.",
    )
    backend: str | None = setting(
        None, "The framework that Keras runs on. Default: the run's.", choices=BACKENDS
    )

    def __post_init__(self) -> None:
        if self.round not in ("latest", "best") and not self.round.isdecimal():
            raise UsageError(f"--round takes latest, best or a round's number, not {self.round!r}.")
        if self.round == "best" and self.client is not None:
            raise UsageError(
                "Only the server's model is kept from the best round. With --client, give --round "
                "a round that has a checkpoint; --keep_every keeps more of those."
            )

    @property
    def round_num(self) -> int | None:
        return int(self.round) if self.round.isdecimal() else None


@dataclasses.dataclass(frozen=True)
class ReadingSettings:
    """Reading the file."""

    decimal_mark: str | None = setting(
        None,
        "Settles numbers like 1,234 in a table that does not show which mark it uses.",
        choices=("point", "comma"),
    )
    encoding: str | None = setting(None, "A text file's encoding, where the guess is wrong.")
    sheet: str | None = setting(None, "A workbook's sheet, if it has several. Default: the run's.")


def best_of(folder: RunFolder, saved: Checkpoint) -> BestRecord:
    if not (best := best_model(saved.hook_results)):
        raise UsageError(
            f"{folder} has kept no best model. Train with --best_metric, or give "
            "--round=latest or a round's number."
        )
    return best


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    folder: RunFolder
    round_num: int
    weights: ModelWeights
    settings: dict[str, Any]
    assets: dict[str, Any]
    reference: str | Callable[[], Any]  # As for --model.
    clients: SavedClients | None = None  # If the method gave them models, and none was chosen.
    has_untrained_weights: bool = False  # It is the server's model, and some weights are personal.

    @classmethod
    def load(cls, location: str, choice: ModelChoice) -> "TrainedModel":
        """Reads the checkpoint. The backend and the user's code load only with `build`."""
        folder = open_folder(location)
        return cls.of(folder, reading.load_checkpoint(folder, choice.round_num), choice)

    @classmethod
    def of(cls, folder: RunFolder, saved: Checkpoint, choice: ModelChoice) -> "TrainedModel":
        if not (isinstance(saved.state, ServerState) and saved.assets and "model" in saved.config):
            raise UsageError(
                f"{folder} was not made by `fedtrain train`, so it does not say what its model and "
                "data are. Use the state that your program's loop returns."
            )
        weights, round_num = saved.state.model, saved.round_num
        if choice.round == "best":
            best = best_of(folder, saved)
            weights, round_num = best.weights, best.round_num
            _log.info("The best %s is %.4g, at round %d.", best.metric, best.value, round_num)
        _log.info("Loaded %s (round %d)", saved.path, round_num)
        folder = split_location(folder)[0] if reading.is_checkpoint(folder) else folder
        reference = choice.model or saved.config["model"]
        settings = with_later_defaults(saved.config)
        settings["backend"] = choice.backend or settings["backend"]
        trained = cls(folder, round_num, weights, settings, saved.assets, reference)
        clients = SavedClients(saved.state, settings, trained.start_backend, choice.algorithm)
        if choice.client is not None:
            return dataclasses.replace(trained, weights=clients.model_of(choice.client))
        if saved.config.get("baseline") == "alone":
            _log.warning("Each client of this run trained alone. This is the largest one's model.")
        split = Split.of(saved.state)
        return dataclasses.replace(
            trained,
            clients=clients if split.gives_own_models and choice.round != "best" else None,
            has_untrained_weights=bool(split.personal),
        )

    def warn_if_untrained(self) -> None:
        if self.has_untrained_weights:
            _log.warning(
                "This is the server's model, whose personal weights were never trained. Add "
                "--client=ID for a client's."
            )

    @property
    def task(self) -> Task:
        return inference.task_of(self.assets)

    def data_settings(self, **overrides: Any) -> DataSettings:
        overrides["sheet"] = overrides.get("sheet") or self.settings.get("sheet")
        return build(DataSettings, {**self.settings, **overrides})

    def start_backend(self) -> Backend:
        return backends.start(self.settings["backend"], self.settings["kernel_threads"])

    def build(self, needs_loss: bool = False) -> Any:
        """Returns the Keras model with these weights."""
        with scratch_folder() as scratch:
            reference = self.reference
            loss: Any = "own_or_guessed" if needs_loss else "optional"
            if str(reference).startswith(FROM_PYTHON):
                reference = self._copy_of_final_model(scratch)
                loss = "own" if needs_loss else loss
            model_fn = ModelFn(reference, self.task)
            self.start_backend()
            defaults = model_fn.defaults()
            recorded = {flag: self.settings[flag] for flag in defaults if flag in self.settings}
            model_fn = ModelFn(
                reference, self.task, arguments.parse(recorded, defaults, str(reference)), loss
            )
            model = build_model(model_fn, self.settings["seed"])
        self._check_is_same(model)
        self.weights.assign_weights_to(model)
        return model

    def evaluator(self, model: Any) -> Evaluator:
        return Evaluator(self.start_backend(), lambda: model, self.task, self.settings["seed"])

    def _copy_of_final_model(self, scratch: Path) -> str:
        if not self.folder.entry(MODEL_FILE):
            raise UsageError(
                f"The model of {self.folder} came from a Python program, and the run has no "
                f"{MODEL_FILE} yet. Say where it is built, with --model=file.py:function."
            )
        (scratch / MODEL_FILE).write_bytes(self.folder.read(MODEL_FILE))
        return str(scratch / MODEL_FILE)

    def _check_is_same(self, model: Any) -> None:
        before, now = (
            [f"{name} {list(array.shape)}" for part in weights for name, array in part.items()]
            for weights in (self.weights, weights_of(model))
        )
        shapes = [[line.partition(" ")[2] for line in lines] for lines in (before, now)]
        if shapes[0] != shapes[1]:
            lines = [f"only in the run: {line}" for line in before if line not in now]
            lines += [f"only in the model: {line}" for line in now if line not in before]
            raise UsageError(
                f"--model={self.reference} is not the model that {self.folder} trained:"
                f"{as_list(lines)}\nGive --model the code as it was then."
            )
        if self.settings.get("model_fingerprint") not in (None, layers_fingerprint(model)):
            _log.warning("The layers of %s are not as they were in training.", self.reference)
