"""Epsilon of Poisson-sampled Gaussian rounds, by their privacy loss distribution (PLD).

It is the method of dp-accounting's `PLDAccountant`, which also supplies one round's curve of delta
against epsilon. That accountant takes tenths of a second for each answer, and a run needs one in
every round. So the round's Fourier transform is kept, and an answer is one power and one inverse.
An answer depends on its arguments alone, never on which were asked before.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

Stretch = tuple[float, float, int]  # Rounds that were alike: multiplier, sampling rate, how many.

_EXACT_BITS = 11  # Longer counts are rounded up, by under 0.1%, so that most rounds find an answer.
_CELLS_PER_DEVIATION = 20  # Of one round's loss. It leaves epsilon about 0.03% too large.
_MOST_CELLS_A_ROUND, _MOST_CELLS = 2**15, 2**18
_TAIL = 1e-6  # The share of delta that is given up for the tails outside the grid.
_TILTS = np.geomspace(1e-4, 1e4, 49)  # The exponents at which Chernoff's bound is tried.


class _Round(NamedTuple):
    """One round's loss, on the multiples of a spacing."""

    first: int  # The multiple that `chances` begins at.
    chances: np.ndarray
    infinite: float  # The chance of a loss beyond the last.
    log_moments: np.ndarray  # log E exp(t · loss), with a row for t in `_TILTS` and one for -t.


class _Grid(NamedTuple):
    """Room for the summed loss, and each stretch's round transformed on it."""

    spacing: float
    first: int
    size: int  # 0 if the loss is too wide for any grid.
    rounds: list[_Round]
    log_spectra: list[np.ndarray]


def poisson_epsilon(stretches: tuple[Stretch, ...], delta: float) -> float:
    """Returns an upper bound on epsilon, for adding or removing one client."""
    rounded = tuple((multiplier, rate, _rounded_up(count)) for multiplier, rate, count in stretches)
    return max(_epsilon(rounded, delta, removes) for removes in (True, False))


def _rounded_up(count: int) -> int:
    step = 1 << max(count.bit_length() - _EXACT_BITS, 0)
    return -(-count // step) * step


@functools.lru_cache(maxsize=16)
def _epsilon(stretches: tuple[Stretch, ...], delta: float, removes: bool) -> float:
    *earlier, (multiplier, rate, count) = stretches
    grid = _grid((*earlier, (multiplier, rate, 1 << count.bit_length())), delta, removes)
    counts = [count for *_, count in stretches]
    delta -= delta * _TAIL + sum(n * r.infinite for n, r in zip(counts, grid.rounds, strict=True))
    if delta <= 0:
        return math.inf
    # Rényi's bound is looser, but it holds for a delta so small that rounding would hide it.
    moments = sum(n * r.log_moments[0] for n, r in zip(counts, grid.rounds, strict=True))
    bounds = (moments - np.log(delta * (1 + _TILTS))) / _TILTS - np.log1p(1 / _TILTS)
    rounding = (sum(counts) + 16) * 2.0**-52
    can_read_off = grid.size and delta > 2 * rounding
    exact = _read_off(grid, counts, delta - rounding) if can_read_off else math.inf
    return max(min(exact, float(bounds.min())), 0.0)


def _read_off(grid: _Grid, counts: list[int], delta: float) -> float:
    """Composes the rounds, and solves E max(0, 1 - exp(epsilon - loss)) = delta."""
    from scipy import fft, signal

    exponents = sum(n * each for n, each in zip(counts, grid.log_spectra, strict=True))
    matter = np.flatnonzero(np.real(exponents) > -80)[-1] + 1
    chances = np.roll(fft.irfft(np.exp(np.asarray(exponents)[:matter]), grid.size), -grid.first)
    falling = chances[max(-grid.first, 0) :][::-1]  # From the greatest loss down to 0.
    above = np.cumsum(falling)
    discounted = signal.lfilter([1], [1, -math.exp(-grid.spacing)], falling)
    too_large = np.flatnonzero(above - discounted > delta)
    if not len(too_large):
        return max(grid.first, 0) * grid.spacing
    last = too_large[0] - 1
    loss = (grid.first + grid.size - 1 - last) * grid.spacing
    return float(loss + math.log((above[last] - delta) / discounted[last]))


@functools.lru_cache(maxsize=4)
def _grid(stretches: tuple[Stretch, ...], delta: float, removes: bool) -> _Grid:
    """Returns a grid that serves for up to these counts of rounds."""
    from scipy import fft

    spacing = finest = _spacing(stretches)
    while True:
        rounds = [_round(z, rate, spacing, delta, removes) for z, rate, _ in stretches]
        moments = sum(
            count * np.maximum(each.log_moments, 0)
            for (*_, count), each in zip(stretches, rounds, strict=True)
        )
        highest, lowest = ((moments - math.log(delta * _TAIL)) / _TILTS).min(axis=1) / spacing
        if highest + lowest <= _MOST_CELLS:
            break
        if (spacing := 2 * spacing) > 1:
            rounds = [_round(z, rate, finest, delta, removes) for z, rate, _ in stretches]
            return _Grid(finest, 0, 0, rounds, [])
    # A loss below the grid wraps round to its top, which can only raise epsilon.
    size = fft.next_fast_len(math.ceil(highest) + math.ceil(lowest) + 1, real=True)
    log_spectra = []
    for each in rounds:
        places = (each.first + np.arange(len(each.chances))) % size
        log_spectra.append(np.log(fft.rfft(np.bincount(places, each.chances, size)) + 1e-300))
    return _Grid(spacing, -math.ceil(lowest), size, rounds, log_spectra)


def _spacing(stretches: tuple[Stretch, ...]) -> float:
    """Returns a spacing that is fine beside each round's loss, within the room for the widest."""
    standard = np.linspace(-9, 9, 721)
    weights = np.exp(-(standard**2) / 2)
    deviations, widths = [], []
    for multiplier, rate, _ in stretches:
        outputs = multiplier * standard + [[0], [1]]  # Without the client, and with it.
        without = math.log1p(-rate) if rate < 1 else -math.inf
        losses = np.logaddexp(without, math.log(rate) + (outputs - 0.5) / multiplier**2)
        chances = weights * [[1 - rate], [rate]] / weights.sum()
        deviations.append(math.sqrt((chances * (losses - (chances * losses).sum()) ** 2).sum()))
        widths.append(float(np.ptp(losses)))
    fine = min(min(deviations) / _CELLS_PER_DEVIATION, 0.05)
    return max(fine, max(widths) / _MOST_CELLS_A_ROUND, 1e-6)


@functools.lru_cache(maxsize=32)
def _round(multiplier: float, rate: float, spacing: float, delta: float, removes: bool) -> _Round:
    """Joins points of the true curve by chords, which lie above it (arXiv 2207.04380)."""
    from dp_accounting.pld import privacy_loss_mechanism as mechanisms

    loss = mechanisms.GaussianPrivacyLoss(
        multiplier,
        log_mass_truncation_bound=math.log(delta) - 28,
        sampling_prob=rate,
        adjacency_type=mechanisms.AdjacencyType["REMOVE" if removes else "ADD"],
    )
    bounds = loss.connect_dots_bounds()
    first = math.floor(bounds.epsilon_lower / spacing)
    losses = np.arange(first, math.ceil(bounds.epsilon_upper / spacing) + 1) * spacing
    deltas = np.asarray(loss.get_delta_for_epsilon(losses))
    slopes = np.diff(deltas) / math.expm1(spacing)
    chances = np.append(slopes, 0) - np.append(deltas[0] - 1, math.exp(spacing) * slopes)
    chances = np.maximum(chances, 0)
    logs, losses = np.log(chances[chances > 0]), losses[chances > 0]
    moments = [[_log_sum(logs + sign * tilt * losses) for tilt in _TILTS] for sign in (1, -1)]
    return _Round(first, chances, float(deltas[-1]), np.array(moments))


def _log_sum(logs: np.ndarray) -> float:
    return float(logs.max() + math.log(np.exp(logs - logs.max()).sum()))
