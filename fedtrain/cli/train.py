"""`fedtrain train`: trains, or carries on where the same command left off."""

from fedtrain.assembly import config
from fedtrain.cli import flags

USAGE = """fedtrain train [--flag=value ...]

Trains in <root_output_dir>/<exp_name>, from that folder's newest sound checkpoint if it has one.
With no flags it trains on the bundled digits."""


def main(argv: list[str]) -> int:
    arguments = flags.parse(argv, *config.SECTIONS, usage=USAGE)

    from fedtrain.assembly.training import run_training

    run_training(arguments.given)
    return 0
