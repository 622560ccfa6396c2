"""The built-in models, as plain Keras, sized from the task.

`2nn` and `cnn` are from McMahan et al. (arXiv 1602.05629). The others are the benchmarks of
Reddi et al. (arXiv 2003.00295). A keyword argument is the flag `--model_<argument>`, by which the
recipes turn TFF's later versions of those benchmarks into the paper's.
"""

import math
from typing import Any

import keras
from keras import layers

from fedtrain.core.errors import UsageError
from fedtrain.data.clients import Task

_OUTPUT_ACTIVATIONS = {"classification": "softmax", "multilabel": "sigmoid"}
_RESNET_L2 = 1e-4
_LAST = {"data_format": "channels_last"}  # As our images are, whatever keras.json says.


def linear(task: Task) -> keras.Model:
    """Softmax, logistic or linear regression, as the labels call for."""
    return _stack("linear", task, [*_flatten(task), _head(task)])


def two_nn(task: Task) -> keras.Model:
    hidden = [layers.Dense(200, activation="relu", name=f"hidden_{i}") for i in (1, 2)]
    return _stack("two_nn", task, [*_flatten(task), *hidden, _head(task)])


def cnn(task: Task) -> keras.Model:
    body = [
        layers.Conv2D(32, 5, padding="same", activation="relu", **_LAST, name="conv_1"),
        layers.MaxPooling2D(2, padding="same", **_LAST),
        layers.Conv2D(64, 5, padding="same", activation="relu", **_LAST, name="conv_2"),
        layers.MaxPooling2D(2, padding="same", **_LAST),
        layers.Flatten(**_LAST),
        layers.Dense(512, activation="relu", name="hidden"),
    ]
    return _stack("cnn", task, [*_as_image(task), *body, _head(task)])


def cnn_dropout(task: Task) -> keras.Model:
    body = [
        layers.Conv2D(32, 3, activation="relu", **_LAST, name="conv_1"),
        layers.Conv2D(64, 3, activation="relu", **_LAST, name="conv_2"),
        layers.MaxPooling2D(2, **_LAST),
        layers.Dropout(0.25),
        layers.Flatten(**_LAST),
        layers.Dense(128, activation="relu", name="hidden"),
        layers.Dropout(0.5),
    ]
    return _stack("cnn_dropout", task, [*_as_image(task), *body, _head(task)])


def autoencoder(task: Task, *, sum_loss: bool = False) -> keras.Model:
    """With `sum_loss`, the loss is summed over the batch, and not averaged."""
    # A thousand sigmoids, all near 0.5, would make a linear head diverge at the default rate.
    activation = "sigmoid" if task.has_unit_targets else "tanh"

    def hidden(name: str, widths: tuple[int, ...]) -> list[Any]:
        return [
            layers.Dense(width, activation=activation, name=f"{name}_{i}")
            for i, width in enumerate(widths, 1)
        ]

    body = [
        *hidden("encoder", (1000, 500, 250)),
        layers.Dense(30, name="code"),
        *hidden("decoder", (250, 500, 1000)),
        layers.Dense(task.num_outputs, "sigmoid" if task.has_unit_targets else None, name="head"),
    ]
    loss = keras.losses.MeanSquaredError(reduction="sum") if sum_loss else None
    return _stack("autoencoder", task, [*_flatten(task), *body], loss)


def resnet18_gn(task: Task, *, norm_groups: int = 32) -> keras.Model:
    """A pre-activation ResNet-18 with group norm. As in the paper's code, no stage strides."""
    if norm_groups < 1 or 64 % norm_groups:
        raise UsageError(
            f"--model_norm_groups={norm_groups} does not divide the 64 channels of the first "
            "layers. Use 1, 2, 4, 8, 16, 32 or 64."
        )

    def conv(x: Any, filters: int, size: int, name: str, strides: int = 1) -> Any:
        return layers.Conv2D(
            filters,
            size,
            strides=strides,
            padding="same",
            use_bias=False,
            kernel_initializer="he_normal",
            kernel_regularizer=keras.regularizers.L2(_RESNET_L2),
            name=name,
            **_LAST,
        )(x)

    def norm_relu(x: Any, name: str) -> Any:
        return layers.ReLU()(layers.GroupNormalization(norm_groups, name=name)(x))

    x = inputs = keras.Input(task.input_shape, dtype=task.input_dtype)
    for reshape in _as_image(task):
        x = reshape(x)
    x = norm_relu(conv(x, 64, 7, "stem_conv", strides=2), "stem_norm")
    x = layers.MaxPooling2D(3, strides=2, padding="same", **_LAST)(x)
    for block, filters in enumerate((64, 64, 128, 128, 256, 256, 512, 512), 1):
        name = f"block_{block}"
        y = x if block == 1 else norm_relu(x, f"{name}_norm_1")  # The stem has just done this.
        y = conv(y, filters, 3, f"{name}_conv_1")
        y = conv(norm_relu(y, f"{name}_norm_2"), filters, 3, f"{name}_conv_2")
        if x.shape[-1] != filters:
            x = conv(x, filters, 1, f"{name}_shortcut_conv")
            x = layers.GroupNormalization(norm_groups, name=f"{name}_shortcut_norm")(x)
        x = layers.Add()([x, y])
    x = layers.GlobalAveragePooling2D(**_LAST)(norm_relu(x, "final_norm"))
    head = _head(
        task,
        kernel_initializer=keras.initializers.RandomNormal(stddev=0.01),
        kernel_regularizer=keras.regularizers.L2(_RESNET_L2),
        bias_regularizer=keras.regularizers.L2(_RESNET_L2),
    )
    return keras.Model(inputs, head(x), name="resnet18_gn")


def char_lstm(task: Task, *, loss_on_padding: bool = False) -> keras.Model:
    recurrent = [
        layers.LSTM(256, return_sequences=True, kernel_initializer="he_normal", name=f"lstm_{i}")
        for i in (1, 2)
    ]
    stack = [_embedding(task, 8), *recurrent, _head(task)]
    return _stack("char_lstm", task, stack, _unmasked_loss() if loss_on_padding else None)


def word_lstm(task: Task, *, loss_on_padding: bool = False) -> keras.Model:
    body = [
        _embedding(task, 96),
        layers.LSTM(670, return_sequences=True, name="lstm"),
        layers.Dense(96, name="projection"),
    ]
    stack = [*body, _head(task)]
    return _stack("word_lstm", task, stack, _unmasked_loss() if loss_on_padding else None)


def _stack(name: str, task: Task, stack: list[Any], loss: Any = None) -> keras.Model:
    """Without `loss`, the model is given its task's usual one later."""
    inputs = keras.Input(task.input_shape, dtype=task.input_dtype)
    model = keras.Sequential([inputs, *stack], name=name)
    if loss:
        model.compile(optimizer="sgd", loss=loss)
    return model


def _unmasked_loss() -> Any:
    """Padding is a token like any other in training. Evaluation masks it whatever the loss."""
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def _head(task: Task, **options: Any) -> Any:
    activation = _OUTPUT_ACTIVATIONS.get(task.kind)
    return layers.Dense(task.num_outputs, activation=activation, name="head", **options)


def _embedding(task: Task, width: int) -> Any:
    """Needs no mask: padding only trails the text, so it changes no output before it."""
    return layers.Embedding(task.num_outputs, width, name="embedding")


def _flatten(task: Task) -> list[Any]:
    return [] if len(task.input_shape) == 1 else [layers.Flatten(**_LAST)]


def _as_image(task: Task) -> list[Any]:
    shape = task.input_shape
    if len(shape) == 1:
        shape = (math.isqrt(shape[0]),) * 2
    return [layers.Reshape((*shape, 1))] if len(shape) == 2 else []
