"""`fedtrain privacy`: the epsilon of a run that is only planned, or the noise for a target."""

import dataclasses

from fedtrain.algorithms.aggregators.privacy import PrivateMean
from fedtrain.algorithms.samplers import MinSeparation
from fedtrain.algorithms.settings import RoundSettings, SamplerChoice
from fedtrain.assembly.config import RunSettings
from fedtrain.cli import flags
from fedtrain.cli.json_output import OutputSettings, print_json
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import Section, setting

USAGE = """fedtrain privacy --num_clients=N --dp_noise_multiplier=Z [--flag=value ...]

Prints the epsilon that `fedtrain train` would end with, and trains nothing. With
--dp_target_epsilon in place of the multiplier, it finds the multiplier that the run would use."""


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The run."""

    num_clients: int | None = setting(None, "The number of training clients.", minimum=1)
    clients_per_round: int = setting(
        RoundSettings.clients_per_round, "Clients sampled in each round.", minimum=1
    )
    total_rounds: int = setting(RunSettings.total_rounds, "The last round.", minimum=1)


_PRIVACY = Section("Privacy.", (PrivateMean, SamplerChoice, MinSeparation))


def main(argv: list[str]) -> int:
    arguments = flags.parse(argv, Sizes, _PRIVACY, OutputSettings, usage=USAGE)
    sizes, given = arguments.settings(Sizes), dict(arguments.given)
    if sizes.num_clients is None:
        raise UsageError("Epsilon depends on the size of the population. Add --num_clients.")
    if all(given.get(flag) is None for flag in PrivateMean.switched_on_by):
        raise UsageError("Give --dp_noise_multiplier, or --dp_target_epsilon to have it found.")
    given.setdefault("clients_per_round", min(sizes.clients_per_round, sizes.num_clients))
    for name in ("num_clients", "total_rounds", "json"):
        given.pop(name, None)

    from fedtrain.assembly.privacy import forecast

    found = forecast(given, sizes.num_clients, sizes.total_rounds)
    if arguments.settings(OutputSettings).json:
        print_json(found)
    else:
        print(
            f"Epsilon           {found['epsilon']:.6g} at delta {found['delta']:g}, after "
            f"{sizes.total_rounds:,} rounds\n"
            f"Noise multiplier  {found['noise_multiplier']}\n"
            f"Assumes           {found['assumes']}"
        )
    return 0
