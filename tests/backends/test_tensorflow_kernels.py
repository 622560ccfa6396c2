"""The faster code for stock layers gives the stock layers' outputs and gradients."""

import numpy as np
import pytest


def outputs_and_gradients(tf, model, inputs, **options):
    with tf.GradientTape() as tape:
        floats = [tensor for tensor in inputs if tensor.dtype.is_floating]
        tape.watch(floats)
        outputs = tf.nest.flatten(model(inputs if len(inputs) > 1 else inputs[0], **options))
        loss = sum(tf.reduce_sum(tf.sin(output + 1)) for output in outputs)
    return outputs + tape.gradient(loss, floats + model.trainable_weights)


def compare_with_stock(tf, model, arrays, share_of_largest=0):
    """Checks the values, and returns the types of the operations of the faster graph."""
    from fedtrain.backends.tensorflow.kernels import accelerate

    inputs = [tf.constant(array) for array in arrays]
    seeds = [variable.numpy() for variable in model.non_trainable_variables]
    expected = outputs_and_gradients(tf, model, inputs, training=True)
    for variable, seed in zip(model.non_trainable_variables, seeds, strict=True):
        variable.assign(seed)
    accelerate(model)
    specs = [tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in inputs]
    function = tf.function(
        lambda *inputs: outputs_and_gradients(tf, model, list(inputs), training=True),
        autograph=False,
    ).get_concrete_function(*specs)
    for found, stock in zip(function(*inputs), expected, strict=True):
        tolerance = 1e-5 + share_of_largest * np.abs(stock).max()
        np.testing.assert_allclose(found, stock, rtol=1e-4, atol=tolerance)
    return {operation.type for operation in function.graph.get_operations()}


def has_stock_loop(operations):
    return bool(operations & {"While", "StatelessWhile"})


# Masked at the end, the start, the middle, nowhere and everywhere.
MASK = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]], bool)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(
    ("masked", "options", "is_fast"),
    [
        (False, {"use_bias": False, "dropout": 0.4}, True),
        (True, {"return_sequences": True}, True),
        (True, {"return_sequences": True, "zero_output_for_mask": True}, True),
        (True, {"go_backwards": True}, True),
        (False, {"activation": "softsign"}, False),
        (False, {"recurrent_dropout": 0.4}, False),
    ],
)
def test_lstm(tensorflow, keras, masked, options, is_fast):
    inputs = [keras.Input((4, 2)), keras.Input((3,)), keras.Input((3,))]
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(5, *i.shape[1:])).astype(np.float32) for i in inputs]
    mask = keras.Input((4,), dtype="bool") if masked else None
    outputs = keras.layers.LSTM(3, return_state=True, **options)(inputs[0], inputs[1:], mask=mask)
    model = keras.Model(inputs + [mask] * masked, outputs)
    operations = compare_with_stock(tensorflow, model, arrays + [MASK] * masked)
    assert has_stock_loop(operations) != is_fast


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_bidirectional_lstm_over_padded_tokens(tensorflow, keras):
    layers = keras.layers
    recurrent = layers.Bidirectional(layers.LSTM(3, return_sequences=True))
    embedding = layers.Embedding(9, 2, mask_zero=True, trainable=False)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding, recurrent])
    tokens = np.random.default_rng(0).integers(1, 9, MASK.shape, np.int32) * MASK
    assert not has_stock_loop(compare_with_stock(tensorflow, model, [tokens]))


@pytest.mark.parametrize(
    ("activation", "pooling", "is_fast"),
    [
        ("relu", {}, True),
        ("tanh", {"pool_size": (3, 2)}, True),
        (None, {"pool_size": (7, 2), "padding": "same"}, True),
        ("relu", {"padding": "same"}, False),
        ("relu", {"pool_size": 3, "strides": 2}, False),
    ],
)
def test_convolution_and_pooling(tensorflow, keras, activation, pooling, is_fast):
    convolution = keras.layers.Conv2D(4, 3, activation=activation, bias_initializer="uniform")
    pool = keras.layers.MaxPooling2D(**pooling)
    images = np.random.default_rng(0).normal(size=(5, 9, 8, 2)).astype(np.float32)
    images[:2, :6] = 0  # A blank background makes ties, whose gradient goes to one place only.
    model = keras.Sequential([keras.Input(images.shape[1:]), convolution, pool])
    assert ("MaxPool" not in compare_with_stock(tensorflow, model, [images])) == is_fast


@pytest.mark.parametrize(
    ("size", "options", "is_fast"),
    [
        ((10, 14), {}, True),
        ((8, 11), {"padding": "same"}, True),
        ((9, 10), {}, True),
        ((7, 7), {}, False),  # Mostly padding.
        ((10, 10), {"strides": 2}, False),
        ((12, 12), {"dilation_rate": 2}, False),
        ((10, 10), {"groups": 2}, False),
    ],
)
def test_convolution_of_many_channels(tensorflow, keras, size, options, is_fast):
    convolution = keras.layers.Conv2D(34, 3, bias_initializer="uniform", **options)
    images = np.random.default_rng(0).normal(size=(5, *size, 32)).astype(np.float32)
    model = keras.Sequential([keras.Input(images.shape[1:]), convolution])
    operations = compare_with_stock(tensorflow, model, [images], share_of_largest=2e-5)
    if "groups" not in options:  # Keras hides that one in a function of its own.
        assert ("Conv2D" not in operations) == is_fast
