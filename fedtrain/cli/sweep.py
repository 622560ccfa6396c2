"""`fedtrain sweep`: a grid of runs, which carries on where the same command left off."""

import dataclasses
import functools
import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from absl import flags as absl_flags

from fedtrain.assembly import config
from fedtrain.checkpoint import reading
from fedtrain.checkpoint.settings import CheckpointSettings
from fedtrain.cli import flags
from fedtrain.core import garbage
from fedtrain.core.csv_text import csv_bytes
from fedtrain.core.errors import UsageError
from fedtrain.core.machine import nvidia_gpus, share_of_cores
from fedtrain.core.settings import setting
from fedtrain.loop.signals import Preempted, Preemption
from fedtrain.storage.folder import RunFolder, open_folder
from fedtrain.storage.lock import acquire_lock
from fedtrain.storage.ownership import OwnFiles, Proof
from fedtrain.sweep import cards, cell_process, on_machine, plan
from fedtrain.sweep.cell_process import Outcome
from fedtrain.sweep.cuda_support import has_cuda
from fedtrain.sweep.finished_cells import FinishedCells, is_note, note_name

if TYPE_CHECKING:
    from fedtrain.assembly.sweep_cells import Cell

USAGE = """fedtrain sweep --grid=FLAG=A,B ... [--seeds=0,1,2] [--flag=value ...]

Trains each combination, for each seed, in a folder of its own under <root_output_dir>/<exp_name>
(default: runs/sweep). Started again, it skips finished cells and resumes the rest. Other flags go
to every cell that uses them. With --engine=ray the cells are spread over the cluster."""

_SUMMARY_FILE = "summary.csv"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class SweepSettings:
    """Sweep."""

    grid: str | None = setting(
        None,
        "A flag and its values, as in --grid=algorithm=fedavg,fedprox. Repeat it for each flag. "
        "Flags that go together are joined by +, as in --grid=one+two=a+b,c+d.",
    )
    seeds: tuple[str, ...] = setting((), "The seeds of each combination. Default: --seed.")
    parallel: int | None = setting(
        None,
        "Cells that run at once. Default: as many as cores and memory allow, and a few to a GPU.",
        minimum=1,
    )
    cell: int | None = setting(
        None, "Run only the cell of this index, from 0, as one task of a job array.", minimum=0
    )
    list_cells: bool = setting(False, "Print each cell's index, name and state, and run nothing.")


def main(argv: list[str]) -> int:
    started_at = time.monotonic()
    arguments = flags.parse(argv, SweepSettings, *config.SECTIONS, usage=USAGE)

    from fedtrain.assembly.sweep_cells import make_cells

    settings, run = arguments.settings(SweepSettings), arguments.settings(config.RunSettings)
    folder = open_folder(run.root_output_dir, run.exp_name or "sweep")
    fixed = {name: value for name, value in arguments.given.items() if name not in vars(settings)}
    on_ray = fixed.get("engine") == "ray" and settings.cell is None
    address = fixed.pop("ray_address", None) if on_ray else None
    if on_ray:  # Ray places whole cells, and each trains its clients on its own node.
        del fixed["engine"]
    cells = make_cells(folder, _every_grid(argv), settings.seeds, fixed)
    if not settings.grid and not settings.seeds:
        raise UsageError("A sweep needs --grid=FLAG=A,B or --seeds=0,1,2, or both.")
    if not folder.entry(plan.PLAN_FILE) and reading.open_store(folder).names():
        raise UsageError(f"{folder} holds a single run. Give the sweep another --exp_name.")
    if settings.cell is not None:
        return _run_one(OwnFiles(folder), cells, settings.cell)
    mistakes = {cell.name: mistake for cell in cells if (mistake := cell.mistake())}
    if len(mistakes) == len(cells):
        raise UsageError(mistakes[cells[0].name])
    if settings.list_cells:
        _unfinished(folder, FinishedCells(OwnFiles(folder)), cells, mistakes, show=True)
        return 0
    run_cells = functools.partial(
        _run_all, settings=settings, started_at=started_at, on_ray=on_ray, address=address
    )
    lock = acquire_lock(folder, arguments.settings(CheckpointSettings).lease_secs)
    try:
        return _sweep(OwnFiles(folder, lock.check), cells, mistakes, run_cells)
    finally:
        lock.release()


def _sweep(
    files: OwnFiles,
    cells: Sequence["Cell"],
    mistakes: Mapping[str, str],
    run_cells: Callable[..., None],
) -> int:
    folder, finished = files.folder, FinishedCells(files)
    _claim(files, cells, with_table_and_logs=True)
    waiting = _unfinished(folder, finished, cells, mistakes, show=False)
    plan.write_plan(files, _plan_of(cells))
    _log.info(
        "%d cells in %s: %d finished before, %d to run. Their output goes to %s/",
        *(len(cells), folder, len(cells) - len(waiting) - len(mistakes), len(waiting)),
        folder.location("logs"),
    )
    outcomes = [Outcome(name, 2, mistake) for name, mistake in mistakes.items()]
    for outcome in outcomes:
        _log.warning("%s cannot run: %s", outcome.name, outcome.last_words)

    def on_end(outcome: Outcome) -> None:
        outcomes.append(outcome)
        cell = f"[{len(outcomes) - len(mistakes)}/{len(waiting)}] {outcome.name}"
        if outcome.has_failed:
            _log.info("%s failed: %s", cell, outcome.last_words.partition("\n")[0])
        elif not outcome.status:
            done = waiting[outcome.name]
            finished.note(done.name, done.asked, done.inputs)
            _log.info("%s finished", cell)

    status = 0
    try:
        with Preemption(True, 0, None) as preemption, preemption.interruptible():
            if waiting:
                run_cells([*waiting.values()], on_end=on_end)
    except Preempted as preempted:
        status = int(preempted.code or 1)
    return _finish(files, cells, outcomes, status)


def _claim(files: OwnFiles, cells: Sequence["Cell"], with_table_and_logs: bool) -> None:
    is_a_sweep, there = files.is_ours(plan.PLAN_FILE), files.folder.list("logs")
    names = [plan.PLAN_FILE, note_name(cells[0].name), *[_SUMMARY_FILE] * with_table_and_logs]
    proofs: dict[str, Proof | None] = dict.fromkeys(names)
    for cell in cells:
        own = {note_name(cell.name): is_note}
        own |= (
            {cell_process.log_name(cell.name): cell_process.is_log} if with_table_and_logs else {}
        )
        for name, proof in own.items():
            if name.removeprefix("logs/") in there:
                proofs[name] = proof if is_a_sweep else None
    strangers = [files.in_the_way(name, proof) for name, proof in proofs.items()]
    files.refuse(strangers, "choose another --exp_name")


def _every_grid(argv: list[str]) -> list[str]:
    """Returns the value of each --grid, since absl keeps only the last of a repeated flag."""
    words = iter(absl_flags.FlagValues().read_flags_from_files(argv, force_gnu=True))
    parts = (word.lstrip("-").partition("=") for word in words if word.startswith("-"))
    return [value if equals else next(words) for name, equals, value in parts if name == "grid"]


def _plan_of(cells: Sequence["Cell"]) -> plan.Plan:
    return {cell.name: cell.varied for cell in cells}


def _run_one(files: OwnFiles, cells: Sequence["Cell"], index: int) -> int:
    """Trains in this process, so that the scheduler's signals and logs work as for `train`."""
    from fedtrain.assembly.training import run_training

    if index >= len(cells):
        raise UsageError(f"--cell={index} is past the last. The cells are 0 to {len(cells) - 1}.")
    cell = cells[index]
    _log.info("Cell %d of 0 to %d: %s", index, len(cells) - 1, cell.name)
    if mistake := cell.mistake():
        raise UsageError(mistake)
    _claim(files, [cell], with_table_and_logs=False)
    plan.write_plan(files, _plan_of(cells))
    finished = FinishedCells(files)
    finished.stamp(cell.inputs)
    run_training(cell.given())
    finished.note(cell.name, cell.asked, cell.inputs)
    return 0


def _unfinished(
    folder: RunFolder,
    finished: FinishedCells,
    cells: Sequence["Cell"],
    mistakes: Mapping[str, str],
    show: bool,
) -> dict[str, "Cell"]:
    waiting, tracked = {}, {}
    for index, cell in enumerate(cells):
        finished.stamp(cell.inputs)
        saved = plan.newest_checkpoint(folder, cell.name)
        state = f"at round {saved.round_num}" if saved else "not started"
        if cell.name in mistakes:
            state = f"cannot run: {mistakes[cell.name].splitlines()[0]}"
        elif saved and saved.finished and finished.is_as_noted(cell.name, cell.asked, cell.inputs):
            state = "finished"
            if cell.given().get("trackers"):  # Only a tracker can say whether it is behind.
                tracked[cell.name] = cell
        else:
            waiting[cell.name] = cell
        if show:
            print(f"{index:<{len(str(len(cells)))}}  {cell.name}  {state}")
    return waiting | tracked


def _run_all(
    cells: Sequence["Cell"],
    settings: SweepSettings,
    on_end: Callable[[Outcome], None],
    started_at: float,
    on_ray: bool,
    address: str | None,
) -> None:
    first = config.Config.from_flags(cells[0].given())
    cores_per_cell = (first.engine.workers or 1) * first.backend.kernel_threads
    if on_ray:
        from fedtrain.sweep.on_ray import run_on_ray

        jobs = [cell.job(__name__, 1, started_at) for cell in cells]
        run_on_ray(jobs, settings.parallel, on_end, address=address, cores_per_cell=cores_per_cell)
        return
    gpus, room = nvidia_gpus(), on_machine.cells_that_fit(cores_per_cell)
    on_gpus = gpus and any(
        has_cuda(config.Config.from_flags(cell.given()).backend.backend) for cell in cells
    )
    if on_gpus:
        room = min(room, cards.cells_that_fit(gpus))
    parallel = min(len(cells), settings.parallel or room)
    if on_gpus:
        _log.info("%s", cards.describe(gpus, parallel))
    workers = share_of_cores(parallel * first.backend.kernel_threads)
    jobs = [cell.job(__name__, workers, started_at) for cell in cells]
    # Dealt in any case: that costs nothing, and a backend may find CUDA where we did not.
    on_machine.run_locally(jobs, cards.deal(gpus, parallel), on_end)


def _finish(
    files: OwnFiles, cells: Sequence["Cell"], outcomes: Sequence[Outcome], status: int
) -> int:
    """Prints the table, then what went wrong. Returns the exit status."""
    from fedtrain.report import comparison, summaries
    from fedtrain.report.runs import load_cells

    folder = files.folder
    troubled = {outcome.name for outcome in outcomes if outcome.status}
    with garbage.not_collected():
        runs = load_cells(folder, _plan_of(cells), config.with_later_defaults, outdated=troubled)
        groups = comparison.group_runs(runs)
        table = summaries.summary(groups, comparison.headline_metric(comparison.columns_of(groups)))
    files.write(_SUMMARY_FILE, csv_bytes(table.to_csv()))
    print(f"\n{table.to_text()}\n{table.caption}\n", flush=True)

    failed: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.has_failed:
            failed.setdefault(outcome.last_words, []).append(outcome.name)
    for words, names in failed.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        _log.error("%s%s failed: %s", names[0], others, words)
    if status or troubled - {name for names in failed.values() for name in names}:
        _log.warning("The sweep is unfinished. Run the same command again to go on.")
        return status or 128 + signal.SIGTERM
    _log.info("Table:   %s\nFigures: fedtrain report %s", folder.location(_SUMMARY_FILE), folder)
    return int(bool(failed))


if __name__ == "__main__":  # A sweep starts its worker processes here.
    from fedtrain.cli.main import run_command

    cell_process.serve(run_command)
