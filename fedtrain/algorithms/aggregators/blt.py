"""The correlated noise of DP-FTRL, by a buffered linear Toeplitz matrix (arXiv 2408.08868).

The matrix is lower-triangular, with 1 on its diagonal and Σ ω·θ^(i - 1) at i places below. The
noise is its inverse times independent draws, and so mostly cancels in the running sum.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtrain.core.state import Arrays

# Google's published coefficients. Saved buffers belong to them, so they must not change.
_THETAS = (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778)
_OMEGAS = (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734)


def empty_buffers(totals: Sequence[Any]) -> list[Arrays]:
    return [[np.zeros(total.shape, np.float32) for _ in _THETAS] for total in totals]


def noisy_mean(
    totals: Arrays, buffers: list[Arrays], count: Any, deviation: Any, rng: Any
) -> tuple[Arrays, list[Arrays]]:
    """Returns the mean and the next buffers, of which each tensor has one for each θ.

    They hold noise for a deviation of 1. So in units of its own clip each round is a row of the
    same mechanism, and the clip may move.
    """
    means, advanced = [], []
    for total, own in zip(totals, buffers, strict=True):
        noise = rng.standard_normal(total.shape, dtype=np.float32)
        for omega, buffer in zip(_OMEGAS, own, strict=True):
            noise -= omega * buffer
        # The first θ is 1 in float32, which can hold 1 - θ.
        advanced.append([b + (noise - (1 - t) * b) for t, b in zip(_THETAS, own, strict=True)])
        means.append((total + deviation * noise) / count)
    return means, advanced


def squared_sensitivity(rounds: int, separation: int) -> float:
    """Returns the most that one client can change the mechanism's output, squared.

    The matrix's entries are positive and falling, so the worst client takes part in the first round
    and then as often as the separation allows.
    """
    return float(_running_sensitivities(1 << rounds.bit_length(), separation)[rounds - 1])


@functools.lru_cache(maxsize=2)
def _running_sensitivities(rounds: int, separation: int) -> np.ndarray:
    column = np.zeros(rounds + -rounds % separation)
    column[0] = 1
    for theta, omega in zip(_THETAS, _OMEGAS, strict=True):
        column[1:] += omega * theta ** np.arange(len(column) - 1)
    summed_columns = column.reshape(-1, separation).cumsum(axis=0).ravel()
    return np.cumsum(summed_columns**2)
