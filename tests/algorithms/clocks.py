"""Helpers for the tests of samplers and the simulated clock."""

import dataclasses

import numpy as np

import fedtrain
from fedtrain.algorithms.results import ClientResults
from fedtrain.assembly.process import federated_process, method_of_keywords
from fedtrain.core.state import ModelWeights
from fedtrain.data.profiles import load_profiles

HOUR = 3600


def write_profiles(folder, clients, **columns):
    """Takes each column as a list with a value for every client, and returns the table's path."""
    rows = [["client", *columns], *zip([c.id for c in clients], *columns.values(), strict=True)]
    path = folder / "profiles.csv"
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return str(path)


def with_profiles(process):
    """Gives a process of `make_process` the profiles that its flags name."""
    given = process.method.clock.client_profiles
    profiles = load_profiles(given, process.seed) if given else None
    return dataclasses.replace(process, profiles=profiles, draws_cohorts=True)


class IdleEngine:
    """Trains nobody, for the many rounds that a test of who takes part needs."""

    uses_gpu = False

    def initial_weights(self):
        return ModelWeights({"w": np.zeros(25, np.float32)}, {})

    def run_clients(self, work, cohort, states=None):
        ids = [client.id for client in cohort if client.num_examples]
        results = ClientResults(ids, [client.id for client in cohort if not client.num_examples])
        results.total_weight, results.delta = len(ids), [np.zeros(25, np.float32)]
        results.each_delta = dict.fromkeys(ids, results.delta)
        results.each_others = dict.fromkeys(ids, ({}, {}))
        return results


def idle_process(seed=0, **flags):
    return with_profiles(federated_process(IdleEngine(), method_of_keywords(flags), seed, None))


def sized_clients(sizes):
    return [
        fedtrain.ArrayClient(str(number), np.zeros((size, 1)), np.zeros(size))
        for number, size in enumerate(sizes)
    ]


def play(process, clients, rounds):
    """Returns the last state, and each metric as a list over the rounds."""
    state, rows = process.initialize(), []
    for _ in range(rounds):
        state, metrics = process.next(state, clients)
        rows.append(metrics)
    return state, {name: [row.get(name) for row in rows] for row in rows for name in row}
