"""What the steps of a `tf.data.Dataset` tell about its elements."""

from collections.abc import Iterator, Mapping
from typing import Any

# Given no seed, Keras's helpers draw one below a million and keep no sign of that. People choose
# small ones, such as 42, 1337 or a year.
_LIKELY_DRAWN_SEEDS = range(2_500, 1_000_000)


def is_batched(dataset: Any) -> bool:
    """Whether a `tf.data.Dataset` gives batches rather than single examples.

    An unknown first dimension usually shows a batch, but `drop_remainder` makes it known. So the
    pipeline is first searched for a step that batches or unbatches.
    """
    shapes = [spec.shape for spec in _leaves(dataset.element_spec)]
    if any(shape.rank == 0 for shape in shapes):
        return False
    step = dataset
    while step is not None:
        if "Unbatch" in type(step).__name__:
            return False
        if type(step).__name__.endswith("BatchDataset"):
            return True
        step = next(iter(_inputs(step)), None)
    return all(shape.rank and shape[0] is None for shape in shapes)


def seems_unseeded(dataset: Any) -> bool:
    """Whether a data set seems to shuffle differently in each process."""
    steps = list(_steps(dataset))
    is_from_keras = any(hasattr(step, "class_names") for step in steps)
    for step in steps:
        if type(step).__name__.endswith("ShuffleDataset"):
            seeds = [int(getattr(step, name, 0)) for name in ("_seed", "_seed2")]
            if not any(seeds) or (is_from_keras and seeds[1] in _LIKELY_DRAWN_SEEDS):
                return True
    return False


def _inputs(step: Any) -> list[Any]:
    return getattr(step, "_inputs", list)()


def _steps(dataset: Any) -> Iterator[Any]:
    yield dataset
    for step in _inputs(dataset):
        yield from _steps(step)


def _leaves(spec: Any) -> list[Any]:
    if isinstance(spec, Mapping):
        spec = tuple(spec.values())
    return [leaf for item in spec for leaf in _leaves(item)] if isinstance(spec, tuple) else [spec]
