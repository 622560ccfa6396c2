"""On JAX a block of clients is one program. It must train each as Keras would train it alone."""

import collections
import dataclasses
import functools
import importlib.util
import logging

import numpy as np
import pytest

import fedtrain
from fedtrain.data.clients import BatchedClient, take_rows
from fedtrain.models.building import build_model
from tests.algorithms import problem
from tests.backends.rounds import (
    RATE,
    batches_of,
    first_round,
    make_clients,
    mean_delta,
    open_engine,
)
from tests.support import documented_rng, run_cli, run_python

pytestmark = pytest.mark.usefixtures("jax")

SIZES = [1, 3, 4, 6, 11, 17]  # In batches of 4.


def batch_norm_after_convolutions(keras):
    layers = keras.layers
    return [
        keras.Input((7, 6, 2)),
        layers.Conv2D(3, (3, 2), strides=2, padding="same", use_bias=False),
        layers.BatchNormalization(momentum=0.6),
        layers.ReLU(),
        layers.Conv2D(2, 2, dilation_rate=2),
        layers.MaxPooling2D((2, 1)),
        layers.Flatten(),
        layers.Dense(3),
    ]


def masked_tokens(keras):
    layers = keras.layers
    embedding = layers.Embedding(3, 4, mask_zero=True)
    recurrent = layers.LSTM(4, return_sequences=True)
    return [
        keras.Input((5,), dtype="int32"),
        embedding,
        layers.BatchNormalization(),
        recurrent,
        layers.Dense(3),
    ]


def causal_convolution(keras):
    convolution = keras.layers.Conv1D(3, 2, padding="causal", dilation_rate=2)
    return [keras.Input((5, 2)), convolution, keras.layers.GlobalAveragePooling1D()]


def own_layer_that_mixes_rows(keras):
    class Centred(keras.layers.Layer):
        def call(self, x):
            self.add_loss(0.1 * keras.ops.mean(x**2))
            return x - keras.ops.mean(x, axis=0)

    return [keras.Input((6,)), keras.layers.Dense(4), Centred(), keras.layers.Dense(3)]


def count_block_programs(engine):
    return sum(
        "jit_block" in each.as_text()[:40] for each in engine._trainer._programs._compiled.values()
    )


def model_of(keras, layers):
    def model_fn():
        model = keras.Sequential(layers(keras))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        top_two = keras.metrics.SparseTopKCategoricalAccuracy(2, name="top_two")
        model.compile(keras.optimizers.SGD(RATE), loss, metrics=["accuracy", top_two])
        return model

    return model_fn


@pytest.mark.parametrize(
    ("layers", "is_padded"),
    [
        (batch_norm_after_convolutions, True),
        (masked_tokens, True),
        (causal_convolution, True),
        (own_layer_that_mixes_rows, False),
    ],
)
def test_uneven_clients_with_short_batches_train_as_in_keras(keras, layers, is_padded):
    model_fn = model_of(keras, layers)
    model = build_model(model_fn, seed=0)
    clients = make_clients(SIZES, model.input_shape[1:])
    if layers is masked_tokens:
        tokens = [
            (np.abs(c.x) * 3 % 3).astype(np.int32) | np.eye(5, dtype=np.int32)[0] for c in clients
        ]
        tokens = [np.minimum(x, 2) for x in tokens]
        clients = [
            dataclasses.replace(c, x=x, y=x[:, ::-1]) for c, x in zip(clients, tokens, strict=True)
        ]
    with open_engine(model_fn, batch_size=4, clients_per_block=6) as engine:
        start, result = engine.initial_weights(), first_round(engine, clients)
        assert (count_block_programs(engine) == 1) == is_padded

    trained, sums = [], collections.Counter()
    for client in clients:
        start.assign_weights_to(model)
        for rows in batches_of(client, 4):
            logs = model.train_on_batch(*take_rows(client.load(), rows), return_dict=True)
            sums.update({name: value * len(rows) for name, value in logs.items()})
        trained.append([w.numpy() for w in model.trainable_weights + model.non_trainable_weights])
    found = [w + d for w, d in zip(start.trainable.values(), mean_delta(result), strict=True)]
    for place, weight in enumerate([*found, *result.non_trainable(start).values()]):
        expected = np.average([one[place] for one in trained], axis=0, weights=SIZES)
        np.testing.assert_allclose(weight, expected, atol=2e-5)
    means = {name: total / sum(SIZES) for name, total in sums.items()}
    assert result.metrics == pytest.approx({**means, "num_examples": sum(SIZES)}, rel=1e-4)


def with_dropout_and_batch_norm(keras):
    layers = keras.layers
    return [
        keras.Input((6,)),
        layers.Dense(8),
        layers.BatchNormalization(),
        layers.Dropout(0.4),
        layers.Dense(3),
    ]


def with_unseeded_noise(keras):
    class Noise(keras.layers.Layer):
        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x))

        def compute_output_shape(self, shape):  # Without this, Keras cannot build it on JAX.
            return shape

    return [keras.Input((6,)), Noise(), keras.layers.Dense(3)]


@pytest.mark.parametrize("layers", [with_dropout_and_batch_norm, with_unseeded_noise])
def test_a_client_draws_the_same_in_a_block_as_alone(keras, layers):
    clients = make_clients([5, 5, 9, 13])
    clients[1] = dataclasses.replace(clients[0], id="a twin")
    with open_engine(model_of(keras, layers), batch_size=4, clients_per_block=4) as engine:
        together = first_round(engine, clients)
        alone = [first_round(engine, [client]) for client in clients]
    assert np.abs(alone[0].delta[0] - alone[1].delta[0]).max() > 1e-2
    for place, total in enumerate(together.delta):
        np.testing.assert_allclose(total, sum(one.delta[place] for one in alone), atol=2e-5)
    for place, total in together.statistics.items():
        np.testing.assert_allclose(total, sum(one.statistics[place] for one in alone), atol=2e-5)


@pytest.mark.parametrize("layers", [with_dropout_and_batch_norm, own_layer_that_mixes_rows])
def test_batches_of_any_sizes_that_the_user_made_are_kept(keras, layers):
    def without_dropout(keras):
        return [layer for layer in layers(keras) if not isinstance(layer, keras.layers.Dropout)]

    model_fn, sizes = model_of(keras, without_dropout), (5, 5, 2, 7, 5, 2)
    (whole,) = make_clients([sum(sizes)])
    with open_engine(model_fn, batch_size=4) as engine:
        start = engine.initial_weights()
        result = first_round(
            engine, [BatchedClient(name, whole.x, whole.y, sizes) for name in "ab"]
        )
    model = build_model(model_fn, seed=0)
    for rows in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]):
        model.train_on_batch(whole.x[rows], whole.y[rows])
    for old, delta, new in zip(
        start.trainable.values(), mean_delta(result), model.trainable_weights, strict=True
    ):
        np.testing.assert_allclose(old + delta, new.numpy(), atol=2e-5)


def test_uneven_clients_compile_few_programs(keras):
    with open_engine(model_of(keras, with_dropout_and_batch_norm), batch_size=4) as engine:
        for sizes in (range(1, 41), range(41, 801, 19)):
            assert len(first_round(engine, make_clients(sizes)).finished) == 40
        assert count_block_programs(engine) == 1


@pytest.fixture(scope="module")
def one_round(jax):
    def run(algorithm, **flags):
        process = fedtrain.create_process(
            problem.network, algorithm=algorithm, clients_per_block=4, **flags
        )
        try:
            return process.next(process.initialize(), problem.uneven_clients())[0]
        finally:
            process.close()

    return run


class Draws(fedtrain.FedAvg):
    def initialize(self, weights):
        return {"z": 2.0, "a": 3.0}

    def initial_client_state(self, weights):
        return {"second": np.zeros(3), "first": np.zeros(())}

    @fedtrain.traceable
    def client_update(self, client, state, own):
        rng, (two, _) = client.rng("mine"), state.values()
        first = rng.integers(1000) * two + client.round_num
        own = {"second": own["second"] + rng.normal(0, 2, 3), "first": first}
        return fedtrain.ClientUpdate(client.train().delta, state=own)


def test_a_traced_client_draws_numbers_of_its_own_and_states_keep_their_order(one_round):
    states = one_round(Draws).algorithm_state["clients"]
    assert list(states) == list("01234")
    for client_id, state in states.items():
        rng = documented_rng(0, 1, client_id, "mine")
        assert (type(state), list(state)) == (dict, ["second", "first"])
        assert state["first"] == 2 * rng.integers(1000) + 1
        np.testing.assert_allclose(state["second"], rng.normal(0, 2, 3), rtol=1e-6)


def logged(method):
    @functools.wraps(method)
    def wrapper(self, client, *states):
        self.seen.append(client.id)
        return method(self, client, *states)

    return wrapper


class Overriding(Draws):
    def client_update(self, client, state, own):
        self.seen.append(client.id)
        return super().client_update(client, state, own)


class Wrapping(fedtrain.FedAvg):
    client_update = logged(fedtrain.FedAvg.client_update)


@pytest.mark.parametrize("kind", [Overriding, Wrapping])
def test_the_mark_is_not_inherited_and_a_notice_says_so(one_round, kind, caplog):
    algorithm = kind()
    algorithm.seen = []
    with caplog.at_level(logging.INFO, "fedtrain"):
        one_round(algorithm)
    assert sorted(algorithm.seen) == list("01234")
    assert caplog.text.count(f"{kind.__name__}.client_update is not marked") == 1


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda client: (fedtrain.derive_rng(0, 1, client.id), None), r"client\.id.*client\.rng"),
        (
            lambda client: ([np.sign(d) for d in client.train().delta], None),
            r"(?s)needs the value.*test_traced_blocks.py:\d+.*remove the mark",
        ),
        (lambda client: (client.train().delta, 1), "initial_client_state"),
    ],
)
def test_code_that_cannot_be_traced_is_explained(one_round, update, message):
    class Mistaken(fedtrain.FedAvg):
        @fedtrain.traceable
        def client_update(self, client, state, client_state):
            delta, state = update(client)
            return fedtrain.ClientUpdate(delta, state=state)

    with pytest.raises(fedtrain.UsageError, match=message):
        one_round(Mistaken)


def test_the_machines_cores_change_no_bit():
    """XLA would split a sum this long among as many threads as it has cores."""
    program = """
        import hashlib, os, sys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import numpy as np, fedtrain
        from tests.algorithms.problem import network
        x = np.random.default_rng(0).random((40_000, 64), np.float32)
        process = fedtrain.create_process(network, backend="jax", batch_size=-1)
        state, _ = process.next(process.initialize(), [(x, np.arange(len(x)) % 10)])
        weights = b"".join(w.tobytes() for w in state.model.trainable.values())
        print(hashlib.sha256(weights).digest())
    """
    one, many = (run_python(program, cores) for cores in (1, 64))
    assert one.status == 0, one.stderr
    assert one.stdout == many.stdout


def test_what_is_tensorflows_is_refused_by_name(tmp_path):
    assert importlib.util.find_spec("tensorflow") is None, "run this with `make test-jax`"
    flags = f"--root_output_dir={tmp_path}", "--exp_name=run", "--model=linear", "--total_rounds=1"
    assert "TensorFlow Federated" in run_cli("train", *flags, "--engine=tff", status=2).stderr
    run_cli("train", *flags)
    assert (
        "SavedModel is TensorFlow's"
        in run_cli("export", tmp_path / "run", "--format=saved_model", status=2).stderr
    )
    assert not (tmp_path / "run" / "exports").exists()

    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "saved_model.pb").touch()
    with pytest.raises(
        fedtrain.UsageError, match=r"SavedModel, which only TensorFlow.*pip install"
    ):
        fedtrain.checkpoint_utils.load(tmp_path / "old", {})

    done = run_python("from fedtrain.cli.main import main; main()", "train", cwd=tmp_path)
    assert done.status == 2
    assert "pip install .\nOr add --backend=jax" in done.stderr
