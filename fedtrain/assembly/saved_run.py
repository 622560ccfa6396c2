"""`fedtrain.load`: a run, for a notebook."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from fedtrain.assembly.trained import ModelChoice, TrainedModel, best_of
from fedtrain.backends import catalog as backends
from fedtrain.checkpoint import reading
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.core import caller
from fedtrain.core.state import ServerState
from fedtrain.loop.views import table_columns
from fedtrain.storage.folder import Location, RunFolder, open_folder


class SavedRun:
    """What `fedtrain.load` returns."""

    def __init__(self, folder: RunFolder, saved: Checkpoint, choice: ModelChoice) -> None:
        self._folder, self._saved, self._choice = folder, saved, choice
        self.settings, self.state = saved.settings, saved.state
        if choice.round == "best":
            best = best_of(folder, saved)
            seed = saved.state.seed
            self.state = ServerState(best.weights, None, seed=seed, round_num=best.round_num)

    def __repr__(self) -> str:
        return f"fedtrain.load({str(self._folder)!r}, round={self._choice.round!r})"

    @functools.cached_property
    def results(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self._saved.rows, columns=table_columns(self._saved.history))

    @caller.left_as_found()
    def model(self, model: str | Callable[[], Any] | None = None, client: str | None = None) -> Any:
        """Returns a new Keras model with the server's weights, or with a client's own.

        `model` is for code that has moved.
        """
        backend = backends.of_loaded_keras()
        choice = dataclasses.replace(self._choice, backend=backend, client=client)
        trained = TrainedModel.of(self._folder, self._saved, choice)
        return dataclasses.replace(trained, reference=model or trained.reference).build()


def load(run: Location, round: int | str = "latest") -> SavedRun:
    """Reads a run, finished or not. It changes nothing, and only `model()` loads a framework.

    Args:
      run: A run's folder or one checkpoint's, on a disk or in a bucket.
      round: "latest", a round that has a checkpoint, or "best" by the run's `best_metric`. Of the
        best round's state, only the weights are kept.

    Returns:
      An object with `state`; `settings`, a dict by flag name; `results`, a DataFrame like
      results.csv as of the checkpoint; and `model()`, which builds the Keras model.

    Example:
      >>> _ = fedtrain.train(model="linear", total_rounds=3, exp_name="loaded")
      >>> run = fedtrain.load("runs/loaded")
      >>> run.state.round_num, run.settings["model"], list(run.results["round"])
      (3, 'linear', [0, 1, 2, 3])
      >>> run.model().count_params()
      650
    """
    folder, choice = open_folder(run), ModelChoice(str(round))
    return SavedRun(folder, reading.load_checkpoint(folder, choice.round_num), choice)
