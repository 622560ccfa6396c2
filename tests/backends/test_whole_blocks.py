"""TensorFlow's ways to train, clip and sum a block in one call, against Keras's train_on_batch."""

import dataclasses

import numpy as np
import pytest

from fedtrain.algorithms.aggregators.bounds import Clipping, Zeroing
from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.backends.blocks import blocks_by_examples
from fedtrain.models.building import build_model
from tests.backends.rounds import (
    RATE,
    batches_of,
    bits,
    compiled,
    first_round,
    make_clients,
    open_engine,
)

pytestmark = pytest.mark.tensorflow


def dense(keras, inputs):
    layers = [keras.Input((inputs,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(3)]
    return lambda: compiled(keras.models.clone_model(keras.Sequential(layers)))


def changes_by_keras(keras, model_fn, start, clients):
    model = build_model(model_fn, seed=0)
    model.compile(keras.optimizers.SGD(RATE), model.loss, jit_compile=False)
    for client in clients:
        start.assign_weights_to(model)
        for rows in batches_of(client, 4):
            model.train_on_batch(client.x[rows], client.y[rows])
        pairs = zip(model.get_weights(), start.trainable.values(), strict=True)
        yield [new.astype(np.float64) - old for new, old in pairs]


def clipping_to(bound):
    return {"aggregator": Chain((Clipping(bound),)), "aggregator_state": {"clipping": 0, "mean": 0}}


@pytest.fixture
def ways(backend, monkeypatch):
    """The names of the graphs that blocks were given to."""
    from fedtrain.backends.tensorflow import graphs

    def trace(self, function, *specs, **options):
        taken.add(function.__name__)
        start(self, function, *specs, **options)

    taken, start = set(), graphs.Function.__init__
    monkeypatch.setattr(graphs.Function, "__init__", trace)
    return taken


@pytest.mark.parametrize(
    ("inputs", "num_clients", "is_huge", "way"),
    [
        (6, 24, False, "_train_small_clients"),
        pytest.param(130, 40, False, "_train_on_one_kernel", marks=pytest.mark.slow),
        pytest.param(6, 4, False, "_train_block", marks=pytest.mark.slow),
        pytest.param(6, 24, True, "_train_one_client", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("clips", [pytest.param(False, marks=pytest.mark.slow), True])
def test_the_sum_is_that_of_keras(
    inputs, num_clients, is_huge, way, clips, keras, ways, monkeypatch
):
    if is_huge:
        monkeypatch.setattr("fedtrain.backends.tensorflow.block._HUGE_BYTES", 0)
    model_fn, clients = dense(keras, inputs), make_clients([7, 5] * (num_clients // 2), (inputs,))
    with open_engine(model_fn, batch_size=4) as engine:
        changes = [*changes_by_keras(keras, model_fn, engine.initial_weights(), clients)]
        norms = np.array([np.sqrt(sum((a**2).sum() for a in change)) for change in changes])
        bound = float(np.median(norms)) if clips else np.inf
        result = first_round(engine, clients, **(clipping_to(bound) if clips else {}))
    assert way in ways
    shares = [c.num_examples * min(1, bound / n) for c, n in zip(clients, norms, strict=True)]
    for place, found in enumerate(result.delta):
        expected = sum(share * each[place] for share, each in zip(shares, changes, strict=True))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    if clips:
        assert result.counts == {"clipping/below": 0, "clipping/clipped": num_clients / 2}
        assert [result.update_norms[c.id] for c in clients] == pytest.approx(norms, rel=1e-5)


@pytest.mark.slow
def test_updates_with_a_large_entry_are_zeroed_and_the_others_clipped(keras, ways):
    model_fn, clients = dense(keras, 130), make_clients([7, 5] * 20, (130,))
    with open_engine(model_fn, batch_size=4) as engine:
        changes = [*changes_by_keras(keras, model_fn, engine.initial_weights(), clients)]
        flat = np.array([np.concatenate([a.ravel() for a in change]) for change in changes])
        entries, norms = abs(flat).max(axis=1), np.linalg.norm(flat, axis=1)
        limit, estimate = np.quantile(entries, [0.75, 0.25]).tolist()
        bound = float(np.median(norms[entries <= limit]))
        result = first_round(
            engine,
            clients,
            aggregator=Chain((Zeroing(limit), Clipping())),
            aggregator_state={"zeroing": estimate, "clipping": bound, "mean": None},
        )
    assert ways - {"_train_block"} == {"_train_small_clients"}
    shares = np.array([7, 5] * 20) * (entries <= limit) * np.minimum(1, bound / norms)
    found = np.concatenate([array.ravel() for array in result.delta])
    np.testing.assert_allclose(found, shares @ flat, atol=1e-5)
    zeroing = {"zeroing/below": 10, "zeroing/zeroed": 10}
    assert result.counts == {**zeroing, "clipping/below": 25, "clipping/clipped": 15}


def test_clipping_before_zeroing_is_left_to_the_host():
    states = {"zeroing": 1.0, "clipping": 2.0, "mean": None}
    assert Chain((Zeroing(), Clipping())).bounds(states) == (3, 2)
    assert Chain((Clipping(), Zeroing())).bounds(states) is None


@pytest.mark.slow
def test_a_huge_update_is_clipped_and_one_with_nan_left_out(keras, ways):
    def model_fn():
        return compiled(keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)]))

    clients = make_clients([4] * 24)
    clients[3].x[0, 0] = np.nan
    clients[9] = dataclasses.replace(clients[9], x=clients[9].x * np.float32(1e25))
    with open_engine(model_fn, batch_size=4) as engine:
        together = first_round(engine, clients, **clipping_to(0.01))
        alone = [first_round(engine, [client], **clipping_to(0.01)) for client in clients]
    with open_engine(model_fn, workers=1, batch_size=4) as engine:
        assert bits(first_round(engine, clients, **clipping_to(0.01))) == bits(together)
    assert "_train_small_clients" in ways
    assert together.non_finite == [clients[3].id]
    assert together.update_norms[clients[9].id] > 1e20  # Its square is beyond float32.
    assert np.sqrt(sum((a**2).sum() for a in alone[9].delta)) == pytest.approx(4 * 0.01, rel=1e-5)
    for place, found in enumerate(together.delta):
        np.testing.assert_allclose(found, sum(a.delta[place] for a in alone if a.delta), atol=1e-6)


def test_the_norm_of_a_kernels_change_holds_where_examples_are_alike(tensorflow):
    from fedtrain.backends.tensorflow.kernels.first_dense import _squares_of_product

    rng = np.random.default_rng(0)
    inputs = rng.normal(3000, 1, (8, 130)).astype(np.float32)
    changes = np.tile(np.float32([[1], [-1]]), (4, 5))
    expected = np.square(inputs.T.astype(np.float64) @ changes).sum()
    assert float(_squares_of_product(inputs, changes)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("num_clients", "products", "sizes"),
    [(40, 50_000, [10] * 4), (36, 10**6, [3] * 12), (36, np.inf, [3] * 12), (12, 10, [1] * 12)],
)
def test_dozens_of_clients_with_little_to_do_make_four_blocks(num_clients, products, sizes):
    assert [*map(len, blocks_by_examples(make_clients([37] * num_clients), products))] == sizes
