"""Keras's initializers on any backend, with the numbers that they draw on TensorFlow.

Each backend has a generator of its own, so one seed would otherwise start two different runs.
TensorFlow's is Philox 4x32-10 (Salmon et al., 2011), which turns a key and a counter into four
random words. It is computed here in NumPy.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtrain.models import keras_internals

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_KEY_THAT_MIXES_THE_SEED = 0x3EC8F720, 0x02461E29
_SEED_MODULUS = 2**31 - 2  # Keras hands TensorFlow its seeds as int32.
_COUNTERS_PER_TRUNCATED_GROUP = 256  # Set aside for each four values, since some are drawn again.
_WORD = np.uint64(32)

_Words = Callable[[np.ndarray], np.ndarray]  # From [n] counters to [n, 4] words.


def as_on_tensorflow() -> contextlib.AbstractContextManager[None]:
    """Inside this block, a float32 draw from a whole-number seed gives TensorFlow's values."""
    import keras

    if keras.backend.backend() == "tensorflow":
        return contextlib.nullcontext()
    return keras_internals.draws_made_by(
        {
            "uniform": functools.partial(_instead, _uniform),
            "normal": functools.partial(_instead, _normal),
            "truncated_normal": functools.partial(_instead, _truncated_normal),
        }
    )


def _instead(standard: Callable[[_Words, int], np.ndarray], original: Any) -> Callable[..., Any]:
    import keras

    def draw(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.apply_defaults()
        shape, first, second, dtype, seed = call.arguments.values()
        if not isinstance(seed, int) or (dtype or keras.config.floatx()) != "float32":
            return original(*args, **kwargs)
        size = math.prod(shape)
        values = standard(_words_of(seed), -(-size // 4)).reshape(-1)[:size].reshape(shape)
        # The two numbers are the ends of a range, or else a mean and a deviation.
        offset, scale = np.float32(first), np.float32(second)
        scale = scale - offset if standard is _uniform else scale
        return keras.ops.convert_to_tensor(values * scale + offset)

    return draw


def _words_of(seed: int) -> _Words:
    counter = np.array([[seed % _SEED_MODULUS, 0, 0, 0]], np.uint32)
    mixed = _philox(counter, _KEY_THAT_MIXES_THE_SEED)[0]

    def words(counters: np.ndarray) -> np.ndarray:
        halves = counters.astype("<u8").view("<u4").reshape(-1, 2)
        whole = np.hstack([halves, np.broadcast_to(mixed[2:], halves.shape)])
        return _philox(whole, (int(mixed[0]), int(mixed[1])))

    return words


def _philox(counters: Any, key: tuple[int, int]) -> np.ndarray:
    a, b, c, d = counters.T
    for step in range(10):
        key_0, key_1 = (
            np.uint32((k + step * s) % 2**32) for k, s in zip(key, _KEY_STEPS, strict=True)
        )
        first, second = a.astype(np.uint64) * _MULTIPLIERS[0], c.astype(np.uint64) * _MULTIPLIERS[1]
        a, c = _high(second) ^ b ^ key_0, _high(first) ^ d ^ key_1
        b, d = second.astype(np.uint32), first.astype(np.uint32)
    return np.stack([a, b, c, d], axis=1)


def _high(products: np.ndarray) -> np.ndarray:
    return (products >> _WORD).astype(np.uint32)


def _fractions(words: np.ndarray) -> np.ndarray:
    """A word's last 23 bits, as a float32 from 0 to below 1."""
    return (words & np.uint32(2**23 - 1)).astype(np.float32) / np.float32(2**23)


def _box_muller(words: np.ndarray) -> np.ndarray:
    fractions = _fractions(words)
    radius = np.sqrt(-2 * np.log(np.maximum(fractions[:, ::2], np.float32(1e-7))))
    angle = fractions[:, 1::2] * np.float32(2 * np.pi)
    return np.stack([np.sin(angle) * radius, np.cos(angle) * radius], axis=2).reshape(-1, 4)


def _uniform(words: _Words, groups: int) -> np.ndarray:
    return _fractions(words(np.arange(groups)))


def _normal(words: _Words, groups: int) -> np.ndarray:
    return _box_muller(words(np.arange(groups)))


def _truncated_normal(words: _Words, groups: int) -> np.ndarray:
    """Each group takes the first four of its own normal values that lie within two deviations."""
    values, filled = np.zeros((groups, 4), np.float32), np.zeros(groups, int)
    unfilled, attempt = np.arange(groups), 0
    while len(unfilled):
        for drawn in _box_muller(words(unfilled * _COUNTERS_PER_TRUNCATED_GROUP + attempt)).T:
            takes = (np.abs(drawn) < 2) & (filled[unfilled] < 4)
            values[unfilled[takes], filled[unfilled[takes]]] = drawn[takes]
            filled[unfilled] += takes
        unfilled, attempt = unfilled[filled[unfilled] < 4], attempt + 1
    return values
