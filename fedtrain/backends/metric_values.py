"""The values of a model's metrics, under the names of their columns. Works on Keras 2 and 3."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fedtrain.algorithms.columns import as_columns
from fedtrain.models import keras_internals


def of_compiled_metrics(model: Any) -> dict[str, Any]:
    """Returns those given to `compile`, which are all that evaluation updates."""
    return as_columns(_scalars(_compiled(model)))


def of_all_metrics(model: Any) -> dict[str, Any]:
    """Returns those too that the model or its layers update by themselves. Needs Keras 3."""
    compiled = keras_internals.compiled_metrics(model)
    values = _compiled(model) if any(metric is compiled for metric in model.metrics) else []
    # A tracker named `loss` stands for the loss, which we add up ourselves.
    values += [
        (metric.name, metric.result())
        for metric in model.metrics
        if metric is not compiled and metric.name != "loss"
    ]
    listed = {name for name, _ in values} | {name for name, _ in _scalars(values)} | {"loss"}
    # The model may override this method to add some.
    values += [item for item in model.get_metrics_result().items() if item[0] not in listed]
    return as_columns(_scalars(values))


def _compiled(model: Any) -> list[tuple[str, Any]]:
    compiled = keras_internals.compiled_metrics(model)
    if compiled is None or not compiled.metrics:
        return []
    # Keras 3 names a metric for its output, but can give two the same name and so lose one.
    named = {} if keras_internals.is_keras_2() else compiled.result()
    if len(named) == len(compiled.metrics):
        return list(named.items())
    return [(metric.name, metric.result()) for metric in compiled.metrics]


def _scalars(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Opens up dicts. A metric with a value for each class has no place in one column."""
    for name, value in values:
        if isinstance(value, Mapping):
            yield from _scalars(value.items())
        elif not len(value.shape):
            yield str(name), value
