"""The loss and metrics that fit a task, for a model that was not compiled with its own."""

from typing import Any

import keras
import numpy as np

from fedtrain.data.clients import Task

PADDING = 0
# Keras 2, which TFF needs, has no `keras.ops`. This module and `checks` use what both have.
ops = getattr(keras, "ops", keras.backend)


class TokenAccuracy(keras.metrics.Mean):
    """The share of tokens predicted correctly, among those whose target is not in `ignored`."""

    def __init__(self, name: str, ignored: tuple[int, ...] = (PADDING,), dtype: Any = None):
        super().__init__(name=name, dtype=dtype)
        self.ignored = tuple(ignored)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y_true = ops.cast(y_true, "int32")
        correct = ops.cast(ops.cast(ops.argmax(y_pred, -1), "int32") == y_true, "float32")
        super().update_state(correct, _token_weights(y_true, self.ignored, sample_weight))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "ignored": self.ignored}


class Perplexity(keras.metrics.Mean):
    """The exponential of the mean cross-entropy over all tokens but padding."""

    def __init__(self, name: str = "perplexity", from_logits: bool = True, dtype: Any = None):
        super().__init__(name=name, dtype=dtype)
        self.from_logits = from_logits

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        y_true = ops.cast(y_true, "int32")
        surprise = keras.losses.sparse_categorical_crossentropy(
            y_true, ops.cast(y_pred, "float32"), from_logits=self.from_logits
        )
        super().update_state(surprise, _token_weights(y_true, (PADDING,), sample_weight))

    def result(self) -> Any:
        return ops.exp(super().result())

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits}


def _token_weights(targets: Any, ignored: tuple[int, ...], sample_weight: Any) -> Any:
    is_kept = ops.all(targets[..., None] != np.array(ignored, np.int32), axis=-1)
    weights = ops.cast(is_kept, "float32")
    if sample_weight is None:
        return weights
    return weights * ops.reshape(ops.cast(sample_weight, "float32"), (ops.shape(targets)[0], -1))


def _loss_for(task: Task, width: int, from_logits: bool) -> Any:
    """Returns a stock Keras loss for a model with `width` outputs."""
    if task.kind in ("regression", "reconstruction"):
        return keras.losses.MeanSquaredError()
    if task.kind == "multilabel" or width == 1:
        return keras.losses.BinaryCrossentropy(from_logits=from_logits)
    ignored = PADDING if task.kind == "next_token" else None
    return keras.losses.SparseCategoricalCrossentropy(from_logits=from_logits, ignore_class=ignored)


def _metrics_for(task: Task, width: int, from_logits: bool) -> list[Any]:
    threshold = 0.0 if from_logits else 0.5
    if task.kind == "next_token":
        return [TokenAccuracy("accuracy"), Perplexity(from_logits=from_logits)]
    if task.kind == "classification" and width == 1:
        return [keras.metrics.BinaryAccuracy("accuracy", threshold=threshold)]
    if task.kind == "classification":
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]
    if task.kind == "multilabel" and from_logits:  # Keras's precision takes probabilities only.
        return [keras.metrics.BinaryAccuracy("accuracy", threshold=threshold)]
    if task.kind == "multilabel":
        top_k = min(5, width)
        return [
            keras.metrics.Precision(name="precision"),
            keras.metrics.Recall(top_k=top_k, name=f"recall_at_{top_k}"),
        ]
    if task.kind == "regression":
        return [keras.metrics.MeanAbsoluteError("mae"), keras.metrics.RootMeanSquaredError("rmse")]
    return []


def compile_for(model: Any, task: Task, width: int, from_logits: bool) -> None:
    """Compiles the model. Its optimizer is never used: the clients' comes from the settings."""
    model.compile(
        optimizer="sgd",
        loss=_loss_for(task, width, from_logits),
        metrics=_metrics_for(task, width, from_logits),
    )


def compile_built_in(model: Any, task: Task, name: str) -> None:
    """Like `compile_for`, with what Reddi et al. do differently for their Stack Overflow tasks."""
    width, from_logits = task.num_outputs, task.kind == "next_token"
    loss = getattr(model, "loss", None) or _loss_for(task, width, from_logits)
    metrics = _metrics_for(task, width, from_logits)
    if name == "tag_regression":
        loss = keras.losses.BinaryCrossentropy(reduction="sum")
    if name == "word_lstm":
        unknown, end = width - 3, width - 1
        metrics.append(TokenAccuracy("accuracy_no_unknown", (PADDING, unknown)))
        metrics.append(TokenAccuracy("accuracy_no_unknown_or_end", (PADDING, unknown, end)))
    model.compile(optimizer="sgd", loss=loss, metrics=metrics)
