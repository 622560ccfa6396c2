"""Says how large a run's clients' states can grow, and warns if the disk cannot hold that."""

import contextlib
import logging
import shutil
import tempfile
from typing import Any

from fedtrain.algorithms import kept
from fedtrain.algorithms.personal import Split
from fedtrain.algorithms.round import FederatedProcess
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import Row
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.core import nest, user_code
from fedtrain.core.device import on_host
from fedtrain.core.state import ServerState
from fedtrain.data.limits import in_units
from fedtrain.loop.views import View
from fedtrain.storage.ownership import OwnFiles

_log = logging.getLogger(__name__)


class DiskForecast(View):
    """Logs once: before round 1 or, if the method declares no first state, when there is one."""

    def __init__(self, process: FederatedProcess, settings: CheckpointSettings) -> None:
        self._process, self._settings = process, settings
        self._has_logged = False

    def start(self, files: OwnFiles | None, checkpoint: Checkpoint) -> None:
        assert files
        self._folder = files.folder
        if not checkpoint.finished:
            state = checkpoint.state
            self._forecast(
                checkpoint, max(_kept_state_bytes(state), self._first_state_bytes(state))
            )

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        if not self._has_logged:
            self._forecast(checkpoint, _kept_state_bytes(checkpoint.state))

    def _first_state_bytes(self, state: ServerState) -> int:
        method, split = self._process.method, Split.of(state)
        with user_code.blaming_a_file(method.algorithm_flag):
            own = method.algorithm.initial_client_state(on_host([*state.model.trainable.values()]))
            stages = method.aggregator.initial_client_states(split.shared_of(state.model))
        personal = [w for part in state.model for name, w in part.items() if name in split.personal]
        return _size([own, stages, personal])

    def _forecast(self, checkpoint: Checkpoint, each: int) -> None:
        if not each:
            return
        self._has_logged, population = True, self._process.population_size
        cohort = self._process.method.round.clients_per_round
        held = max(len(checkpoint.state.algorithm_state.get(slot, ())) for slot in kept.SLOTS)
        reached = held + cohort * ((checkpoint.total_rounds or 0) - checkpoint.round_num)
        if not population:
            _log.info("Each client that trains keeps a state of %s.", in_units(each))
            return
        reached = max(min(reached, population), 1)
        # One working copy, two in checkpoints, and what changed between the others that are kept.
        rounds = self._settings.rounds_per_checkpoint
        changed = min(2 * cohort * rounds, reached) if rounds else reached
        saved = 2 * reached + (self._settings.keep_checkpoints - 1) * changed
        is_local = self._folder.is_local
        needed = each * (reached + saved if is_local else reached)
        _log.info(
            "Clients' states can grow to %s (%s clients of %s). This run may need %s of disk "
            "for them%s.",
            *(in_units(each * population), f"{population:,}", in_units(each), in_units(needed)),
            ", checkpoints included" if is_local else ", besides the bucket",
        )
        place = self._folder.path() if is_local else tempfile.gettempdir()
        with contextlib.suppress(OSError):
            free = shutil.disk_usage(place).free
            if free < needed - each * held * (3 if is_local else 1):
                _log.warning(
                    "The disk of %s has %s free, and clients' states may need %s. %s.",
                    *(place, in_units(free), in_units(needed)),
                    "Free some space, choose another --root_output_dir, or lower --keep_checkpoints"
                    if is_local
                    else "Free some space, or set TMPDIR to a folder on a larger disk",
                )


def _kept_state_bytes(state: ServerState) -> int:
    slots = (state.algorithm_state.get(slot) for slot in kept.SLOTS)
    return sum(_size(next(iter(held.values()))) for held in slots if held)


def _size(value: Any) -> int:
    if (items := nest.children(value)) is not None:
        return sum(map(_size, items.values()))
    return getattr(value, "nbytes", 0)
