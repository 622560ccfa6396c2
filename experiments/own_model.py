"""Trains a model of your own, with a flag and a hook. It takes every flag of `fedtrain train`."""

from typing import Any

import numpy as np
from absl import app, flags

import fedtrain

fedtrain.define_flags(exp_name="own_model", total_rounds=30, server_optimizer="adam")
# A flag of your own is recorded with the run, and goes to its report and its trackers.
HIDDEN = flags.DEFINE_integer("hidden", 64, "The width of the hidden layer.", lower_bound=1)


def build_model() -> Any:
    import keras  # Here, so that --help is instant and fedtrain starts TensorFlow quietly.

    layers = keras.layers
    hidden = [layers.Dense(HIDDEN.value), layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return keras.Sequential([layers.Flatten(), *hidden, layers.Dropout(0.2), layers.Dense(10)])


def weight_norm(
    state: fedtrain.ServerState, train_metrics: Any, round_num: int
) -> dict[str, float]:
    """What a hook returns joins the round's row in results.csv."""
    squares = sum(np.square(weight).sum() for weight in state.model.trainable.values())
    return {"model/weight_norm": float(np.sqrt(squares))}


def main(argv: list[str]) -> None:
    fedtrain.train_from_flags(model=build_model, hooks=[weight_norm])


if __name__ == "__main__":
    app.run(main)
