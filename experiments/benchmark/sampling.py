"""Shows that a round costs the same among 10,000 and 1,000,000 clients, for two samplers.

    python -m experiments.benchmark.sampling [--turns=15] [--rounds=10] [--backend=jax]

Each round is a real one, of a tiny model. It fails if a ratio is above 1.5. That of sampling from a
list is exempt, since it includes fetching the chosen clients from beyond the processor's cache.
"""

import argparse
import contextlib
import dataclasses
import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

import fedtrain
from experiments.benchmark import reporting
from fedtrain.algorithms.round import FederatedProcess
from fedtrain.data.stores import Mapped

LIMIT = 1.5
_POPULATIONS = (10_000, 1_000_000)
_SAMPLERS = ("uniform", "poisson")
_CLIENTS_PER_ROUND = 100
_ON_DEMAND = "made on demand"


def _model() -> Any:
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile(loss="mse")
    return model


class Run:
    """A process and its clients, which all hold the same two examples."""

    def __init__(self, process: FederatedProcess, clients: Sequence[fedtrain.ArrayClient]) -> None:
        self._process, self._clients, self._state = process, clients, process.initialize()
        self.sampling_secs: list[float] = []
        self.round_secs: list[float] = []
        self._train(5)  # This compiles the model.

    def take_turn(self, rounds: int) -> None:
        """Notes the processor time of a whole round, and of its first step alone."""
        started = time.process_time()
        states = self._train(rounds)
        trained = time.process_time()
        for state in states:
            self._process.turns.cohort(state, self._clients)
        self.round_secs.append((trained - started) / rounds)
        self.sampling_secs.append((time.process_time() - trained) / rounds)

    def _train(self, rounds: int) -> list[Any]:
        states = []
        for _ in range(rounds):
            self._state, _ = self._process.next(self._state, self._clients)
            states.append(self._state)
        return states


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=10, help="in each turn")
    parser.add_argument("--backend", default="tensorflow")
    options = parser.parse_args()
    x, y = np.ones((2, 4), np.float32), np.ones((2, 1), np.float32)

    def client(number: int) -> fedtrain.ArrayClient:
        return fedtrain.ArrayClient(str(number), x, y)

    made = Mapped(client, range(max(_POPULATIONS)))
    kinds = {_ON_DEMAND: made, "in a list": list(made)}
    flags = {"clients_per_round": _CLIENTS_PER_ROUND, "backend": options.backend, "workers": 1}
    runs = {}
    with contextlib.ExitStack() as stack:
        for sampler in _SAMPLERS:
            process = fedtrain.create_process(_model, sampler=sampler, **flags)
            stack.callback(process.close)
            for kind, size in itertools.product(kinds, _POPULATIONS):
                # A copy shares the compiled model, and remembers its own population.
                runs[sampler, kind, size] = Run(dataclasses.replace(process), kinds[kind][:size])
        for _ in range(options.turns):  # In turns, so that all meet the same machine.
            for run in runs.values():
                run.take_turn(options.rounds)
    rows, ratios = [], []
    for (sampler, kind, size), run in runs.items():
        smallest, cells = runs[sampler, kind, _POPULATIONS[0]], []
        for secs, least, is_judged in (
            (run.sampling_secs, smallest.sampling_secs, kind == _ON_DEMAND),
            (run.round_secs, smallest.round_secs, True),
        ):
            ratio = statistics.median(np.divide(secs, least))  # Of neighbours in time.
            ratios += [ratio] * is_judged
            cells += [f"{1000 * statistics.median(secs):.3g}", f"{ratio:.2f}"]
        rows.append([sampler, kind, f"{size:,}", *cells])
    header = ["Sampler", "Clients", "Number", "Sampling, ms", "Ratio", "Whole round, ms", "Ratio"]
    title = f"Processor time, medians of {options.turns} turns, on {reporting.machine()}"
    reporting.print_table(title, header, rows)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
