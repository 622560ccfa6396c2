"""Every private name of Keras that fedtrain uses. Keras is imported only when one is needed.

setup.py caps Keras's version for their sake, and tests/test_internals.py calls each of them.
"""

import contextlib
import copy
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

_TENSOR_ATTRIBUTES = "keras.src.backend.common.tensor_attributes"
_TENSORFLOWS_CONTEXT = "tensorflow.python.eager.context"
_Wrappers = Mapping[str, Callable[..., Any]]


def is_keras_2() -> bool:
    import keras

    return keras.__version__.startswith("2.")


def restart_automatic_names() -> None:
    """Makes layer names such as `dense_1` the same whatever this process has built before."""
    module = "keras.backend" if is_keras_2() else "keras.src.utils.naming"
    importlib.import_module(module).reset_uids()


def remember_seed_and_names() -> Callable[[], None]:
    """Returns what undoes, for this thread, `set_random_seed` and the use of automatic names."""
    if is_keras_2():
        return _remember_keras_2s_seed_and_names()
    state = vars(
        importlib.import_module("keras.src.backend.common.global_state").GLOBAL_STATE_TRACKER
    )
    before = {name: state.get(name) for name in ("global_random_seed", "global_seed_generator")}
    before["object_name_uids"] = copy.copy(state.get("object_name_uids"))
    return lambda: state.update(before)


def _remember_keras_2s_seed_and_names() -> Callable[[], None]:
    backend = importlib.import_module("keras.src.backend")
    seeds = vars(backend._SEED_GENERATOR)
    generator = seeds.get("generator")
    counters = {
        graph: copy.copy(uids) for graph, uids in backend.PER_GRAPH_OBJECT_NAME_UIDS.items()
    }
    names = set(backend.OBSERVED_NAMES)

    def restore() -> None:
        seeds["generator"] = generator
        backend.reset_uids()
        backend.PER_GRAPH_OBJECT_NAME_UIDS.update(counters)
        backend.OBSERVED_NAMES.update(names)

    return restore


def remember_tensorflows_seed() -> Callable[[], None]:
    """On any backend, `set_random_seed` also seeds a TensorFlow that is loaded. This undoes it."""

    def state() -> dict[str, Any]:
        module = sys.modules.get(_TENSORFLOWS_CONTEXT)
        context = module and module.context_safe()
        return vars(context) if context else {}

    # Seeding replaces `_rng`, from which each operation gets a seed, so it needs no copy.
    before = {name: state().get(name) for name in ("_seed", "_rng")}
    return lambda: state().update(before)


def keep_tensorflow_unloaded() -> None:
    """On any backend, Keras imports TensorFlow to ask whether a value is one of its objects.

    That takes seconds. No value can be one until someone else has imported it.
    """

    class OnceImported:
        def __bool__(self) -> bool:
            return "tensorflow" in sys.modules

    if not is_keras_2():
        importlib.import_module(
            "keras.src.utils.module_utils"
        ).tensorflow._available = OnceImported()


def all_layers(layer: Any, *, include_self: bool = True) -> list[Any]:
    """Returns the layers inside a layer or model, at any depth."""
    return list(layer._flatten_layers(include_self=include_self))


def graph_nodes(model: Any) -> list[Any] | None:
    """Returns each call of a layer or of `keras.ops`, inputs first; None for a subclassed model."""
    by_depth = getattr(getattr(model, "_functional", model), "_nodes_by_depth", None)
    return by_depth and [
        node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]
    ]


def num_calls(layer: Any) -> int:
    """Returns in how many places of models' graphs a layer is called."""
    return len(layer._inbound_nodes)


def is_compiled(model: Any) -> bool:
    return bool(getattr(model, "compiled", False) or getattr(model, "_is_compiled", False))


def compile_arguments(model: Any) -> Mapping[str, Any]:
    """Returns the loss and metrics as `compile` was given them."""
    return model._compile_config.config if model.compiled else {}


def compiled_metrics(model: Any) -> Any:
    """Returns the object that updates the metrics given to `compile`, or None."""
    return model.compiled_metrics if is_keras_2() else model._compile_metrics


def compiled_loss(model: Any, y: Any, outputs: Any, sample_weight: Any = None) -> Any:
    """Returns the loss given to `compile`, without any penalty."""
    return model._compile_loss(y, outputs, sample_weight)


def total_loss(
    model: Any, x: Any, y: Any, outputs: Any, sample_weight: Any = None, *, training: bool
) -> Any:
    """Calls `compute_loss`, of which an override need not take `training`."""
    if is_keras_2():
        return model.compute_loss(x, y, outputs, sample_weight)
    return model._compute_loss(x, y, outputs, sample_weight, training=training)


class OutputLoss(NamedTuple):
    tracker: Any  # The metric that reports it, such as `price_loss`.
    loss: Any
    weight: float


def output_losses(model: Any) -> list[OutputLoss]:
    """Returns nothing for a model with one loss, or whose loss has not been called yet."""
    compiled = getattr(model, "_compile_loss", None)
    if compiled is None or not compiled.metrics:
        return []
    return [
        OutputLoss(tracker, each.loss, 1.0 if each.loss_weights is None else each.loss_weights)
        for tracker, each in zip(compiled.metrics, compiled._flat_losses, strict=True)
    ]


@contextlib.contextmanager
def output_losses_diverted(model: Any) -> Iterator[list[Any]]:
    """Yields a list that gets the value of each of `output_losses`, in place of its tracker.

    Keras weights those by a batch's static size, which is unknown in a graph, or has padding.
    """
    trackers = [each.tracker for each in output_losses(model)]
    values: list[Any] = [0.0] * len(trackers)
    with contextlib.ExitStack() as stack:
        for place, tracker in enumerate(trackers):
            stack.enter_context(
                updated_by(
                    tracker, lambda value, place=place, **_: values.__setitem__(place, value)
                )
            )
        yield values


@contextlib.contextmanager
def updated_by(metric: Any, update_state: Callable[..., Any]) -> Iterator[None]:
    """Replaces a method of this one metric."""
    vars(metric)["update_state"] = update_state
    try:
        yield
    finally:
        del vars(metric)["update_state"]


def call(model: Any, x: Any, *, training: bool) -> Any:
    """Calls the model, whose `call` need not take `training`."""
    if is_keras_2():
        return model(x, training=training)
    return model(x, **({"training": training} if model._call_has_training_arg else {}))


def wrapped_function(loss_or_metric: Any) -> Any:
    """Returns the function that a loss or metric wraps, or else the thing itself."""
    return getattr(loss_or_metric, "fn", None) or getattr(loss_or_metric, "_fn", loss_or_metric)


def mask_of(tensor: Any) -> Any:
    if is_keras_2():
        return getattr(tensor, "_keras_mask", None)
    return importlib.import_module("keras.src.backend.common.masking").get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    """Attaches the mask that losses and metrics will find on the tensor."""
    if is_keras_2():
        tensor._keras_mask = mask
    else:
        importlib.import_module("keras.src.backend.common.masking").set_keras_mask(tensor, mask)


def noted_on(tensor: Any, name: str) -> Any:
    """Returns what `note_on` attached, or None. JAX's arrays take no attributes of their own."""
    return importlib.import_module(_TENSOR_ATTRIBUTES).get_tensor_attr(tensor, name)


def note_on(tensor: Any, name: str, value: Any) -> None:
    importlib.import_module(_TENSOR_ATTRIBUTES).set_tensor_attr(tensor, name, value)


def slice_with_logits(outputs: Any, rows: slice) -> Any:
    """On TensorFlow, probabilities carry their logits, from which a loss is more exact."""
    piece = outputs[rows]
    if hasattr(outputs, "_keras_logits"):
        piece._keras_logits = outputs._keras_logits[rows]
    return piece


def unseeded_draws_from(generator: Any) -> contextlib.AbstractContextManager[None]:
    """Makes `keras.random` use this generator wherever a layer passes it no seed."""
    if is_keras_2():
        return contextlib.nullcontext()
    module = importlib.import_module("keras.src.random.seed_generator")
    return _replaced(module, {"global_seed_generator": lambda: generator})


def draws_made_by(wrappers: _Wrappers) -> contextlib.AbstractContextManager[None]:
    """Replaces functions of `keras.random`. Each wrapper takes the original and returns its own."""
    return _wrapped(importlib.import_module("keras.src.backend").random, wrappers)


def nn_ops_made_by(wrappers: _Wrappers) -> contextlib.AbstractContextManager[None]:
    """Likewise replaces functions of `keras.ops.nn`."""
    return _wrapped(importlib.import_module("keras.src.backend").ops.nn, wrappers)


def losses_reduced_by(wrap: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Likewise replaces what weights, masks and averages the values of every Keras loss."""
    module = importlib.import_module("keras.src.losses.loss")
    return _wrapped(module, {"reduce_weighted_values": wrap})


def _wrapped(module: Any, wrappers: _Wrappers) -> contextlib.AbstractContextManager[None]:
    return _replaced(module, {name: wrap(getattr(module, name)) for name, wrap in wrappers.items()})


@contextlib.contextmanager
def _replaced(module: Any, values: Mapping[str, Any]) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(originals)


def stateless_optimizer_class(kind: type) -> Any:
    """Returns a subclass of an optimizer that keeps within a `keras.StatelessScope`.

    For tf.distribute, Keras's TensorFlow backend writes straight to its variables. The methods
    that it overrides for that, which serve any backend, do not.
    """
    backend_class = importlib.import_module("keras.src.optimizers.optimizer").BackendOptimizer
    base = importlib.import_module("keras.src.optimizers.base_optimizer").BaseOptimizer
    neutral = {
        name: getattr(base, name)
        for name in vars(backend_class)
        if name.startswith(("assign", "_backend", "_apply", "_var_key")) and hasattr(base, name)
    }
    # As a second base they come after the optimizer's own methods, so `super()` finds them too.
    return type(kind.__name__, (kind, type("BackendNeutral", (backend_class,), neutral)), {})


def rate_or_schedule(optimizer: Any) -> Any:
    """The public `learning_rate` would give a schedule's present value, and not the schedule."""
    return optimizer._learning_rate


def weight_decay_exclusions(optimizer: Any) -> tuple[str | None, bool]:
    """Returns the pattern of the names that are spared, and whether any variable is, as itself."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return pattern and pattern.pattern, bool(getattr(optimizer, "_exclude_from_weight_decay", ()))


def build_keras_2_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Its legacy optimizers have no `build`."""
    (getattr(optimizer, "build", None) or optimizer._create_all_weights)(variables)


def seed_keras_2_layers(model: Any, next_seed: Callable[[], Any]) -> None:
    """Makes dropout and other random layers take the seed of each draw from `next_seed`."""
    for layer in model.submodules:
        generator = getattr(layer, "_random_generator", None)
        if generator is not None:
            generator._rng_type = generator.RNG_STATELESS
            generator.make_seed_for_stateless_op = next_seed
