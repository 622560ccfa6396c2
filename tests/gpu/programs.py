"""A user's models and hook, and the command line with a CPU standing in if there is no GPU."""

import os
import signal
import sys


def tokens(vocabulary=600, recurrent=False):
    import keras

    layers = keras.layers
    middle = layers.LSTM(8) if recurrent else layers.GlobalAveragePooling1D()
    inputs = keras.Input((40,), dtype="int32")
    stack = [layers.Embedding(vocabulary, 16), middle, layers.Dropout(0.2), layers.Dense(3)]
    return keras.Sequential([inputs, *stack])


def images(policy="float32", batch_norm=False):
    import keras

    keras.config.set_dtype_policy(policy)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((12, 12, 3)),
            layers.Conv2D(8, 3, activation="relu"),
            layers.BatchNormalization() if batch_norm else layers.GroupNormalization(2),
            layers.MaxPooling2D(3, 2, "same"),
            layers.DepthwiseConv2D(2),
            layers.UpSampling2D(2),
            layers.Dropout(0.2),
            layers.Flatten(),
            layers.Dense(3, dtype="float32"),
        ]
    )


def killer(state, metrics, round_num):
    if round_num == int(os.environ.get("KILL_AT", -1)):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    from fedtrain.backends import catalog
    from fedtrain.backends.jax import backend
    from fedtrain.cli.main import run_command

    started = catalog.start("jax")
    if not started.gpus:
        started.gpus = ["stand-in"]
        backend._keep_compiled_programs()
    sys.exit(run_command(sys.argv[1:]))
