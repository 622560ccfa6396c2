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
    """A run as of one checkpoint, which `load` returns.

    Attributes:
      state: The server's state.
      settings: A dict of the run's settings, by flag name.
    """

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
        """A pandas DataFrame like results.csv, with the rounds up to the checkpoint."""
        import pandas as pd

        return pd.DataFrame(self._saved.rows, columns=table_columns(self._saved.history))

    @caller.left_as_found()
    def model(self, model: str | Callable[[], Any] | None = None, client: str | None = None) -> Any:
        """Returns a new Keras model with the server's weights, or with one client's own.

        Args:
          model: The model function, or its `file.py:function`, if it has moved since training.
          client: The id of a client, in a run whose clients have models of their own.
        """
        backend = backends.of_loaded_keras()
        choice = dataclasses.replace(self._choice, backend=backend, client=client)
        trained = TrainedModel.of(self._folder, self._saved, choice)
        return dataclasses.replace(trained, reference=model or trained.reference).build()


def load(run: Location, round: int | str = "latest") -> SavedRun:
    """Reads a run, finished or not. It changes nothing, and only `model()` loads a framework.

    Args:
      run: The folder of a run or of one checkpoint, on a disk or in a bucket.
      round: "latest", a round that has a checkpoint, or "best" by the run's `best_metric`. The
        state of the best round has the weights alone.

    Returns:
      A `SavedRun`.

    Raises:
      UsageError: There is no such run, or it has not kept that round.
      FedtrainError: The checkpoint is damaged or cannot be read.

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
