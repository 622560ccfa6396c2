"""Turns a sweep's command line into cells, each with the flags of a `fedtrain train`."""

import dataclasses
import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fedtrain.assembly.config import FLAG_NAMES, OPTIONS, Config, is_open_ended, unknown_flag
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import text_of
from fedtrain.report.comparison import INCIDENTAL
from fedtrain.storage.folder import RunFolder, open_folder
from fedtrain.sweep import grid
from fedtrain.sweep.cell_process import Job


@dataclasses.dataclass(frozen=True)
class Cell:
    sweep: RunFolder
    varied: dict[str, str]
    fixed: Mapping[str, Any]

    @property
    def name(self) -> str:
        return grid.cell_name(self.varied)

    def given(self, **defaults: Any) -> dict[str, Any]:
        place = {"root_output_dir": _absolute(self.sweep), "exp_name": self.name}
        return {**defaults, **self.fixed, **self.varied, **place}

    def mistake(self) -> str | None:
        """Says why the cell cannot run, as far as its flags alone show."""
        try:
            Config.from_flags(self.given())
        except UsageError as error:
            return str(error)
        return None

    def job(self, program: str, workers: int, started_at: float) -> Job:
        given = self.given(workers=workers)
        config = Config.from_flags(given)
        has_own_code = (
            config.hooks.hooks or ":" in f"{config.run.model}{config.method.algorithm_flag}"
        )
        process_key = (
            f"{config.engine.engine} {config.backend.backend} {config.backend.kernel_threads}"
        )
        secs = config.checkpoints.max_wall_secs
        return Job(
            self.name,
            program,
            ["train", *(f"--{name}={text_of(value)}" for name, value in given.items())],
            os.getcwd(),
            _absolute(self.sweep),
            None if has_own_code else process_key,
            time.time() + secs - (time.monotonic() - started_at) if secs else None,
        )

    def note_finished(self) -> None:
        self.sweep.write(self._note_name, self._note())

    def was_finished_as_asked(self) -> bool:
        """With other flags, a finished cell goes to `train` again, which extends or refuses it."""
        return bool(
            open_folder(self.sweep, self.name).entry("results.csv")
            and self.sweep.entry(self._note_name)
            and self.sweep.read(self._note_name) == self._note()
        )

    @property
    def _note_name(self) -> str:
        return f"logs/{self.name}.finished"

    def _note(self) -> bytes:
        asked = {name: value for name, value in self.given().items() if name not in INCIDENTAL}
        return json.dumps(asked, sort_keys=True).encode()


def make_cells(
    sweep: RunFolder, grids: Sequence[str], seeds: Sequence[str], fixed: Mapping[str, Any]
) -> list[Cell]:
    """A later grid over the same flags replaces an earlier one, as with any flag."""
    axes = {axis.names: axis for axis in map(_checked_axis, grids)}
    seed_axis = axes.pop(("seed",), grid.Axis(("seed",), ((str(fixed.get("seed", 0)),),)))
    if seeds:
        seed_axis = grid.Axis(("seed",), tuple((seed,) for seed in seeds))
    names = [name for axis in (*axes.values(), seed_axis) for name in axis.names]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"The grid varies --{twice[0]} twice. Name it in one --grid only.")
    for (seed,) in seed_axis.steps:
        OPTIONS["seed"].parse(seed)
    cells = [Cell(sweep, each, fixed) for each in grid.combinations([*axes.values(), seed_axis])]
    return list({cell.name: cell for cell in cells}.values())


def _checked_axis(text: str) -> grid.Axis:
    axis = grid.parse_axis(text)
    names = tuple(FLAG_NAMES.get(name, name) for name in axis.names)
    for name in names:
        if name in ("root_output_dir", "exp_name"):
            raise UsageError(f"--grid cannot vary --{name}: the sweep names each cell's folder.")
        if name not in OPTIONS and not is_open_ended(name):
            raise UsageError(f"--grid={text}: {unknown_flag(name, OPTIONS)}")
    return grid.Axis(names, axis.steps)


def _absolute(folder: RunFolder) -> str:
    return os.path.abspath(str(folder)) if folder.is_local else str(folder)
