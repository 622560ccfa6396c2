"""Dropout, failing rounds, wrong updates and weights that are not trained."""

import pickle

import numpy as np
import pytest

import fedtrain
from fedtrain.optimizers.rules import SGD
from tests.algorithms import problem
from tests.algorithms.problem import bits, train
from tests.support import read_results


class Sending(fedtrain.FedAvg):
    """Each client sends what a function makes of its id and its true update."""

    def __init__(self, make):
        self.make = make

    def client_update(self, client, state, client_state):
        return self.make(client.id, client.train().delta)


def spoiled(delta, value):
    return [np.full_like(delta[0], value), *delta[1:]]


def test_dropout_is_seeded_and_equals_a_smaller_cohort(make_process):
    clients = problem.uneven_clients([3] * 200)
    state, metrics = train(make_process(client_dropout_rate=0.3), clients, 1)
    finished = metrics["finished_clients"]
    assert 40 < metrics["num_dropped"] == 200 - len(finished) < 80
    assert metrics["sampled_clients"] == [client.id for client in clients]
    control, _ = train(make_process(), [c for c in clients if c.id in finished], 1)
    assert bits(state.model) == bits(control.model)

    def finishers(cohort, rounds=1, seed=0):
        process = make_process(client_dropout_rate=0.3, seed=seed)
        return set(train(process, cohort, rounds)[1]["finished_clients"])

    first = finishers(clients[:30])
    assert first == {name for name in finished if int(name) < 30}
    assert finishers(clients[:30], rounds=2) != first != finishers(clients[:30], seed=1)


@pytest.mark.parametrize("flags", [{}, {"dp_noise_multiplier": 0.0}, {"aggregator": "krum"}])
def test_an_empty_cohort_changes_nothing(make_process, flags):
    process = make_process(**flags)
    state, metrics = train(process, [], 12)
    assert bits(state.model) == bits(process.initialize().model)
    assert (state.round_num, state.non_finite_rounds, metrics["num_finished"]) == (12, 0, 0)


def test_only_non_finite_rounds_in_a_row_stop_the_run(make_process, tmp_path):
    good, bad, nobody = problem.uneven_clients(), [problem.nan_client()], [problem.empty_client()]
    cohorts = [None, bad, bad, good, bad, nobody, bad, bad, good]
    process = make_process(max_non_finite_rounds=3)
    with pytest.raises(
        fedtrain.FedtrainError, match=r"(?s)round 7.*3 such.*--client_learning_rate"
    ):
        fedtrain.run(process, cohorts.__getitem__, 8, tmp_path, rounds_per_checkpoint=1)

    saved = fedtrain.run(process, cohorts.__getitem__, 6, tmp_path)
    assert saved.non_finite_rounds == 2
    assert bits(saved.model) == bits(train(process, good, 1)[0].model)
    assert [row["train/num_non_finite"] for row in read_results(tmp_path)[1:]] == list("110101")


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ({"server_learning_rate": 1e30}, 1e30),  # The weights overflow.
        ({"server_optimizer": "adagrad"}, 1e30),  # Only the optimizer's state does.
        ({"client_weighting": "uniform"}, 3e38),  # The sum does.
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_server_update_that_overflows_is_rejected(make_process, flags, value):
    loud = Sending(lambda _, delta: fedtrain.ClientUpdate(spoiled(delta, value)))
    process = make_process(loud, **flags)
    start = process.initialize()
    state, metrics = process.next(start, problem.uneven_clients())
    assert bits((state.model, state.optimizer_state)) == bits((start.model, start.optimizer_state))
    assert (metrics["update_non_finite"], state.non_finite_rounds) == (1, 1)


@pytest.mark.parametrize(
    ("aggregator", "spoil"),
    [
        ("mean", lambda delta: fedtrain.ClientUpdate(spoiled(delta, np.nan))),
        ("median", lambda delta: fedtrain.ClientUpdate(spoiled(delta, np.nan))),
        ("zeroing", lambda delta: fedtrain.ClientUpdate(spoiled(delta, np.inf))),
        ("mean", lambda delta: fedtrain.ClientUpdate(delta, state={"loss": np.nan})),
    ],
)
def test_nan_that_an_algorithm_makes_is_left_out(make_process, aggregator, spoil):
    algorithm = Sending(lambda name, d: (spoil if name == "2" else fedtrain.ClientUpdate)(d))
    state, metrics = train(
        make_process(algorithm, aggregator=aggregator), problem.uneven_clients(), 1
    )
    assert metrics["finished_clients"] == ["0", "1", "3", "4"]
    assert (metrics["num_non_finite"], metrics["update_non_finite"]) == (1, 0)
    assert not state.algorithm_state["clients"]


@pytest.mark.parametrize(
    ("flags", "make", "message"),
    [
        ({}, lambda delta: delta, "returned a list. Return fedtrain.ClientUpdate"),
        ({}, lambda delta: fedtrain.ClientUpdate(delta[::-1]), r"shapes \[\(10,\)"),
        ({}, lambda delta: fedtrain.ClientUpdate(delta, {"steps": 3}), "list of NumPy arrays"),
        (
            {"dp_noise_multiplier": 1.0},
            lambda delta: fedtrain.ClientUpdate(delta, {"copy": delta}),
            "would bypass the privacy aggregator",
        ),
    ],
)
def test_a_wrong_client_update_is_explained(make_process, flags, make, message):
    process = make_process(Sending(lambda _, delta: make(delta)), **flags)
    with pytest.raises(fedtrain.UsageError, match=message):
        train(process, problem.uneven_clients(), 1)


def test_clients_must_be_told_apart_where_it_matters(make_process):
    clients = problem.population()[:2]
    pairs = [(client.x, client.y) for client in clients]
    assert train(make_process(), pairs, 1)[1]["num_examples"] == 280
    with pytest.raises(fedtrain.UsageError, match="must know who is who"):
        train(make_process(algorithm="scaffold"), pairs, 1)
    with pytest.raises(fedtrain.UsageError, match="2 clients with the id '0'"):
        train(make_process(), [*clients, clients[0]], 1)


def test_plain_fedavg_takes_the_fast_paths_and_other_work_can_travel(make_process, monkeypatch):
    assert make_process().method.client_optimizer == SGD()
    engine, sent = make_process().engine, []
    run_clients = engine.run_clients

    def through_pickle(work, cohort, states):
        sent.append(work)
        return run_clients(*pickle.loads(pickle.dumps((work, cohort, states))))

    clients, flags = problem.uneven_clients(), {"algorithm": "scaffold", "aggregator": "robust"}
    direct, _ = train(make_process(**flags), clients, 2)
    monkeypatch.setattr(engine, "run_clients", through_pickle)
    assert bits(train(make_process(**flags), clients, 2)[0]) == bits(direct)
    train(make_process(server_optimizer="adam", client_dropout_rate=0.1), clients, 1)
    assert [work.is_plain_mean for work in sent] == [False, False, True]


def test_the_faster_path_of_a_plain_mean_equals_the_general_one(make_process):
    general = make_process(Sending(lambda _, delta: fedtrain.ClientUpdate(delta)))
    clients = [*problem.uneven_clients([3, 20, 9, 25] * 10), problem.nan_client()]
    (fast, metrics), (slow, expected) = (
        train(make_process(), clients, 2),
        train(general, clients, 2),
    )
    np.testing.assert_allclose(problem.vector(fast), problem.vector(slow), atol=1e-6)
    for name in ("loss", "update_norm", "client_losses", "client_update_norms"):
        found, wanted = (np.array(each.pop(name), float) for each in (metrics, expected))
        if name == "client_update_norms":  # The faster path leaves some blank.
            found = np.where(np.isnan(found), wanted, found)
        np.testing.assert_allclose(found, wanted, rtol=1e-6 if name == "loss" else 1e-5)
    assert metrics == expected


def normalised_network():
    import keras

    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(8, trainable=False),
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Dense(10, "softmax"),
        ]
    )
    model.compile(loss="sparse_categorical_crossentropy")
    return model


def test_moving_statistics_bypass_the_server_optimizer_and_frozen_weights_stay(backend):
    process = fedtrain.create_process(normalised_network, server_optimizer="adam", batch_size=-1)
    clients = [(client.x, client.y) for client in problem.uneven_clients()]
    start = process.initialize().model.non_trainable
    state, metrics = train(process, clients, 1)
    process.close()

    kernel, bias, moving_mean, _ = state.model.non_trainable.values()
    assert bits([kernel, bias]) == bits(list(start.values())[:2])
    pooled = np.concatenate([x for x, _ in clients])
    np.testing.assert_allclose(moving_mean, (pooled @ kernel + bias).mean(axis=0) / 2, atol=1e-6)
    assert metrics["bytes_up"] == 5 * 4 * (16 + 90 + 16)


def test_privacy_refuses_moving_statistics(backend):
    process = fedtrain.create_process(normalised_network, dp_noise_multiplier=1, num_clients=10)
    with pytest.raises(fedtrain.UsageError, match="batch_normalization would leave clients"):
        process.initialize()
