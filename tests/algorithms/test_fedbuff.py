"""Asynchronous rounds, against a simulation that keeps old weights and trains on arrival."""

import contextlib

import numpy as np
import pytest

import fedtrain
from fedtrain.core.errors import UsageError
from fedtrain.core.nest import arrays_in
from tests.algorithms import problem
from tests.algorithms.clocks import (
    HOUR,
    idle_process,
    play,
    sized_clients,
    with_profiles,
    write_profiles,
)
from tests.algorithms.problem import bits, flat, local_sgd, tensors, vector
from tests.backends.rounds import compiled

RATE = 0.1
# Turns of 23.5, 5, 9, 15.75 and 15.5 seconds. The second and third end together at 45.
SECS_PER_EXAMPLE = [0.5, 0.25, 1, 0.25, 0.5]


class LongestIdle(fedtrain.Sampler):
    def sample(self, queue, draw):
        """`queue` has the ids of those that have worked, the latest last."""
        queue, ids = queue or [], [client.id for client in draw.clients]
        chosen = sorted(ids, key=lambda i: queue.index(i) if i in queue else -1)[: draw.size]
        return [i for i in queue if i not in chosen] + chosen, [*map(ids.index, chosen)]


def simulate(w, clients, secs, num_at_work, buffer_size, step):
    """Yields the weights, the time, and the buffer's ids and staleness, at each server's step."""
    models, time, at_work, buffer, queue = [w], 0.0, {}, [], list(range(len(clients)))
    while True:
        if all(due > time for due, _ in at_work.values()):
            for i in [i for i in queue if i not in at_work][: num_at_work - len(at_work)]:
                at_work[i] = time + secs[i], len(models) - 1
                queue.append(queue.pop(queue.index(i)))
        i = min(at_work, key=lambda i: (at_work[i][0], clients[i].id))
        time, version = at_work.pop(i)
        buffer.append((clients[i], models[version], len(models) - 1 - version))
        if len(buffer) == buffer_size:
            usable = [turn for turn in buffer if turn[0].id not in ("empty", "nan")]
            models.append(step(models[-1], usable) if usable else models[-1])
            yield models[-1], time, [turn[0].id for turn in buffer], [turn[2] for turn in usable]
            buffer = []


def scaled_deltas(turns):
    return [local_sgd(old, client, RATE)[0] / np.sqrt(1 + age) for client, old, age in turns]


def mean_step(w, turns):
    return w + np.mean(scaled_deltas(turns), axis=0)


def median_step(w, turns):
    return w + np.median(scaled_deltas(turns), axis=0)


class AdamStep:
    first = second = count = 0

    def __call__(self, w, turns):
        delta = np.mean(scaled_deltas(turns), axis=0)
        self.count += 1
        self.first = 0.9 * self.first + 0.1 * delta
        self.second = 0.99 * self.second + 0.01 * delta**2
        rate = 0.01 * np.sqrt(1 - 0.99**self.count) / (1 - 0.9**self.count)
        return w + rate * self.first / (np.sqrt(self.second) + 1e-3)


def flars_step(w, turns):
    """Staleness scales the gradients, and not their norms."""
    gradients, norms = [], []
    for client, old, age in turns:
        sizes, _, each = zip(*local_sgd(old, client, RATE)[1], strict=True)
        gradients.append(np.average(each, 0, sizes) / np.sqrt(1 + age))
        norms.append(np.average([[*map(np.linalg.norm, tensors(g))] for g in each], 0, sizes))
    parts = zip(tensors(w), tensors(np.mean(gradients, 0)), np.mean(norms, 0), strict=True)
    return w - flat(
        2 * g * min(0.01 * np.linalg.norm(tensor) / (norm + 0.01) if tensor.any() else 1, 0.07)
        for tensor, g, norm in parts
    )


ADAM = {"server_optimizer": "adam", "server_learning_rate": 0.01}
ADAM |= {"server_adam_beta_2": 0.99, "server_adam_epsilon": 1e-3}
FLARS = {"server_optimizer": "flars", "server_learning_rate": 2.0, "server_momentum": 0.0}
FLARS |= {"max_ratio": 0.07, "server_flars_epsilon": 0.01}


def assert_follows(process, clients, expected, rounds):
    state, ages = process.initialize(), set()
    for (w, time, ids, staleness), _ in zip(expected, range(rounds), strict=False):
        state, metrics = process.next(state, clients)
        assert (metrics["sampled_clients"], metrics["simulated_time"]) == (ids, time)
        assert metrics.get("staleness") == (np.mean(staleness) if staleness else None)
        assert metrics["num_finished"] == len(staleness)
        assert metrics["num_empty"] == ids.count("empty")
        assert metrics["num_non_finite"] == ids.count("nan")
        assert metrics["bytes_up"] >= len(staleness) * 4 * problem.NUM_PARAMETERS
        np.testing.assert_allclose(vector(state), w, atol=1e-5)
        ages.update(staleness)
    assert len(ages) > 1


@pytest.mark.parametrize(
    ("num_at_work", "buffer_size", "flags", "make_step"),
    [
        (5, 2, {}, lambda: mean_step),
        (3, 1, {}, lambda: mean_step),
        (2, 7, {}, lambda: mean_step),  # A client has several turns in one round.
        (4, 3, ADAM, AdamStep),
        (4, 3, FLARS, lambda: flars_step),
        (4, 3, {"aggregator": "median"}, lambda: median_step),
    ],
    ids=["all_at_work", "no_buffer", "large_buffer", "adam", "flars", "median"],
)
def test_it_follows_the_simulation(
    make_process, tmp_path, num_at_work, buffer_size, flags, make_step
):
    clients = problem.uneven_clients()
    table = write_profiles(tmp_path, clients, secs_per_example=SECS_PER_EXAMPLE)
    flags = {"clients_per_round": num_at_work, "buffer_size": buffer_size, **flags}
    process = make_process(client_profiles=table, sampler=LongestIdle, num_clients=5, **flags)
    secs = np.multiply(SECS_PER_EXAMPLE, [client.num_examples for client in clients])
    start = vector(process.initialize())
    expected = simulate(start, clients, secs, num_at_work, buffer_size, make_step())
    assert_follows(with_profiles(process), clients, expected, 12 if buffer_size < 3 else 5)


def test_empty_and_nan_clients_fill_a_place_and_add_nothing(make_process, tmp_path):
    clients = [*problem.uneven_clients([47, 20]), problem.empty_client(), problem.nan_client()]
    both_ways = 8 * problem.NUM_PARAMETERS
    speeds = {
        "secs_per_example": [0.25, 0.5, 1, 0.25],
        "bytes_per_sec": ["", "", both_ways / 8, ""],
    }
    table = write_profiles(tmp_path, clients, **speeds)
    process = make_process(client_profiles=table, clients_per_round=4, buffer_size=3, num_clients=4)
    expected = simulate(vector(process.initialize()), clients, [11.75, 10, 8, 7.5], 4, 3, mean_step)
    assert_follows(with_profiles(process), clients, expected, 8)


def test_when_all_report_at_once_it_is_fedavg_with_uniform_weights(make_process, tmp_path):
    clients = problem.uneven_clients([64, 32, 16, 8, 32, 16])
    secs = [8 / client.num_examples for client in clients]
    table = write_profiles(tmp_path, clients, secs_per_example=secs)
    flags = {"clients_per_round": 4, "num_clients": 6, "server_optimizer": "adam"}
    buffered = with_profiles(make_process(client_profiles=table, buffer_size=4, **flags))
    state, metrics = play(buffered, clients, 4)
    expected, rows = play(
        with_profiles(make_process(client_weighting="uniform", **flags)), clients, 4
    )
    np.testing.assert_allclose(vector(state), vector(expected), atol=1e-6)
    assert (metrics["staleness"], metrics["simulated_time"]) == ([0] * 4, [8, 16, 24, 32])
    assert metrics["loss"] == pytest.approx(rows["loss"], 1e-5)
    for name in ("sampled_clients", "bytes_down", "bytes_up", "num_examples"):
        assert metrics[name] == rows[name]


def with_batch_norm():
    import keras

    norm = keras.layers.BatchNormalization(momentum=0.5)
    return compiled(keras.Sequential([keras.Input((64,)), norm, keras.layers.Dense(10)]))


def test_moving_statistics_become_the_mean_of_those_that_were_reported(backend, tmp_path):
    clients = problem.uneven_clients([20, 20, 20])
    down = 4 * (4 * 64 + 650)  # The statistics come back too, so as much goes up.
    table = write_profiles(
        tmp_path, clients, secs_per_example=[0.1, 0.25, 0.5], bytes_per_sec=[2 * down] * 3
    )
    flags = {"client_profiles": table, "clients_per_round": 3, "buffer_size": 2}

    def step(_, turns):  # The layer comes first, so its statistics are those of the data.
        return np.mean([(old + flat([c.x.mean(0), c.x.var(0)])) / 2 for c, old, _ in turns], axis=0)

    process = fedtrain.create_process(with_batch_norm, backend=backend.name, workers=1, **flags)
    with contextlib.closing(process):
        state = process.initialize()
        expected = simulate(
            flat(state.model.non_trainable.values()), clients, [3, 6, 11], 3, 2, step
        )
        for (statistics, time, _, _), _ in zip(expected, range(6), strict=False):
            state, metrics = process.next(state, clients)
            assert metrics["simulated_time"] == time
            np.testing.assert_allclose(
                flat(state.model.non_trainable.values()), statistics, 0, 1e-5
            )


def test_the_loss_is_of_those_that_began_and_next_leaves_its_argument_alone(make_process, tmp_path):
    clients = problem.uneven_clients([20, 9])
    table = write_profiles(tmp_path, clients, secs_per_example=[1, 1])
    flags = {"clients_per_round": 2, "buffer_size": 1, "num_clients": 2}
    process = with_profiles(make_process(client_profiles=table, **flags))
    state, _ = play(process, clients, 2)
    before = bits(state)
    after, metrics = process.next(state, clients)
    losses = [
        problem.loss_and_gradient(vector(at), client.x, client.y)[0]
        for at, client in zip((process.initialize(), state), clients, strict=True)
    ]
    assert (metrics["sampled_clients"], metrics["staleness"]) == (["0"], 2)
    assert [*metrics["client_losses"], metrics["loss"]] == pytest.approx(losses, 1e-5)
    assert bits(state) == before
    assert bits(process.next(state, clients)[0]) == bits(after)
    assert len([array for array in arrays_in(after.algorithm_state) if array.ndim]) == 4


def buffered(folder, sizes, rounds, columns=None, **flags):
    clients = sized_clients(sizes)
    table = write_profiles(folder, clients, secs_per_example=[1] * len(sizes), **(columns or {}))
    flags = {"clients_per_round": len(sizes), **flags}
    return play(idle_process(client_profiles=table, **flags), clients, rounds)[1]


def test_nobody_begins_until_all_reports_of_a_moment_are_in(tmp_path):
    metrics = buffered(tmp_path, [5] * 4, 4, buffer_size=2)
    assert [*map("".join, metrics["sampled_clients"])] == ["01", "23", "01", "23"]
    assert (metrics["simulated_time"], metrics["staleness"]) == ([5, 5, 10, 10], [0, 1, 0, 1])
    assert metrics["bytes_down"] == [400, 0, 400, 0]


def test_a_dropout_takes_its_turn_and_no_place_in_the_buffer(tmp_path):
    metrics = buffered(tmp_path, [7], 100, buffer_size=3, client_dropout_rate=0.25)
    assert set(metrics["num_finished"]) == {3}
    turns = np.add(metrics["num_dropped"], 3)
    assert metrics["simulated_time"] == (7 * turns.cumsum()).tolist()
    assert (metrics["bytes_down"], set(metrics["bytes_up"])) == ((100 * turns).tolist(), {300})
    assert sum(metrics["num_dropped"]) / turns.sum() == pytest.approx(0.25, abs=0.06)


def test_a_client_begins_when_its_hours_do_and_finishes_after_them(tmp_path):
    hours = {"available_from": [1, 2], "available_until": [5, 2.5]}
    metrics = buffered(tmp_path, [3 * HOUR, HOUR], 5, hours, buffer_size=1)
    assert [*map("".join, metrics["sampled_clients"])] == [*"10010"]
    assert [time / HOUR for time in metrics["simulated_time"]] == [3, 4, 7, 27, 28]


def test_a_turn_that_takes_no_time_is_not_repeated_until_the_clock_moves(tmp_path):
    metrics = buffered(tmp_path, [0, 10, 15], 6, buffer_size=1)
    assert [*map("".join, metrics["sampled_clients"])] == [*"010201"]
    assert metrics["simulated_time"] == [0, 10, 10, 15, 15, 20]


def test_the_server_steps_early_if_all_are_resting(tmp_path):
    flags = {"sampler": "min_separation", "min_separation_rounds": 1, "clients_per_round": 1}
    metrics = buffered(tmp_path, [1, 2], 2, buffer_size=3, **flags)
    assert (metrics["num_finished"], metrics["simulated_time"]) == ([2, 2], [3, 6])


def test_two_clients_with_one_id_are_refused():
    process = idle_process(client_profiles="lognormal", clients_per_round=2, buffer_size=1)
    with pytest.raises(UsageError, match="2 clients with the id '0'"):
        play(process, sized_clients([1]) + sized_clients([2]), 1)
