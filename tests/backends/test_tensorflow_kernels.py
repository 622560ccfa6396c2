"""The faster code for stock layers gives the stock layers' outputs and gradients."""

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def no_layer_is_too_small(tensorflow, monkeypatch):
    from fedtrain.backends.tensorflow import kernels

    monkeypatch.setattr(kernels, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(kernels.images.winograd, "_LEAST_COST", 0)


def outputs_and_loss(tf, model, inputs):
    outputs = tf.nest.flatten(model(inputs if len(inputs) > 1 else inputs[0], training=True))
    return outputs, sum(tf.reduce_sum(tf.sin(output + 1)) for output in outputs)


def floats(tensors):
    return [tensor for tensor in tensors if tensor.dtype.is_floating]


def compare_with_stock(tf, model, arrays, share_of_largest=0, in_xla=False, rows=None):
    """Checks the values, and returns the types of the operations of the faster graph."""
    import keras

    from fedtrain.backends.tensorflow.kernels import accelerate

    def outputs_and_gradients(*inputs):
        with keras.StatelessScope([(w, tf.identity(w)) for w in model.trainable_weights]) as scope:
            outputs, loss = outputs_and_loss(tf, model, list(inputs))
        weights = [*map(scope.get_current_value, model.trainable_weights)]
        return outputs + tf.gradients(loss, floats(inputs) + weights)

    inputs = [tf.constant(array) for array in arrays]
    seeds = [variable.numpy() for variable in model.non_trainable_variables]
    with tf.GradientTape() as tape:
        tape.watch(floats(inputs))
        expected, loss = outputs_and_loss(tf, model, inputs)
    expected += tape.gradient(loss, floats(inputs) + model.trainable_weights)
    for variable, seed in zip(model.non_trainable_variables, seeds, strict=True):
        variable.assign(seed)
    accelerate(model)
    specs = [tf.TensorSpec([rows, *tensor.shape[1:]], tensor.dtype) for tensor in inputs]
    function = tf.function(outputs_and_gradients, autograph=False, jit_compile=in_xla)
    function = function.get_concrete_function(*specs)
    for found, stock in zip(function(*inputs), expected, strict=True):
        tolerance = 1e-5 + share_of_largest * np.abs(stock).max()
        np.testing.assert_allclose(found, stock, rtol=1e-4, atol=tolerance)
    return {operation.type for operation in function.graph.get_operations()}


def has_stock_loop(operations):
    return bool(operations & {"While", "StatelessWhile"})


# Masked at the end, the start, the middle, nowhere and everywhere.
MASK = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]], bool)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(
    ("kind", "masked", "options", "is_fast"),
    [
        ("LSTM", False, {"use_bias": False, "dropout": 0.4}, True),
        ("LSTM", True, {"return_sequences": True}, True),
        ("LSTM", True, {"return_sequences": True, "zero_output_for_mask": True}, True),
        ("LSTM", True, {"go_backwards": True}, True),
        ("LSTM", False, {"activation": "softsign"}, False),
        ("LSTM", False, {"recurrent_dropout": 0.4}, False),
        ("GRU", False, {"use_bias": False, "dropout": 0.4, "go_backwards": True}, True),
        ("GRU", True, {"return_sequences": True, "bias_initializer": "normal"}, True),
        ("GRU", False, {"reset_after": False}, False),
    ],
)
def test_recurrent_layer(tensorflow, keras, kind, masked, options, is_fast):
    inputs = [keras.Input((4, 2)), *(keras.Input((3,)) for _ in range(1 + (kind == "LSTM")))]
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(5, *i.shape[1:])).astype(np.float32) for i in inputs]
    mask = keras.Input((4,), dtype="bool") if masked else None
    layer = getattr(keras.layers, kind)(3, return_state=True, **options)
    outputs = layer(inputs[0], inputs[1:], mask=mask)
    model = keras.Model(inputs + [mask] * masked, outputs)
    operations = compare_with_stock(tensorflow, model, arrays + [MASK] * masked)
    assert has_stock_loop(operations) != is_fast


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize(("kind", "units"), [("LSTM", 183), ("GRU", 210)])
def test_a_wide_recurrent_layer_takes_eight_rows_as_columns(
    tensorflow, keras, kind, units, monkeypatch
):
    from fedtrain.backends.tensorflow.kernels import recurrent

    times, forms = recurrent._times, []
    monkeypatch.setattr(recurrent, "_times", lambda *args: forms.append(args[2]) or times(*args))
    inputs = keras.Input((4, 2)), keras.Input((4,), dtype="bool")
    layer = getattr(keras.layers, kind)(units, return_sequences=True, bias_initializer="normal")
    model = keras.Model(inputs, layer(inputs[0], mask=inputs[1]))
    x = np.random.default_rng(0).normal(size=(8, 4, 2)).astype(np.float32)
    compare_with_stock(tensorflow, model, [x, np.resize(MASK, (8, 4))], 1e-6, True, rows=8)
    assert forms == [True, True]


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


@pytest.mark.parametrize(
    ("size", "options", "stride"),
    [
        ((7, 12), {"kernel_size": 5, "padding": "same", "use_bias": False}, 4),
        ((6, 6), {"kernel_size": 3, "padding": "same"}, 3),
        ((9, 5), {"kernel_size": 4, "padding": "same"}, 3),
        ((12, 11), {"kernel_size": 7}, 2),
    ],
)
def test_winograd_with_other_kernels_and_tiles(tensorflow, keras, size, options, stride):
    from fedtrain.backends.tensorflow.kernels import winograd

    convolution = keras.layers.Conv2D(48, **options)
    images = np.random.default_rng(0).normal(size=(3, *size, 40)).astype(np.float32)
    model = keras.Sequential([keras.Input(images.shape[1:]), convolution])
    assert winograd.tiling_for(convolution, images.shape).stride == stride
    with pytest.MonkeyPatch.context() as patch:  # Compiling each would take seconds.
        for name in ("_forward", "_backward"):
            patch.setattr(winograd, name, getattr(winograd, name).python_function)
        assert "Conv2D" not in compare_with_stock(tensorflow, model, [images], 5e-5)


@pytest.mark.parametrize("channels", [2, 9])  # They are copied in different ways.
def test_convolutions_in_xla(tensorflow, keras, channels):
    images = np.random.default_rng(0).normal(size=(3, 8, 9, channels)).astype(np.float32)
    inputs = keras.Input(images.shape[1:])
    variants = [
        {"kernel_size": 3, "strides": 2, "padding": "same", "bias_initializer": "normal"},
        {"kernel_size": (2, 4), "strides": (3, 2), "use_bias": False},
        {"kernel_size": 2, "dilation_rate": (3, 2), "padding": "same"},
        {"kernel_size": 1, "strides": 2},
    ]
    model = keras.Model(inputs, [keras.layers.Conv2D(3, **each)(inputs) for each in variants])
    assert "Conv2D" not in compare_with_stock(tensorflow, model, [images], in_xla=True)


@pytest.mark.parametrize(
    ("shape", "options", "is_fast"),
    [
        ((3, 2, 6), {"groups": 2, "gamma_initializer": "normal", "beta_initializer": "ones"}, True),
        ((5, 3), {"groups": -1, "scale": False, "center": False, "epsilon": 0.5}, True),
        ((4, 3), {"groups": 2, "axis": 1}, False),
    ],
)
def test_group_normalization(tensorflow, keras, shape, options, is_fast):
    values = np.random.default_rng(0).normal(5, size=(5, *shape)).astype(np.float32)
    model = keras.Sequential([keras.Input(shape), keras.layers.GroupNormalization(**options)])
    assert ("Rsqrt" not in compare_with_stock(tensorflow, model, [values])) == is_fast


def test_a_gradient_that_the_model_takes_can_be_differentiated(tensorflow, keras):
    class Slope(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.GroupNormalization(1, gamma_initializer="normal")

        def call(self, x):
            with tensorflow.GradientTape() as tape:
                tape.watch(x)
                y = tensorflow.sin(self.norm(x) + x)
            return tape.gradient(y, x)

    values = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
    compare_with_stock(tensorflow, keras.Sequential([keras.Input((3, 4)), Slope()]), [values])
