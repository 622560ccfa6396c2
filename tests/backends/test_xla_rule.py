"""Which models TensorFlow's backend compiles whole, and that those train as in Keras."""

import dataclasses

import numpy as np
import pytest

from fedtrain.data.clients import ArrayClient
from tests.backends.rounds import (
    RATE,
    assert_trains_as_keras_does,
    bits,
    compiled,
    first_round,
    make_clients,
    open_engine,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
VOCABULARY, LENGTH = 200, 5
IMAGE = 7, 6, 3


@pytest.fixture
def uses_xla(tensorflow):
    from fedtrain.backends.tensorflow import xla_rule

    return lambda model: xla_rule.uses_xla(compiled(model), 4)


def transformer(keras, length=LENGTH, vocabulary=VOCABULARY, **embedding):
    layers, tokens = keras.layers, keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, 16, mask_zero=True, **embedding)(tokens)
    attended = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization(epsilon=0.1)(layers.Add()([x, attended]))
    return keras.Model(tokens, layers.Dense(3, "tanh")(x))


def strided(keras, image=IMAGE, filters=32, **second):
    layers = keras.layers
    first = layers.Conv2D(12, 1), layers.GroupNormalization(3, epsilon=0.1), layers.ReLU()
    last = layers.Conv2D(filters, 3, 2, "same", **second), layers.GlobalAveragePooling2D()
    return keras.Sequential([keras.Input(image), *first, *last, layers.Dense(3)])


def recurrent(keras, **options):
    layers = keras.layers
    embedded = (
        keras.Input((LENGTH,), dtype="int32"),
        layers.Embedding(VOCABULARY, 16, mask_zero=True),
    )
    both_ways = layers.Bidirectional(layers.GRU(2, return_sequences=True))
    return keras.Sequential([*embedded, both_ways, layers.LSTM(3, **options)])


def padded_text(size, label_shape):
    rng = np.random.default_rng(size)
    is_live = np.arange(LENGTH) < rng.integers(1, LENGTH + 1, (size, 1))
    tokens = rng.integers(1, VOCABULARY, (size, LENGTH), np.int32) * is_live
    return ArrayClient("text", tokens, rng.integers(3, size=(size, *label_shape), dtype=np.int32))


def test_the_choice_follows_from_the_model(keras, uses_xla):
    assert uses_xla(transformer(keras))
    assert uses_xla(strided(keras))
    assert uses_xla(recurrent(keras))
    assert not uses_xla(recurrent(keras, recurrent_dropout=0.5))
    assert not uses_xla(transformer(keras, vocabulary=9))  # Too small to repay compiling.
    assert not uses_xla(transformer(keras, length=None))
    assert not uses_xla(transformer(keras, dtype="mixed_bfloat16"))
    assert not uses_xla(strided(keras, filters=30))
    assert not uses_xla(strided(keras, filters=64, groups=2))
    assert not uses_xla(strided(keras, image=(200, 200, 3)))


@pytest.mark.parametrize(("batch_size", "fewest"), [(4, 1), (10, 2), (64, 32)])
def test_a_heavy_model_is_spared_much_padding(tensorflow, keras, batch_size, fewest):
    from fedtrain.backends.tensorflow.xla_rule import fewest_rows_to_pad

    dense = keras.Sequential([keras.Input((100,)), keras.layers.Dense(100)])
    assert fewest_rows_to_pad(dense, batch_size) == 1
    assert fewest_rows_to_pad(strided(keras), batch_size) == fewest


@pytest.mark.slow
def test_a_transformer_trains_as_in_keras_and_refuses_an_unknown_id(tensorflow, keras):
    def model_fn():
        return compiled(transformer(keras))

    client = padded_text(10, (LENGTH,))
    with open_engine(model_fn, batch_size=4) as engine:
        assert_trains_as_keras_does(engine, model_fn, keras.optimizers.SGD(RATE), client)
        whole_batches = padded_text(8, (LENGTH,))  # So that no step runs outside XLA.
        for unknown in (VOCABULARY, -VOCABULARY - 1):
            whole_batches.x[3, 0] = unknown
            with pytest.raises(tensorflow.errors.InvalidArgumentError, match="is not in"):
                first_round(engine, [whole_batches])


@pytest.mark.parametrize("build", [strided, recurrent])
@pytest.mark.slow
def test_a_padded_last_batch_counts_for_its_own_rows(keras, uses_xla, build):
    def model_fn():
        return compiled(build(keras))

    assert uses_xla(model_fn())
    client = padded_text(7, ()) if build is recurrent else make_clients([7], IMAGE)[0]
    cohort = [dataclasses.replace(client, id=name) for name in "abcd"]
    with open_engine(model_fn, batch_size=4) as engine:
        assert_trains_as_keras_does(engine, model_fn, keras.optimizers.SGD(RATE), client)
        side_by_side = first_round(engine, cohort)
    with open_engine(model_fn, workers=1, batch_size=4) as engine:
        assert bits(first_round(engine, cohort)) == bits(side_by_side)


def test_padding_keeps_the_mask_of_an_embedding(keras, uses_xla):
    def model_fn():
        lookup = keras.layers.Embedding(1000, 3, mask_zero=True)
        return compiled(keras.Sequential([keras.Input((), dtype="int32"), lookup]))

    assert uses_xla(model_fn())
    client = ArrayClient("ids", np.int32([5, 0, -1]), np.int32([0, 1, 2]))
    with open_engine(model_fn, batch_size=4) as engine:
        assert_trains_as_keras_does(engine, model_fn, keras.optimizers.SGD(RATE), client)
