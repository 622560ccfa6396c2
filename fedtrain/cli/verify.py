"""`fedtrain verify`: whether each checkpoint of a run is sound."""

import dataclasses

from fedtrain.checkpoint import inspection
from fedtrain.cli import flags
from fedtrain.cli.json_output import OutputSettings, print_json
from fedtrain.storage.folder import open_folder

USAGE = """fedtrain verify RUN [--json]

Reads every checkpoint of a run, or the one that RUN names, and checks it against its digests.
Changes nothing. Exits with 1 if any is damaged or cannot be read."""


def main(argv: list[str]) -> int:
    arguments = flags.parse(argv, OutputSettings, usage=USAGE, positional=["RUN"])
    folder = open_folder(arguments.positional[0])
    verdicts = inspection.verify(folder)
    ok = not any(verdict.is_trouble for verdict in verdicts)
    if arguments.settings(OutputSettings).json:
        checkpoints = [dataclasses.asdict(verdict) for verdict in verdicts]
        print_json({"run": str(folder), "ok": ok, "checkpoints": checkpoints})
    else:
        width = max(len(verdict.name) for verdict in verdicts)
        for verdict in verdicts:
            detail = verdict.reason or f"{verdict.bytes:,} bytes"
            print(f"{verdict.name:<{width}}  {verdict.status:<10}  {detail}")
        sound = sum(verdict.status == "sound" for verdict in verdicts)
        print(f"Sound: {sound} of {len(verdicts)}.")
    return 0 if ok else 1
