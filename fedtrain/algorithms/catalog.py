"""The built-in algorithms and aggregators by name, and the method that a run's flags choose."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms.aggregators import catalog as aggregators
from fedtrain.algorithms.aggregators.own import Combiner, Stage
from fedtrain.algorithms.attacks.backdoor import Backdoor
from fedtrain.algorithms.attacks.base import Attack
from fedtrain.algorithms.attacks.flips import LabelFlip, SignFlip
from fedtrain.algorithms.attacks.omniscient import ALittleIsEnough, InnerProductManipulation
from fedtrain.algorithms.ditto import Ditto
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.algorithms.fedbn import FedBN
from fedtrain.algorithms.feddyn import FedDyn
from fedtrain.algorithms.fednova import FedNova
from fedtrain.algorithms.fedper import FedPer
from fedtrain.algorithms.fedprox import FedProx
from fedtrain.algorithms.fedrep import FedRep
from fedtrain.algorithms.fedsam import FedSAM
from fedtrain.algorithms.fedsgd import FedSGD
from fedtrain.algorithms.flars_clients import FlarsClients
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.mime_lite import MimeLite
from fedtrain.algorithms.moon import Moon
from fedtrain.algorithms.private_draws import accountant_for
from fedtrain.algorithms.samplers import MinSeparation, Poisson, PowerOfChoice, Sampler
from fedtrain.algorithms.scaffold import Scaffold
from fedtrain.algorithms.settings import (
    OPTIMIZER_ARGUMENTS,
    AggregatorChoice,
    AlgorithmChoice,
    AttackChoice,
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
    "fednova": FedNova,
    "feddyn": FedDyn,
    "moon": Moon,
    "fedsam": FedSAM,
    "fedper": FedPer,
    "fedrep": FedRep,
    "fedbn": FedBN,
    "ditto": Ditto,
}
SAMPLERS: dict[str, type[Sampler]] = {
    "uniform": Sampler,
    "poisson": Poisson,
    "power_of_choice": PowerOfChoice,
    "min_separation": MinSeparation,
}
ATTACKS: dict[str, type[Attack]] = {
    "label_flip": LabelFlip,
    "sign_flip": SignFlip,
    "ipm": InnerProductManipulation,
    "alie": ALittleIsEnough,
    "backdoor": Backdoor,
}
# The flags that may name a class of the user's, and what that may be a subclass of.
OWN_CLASSES: dict[str, tuple[type, ...]] = {
    "algorithm": (FedAvg,),
    "sampler": (Sampler,),
    "aggregator": (Stage, Combiner),
    "attack": (Attack,),
}
# The built-in parts that each flag chooses among. A part's own flags count only if it is chosen.
_CHOICES: dict[str, Mapping[str, type]] = {
    "algorithm": ALGORITHMS,
    "sampler": SAMPLERS,
    "aggregator": aggregators.STAGES | aggregators.COMBINERS,
    "attack": ATTACKS,
}
# Whose clients send what a server optimizer's `needs_extras` asks for.
_SENDERS: dict[tuple[str, ...], type[FedAvg]] = {rule_of("flars").needs_extras: FlarsClients}

SECTIONS = (
    Section("Rounds and local training.", (RoundSettings, LocalTraining)),
    Section("Optimizers.", (ClientOptimizerSettings, ServerOptimizerSettings, OptimizerArguments)),
    Section("Algorithms.", (AlgorithmChoice, *ALGORITHMS.values())),
    Section("Aggregators.", (AggregatorChoice, *aggregators.LINKS)),
    Section("Attacks.", (AttackChoice, *ATTACKS.values())),
    Section("Who takes part, and when.", (SamplerChoice, *SAMPLERS.values(), ClockSettings)),
)
OPTIONS = options_of(*SECTIONS)
_OPTIONS_OF_PARTS = options_of(
    *(kind for kinds in _CHOICES.values() for kind in kinds.values()), *aggregators.SWITCHED_ON
)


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
    own = own or {}
    (own_algorithm,) = own.get("algorithm", [None])
    (sampler,) = own.get("sampler", [None])
    kind, algorithm_flag = _algorithm_kind(flags, own_algorithm)
    if flags["server_learning_rate"] is None:
        flags["server_learning_rate"] = kind.default_server_rates.get(flags["server_optimizer"])
    client = build(ClientOptimizerSettings, flags, given_arguments=_arguments(flags, "client"))
    server = build(ServerOptimizerSettings, flags, given_arguments=_arguments(flags, "server"))
    client_optimizer = make_optimizer(client)
    algorithm = own_algorithm or build(
        kind, flags, client_optimizer=client_optimizer, client_clip_norm=flags["client_clip_norm"]
    )
    chosen = {} if own_algorithm else values_of(algorithm)
    if sampler is None:
        sampler = build(_sampler_kind(flags["sampler"]), flags)
        chosen |= values_of(sampler)
    aggregator = aggregators.choose_chain(
        items_of("aggregator", flags["aggregator"]),
        own.get("aggregator", ()),
        flags,
        lambda: _private_parts(flags, sampler),
    )
    (attack,) = own.get("attack", [None])
    if attack is None and (attack := _built_in_attack(flags)):
        chosen |= values_of(attack)
    attacking = build(AttackChoice, flags)
    chosen |= values_of(*aggregator.links, attacking)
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
        attack=attack,
        attacking=attacking,
        personal_layers=build(AlgorithmChoice, flags).personal_layers,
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
    for link in aggregators.SWITCHED_ON:
        is_on = any(flags.get(switch) not in (None, "") for switch in link.switched_on_by)
        used.update(options_of(link) if is_on else link.switched_on_by)
    unused = _OPTIONS_OF_PARTS.keys() - used
    return unused | ({"attacker_fraction"} if flags.get("attack") in (None, "none") else set())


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


def _built_in_attack(flags: Mapping[str, Any]) -> Attack | None:
    if (name := flags["attack"]) in ATTACKS:
        return build(ATTACKS[name], flags)
    if name != "none" and ":" not in name:
        raise UsageError(
            f"--attack={name} is unknown. Choose from: none, {', '.join(ATTACKS)}; or give your "
            "own as file.py:Class."
        )
    return None


def _private_parts(flags: Mapping[str, Any], sampler: Sampler) -> dict[str, Any]:
    """Returns the private mean's fields that follow from who takes part."""
    was_in_first_release = type(sampler) is Sampler and not (
        flags["client_profiles"] or flags["dp_target_epsilon"]
    )
    return {
        "accountant": accountant_for(sampler, flags["dp_mechanism"]),
        "cohort_size": None if was_in_first_release else flags["clients_per_round"],
    }


def _refuse_unused(flags: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
    """Refuses a flag of a part that is not in use, which would be ignored."""
    for name, option in _OPTIONS_OF_PARTS.items():
        # Release 0.1.0 let a 0 pass for any of its flags.
        is_set = flags[name] or (option.added_later and flags[name] is not None)
        if name not in chosen and is_set and flags[name] != option.default:
            advice = "Add that, or remove it."
            if _begins_as_an_own_class(name, flags):
                advice += f" For an argument of your own class, write --own_{name}."
            needed = " or ".join(_flags_that_use(name))
            raise UsageError(f"--{name}={flags[name]} has no effect without {needed}. {advice}")


def _flags_that_use(option: str) -> list[str]:
    choices = [
        f"--{flag}={choice}"
        for flag, kinds in _CHOICES.items()
        for choice, kind in kinds.items()
        if option in options_of(kind)
    ]
    links = [link for link in aggregators.SWITCHED_ON if option in options_of(link)]
    return choices + [f"--{switch}" for link in links for switch in link.switched_on_by]


def _begins_as_an_own_class(option: str, flags: Mapping[str, Any]) -> bool:
    """As `moon_mu` does beside --algorithm=mine.py:Moon."""
    return any(
        option.replace("_", "").startswith(item.rpartition(":")[2].lower())
        for flag in OWN_CLASSES
        for item in items_of(flag, flags[flag])
        if ":" in item
    )
