"""How the loop calls hooks, and how metrics become a row of results."""

import enum
import logging
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from fedtrain.checkpoint.history import Row
from fedtrain.core import nest
from fedtrain.core.errors import FedtrainError, UsageError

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


class Hooks:
    """A run's hooks, in order. They are closed at the end of the `with` block."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        self._hooks: dict[str, Any] = {}
        self._saved_results: dict[str, Any] = {}
        if callable(hooks):
            raise UsageError("`hooks` must be a list. Write hooks=[my_hook].")
        for hook in hooks:
            if not callable(hook) or isinstance(hook, type):
                raise UsageError(
                    f"{hook!r} is not a hook. Pass a function or an instance that can be called "
                    "with (server_state, train_metrics, round_num)."
                )
            self._hooks[self._unused_name(hook)] = hook

    def _unused_name(self, hook: Hook) -> str:
        given = getattr(hook, "name", None)
        if given in self._hooks and hasattr(hook, "results"):
            raise UsageError(f"Two hooks are named {given!r}. Give each its own `name`.")
        name = base = str(given or getattr(hook, "__name__", type(hook).__name__))
        count = 1
        while name in self._hooks:
            count += 1
            name = f"{base}#{count}"
        return name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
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

    def start(self, round_num: int, saved_results: dict[str, Any]) -> None:
        """Gives each hook its saved results back, and tells it where the run goes on from."""
        # Those of a hook that this job leaves out are carried along for a job that has it again.
        self._saved_results = {n: r for n, r in saved_results.items() if n not in self._hooks}
        for name, hook in self._hooks.items():
            if name in saved_results:
                template = getattr(hook, "results", None)
                results = nest.restore(saved_results[name], template, convert_leaves=False)
                _call(name, "when given its saved results", setattr, hook, "results", results)
            if hasattr(hook, "on_start"):
                _call(name, "in on_start", hook.on_start, round_num)

    def call(self, state: Any, metrics: RoundMetrics) -> bool:
        """Calls every hook, adds what they return to `metrics`, and returns whether to stop."""
        stop, round_num = False, metrics.round_num
        for name, hook in self._hooks.items():
            returned = _call(name, f"in round {round_num}", hook, state, metrics, round_num)
            if returned is STOP:
                _logger.info("The hook %s stopped the run at round %d.", name, round_num)
                stop = True
            elif isinstance(returned, Mapping):
                metrics.add(returned)
            elif returned is not None:
                raise HookError(
                    f"The hook {name} returned a {type(returned).__name__} in round {round_num}. "
                    "Return None, a dict of metrics or fedtrain.STOP."
                )
        return stop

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
