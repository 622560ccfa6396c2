"""The workloads' models as a user would write them: stock layers, for Keras 2 or 3."""

import keras
from keras import layers


def mlp() -> keras.Model:
    return _compiled(
        keras.Input((28, 28, 1)),
        layers.Flatten(),
        layers.Dense(200, activation="relu"),
        layers.Dense(200, activation="relu"),
        layers.Dense(10),
    )


def cnn() -> keras.Model:
    return _cnn((28, 28, 1))


def cifar() -> keras.Model:
    return _cnn((32, 32, 3))


def cifar_dropout() -> keras.Model:
    return _cnn((32, 32, 3), dropout=True)


def lstm() -> keras.Model:
    return _compiled(
        keras.Input((80,), dtype="int32"),
        layers.Embedding(90, 8),
        layers.LSTM(256, return_sequences=True),
        layers.LSTM(256, return_sequences=True),
        layers.Dense(90),
    )


def dense() -> keras.Model:
    hidden = [layers.Dense(width, activation="relu") for width in (256, 128)]
    return _compiled(keras.Input((48,)), *hidden, layers.Dense(10))


def large(width: int = 4096) -> keras.Model:
    """By default it has 50 million parameters."""
    hidden = [layers.Dense(width, activation="relu") for _ in range(4)]
    return _compiled(keras.Input((8, 8, 1)), layers.Flatten(), *hidden, layers.Dense(10))


def gru() -> keras.Model:
    return _compiled(
        keras.Input((80,), dtype="int32"),
        layers.Embedding(90, 32),
        layers.GRU(192, return_sequences=True),
        layers.Dense(90),
    )


def transformer() -> keras.Model:
    tokens = keras.Input((80,), dtype="int32")
    x = layers.Embedding(90, 64)(tokens)
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 16)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "relu")(x)))
    return _with_loss(keras.Model(tokens, layers.Dense(90)(x)))


def cnn5() -> keras.Model:
    return _compiled(
        keras.Input((28, 28, 1)),
        layers.Conv2D(32, 5, padding="same", activation="relu"),
        layers.MaxPooling2D(2),
        layers.Conv2D(64, 5, padding="same", activation="relu"),
        layers.MaxPooling2D(2),
        layers.Flatten(),
        layers.Dense(512, activation="relu"),
        layers.Dense(10),
    )


def strided() -> keras.Model:
    stack = [keras.Input((32, 32, 3))]
    for filters, strides in ((32, 1), (64, 2), (128, 2), (128, 2)):
        stack += [layers.Conv2D(filters, 3, strides, "same"), layers.GroupNormalization(8)]
        stack.append(layers.ReLU())
    return _compiled(*stack, layers.GlobalAveragePooling2D(), layers.Dense(10))


def _cnn(shape: tuple[int, ...], dropout: bool = False) -> keras.Model:
    return _compiled(
        keras.Input(shape),
        layers.Conv2D(32, 3, activation="relu"),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(2),
        *([layers.Dropout(0.25)] if dropout else []),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
        *([layers.Dropout(0.5)] if dropout else []),
        layers.Dense(10),
    )


def _compiled(*stack: object) -> keras.Model:
    return _with_loss(keras.Sequential(list(stack)))


def _with_loss(model: keras.Model) -> keras.Model:
    model.compile(
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    return model
