"""The training loop of TFF's research code of 2019, and its checkpoint functions.

They are built on `fedtrain.run`. Checkpoints' names begin with `CHECKPOINT_PREFIX`, or "ckpt_".
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.assembly.run import run
from fedtrain.checkpoint import codec, format
from fedtrain.checkpoint.checkpointer import Checkpointer
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import CorruptCheckpointError, ForeignCheckpointError
from fedtrain.checkpoint.settings import DEFAULT_PREFIX, CheckpointSettings
from fedtrain.checkpoint.snapshot import Snapshot
from fedtrain.checkpoint.store import CheckpointStore, round_in_name
from fedtrain.checkpoint_utils import Path
from fedtrain.compat import saved_models, templates
from fedtrain.compat.saved_models import HOOK_NAME
from fedtrain.core import caller, nest
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import OnChange
from fedtrain.core.state import ServerState
from fedtrain.loop.hook_protocol import STOP, Scheduled
from fedtrain.storage.folder import open_folder, split_location

__all__ = [
    "CHECKPOINT_PREFIX",
    "federated_averaging_training_loop",
    "maybe_read_latest_checkpoint",
    "read_checkpoint",
    "write_checkpoint",
]

CHECKPOINT_PREFIX = DEFAULT_PREFIX

_SETTINGS = CheckpointSettings()
_LEFT_OUT: Any = object()


@caller.left_as_found()
def federated_averaging_training_loop(
    model_fn: Callable[[], Any],
    server_optimizer_fn: Callable[[], Any],
    client_datasets_fn: Callable[[int], Sequence[Any]],
    total_rounds: int = 500,
    rounds_per_eval: int = 1,
    metrics_hook: Callable[[ServerState, Any, int], Any] | None = None,
    *,
    root_output_dir: Path | None = _LEFT_OUT,
    exp_name: str | None = _LEFT_OUT,
    rounds_per_checkpoint: int = _LEFT_OUT,
    client_optimizer_fn: Callable[[], Any] | None = None,
    seed: int = 0,
    **checkpoint_flags: Any,
) -> ServerState:
    """Trains with federated averaging or FLARS, from the newest sound checkpoint if there is one.

    Args:
      model_fn: Returns a compiled Keras model, whose optimizer, loss and metrics are the clients'.
        In the TFF environment it may return a TFF model.
      server_optimizer_fn: Returns a Keras optimizer, or `fedtrain.optimizers.FLARS(...)`. In the
        TFF environment it may return, or be, a TFF optimizer.
      client_datasets_fn: Given a round from 1, gives a batched `tf.data.Dataset` for each client.
      total_rounds: The last round.
      rounds_per_eval: How often the hook runs, besides at round 0 and the last. 0 is only then.
      metrics_hook: Called as `hook(server_state, train_metrics, round_num)`. Its `results`, if it
        has any, are saved and restored. It may return what a hook of `fedtrain.run` does.
      root_output_dir: The run folder is `<root_output_dir>/<exp_name>`. None writes nothing. This
        and the next two default to the absl flags of their names, where the binary defined them.
      exp_name: Without one, the run folder is `root_output_dir` itself.
      rounds_per_checkpoint: 25 where there is no such flag.
      client_optimizer_fn: Replaces the model's optimizer. A TFF model has none, and gets SGD at
        0.01 without this.
      seed: Decides the initial weights and dropout.
      **checkpoint_flags: The other checkpoint arguments of `fedtrain.run`.

    Returns:
      The last state, with `model.trainable`, `model.non_trainable` and `optimizer_state`.

    Example:
      >>> import keras
      >>> fedtrain.training_loops.federated_averaging_training_loop(
      ...     compiled_model,
      ...     server_optimizer_fn=lambda: keras.optimizers.SGD(1.0),
      ...     client_datasets_fn=lambda round_num: clients,
      ...     total_rounds=2,
      ... ).round_num
      2
    """
    from fedtrain.assembly.legacy_process import build_legacy_process

    root = _given_or_flag(root_output_dir, "root_output_dir", None)
    name = _given_or_flag(exp_name, "exp_name", None)
    every = _given_or_flag(
        rounds_per_checkpoint, "rounds_per_checkpoint", _SETTINGS.rounds_per_checkpoint
    )
    hooks = [] if metrics_hook is None else [_Periodic(metrics_hook, rounds_per_eval, total_rounds)]
    process = build_legacy_process(model_fn, server_optimizer_fn, client_optimizer_fn, seed)
    with contextlib.closing(process):
        return run(
            process,
            client_datasets_fn,
            total_rounds,
            None if root is None else open_folder(root, *([name] if name else [])),
            hooks=hooks,
            # FLARS's state is laid out like that of SGD with momentum, and means something else.
            config={"server_optimizer": (process.method.server.optimizer, OnChange.NEEDS_NEW_RUN)},
            rounds_per_checkpoint=every,
            **checkpoint_flags,
        )


def _given_or_flag(given: Any, name: str, default: Any) -> Any:
    if given is not _LEFT_OUT:
        return given
    flags = sys.modules.get("absl.flags")
    value = flags.FLAGS[name].value if flags and name in flags.FLAGS else None
    return default if value is None else value


class _Periodic(Scheduled):
    """A 2019 hook, which runs in some rounds only and whose other return values mean nothing."""

    name = HOOK_NAME

    def __init__(self, hook: Any, period: int, last_round: int) -> None:
        if not callable(hook):
            raise UsageError("metrics_hook must take (server_state, train_metrics, round_num).")
        if not hasattr(period, "__index__") or period < 0:
            raise UsageError(f"rounds_per_eval must be a whole number from 0 up, not {period!r}.")
        self._hook, self.every, self.last_round = hook, period, last_round

    def __call__(self, state: ServerState, metrics: Any, round_num: int) -> Any:
        if self.is_due(round_num):
            returned = self._hook(state, metrics, round_num)
            if returned is STOP or isinstance(returned, Mapping):
                return returned
        return None

    @property
    def results(self) -> Any:
        return self._hook.results

    @results.setter
    def results(self, results: Any) -> None:
        self._hook.results = results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._hook, name)  # `on_open`, `on_start` and `close`, where it has them.


def write_checkpoint(
    checkpoint_dir: Path | None,
    server_state: Any,
    results: Any = _LEFT_OUT,
    round_num: int = _LEFT_OUT,
) -> None:
    """Saves a round, and then deletes all checkpoints but the first and the newest five.

    It is called as `(dir, state, results, round_num)` or as `(dir, state, round_num)`.

    Args:
      checkpoint_dir: The folder that holds the checkpoints. With None, nothing is written.
      server_state: Any nest that `checkpoint_utils.save` takes.
      results: A hook's results, such as a DataFrame.
      round_num: The round, from 0.

    Raises:
      FileExistsError: That round has been saved with another state. Saving the same state again,
        as the 2019 loop does at its end, is allowed.

    Example:
      >>> fedtrain.training_loops.write_checkpoint("saved", {"step": 7}, 7)
    """
    if round_num is _LEFT_OUT:
        results, round_num = _LEFT_OUT, results
    checkpoint = Checkpoint(
        server_state,
        _checked_round(round_num),
        hook_results={} if results is _LEFT_OUT else {HOOK_NAME: results},
        initial_layout=templates.fixed_layout(server_state),
    )
    if checkpoint_dir is not None:
        snapshot = Snapshot.take(checkpoint, CHECKPOINT_PREFIX)
        with _locked(checkpoint_dir) as checkpointer:
            _write_or_renew(checkpointer.store, snapshot, checkpoint)
            checkpointer.store.prune(_SETTINGS.keep_checkpoints, checkpoint.round_num)


def read_checkpoint(path: Path, server_state: Any) -> tuple[Any, ...]:
    """Reads the checkpoint at `path`, with `server_state` as the template of its state.

    It may be fedtrain's or the 2019 code's. The errors are those of `checkpoint_utils.load`.

    Returns:
      `(state, results, round_num)`, or `(state, round_num)` if it was written without results.

    Example:
      >>> fedtrain.training_loops.write_checkpoint("saved", {"step": 7}, 7)
      >>> fedtrain.training_loops.read_checkpoint("saved/ckpt_000007", {"step": 0})
      ({'step': 7}, 7)
    """
    folder, name = split_location(path)
    round_num = round_in_name(name, CHECKPOINT_PREFIX)
    try:
        checkpoint = format.read(folder, name, round_num)
    except ForeignCheckpointError:
        foreign = saved_models.read_checkpoint(folder.location(name), round_num or 0, server_state)
        if foreign is None:
            raise
        checkpoint = foreign
    state = templates.restore(checkpoint, server_state)
    if HOOK_NAME in checkpoint.hook_results:
        return state, checkpoint.hook_results[HOOK_NAME], checkpoint.round_num
    return state, checkpoint.round_num


def maybe_read_latest_checkpoint(
    root_checkpoint_dir: Path | None, server_state: Any
) -> tuple[Any, int]:
    """Reads the newest sound checkpoint, and deletes the corrupt ones that are newer.

    Args:
      root_checkpoint_dir: The folder that holds the checkpoints. With None, nothing is read.
      server_state: The template of the state. If there is no checkpoint, it is saved as round 0.

    Returns:
      `(state, round_num)`, or `(server_state, 0)` if there was nothing to read.

    Example:
      >>> fedtrain.training_loops.write_checkpoint("saved", {"step": 7}, 7)
      >>> fedtrain.training_loops.maybe_read_latest_checkpoint("saved", {"step": 0})
      ({'step': 7}, 7)
    """
    if root_checkpoint_dir is None:
        return server_state, 0
    fresh = Checkpoint(server_state, initial_layout=templates.fixed_layout(server_state))
    with _locked(root_checkpoint_dir) as checkpointer:
        if checkpoint := checkpointer.resume(fresh, config={}):
            return nest.restore(checkpoint.state, server_state), checkpoint.round_num
        checkpointer.save(fresh)
    return server_state, 0


def _locked(folder: Path) -> Checkpointer:
    return Checkpointer(open_folder(folder), _SETTINGS, saved_models.read_checkpoint)


def _checked_round(round_num: Any) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(round_num) >= 0:
            return operator.index(round_num)
    found = "nothing" if round_num is _LEFT_OUT else f"{round_num!r:.60}"
    raise UsageError(f"write_checkpoint's last argument is the round, from 0 up; found {found}.")


def _write_or_renew(store: CheckpointStore, snapshot: Snapshot, new: Checkpoint) -> None:
    try:
        store.write(snapshot)
        return
    except FileExistsError:
        name = f"{CHECKPOINT_PREFIX}{new.round_num:06d}"
        try:
            if codec.fingerprint(store.read(name).state) != codec.fingerprint(new.state):
                raise
        except CorruptCheckpointError:
            store.set_aside(name)
            store.write(snapshot)
            return
    store.renew(snapshot)
