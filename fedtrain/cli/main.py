"""The `fedtrain` command: finds the subcommand, and turns its errors into an exit status."""

import importlib
import io
import sys
from typing import NoReturn

from fedtrain import __version__
from fedtrain.core.console import exit_status_of
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import did_you_mean
from fedtrain.loop.signals import exiting_on_signals

# Each is `main(argv) -> int` in the module of that name beside this one, imported when called.
SUBCOMMANDS = {
    "train": "Train a model, or carry on where the same command left off",
    "resume": "Carry on a run with the settings in its checkpoint",
    "status": "Show how far a run has come",
    "verify": "Check each of a run's checkpoints for damage",
    "export": "Write a run's model as a .keras file or a SavedModel",
    "evaluate": "Score a run's model on its test data or on other data",
    "predict": "Write a run's predictions for a file, as CSV or arrays",
    "report": "Make an HTML page of one or more runs",
    "sweep": "Train a grid of settings",
    "privacy": "Work out a private run's epsilon, or its noise, without training",
}


def main() -> NoReturn:
    sys.exit(run_command(sys.argv[1:]))


def run_command(argv: list[str]) -> int:
    """Runs `fedtrain *argv` and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack a letter of some name.
        sys.stdout.reconfigure(errors="backslashreplace")
    with exiting_on_signals():
        return exit_status_of(lambda: _dispatch(argv))


def _dispatch(argv: list[str]) -> int:
    name, *arguments = argv or ["--help"]
    if name == "help" and arguments:
        name, arguments = arguments[0], ["--help"]
    if name in SUBCOMMANDS:
        return importlib.import_module(f"fedtrain.cli.{name}").main(arguments)
    if name in ("help", "--help", "-h"):
        print("usage: fedtrain COMMAND [--flag=value ...]\n")
        for command, summary in SUBCOMMANDS.items():
            print(f"  {command:<10}{summary}")
        print("\n`fedtrain COMMAND --help` lists a command's flags.")
        return 0
    if name == "--version":
        print("fedtrain", __version__)
        return 0
    if name.startswith("-"):
        raise UsageError(f"A command comes before the flags, as in `fedtrain train {name}`.")
    raise UsageError(
        f"There is no command {name!r}.{did_you_mean(name, SUBCOMMANDS)}\n"
        f"The commands are {', '.join(SUBCOMMANDS)}."
    )
