"""How the loop calls hooks, and how metrics become a row of results."""

import enum
import logging
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import Row
from fedtrain.core import nest, ties
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.loop import hook_names
from fedtrain.storage.folder import RunFolder, split_location

_logger = logging.getLogger(__name__)


class _Stop(enum.Enum):
    STOP = "STOP"

    def __repr__(self) -> str:
        return "fedtrain.STOP"


STOP = _Stop.STOP  # A hook returns this to end the run after the present round.

Hook = Callable[[Any, Any, int], Any]


class HookError(FedtrainError):
    """A hook raised an exception, which is this one's `__cause__`."""


class RoundMetrics(dict[str, Any]):
    """The `train_metrics` of hooks: what `next` returned, and what earlier hooks did.

    `row` is the round's row of results.csv so far. Its columns can be looked up here too, so both
    `metrics["loss"]` and `metrics["train/loss"]` work.
    """

    def __init__(self, round_num: int) -> None:
        super().__init__()
        self.round_num = round_num
        self.row: Row = {"round": round_num}

    def add(self, metrics: Any, prefix: str = "") -> None:
        if metrics is None:
            return
        named = _named_items(metrics)
        items = {"metrics": metrics} if named is None else named
        self.update(items)
        _flatten(items, prefix, self.row)
        self.row["round"] = self.round_num

    def __missing__(self, key: str) -> Any:
        return self.row[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.row

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self.row.get(key, default))


def _named_items(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    return None if nest.record_fields(value) is None else nest.children(value)


def _flatten(metrics: Mapping[Any, Any], prefix: str, row: Row) -> None:
    """Adds the numbers and text. Lists and arrays have no place in a row."""
    for key, value in metrics.items():
        if isinstance(value, np.ndarray | np.generic) or nest.is_tensor(value):
            if len(value.shape):
                continue
            array = nest.to_array(value)
            value = float(array) if array.dtype.kind == "f" else array.item()
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if value is None or isinstance(value, int | float | str):
            row[f"{prefix}{key}"] = value
        elif (items := _named_items(value)) is not None:
            _flatten(items, f"{prefix}{key}/", row)


class RunInfo:
    """What a hook's `on_open` is given. `folder` is None for a run that writes nothing."""

    def __init__(self, folder: RunFolder | None, latest: Callable[[], Checkpoint]) -> None:
        self._latest = latest
        self.id = str(latest().run_id)
        self.folder = folder and folder.path()
        self.settings = latest().settings
        self.name = self.settings.get("exp_name") or (
            split_location(folder)[1] if folder else "run"
        )
        self.outcome: str | None = None  # finished, stopped, interrupted or failed, by `close`.

    @property
    def rows(self) -> list[Row]:
        """The rows of all rounds that are finished just now."""
        return self._latest().rows

    def note_end(self, error_type: type[BaseException] | None) -> None:
        if error_type is None:
            self.outcome = "stopped" if self._latest().stopped else "finished"
        else:
            self.outcome = "failed" if issubclass(error_type, Exception) else "interrupted"


class Scheduled:
    """A hook that works in round 0, every so many rounds, and in the run's last round."""

    every: int
    last_round: int

    def is_off_schedule(self, round_num: int) -> bool:
        return bool(round_num % self.every if self.every else round_num)

    def is_due(self, round_num: int) -> bool:
        return round_num == self.last_round or not self.is_off_schedule(round_num)


class Hooks:
    """A run's hooks, in order. They are closed at the end of the `with` block."""

    def __init__(self, hooks: Iterable[Hook], as_numpy: Callable[[Any], Any]) -> None:
        """`as_numpy` fetches a state, for users' hooks. Ours take a GPU's arrays too."""
        if callable(hooks):
            raise UsageError("`hooks` must be a list. Write hooks=[my_hook].")
        given = list(hooks)
        for hook in given:
            if not callable(hook) or isinstance(hook, type):
                raise UsageError(
                    f"{hook!r} is not a hook. Pass a function or an instance that can be called "
                    "with (server_state, train_metrics, round_num)."
                )
        hook_names.check_names(given)
        self._identities = [hook_names.identify(hook) for hook in given]
        self._hooks: dict[str, Any] = self._named(given, {})
        self._as_numpy = as_numpy
        self._saved_results: dict[str, Any] = {}
        self._run: RunInfo | None = None
        self._warned_of: set[str] = set()

    def _named(self, hooks: list[Hook], before: hook_names.Roster) -> dict[str, Any]:
        return dict(zip(hook_names.assign(hooks, self._identities, before), hooks, strict=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._run:
            self._run.note_end(error_type)
        failures = []
        for name, hook in self._hooks.items():
            try:
                if hasattr(hook, "close"):
                    _call(name, "while closing", hook.close)
            except HookError as failure:
                failures.append(failure)
        first = failures.pop(0) if failures and error_type is None else None
        for other in failures:
            _logger.error("%s", other)
        if first:
            raise first

    def start(self, checkpoint: Checkpoint, run: RunInfo) -> hook_names.Roster:
        """Gives each hook its saved results back, and tells it where the run goes on from."""
        saved = checkpoint.hook_results
        before = checkpoint.hook_roster or hook_names.roster_of_results(saved)
        self._hooks = self._named(list(self._hooks.values()), before)
        # Those of a hook that this job leaves out are carried along for a job that has it again.
        self._saved_results = {name: saved[name] for name in saved if name not in self._hooks}
        for name in self._saved_results:
            if before.get(name, ("", True))[1]:
                _logger.warning(
                    "No hook of this job is known to be %s, so its saved results are kept but not "
                    "used. If one is, give it the attribute name = %r.",
                    *(name, name),
                )
        self._run = run
        for name, hook in self._hooks.items():
            if name in saved:
                template = getattr(hook, "results", None)
                results = nest.restore(saved[name], template, convert_leaves=False)
                results = ties.like(saved[name], results)
                _call(name, "when given its saved results", setattr, hook, "results", results)
            if hasattr(hook, "on_open"):
                _call(name, "in on_open", hook.on_open, run)
            if hasattr(hook, "on_start"):
                _call(name, "in on_start", hook.on_start, checkpoint.round_num)
        roster = {name: (before.get(name, ("",))[0], False) for name in self._saved_results}
        return roster | {n: (i, True) for n, i in zip(self._hooks, self._identities, strict=True)}

    def depend_on_the_end(self, round_num: int) -> bool:
        """Whether the hooks do more in this round if it is the last."""
        return any(
            isinstance(hook, Scheduled) and hook.is_off_schedule(round_num)
            for hook in self._hooks.values()
        )

    def call(self, state: Any, metrics: RoundMetrics, only_repeatable: bool = False) -> bool:
        """Calls the hooks, adds what they return to `metrics`, and returns whether to stop."""
        stop, round_num, is_fetched = False, metrics.round_num, False
        for name, hook in self._hooks.items():
            if only_repeatable and not getattr(hook, "is_repeatable", False):
                continue
            if not is_fetched and not type(hook).__module__.startswith("fedtrain."):
                state, is_fetched = self._as_numpy(state), True
            returned = _call(name, f"in round {round_num}", hook, state, metrics, round_num)
            if returned is STOP:
                _logger.info("The hook %s stopped the run at round %d.", name, round_num)
                stop = True
            elif isinstance(returned, Mapping):
                metrics.add(returned)
                if "round" in returned and not np.array_equal(returned["round"], round_num):
                    self._warn_of_its_round(name)
            elif returned is not None:
                raise HookError(
                    f"The hook {name} returned a {type(returned).__name__} in round {round_num}. "
                    "Return None, a dict of metrics or fedtrain.STOP."
                )
        return stop

    def _warn_of_its_round(self, name: str) -> None:
        if name not in self._warned_of:
            self._warned_of.add(name)
            _logger.warning(
                "The hook %s returns a `round` that is not the round's number, so that value is "
                "left out. Give it another name.",
                name,
            )

    def results(self) -> dict[str, Any]:
        """Returns the hooks' results by name, uncopied."""
        live = {name: h.results for name, h in self._hooks.items() if hasattr(h, "results")}
        return {**self._saved_results, **live}


def _call(name: str, when: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own_frames = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f" ({own_frames[-1].filename}, line {own_frames[-1].lineno})" if frames else ""
        cause = f"{type(error).__name__}: {error}{place}"
        raise HookError(
            f"The hook {name} failed {when}: {error if isinstance(error, FedtrainError) else cause}"
        ) from error
