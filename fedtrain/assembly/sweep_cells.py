"""Turns a sweep's command line into cells, each with the flags of a `fedtrain train`."""

import dataclasses
import os
import sys
import time
from collections.abc import Container, Mapping, Sequence
from typing import Any

from fedtrain.assembly import own_classes
from fedtrain.assembly.config import FLAG_NAMES, OPTIONS, Config
from fedtrain.assembly.sweep_flags import idle_flags, is_harmless
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import text_of
from fedtrain.hooks.trackers.hook import Trackers
from fedtrain.report.comparison import INCIDENTAL
from fedtrain.storage.folder import RunFolder
from fedtrain.sweep import grid
from fedtrain.sweep.cell_process import Job
from fedtrain.sweep.cuda_support import has_cuda


@dataclasses.dataclass(frozen=True)
class Cell:
    sweep: RunFolder
    varied: dict[str, str]
    fixed: Mapping[str, Any]

    @property
    def name(self) -> str:
        return grid.cell_name(self.varied)

    def given(self, **defaults: Any) -> dict[str, Any]:
        place = {"root_output_dir": self.sweep.path(), "exp_name": self.name}
        return {**defaults, **self.fixed, **self.varied, **place}

    def without(self, names: Container[str]) -> "Cell":
        """A harmless plain flag stays, because cells that have begun have recorded it."""
        varied = {name: text for name, text in self.varied.items() if name not in names}
        fixed = {
            name: value
            for name, value in self.fixed.items()
            if name not in names or (name not in self.varied and is_harmless(name, value))
        }
        return Cell(self.sweep, varied, fixed)

    def mistake(self) -> str | None:
        """Says why the cell cannot run, as far as its flags alone show."""
        try:
            Trackers(Config.from_flags(self.given()).hooks.trackers)
        except UsageError as error:
            return str(error)
        return None

    def job(self, program: str, workers: int, started_at: float) -> Job:
        given = self.given(workers=workers)
        config = Config.from_flags(given)
        has_own_code = (
            config.hooks.hooks or ":" in (config.run.model or "") or own_classes.named_by(given)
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
            self.sweep.path(),
            None if has_own_code else process_key,
            time.time() + secs - (time.monotonic() - started_at) if secs else None,
            has_cuda(config.backend.backend),
        )

    @property
    def asked(self) -> dict[str, Any]:
        """The flags that decide what it ends with."""
        return {name: value for name, value in self.given().items() if name not in INCIDENTAL}

    @property
    def inputs(self) -> list[str]:
        """The paths of the data and the code that it reads."""
        given = self.given()
        paths = [str(given.get(name) or "") for name in ("data", "test_data", "client_profiles")]
        classes = [each.given for each in own_classes.named_by(given)]
        for reference in (str(given.get("model") or ""), *classes):
            source = reference.rpartition(":")[0] or reference
            paths.append(source if source.endswith((".py", ".keras")) else _file_of(reference))
        return list(filter(None, paths))


def _file_of(reference: str) -> str:
    """Finds the file of a `module:name` without importing it. A built-in name has none."""
    *packages, module = reference.rpartition(":")[0].split(".")
    files = (os.path.join(top or ".", *packages, f"{module}.py") for top in (".", *sys.path))
    return next(filter(os.path.isfile, files), "") if module else ""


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
    idle, begun = idle_flags([cell.given() for cell in cells]), sweep.list()
    kept: dict[str, Cell] = {}
    for cell, names_of_others in zip(cells, idle, strict=True):
        lean = cell.without(names_of_others)
        # Release 0.1.0 ran such a cell under its full name, if the values did no harm.
        is_old = cell.name != lean.name and cell.name in begun and not cell.mistake()
        if is_old or lean.name not in kept:
            kept[lean.name] = cell if is_old else lean
    return list(kept.values())


def _checked_axis(text: str) -> grid.Axis:
    axis = grid.parse_axis(text)
    names = tuple(FLAG_NAMES.get(name, name) for name in axis.names)
    for name in names:
        if name in ("root_output_dir", "exp_name"):
            raise UsageError(f"--grid cannot vary --{name}: the sweep names each cell's folder.")
    return grid.Axis(names, axis.steps)
