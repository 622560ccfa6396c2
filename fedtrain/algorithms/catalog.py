"""The built-in algorithms and aggregators by name, and the method that a run's flags choose."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms.aggregators.base import Combiner, Mean, Stage
from fedtrain.algorithms.aggregators.bounds import Clipping, Zeroing
from fedtrain.algorithms.aggregators.byzantine import Krum, Median, TrimmedMean
from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.aggregators.privacy import PrivateMean
from fedtrain.algorithms.aggregators.quantization import Quantization
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.fedprox import FedProx
from fedtrain.algorithms.fedsgd import FedSGD
from fedtrain.algorithms.flars_clients import FlarsClients
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.mime_lite import MimeLite
from fedtrain.algorithms.private_draws import accountant_for
from fedtrain.algorithms.samplers import MinSeparation, Poisson, PowerOfChoice, Sampler
from fedtrain.algorithms.scaffold import Scaffold
from fedtrain.algorithms.settings import (
    OPTIMIZER_ARGUMENTS,
    AggregatorChoice,
    AlgorithmChoice,
    ClockSettings,
    LocalTraining,
    OptimizerArguments,
    RoundSettings,
    SamplerChoice,
)
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import Section, build, options_of, values_of
from fedtrain.optimizers.catalog import parse_arguments, rule_of
from fedtrain.optimizers.rules import Optimizer
from fedtrain.optimizers.settings import (
    ClientOptimizerSettings,
    OptimizerSettings,
    ServerOptimizerSettings,
)

ALGORITHMS: dict[str, type[FedAvg]] = {
    "fedavg": FedAvg,
    "fedsgd": FedSGD,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "mime_lite": MimeLite,
}
SAMPLERS: dict[str, type[Sampler]] = {
    "uniform": Sampler,
    "poisson": Poisson,
    "power_of_choice": PowerOfChoice,
    "min_separation": MinSeparation,
}
# The flags that may name a class of the user's, and what that must be a subclass of.
OWN_CLASSES: dict[str, type] = {"algorithm": FedAvg, "sampler": Sampler}
# What --aggregator can name.
STAGES: dict[str, type[Stage]] = {stage.name: stage for stage in (Zeroing, Clipping)}
COMBINERS: dict[str, type[Combiner]] = {c.name: c for c in (Mean, Median, TrimmedMean, Krum)}
# The links that a flag of their own adds at the end. Rounding comes before the private mean's
# clip, so that it cannot take an update past it.
_SWITCHED_ON: tuple[type[Stage], ...] = (Quantization, PrivateMean)
_LINKS = (*STAGES.values(), *COMBINERS.values(), *_SWITCHED_ON)
# The built-in parts that each flag chooses among. A part's own flags count only if it is chosen.
_CHOICES: dict[str, Mapping[str, type]] = {
    "algorithm": ALGORITHMS,
    "sampler": SAMPLERS,
    "aggregator": {**STAGES, **COMBINERS},
}
# Whose clients send what a server optimizer's `needs_extras` asks for.
_SENDERS: dict[tuple[str, ...], type[FedAvg]] = {rule_of("flars").needs_extras: FlarsClients}

SECTIONS = (
    Section("Rounds and local training.", (RoundSettings, LocalTraining)),
    Section("Optimizers.", (ClientOptimizerSettings, ServerOptimizerSettings, OptimizerArguments)),
    Section("Algorithms.", (AlgorithmChoice, *ALGORITHMS.values())),
    Section("Aggregators.", (AggregatorChoice, *_LINKS)),
    Section("Who takes part, and when.", (SamplerChoice, *SAMPLERS.values(), ClockSettings)),
)
OPTIONS = options_of(*SECTIONS)


def choose_method(
    flags: Mapping[str, Any],
    make_optimizer: Callable[[OptimizerSettings], Optimizer],
    own: Mapping[str, Sequence[Any]] | None = None,
    own_arguments: Mapping[str, Any] | None = None,
) -> Method:
    """Returns the method that the flags describe, if it makes sense.

    Args:
      flags: Values by flag name. Those that are left out have their defaults.
      make_optimizer: Builds one side's optimizer. Only a caller above can build those of Keras.
      own: The user's instances, by the flag that names them and in its order. Until they are
        loaded, the base class stands in for a `file.py:Class`.
      own_arguments: What they were made with, by flag name.
    """
    flags = {
        name: o.parse(flags[name]) if name in flags else o.default for name, o in OPTIONS.items()
    }
    (own_algorithm,) = (own or {}).get("algorithm", [None])
    (sampler,) = (own or {}).get("sampler", [None])
    kind, algorithm_flag = _algorithm_kind(flags, own_algorithm)
    if flags["server_learning_rate"] is None:
        flags["server_learning_rate"] = kind.default_server_rates.get(flags["server_optimizer"])
    client = build(ClientOptimizerSettings, flags, given_arguments=_arguments(flags, "client"))
    server = build(ServerOptimizerSettings, flags, given_arguments=_arguments(flags, "server"))
    client_optimizer = make_optimizer(client)
    algorithm = own_algorithm or build(
        kind, flags, client_optimizer=client_optimizer, client_clip_norm=flags["client_clip_norm"]
    )
    chosen = values_of(*([] if own_algorithm else [algorithm]))
    if sampler is None:
        sampler = build(_sampler_kind(flags["sampler"]), flags)
        chosen |= values_of(sampler)
    aggregator = _aggregator(flags, sampler)
    chosen |= values_of(*aggregator.links)
    _refuse_unused(flags, chosen)
    others = options_of(OptimizerArguments, *SECTIONS[2:])
    switch = aggregator.combiner.switch_in(flags)
    return Method(
        round=build(RoundSettings, flags),
        clock=build(ClockSettings, flags),
        local_training=build(LocalTraining, flags),
        client=client,
        server=server,
        client_optimizer=client_optimizer,
        server_optimizer=make_optimizer(server),
        algorithm=algorithm,
        aggregator=aggregator,
        sampler=sampler,
        algorithm_flag=algorithm_flag,
        combiner_flag=f"--{switch}" if switch else f"--aggregator={flags['aggregator']}",
        sampler_flag=f"--sampler={flags['sampler']}",
        other_flags={name: chosen.get(name, flags[name]) for name in others}
        | dict(own_arguments or {}),
    )


def items_of(flag: str, value: Any) -> list[Any]:
    """Returns the parts that a flag's value names: built-in names, references and objects."""
    if value is None:
        return []
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if flag != "aggregator":
        return [value]
    if isinstance(value, list | tuple):
        return [item for each in value for item in items_of(flag, each)]
    if not isinstance(value, str):
        return [value]
    # A run records absolute paths, whose folders may have a + or a comma in their names.
    names = [name.strip() for name in re.findall(r"/[^:]*:\w+|[^+,]+", value)] or [""]
    return [n for name in names for n in (("zeroing", "clipping") if name == "robust" else [name])]


def unused_options(flags: Mapping[str, Any]) -> set[str]:
    """Returns the flags of the built-in parts that these flags, checked or not, do not choose."""
    used: set[str] = set()
    for flag, kinds in _CHOICES.items():
        for name in items_of(flag, flags.get(flag, OPTIONS[flag].default)):
            used.update(options_of(kinds[name]) if name in kinds else ())
    for link in _SWITCHED_ON:
        is_on = any(flags.get(switch) not in (None, "") for switch in link.switched_on_by)
        used.update(options_of(link) if is_on else link.switched_on_by)
    parts = [kind for kinds in _CHOICES.values() for kind in kinds.values()]
    return options_of(*parts, *_SWITCHED_ON).keys() - used


def _arguments(flags: Mapping[str, Any], side: str) -> dict[str, Any]:
    return parse_arguments(flags[OPTIMIZER_ARGUMENTS], side, flags[f"{side}_optimizer"])


def _algorithm_kind(flags: Mapping[str, Any], own: FedAvg | None) -> tuple[Any, str]:
    """Returns the algorithm's class, or the user's instance, and the flag that chose it."""
    name, optimizer = flags["algorithm"], flags["server_optimizer"]
    if name not in ALGORITHMS and ":" not in name:
        raise UsageError(
            f"--algorithm={name} is unknown. Choose from: {', '.join(ALGORITHMS)}; or give your "
            "own as file.py:Class. FedAdam and its kin, and FLARS, are set by --server_optimizer."
        )
    if not (extras := rule_of(optimizer).needs_extras):
        return own or ALGORITHMS.get(name, FedAvg), f"--algorithm={name}"
    if name != OPTIONS["algorithm"].default:
        raise UsageError(
            f"--server_optimizer={optimizer} decides what clients send, so it takes no other "
            f"algorithm. Drop it, or --algorithm={name}."
        )
    return _SENDERS[extras], f"--server_optimizer={optimizer}"


def _sampler_kind(name: str) -> type[Sampler]:
    if name not in SAMPLERS and ":" not in name:
        raise UsageError(
            f"--sampler={name} is unknown. Choose from: {', '.join(SAMPLERS)}; or give your own "
            "as file.py:Class."
        )
    return SAMPLERS.get(name, Sampler)


def _aggregator(flags: Mapping[str, Any], sampler: Sampler) -> Chain:
    text = flags["aggregator"]
    names = items_of("aggregator", text)
    *stages, combiner = (*names, Mean.name) if names[-1] in STAGES else names
    if combiner not in COMBINERS or len({*stages} & {*STAGES}) != len(stages):
        raise UsageError(
            f"--aggregator={text} is not a chain of aggregators. Give any of "
            f"{' and '.join(STAGES)} (robust is both), once each, then at most one of "
            f"{', '.join(COMBINERS)}, joined by +. An example: clipping+median."
        )
    links, last = [STAGES[name] for name in stages], COMBINERS[combiner]
    for link in _SWITCHED_ON:
        if not (switch := link.switch_in(flags)):
            continue
        if not issubclass(link, Combiner):
            links.append(link)
        elif stages or not last.is_weighted_mean:
            raise UsageError(
                f"--{switch} clips and averages by itself, and its epsilon would not "
                f"cover --aggregator={text}. Remove that flag; --dp_clip_norm sets the clip."
            )
        else:
            last = link
    others = _private_parts(flags, sampler) if last is PrivateMean else {}
    return Chain(tuple(build(link, flags) for link in links), build(last, flags, **others))


def _private_parts(flags: Mapping[str, Any], sampler: Sampler) -> dict[str, Any]:
    """Returns the private mean's fields that follow from who takes part."""
    is_new = type(sampler) is not Sampler or flags["client_profiles"] or flags["dp_target_epsilon"]
    return {
        "accountant": accountant_for(sampler, flags["dp_mechanism"]),
        "cohort_size": flags["clients_per_round"] if is_new else None,
    }


def _refuse_unused(flags: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    """Refuses a flag of a part that is not in use, which would be ignored."""
    for name, option in options_of(*ALGORITHMS.values(), *SAMPLERS.values(), *_LINKS).items():
        if name not in chosen and flags[name] and flags[name] != option.default:
            needed = [
                f"--{flag}={choice}"
                for flag, kinds in (("algorithm", ALGORITHMS), ("sampler", SAMPLERS))
                for choice, kind in kinds.items()
                if name in options_of(kind)
            ]
            needed += [
                f"--{switch}"
                for link in _LINKS
                if name in options_of(link)
                for switch in link.switched_on_by or [f"aggregator={link.name}"]
            ]
            is_namesake = any(
                name.replace("_", "").startswith(item.rpartition(":")[2].lower())
                for flag in OWN_CLASSES
                for item in items_of(flag, flags[flag])
                if ":" in item
            )
            namesake = f" For an argument of your own class, write --own_{name}." * is_namesake
            raise UsageError(
                f"--{name}={flags[name]} has no effect without {' or '.join(needed)}. "
                f"Add that, or remove it.{namesake}"
            )
