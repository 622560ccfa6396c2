"""`fedtrain resume`: carries on a run with the settings in its checkpoint."""

import shlex

from fedtrain.assembly import config, own_classes
from fedtrain.assembly.run_files import FLAGS_FILE
from fedtrain.checkpoint import loading, reading
from fedtrain.checkpoint.errors import CorruptCheckpointError
from fedtrain.cli import flags
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.storage.folder import open_folder, split_location

USAGE = """fedtrain resume RUN [--flag=value ...]

Carries on a run, wherever it has been moved. Its settings come from its newest sound checkpoint,
and flags override them, as in --total_rounds=500 or --data=NEW_PATH."""

_SETTINGS = loading.Needs(("config/",), keeps_clients=False)


def main(argv: list[str]) -> int:
    arguments = flags.parse(
        argv, *config.SECTIONS, usage=USAGE, positional=["RUN"], has_own_classes=True
    )
    if {"root_output_dir", "exp_name"} & arguments.given.keys():
        raise UsageError(
            "RUN says where the run is, so leave out --root_output_dir and --exp_name. To branch "
            "off into another folder, use `fedtrain train --init_from=RUN`."
        )
    folder = open_folder(arguments.positional[0])
    parent, name = split_location(folder)
    if reading.is_checkpoint(folder):
        raise UsageError(
            f"{folder} is one checkpoint, and a run goes on from its newest. Use `fedtrain resume "
            f"{parent}`, or start a new run from it with `fedtrain train --init_from={folder}`."
        )
    # Damage is for the loop to report and clear away, unless nothing sound is left.
    try:
        newest = reading.find_checkpoint(folder, needs=_SETTINGS)
        saved = (newest or reading.load_checkpoint(folder)).config
    except CorruptCheckpointError as error:
        words = [f"--flagfile={folder.location(FLAGS_FILE)}", f"--root_output_dir={parent}"]
        command = shlex.join(["fedtrain", "train", *words, f"--exp_name={name}"])
        again = f"`{command}`" if folder.entry(FLAGS_FILE) else "the command that began it"
        raise FedtrainError(
            f"{error}\nSo its settings cannot be read. Copy the run again or, to train from round "
            f"0, add --allow_fresh_start to {again}."
        ) from None
    if "model" not in saved or saved.get("from_python"):
        raise UsageError(
            f"{folder} was started by a Python program, whose code is not in the checkpoint. "
            "Run that program again, and it will carry on."
        )
    place = {"root_output_dir": str(parent), "exp_name": name}

    from fedtrain.assembly.training import run_training

    prefixes = own_classes.prefixes_in({**saved, **arguments.given})
    repeated = {
        name: value
        for name, value in config.repeatable(saved).items()
        if not config.is_class_flag(name) or name.startswith(prefixes)  # It may be replaced.
    }
    run_training(config.merge(repeated, arguments.given, place))
    return 0
