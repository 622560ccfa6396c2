"""Each client's loss, update norm and outcome, and the round's update norm, against NumPy."""

import dataclasses
import functools

import numpy as np
import pytest

import fedtrain
from fedtrain.algorithms.norms import checked_norm
from tests.algorithms import problem
from tests.algorithms.problem import by_examples, local_sgd, vector
from tests.backends import rounds
from tests.backends.test_round import numpy_client, two_layers
from tests.support import BACKEND


class Unmarked(fedtrain.FedAvg):
    def client_update(self, client, state, client_state):
        return fedtrain.ClientUpdate(client.train().delta)


class Idle(fedtrain.FedAvg):
    @fedtrain.traceable
    def client_update(self, client, state, client_state):
        return fedtrain.ClientUpdate([weight * 0 + 2 for weight in state])

    def initialize(self, weights):
        return weights


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"own_algorithm": Unmarked},
        pytest.param({"aggregator": "median"}, marks=pytest.mark.slow),
        pytest.param({"aggregator": "clipping", "clipping_norm": 0.01}, marks=pytest.mark.slow),
        pytest.param({"dp_noise_multiplier": 1.0}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_client_has_its_loss_its_norm_before_any_stage_and_its_reason(make_process, flags):
    good, process = problem.uneven_clients(), make_process(**flags)
    start = process.initialize()
    state, metrics = process.next(start, [problem.nan_client(), *good, problem.empty_client()])

    deltas, steps = zip(*(local_sgd(vector(start), client, 0.1) for client in good), strict=True)
    losses = [np.average([s[1] for s in own], weights=[s[0] for s in own]) for own in steps]
    norms = np.linalg.norm(deltas, axis=1)
    assert metrics["client_reasons"] == ["non_finite", *[None] * 5, "empty"]
    for name, expected in (("client_losses", losses), ("client_update_norms", norms)):
        assert [*map(type, metrics[name])] == [type(None), *[float] * 5, type(None)]
        np.testing.assert_allclose(metrics[name][1:-1], expected, rtol=1e-5)
    # At a server rate of 1, the model moves by the round's update.
    moved = np.linalg.norm(vector(state) - vector(start))
    assert metrics["update_norm"] == pytest.approx(moved, rel=1e-4)


def test_the_rounds_norm_is_taken_before_the_servers_optimizer(make_process):
    clients, process = problem.uneven_clients(), make_process(server_optimizer="adam")
    start = process.initialize()
    mean = by_examples([local_sgd(vector(start), one, 0.1)[0] for one in clients], clients)
    norm = process.next(start, clients)[1]["update_norm"]
    assert norm == pytest.approx(np.linalg.norm(mean), rel=1e-5)


def test_a_client_that_drops_out_says_so_and_an_idle_round_has_no_norm(make_process):
    process = make_process(client_dropout_rate=0.5)
    _, metrics = process.next(process.initialize(), problem.uneven_clients())
    finished = metrics["finished_clients"]
    assert 0 < len(finished) < 5
    assert metrics["client_reasons"] == [None if c in finished else "dropped" for c in "01234"]
    assert [loss is not None for loss in metrics["client_losses"]] == [
        c in finished for c in "01234"
    ]
    assert "update_norm" not in process.next(process.initialize(), [problem.empty_client()])[1]


def test_a_client_that_does_not_train_has_a_norm_and_no_loss(make_process):
    process = make_process(Idle)
    _, metrics = process.next(process.initialize(), problem.uneven_clients()[:1])
    assert metrics["client_losses"] == [None]
    assert metrics["client_update_norms"] == pytest.approx([2 * problem.NUM_PARAMETERS**0.5])


# With 130 inputs, TensorFlow trains a block of small clients without a kernel for each.
@pytest.mark.slow
@pytest.mark.parametrize("inputs", [6, 130])
def test_clients_that_share_a_block_keep_their_own_losses(backend, inputs):
    clients = rounds.make_clients([3, 5, 4, 6] * 30, (inputs,))
    clients[9] = dataclasses.replace(clients[9], x=np.full_like(clients[9].x, np.nan))
    with rounds.open_engine(functools.partial(two_layers, inputs), batch_size=4) as engine:
        start = list(engine.initial_weights().trainable.values())
        result = rounds.first_round(engine, clients)
    del clients[9]

    losses, norms = {}, {}
    for client in clients:
        trained, loss_sum, _ = numpy_client(start, client, 4, 1)
        losses[client.id] = loss_sum / client.num_examples
        norms[client.id] = np.linalg.norm(problem.flat(trained) - problem.flat(start))
    assert result.losses == pytest.approx(losses, rel=1e-4)
    # TensorFlow's faster path sums them inside its graph.
    assert result.update_norms == pytest.approx(norms if BACKEND == "jax" else {}, rel=1e-4)


CHECKS = [(3.0, 2.5, True), (3e38, None, True), (np.inf, None, False), (np.nan, None, False)]


@pytest.mark.parametrize(("entry", "norm", "is_finite"), CHECKS)
def test_a_norm_that_overflows_does_not_make_an_update_infinite(entry, norm, is_finite):
    found = checked_norm([np.float32([entry, 0]), np.float32([[4]])], 2)
    assert found[1] is is_finite
    assert norm in (None, found[0])


@pytest.mark.parametrize(("entry", "norm", "is_finite"), CHECKS)
def test_nor_does_it_under_a_trace(jax, entry, norm, is_finite):
    found = jax.jit(checked_norm)([np.float32([entry, 0]), np.float32([[4]])], 2)
    assert bool(found[1]) is is_finite
    assert norm in (None, float(found[0]))
