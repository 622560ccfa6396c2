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
    model = keras.Sequential(list(stack))
    model.compile(
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    return model
