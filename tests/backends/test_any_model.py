"""Each kind of Keras model trains on the engine as it does with Keras's own train_on_batch."""

import dataclasses

import numpy as np
import pytest

from fedtrain.algorithms.work import ClientWork
from fedtrain.core.errors import UsageError
from fedtrain.models.building import build_model
from fedtrain.models.keras_optimizer import KerasOptimizer, from_object, name_weights
from tests.backends.rounds import (
    RATE,
    assert_trains_as_keras_does,
    compiled,
    first_round,
    make_clients,
    mean_delta,
    open_engine,
)
from tests.support import BACKEND

WIDE = 130  # Enough inputs for the first layer's faster steps, which some of these must not take.


def stack(keras, *layers):
    return keras.Sequential([keras.Input((WIDE,)), *layers, keras.layers.Dense(3)])


def subclassed_with_add_loss(keras):
    class Penalised(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = keras.layers.Dense(4), keras.layers.Dense(3)

        def call(self, x):
            hidden = self.hidden(x)
            self.add_loss(0.1 * keras.ops.mean(hidden**2))
            return self.head(hidden)

    model = Penalised()
    model(np.zeros((1, WIDE), np.float32))
    return model


def dict_inputs(keras):
    inputs = {name: keras.Input((WIDE,), name=name) for name in ("plain", "squared")}
    joined = keras.layers.Concatenate()(list(inputs.values()))
    return keras.Model(inputs, keras.layers.Dense(3)(joined))


def regularised(keras):
    options = {"kernel_regularizer": "l2", "activity_regularizer": "l2"}
    return stack(keras, keras.layers.Dense(4, kernel_constraint="unit_norm", **options))


def tied(keras):
    shared = keras.layers.Dense(WIDE, activation="tanh")
    inputs = keras.Input((WIDE,))
    return keras.Model(inputs, keras.layers.Dense(3)(shared(shared(inputs))))


def frozen_and_batch_norm(keras):
    return stack(keras, keras.layers.Dense(4, trainable=False), keras.layers.BatchNormalization())


def rescaled_with_shortcut(keras):
    inputs = keras.Input((WIDE,))
    scaled = keras.layers.Rescaling(0.5, 0.1)(inputs)
    hidden = keras.layers.Dense(4, use_bias=False, activity_regularizer="l2")(scaled)
    return keras.Model(inputs, keras.layers.Dense(3)(keras.layers.Concatenate()([hidden, scaled])))


def kernel_read_by_an_operation(keras):
    inputs, encoder = keras.Input((WIDE,)), keras.layers.Dense(4)
    decoded = keras.ops.einsum("bu,iu->bi", encoder(inputs), encoder.kernel)
    return keras.Model(inputs, keras.layers.Dense(3)(decoded))


def kernel_read_by_an_activation(keras):
    first = keras.layers.Dense(4)
    return stack(keras, first, keras.layers.Activation(lambda x: x * first.kernel[0]))


def rows_mixed_by_an_operation(keras):
    inputs = keras.Input((WIDE,))
    hidden = keras.layers.Dense(4)(inputs)
    return keras.Model(inputs, keras.layers.Dense(3)(hidden - keras.ops.mean(hidden, axis=0)))


def gru(keras):
    return stack(keras, keras.layers.Reshape((5, 26)), keras.layers.GRU(4))


def small_patches_and_many_channels(keras):
    layers = keras.layers
    first = layers.Conv2D(32, (2, 3), padding="same", activation="tanh")
    second = layers.Conv2D(40, 3, activation="relu")
    pooled = layers.MaxPooling2D(), layers.Flatten()
    return stack(keras, layers.Reshape((10, 13, 1)), first, second, *pooled)


def bfloat16(keras):
    return stack(keras, keras.layers.Dense(4, dtype="mixed_bfloat16"))


@pytest.mark.parametrize(
    "build",
    [
        subclassed_with_add_loss,
        dict_inputs,
        regularised,
        tied,
        frozen_and_batch_norm,
        rescaled_with_shortcut,
        kernel_read_by_an_operation,
        kernel_read_by_an_activation,
        rows_mixed_by_an_operation,
        gru,
        pytest.param(small_patches_and_many_channels, marks=pytest.mark.slow),
        pytest.param(bfloat16, marks=pytest.mark.slow),
    ],
)
def test_trains_as_keras_does(keras, build):
    def model_fn():
        return compiled(build(keras))

    (client,) = make_clients([15], (WIDE,))
    if build is dict_inputs:
        client = dataclasses.replace(client, x={"plain": client.x, "squared": client.x**2})
    with open_engine(model_fn, batch_size=4) as engine:
        optimizer, tolerance = keras.optimizers.SGD(RATE), 5e-3 if build is bfloat16 else 1e-5
        start, result = assert_trains_as_keras_does(engine, model_fn, optimizer, client, tolerance)
    if build is frozen_and_batch_norm:
        kernel = "dense/kernel"
        assert (
            result.non_trainable(start)[kernel].tobytes() == start.non_trainable[kernel].tobytes()
        )


@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"amsgrad": True}), ("RMSprop", {"momentum": 0.5})]
)
def test_a_keras_optimizer_steps_as_it_does_in_keras(keras, name, options):
    def model_fn():
        return compiled(stack(keras))

    kind = getattr(keras.optimizers, name)
    (client,) = make_clients([15], (WIDE,))
    with open_engine(model_fn, batch_size=4, optimizer=KerasOptimizer(kind, options)) as engine:
        for _ in range(2):  # The optimizer's state starts afresh each time.
            optimizer = kind(RATE, **options)
            assert_trains_as_keras_does(engine, model_fn, optimizer, client, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_an_optimizer_goes_by_the_names_of_weights(keras, name):
    def model_fn():
        return compiled(stack(keras, keras.layers.Dense(4, bias_initializer="ones", name="first")))

    def optimizer():
        options = {"exclude_layers": ["first"]} if name == "Muon" else {"loss_scale_factor": 8.0}
        made = getattr(keras.optimizers, name)(RATE, weight_decay=0.5, epsilon=0.01, **options)
        made.exclude_from_weight_decay(var_names=["bias"])
        return made

    rule, _ = from_object(optimizer())
    name_weights([rule], model_fn, seed=0)
    (client,) = make_clients([8], (WIDE,))
    with open_engine(model_fn, batch_size=4, optimizer=rule) as engine:
        assert_trains_as_keras_does(engine, model_fn, optimizer(), client, 1e-4)

    by_variable = optimizer()
    by_variable.exclude_from_weight_decay(var_list=model_fn().weights)
    with pytest.raises(UsageError, match="var_names="):
        from_object(by_variable)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e-8, 100.0])  # It underflows unscaled, or overflows scaled.
def test_float16_steps_as_float32_does(keras, factor):
    def delta(dtype):
        def model_fn():
            layer = keras.layers.Dense(3, kernel_initializer="zeros", dtype=dtype)
            model = keras.Sequential([keras.Input((6,)), layer])
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(loss=loss, loss_weights=factor)
            return model

        with open_engine(model_fn, batch_size=4) as engine:
            return mean_delta(first_round(engine, make_clients([3, 4])))[0]

    expected = delta("float32")
    np.testing.assert_allclose(delta("mixed_float16"), expected, atol=np.abs(expected).max() / 100)


@pytest.mark.parametrize(
    ("loss", "options", "metric", "pads"),
    [
        ("MeanSquaredError", {}, "MeanAbsoluteError", True),
        ("BinaryCrossentropy", {"reduction": "sum"}, "BinaryAccuracy", True),
        ("MeanSquaredError", {}, "RootMeanSquaredError", False),  # It ignores masks.
        ("Dice", {}, "BinaryAccuracy", False),  # It is taken over the whole batch.
    ],
)
def test_a_ragged_batch_counts_for_its_own_rows(keras, loss, options, metric, pads):
    def model_fn():
        model = keras.Sequential([keras.Input((WIDE,)), keras.layers.Dense(3, "sigmoid")])
        metrics = [getattr(keras.metrics, metric)(name="score")]
        model.compile(loss=getattr(keras.losses, loss)(**options), metrics=metrics)
        return model

    (client,) = make_clients([3], (WIDE,))
    client = dataclasses.replace(client, y=np.eye(3, dtype=np.float32)[client.y])
    with open_engine(model_fn, batch_size=4) as engine:
        optimizer = keras.optimizers.SGD(RATE)
        _, result = assert_trains_as_keras_does(engine, model_fn, optimizer, client)
    model = build_model(model_fn, seed=0)
    expected = model.test_on_batch(client.x, client.y, return_dict=True)
    assert result.metrics == pytest.approx({**expected, "num_examples": 3}, rel=1e-5)
    if BACKEND == "tensorflow":
        from fedtrain.backends.tensorflow.xla_rule import ignores_masked_rows

        assert ignores_masked_rows(model, client.y) == pads


@pytest.mark.slow
def test_many_small_uneven_clients_train_as_each_would_alone(tensorflow, keras, monkeypatch):
    from fedtrain.backends.tensorflow.kernels.first_dense import FirstDenseBlockFunction

    def model_fn():
        return compiled(stack(keras, keras.layers.Dense(5, "relu"), keras.layers.Dropout(0.3)))

    def spy(self, *arguments):
        traced.append(self)
        return run_small_clients(self, *arguments)

    traced, run_small_clients = [], FirstDenseBlockFunction._run_small_clients
    monkeypatch.setattr(FirstDenseBlockFunction, "_run_small_clients", spy)
    clients = make_clients([*range(1, 15)] * 10, (WIDE,))
    clients[5].x[0, 0] = np.nan
    with open_engine(model_fn, batch_size=4) as engine:
        alone = [first_round(engine, [client]) for client in clients if client is not clients[5]]
        assert not traced
        together = first_round(engine, clients)
    assert traced
    assert together.non_finite == [clients[5].id]
    for place, found in enumerate(mean_delta(together)):
        total = sum(one.delta[place] for one in alone)
        np.testing.assert_allclose(found, total / together.total_weight, atol=1e-6)
    for name in ("loss", "accuracy"):
        total = sum(one.metrics[name] * one.total_weight for one in alone)
        assert together.metrics[name] == pytest.approx(total / together.total_weight, rel=1e-5)


def test_dropout_is_drawn_by_round_and_client(keras):
    def model_fn():
        return compiled(stack(keras, keras.layers.Dropout(0.5)))

    (client,) = make_clients([1], (WIDE,))
    with open_engine(model_fn, batch_size=4) as engine:

        def dropped(client, round_num):
            work = ClientWork(engine.initial_weights(), round_num, RATE)
            return list(mean_delta(engine.run_clients(work, [client]))[0][:, 0] == 0)

        assert 0.3 < np.mean(dropped(client, 1)) < 0.7
        assert dropped(client, 1) == dropped(client, 1) != dropped(client, 2)
        assert dropped(client, 1) != dropped(dataclasses.replace(client, id="other"), 1)
