"""Builds TFF's own algorithm from our settings, and refuses those that it has no match for."""

from collections.abc import Mapping
from typing import Any

from fedtrain.algorithms.aggregators.bounds import Clipping, Quantile, Zeroing
from fedtrain.algorithms.method import Method
from fedtrain.core.errors import UsageError

# TFF's builder for each optimizer, and the arguments that it takes besides the rate.
_OPTIMIZERS = {
    "sgd": ("build_sgdm", ("momentum",)),
    "adagrad": ("build_adagrad", ("initial_accumulator_value", "epsilon")),
    "adam": ("build_adam", ("beta_1", "beta_2", "epsilon")),
    "yogi": ("build_yogi", ("beta_1", "beta_2", "epsilon", "initial_accumulator_value")),
}
_ALWAYS_OFF = ("nesterov", "epsilon_outside_root")  # Arguments of ours that TFF's lack.


def build_learning_process(tff: Any, method: Method, model_fn: Any) -> Any:
    client, server = (
        _optimizer(tff, side.optimizer, side.learning_rate or 0.0, side.arguments)
        for side in (method.client, method.server)
    )
    name = method.flags()["algorithm"]
    algorithms = tff.learning.algorithms
    aggregator = _aggregator(tff, method)
    if name == "fedsgd":
        return algorithms.build_fed_sgd(model_fn, server, model_aggregator=aggregator)
    is_mime = name == "mime_lite"
    build = algorithms.build_weighted_mime_lite if is_mime else algorithms.build_weighted_fed_avg
    weighting = tff.learning.ClientWeighting[
        "UNIFORM" if method.weighting == "uniform" else "NUM_EXAMPLES"
    ]
    return build(model_fn, client, server, client_weighting=weighting, model_aggregator=aggregator)


def _optimizer(tff: Any, name: str, rate: float, arguments: Mapping[str, Any]) -> Any:
    """Returns TFF's optimizer of that name, given arguments under Keras's names."""
    builder, _ = _OPTIMIZERS[name]
    renamed = {
        key.replace("accumulator", "preconditioner"): float(value)
        for key, value in arguments.items()
        if key not in _ALWAYS_OFF
    }
    return getattr(tff.learning.optimizers, builder)(float(rate), **renamed)


def _aggregator(tff: Any, method: Method) -> Any:
    def adaptive(quantile: Quantile, **scale: float) -> Any:
        return tff.aggregators.PrivateQuantileEstimationProcess.no_noise(
            quantile.initial, quantile.target, quantile.rate, **scale
        )

    factory = tff.aggregators.MeanFactory()
    stages: Any = method.aggregator.stages
    for stage in reversed(stages):
        if isinstance(stage, Clipping):
            bound = stage.norm or adaptive(Clipping.quantile)
            factory = tff.aggregators.clipping_factory(bound, factory)
        else:
            bound = stage.norm or adaptive(Zeroing.quantile, multiplier=2.0, increment=1.0)
            factory = tff.aggregators.zeroing_factory(bound, factory)
    return factory


def refuse_what_tff_lacks(method: Method) -> None:
    def refuse(flag: str, reason: str = "TFF does not have it") -> None:
        raise UsageError(
            f"--engine=tff cannot run {flag}: {reason}.\n"
            "Remove that flag, or use --engine=local in the default environment."
        )

    flags = method.flags()
    name = flags["algorithm"]
    unseeded = "TFF's randomness for it has no seed, so a resumed run would differ"
    if name == "fedprox":
        refuse("--algorithm=fedprox", "TFF 0.87 gives the proximal term the wrong sign")
    if name not in ("fedavg", "fedsgd", "mime_lite"):
        refuse(f"--algorithm={name}")
    for link in method.aggregator.links:
        if switch := link.switch_in(flags):
            refuse(f"--{switch}", unseeded)
    has_others = any(not isinstance(s, Clipping | Zeroing) for s in method.aggregator.stages)
    if has_others or not method.aggregator.combiner.is_weighted_mean:
        refuse(method.combiner_flag)
    if method.local_training.clip_norm:
        refuse("--client_clip_norm")
    if method.weighting == "tokens":
        refuse("--client_weighting=tokens")
    if method.weighting == "uniform" and name == "fedsgd":
        refuse("--client_weighting=uniform with fedsgd")
    for settings in (method.client, method.server):
        side, name = settings.name, settings.optimizer
        if name not in _OPTIMIZERS:
            refuse(f"--{side}_optimizer={name}", f"it takes {', '.join(_OPTIMIZERS)}")
        for argument, value in settings.arguments.items():
            if argument not in _OPTIMIZERS[name][1] and (value or argument not in _ALWAYS_OFF):
                refuse(f"--{side}_{name}_{argument}")
