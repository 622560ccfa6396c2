"""`client.rng` inside a traced program.

NumPy draws the numbers outside it, and they go in as arguments. So a client gets the same numbers
whether it is traced or not, and on either backend. A first trace finds out which are asked for.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Draw(NamedTuple):
    generator: int  # Its place in the order in which generators were asked for.
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Draws:
    """The calls that one client's work makes on its generators, in order."""

    def __init__(self) -> None:
        self._purposes: list[tuple[str, ...]] = []
        self._draws: list[Draw] = []

    def __bool__(self) -> bool:
        return bool(self._draws)

    def recording_rng(self, *purposes: str) -> Any:
        """Returns a generator that notes its calls, and gives numbers of the right shape."""
        self._purposes.append(purposes)
        generator = len(self._purposes) - 1

        def record(method: str, *args: Any, **kwargs: Any) -> Any:
            self._draws.append(Draw(generator, method, args, kwargs))
            return jnp.asarray(getattr(np.random.default_rng(0), method)(*args, **kwargs))

        return _Generator(record)

    def for_client(self, make_rng: Callable[..., Any]) -> list[np.ndarray]:
        """Makes the noted calls on a client's real generators."""
        used = {draw.generator for draw in self._draws}
        generators = {place: make_rng(*self._purposes[place]) for place in used}
        return [
            np.asarray(getattr(generators[generator], method)(*args, **kwargs))
            for generator, method, args, kwargs in self._draws
        ]


def replaying_rng(numbers: Sequence[Any]) -> Callable[..., Any]:
    """Returns a `make_rng` whose generators hand out `numbers`, one for each call."""
    remaining = iter(numbers)
    return lambda *purposes: _Generator(lambda *args, **kwargs: next(remaining))


class _Generator:
    def __init__(self, draw: Callable[..., Any]) -> None:
        self._draw = draw

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._draw, method)
