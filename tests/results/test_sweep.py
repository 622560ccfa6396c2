import shutil
import signal
import statistics

import numpy as np
import pytest

from fedtrain.checkpoint.reading import find_checkpoint, load_checkpoint
from fedtrain.sweep import grid
from tests.fake_gpus import CARDS, put_nvidia_smi
from tests.results.support import kill, read_table, start_at_the_gate
from tests.support import REPO, read_results, run_cli, snapshot

CELLS = [f"client_learning_rate={rate},seed={seed}" for rate in ("0.1", "0.5") for seed in (0, 1)]


@pytest.fixture(scope="module")
def flags(clinics):
    return ["sweep", *clinics, "--total_rounds=8", "--rounds_per_checkpoint=2", "--parallel=1"]


@pytest.fixture(scope="module")
def study(flags):
    return [*flags, "--grid=client_learning_rate=0.1,0.5", "--seeds=0,1"]


@pytest.fixture(scope="module")
def unbroken(study, tmp_path_factory):
    """Its cells share a made-up card, and those that are compared with them have none."""
    root = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        put_nvidia_smi(patch, tmp_path_factory.mktemp("driver"), CARDS[:1])
        outcome = run_cli(*study, f"--root_output_dir={root}", "--parallel=2")
    return root / "sweep", outcome.stdout


def read_summary(sweep):
    return read_table(sweep / "summary.csv")


def test_the_table_gives_the_mean_and_deviation_over_seeds(unbroken):
    sweep, printed = unbroken
    for row, cells in zip(read_summary(sweep), (CELLS[:2], CELLS[2:]), strict=True):
        losses = [float(read_results(sweep / cell)[-1]["eval/loss"]) for cell in cells]
        mean, deviation = statistics.mean(losses), statistics.stdev(losses)
        assert deviation > 0
        assert float(row["eval/loss"]) == pytest.approx(mean)
        assert float(row["eval/loss (std)"]) == pytest.approx(deviation)
        assert row["finished"] == "2 of 2"
        assert cells[0].startswith(f"client_learning_rate={row['client_learning_rate']},")
        assert f"{mean:.3f} ± {deviation:.3f}" in printed


def test_the_share_of_a_card_is_not_recorded(unbroken):
    for content in filter(None, snapshot(unbroken[0]).values()):
        assert b"MEM_FRACTION" not in content and b"GPU-aa11" not in content


def test_killed_halfway_and_started_again_it_gives_the_same_table(study, unbroken, tmp_path):
    command, folder = [*study, f"--root_output_dir={tmp_path}"], tmp_path / "sweep"
    run_cli(*command, "--cell=3")
    kill(start_at_the_gate(command, 5, tmp_path / "gate"))
    assert 0 < load_checkpoint(folder / CELLS[0]).round_num < 5
    assert not (folder / CELLS[1]).exists()

    outcome = run_cli(*command)
    assert "1 finished before, 3 to run" in outcome.stderr
    assert outcome.stdout == unbroken[1]
    assert (folder / "summary.csv").read_bytes() == (unbroken[0] / "summary.csv").read_bytes()
    for cell in CELLS:
        assert read_results(folder / cell) == read_results(unbroken[0] / cell)
    assert [event["kind"] for event in load_checkpoint(folder / CELLS[0]).events] == ["restart"]


def test_on_sigterm_cells_save_and_the_table_marks_the_unfinished(flags, tmp_path):
    command = [*flags, f"--root_output_dir={tmp_path}", "--seeds=1,2", "--total_rounds=100000"]
    sweep = start_at_the_gate([*command, "--rounds_per_checkpoint=0"], 5, gate := tmp_path / "gate")
    sweep.terminate()
    gate.unlink()
    printed, _ = sweep.communicate()
    assert sweep.returncode == 128 + signal.SIGTERM
    assert load_checkpoint(tmp_path / "sweep" / "seed=1").round_num >= 5
    assert not find_checkpoint(tmp_path / "sweep" / "seed=2")
    assert "0 of 2 *" in printed


def test_finished_cells_are_skipped_wherever_the_sweep_has_moved(study, unbroken, tmp_path):
    moved = shutil.copytree(unbroken[0], tmp_path / "moved")
    before = snapshot(moved)
    outcome = run_cli(*study, f"--root_output_dir={tmp_path}", "--exp_name=moved", "--workers=1")
    assert "4 finished before, 0 to run" in outcome.stderr
    assert outcome.stdout == unbroken[1]
    assert snapshot(moved) == before


def test_a_cell_by_its_index_is_the_same_run(study, unbroken, tmp_path):
    command = [*study, f"--root_output_dir={tmp_path}"]
    run_cli(*command, "--cell=2")
    assert read_results(tmp_path / "sweep" / CELLS[2]) == read_results(unbroken[0] / CELLS[2])
    states = ["not started", "not started", "finished", "not started"]
    assert run_cli(*command, "--list_cells").stdout.splitlines() == [
        f"{index}  {CELLS[index]}  {states[index]}" for index in range(4)
    ]
    assert "at round 8" in run_cli(*command, "--list_cells", "--total_rounds=9").stdout


def test_failed_cells_are_reported_and_the_others_go_on(flags, unbroken, tmp_path):
    """The first cell has a bad flag, and the second a finished run of other settings."""
    shutil.copytree(unbroken[0], tmp_path / "sweep")
    outcome = run_cli(
        *(*flags, f"--root_output_dir={tmp_path}", "--client_batch_size=7"),
        "--grid=client_learning_rate=-1,0.1,0.2",
        status=1,
    )
    assert "--client_learning_rate must be at least 0" in outcome.stderr
    assert "client_batch_size: 20 before, 7 now" in outcome.stderr
    assert [
        (row["finished"], bool(row["eval/loss"])) for row in read_summary(tmp_path / "sweep")
    ] == [("0 of 1 *", False), ("0 of 1 *", False), ("1 of 1", True)]
    assert snapshot(tmp_path / "sweep" / CELLS[0]) == snapshot(unbroken[0] / CELLS[0])


def test_no_cell_starts_once_the_time_is_up(study, tmp_path):
    outcome = run_cli(*study, f"--root_output_dir={tmp_path}", "--max_wall_secs=1e-6", status=143)
    assert outcome.stdout.count("0 of 2 *") == 2
    assert not list(tmp_path.rglob("ckpt_*"))


def test_grids_come_from_flag_files_and_a_later_one_wins(tmp_path):
    recipe = tmp_path / "study.flags"
    recipe.write_text("--grid=algorithm+batch_size=fedavg+10,fedsgd+-1\n--grid=partition=iid\n")
    command = ["sweep", f"--flagfile={recipe}", "--grid", "partition=shards,dirichlet", "--seed=7"]
    lines = run_cli(*command, f"--root_output_dir={tmp_path}", "--list_cells").stdout.splitlines()
    assert [line.split()[1] for line in lines] == [
        f"algorithm={algorithm},client_batch_size={size},partition={partition},seed=7"
        for algorithm, size in (("fedavg", 10), ("fedsgd", -1))
        for partition in ("shards", "dirichlet")
    ]


def test_any_value_gives_a_folder_name_of_its_own():
    values = ["a/b.py:f", "a/b.py/f", "../..", "é", "è", "", "x" * 300, "x" * 301]
    names = [grid.cell_name({"model": value, "seed": "0"}) for value in values]
    assert len(set(names)) == len(values)
    assert all("/" not in name and len(name.encode()) < 240 for name in names)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ([], "needs --grid"),
        (["--grid=algorithm"], "--grid=flag=a,b,c"),
        (["--grid=algoritm=a,b"], "Did you mean --algorithm?"),
        (["--grid=algorithm+seed=fedavg"], "needs 2 values"),
        (["--grid=algorithm=fedavg", "--grid=algorithm+model=fedavg+cnn"], "twice"),
        (["--grid=exp_name=a,b"], "cannot vary"),
        (["--grid=partition=one,two"], "The choices are"),
        (["--seeds=0,one"], "a whole number"),
        (["--seeds=0,1", "--cell=2"], "0 to 1"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(tmp_path, mistake, advice):
    assert advice in run_cli("sweep", f"--root_output_dir={tmp_path}", *mistake, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_a_runs_folder_is_not_taken_for_a_sweep(unbroken):
    place = [f"--root_output_dir={unbroken[0]}", f"--exp_name={CELLS[0]}"]
    assert "holds a single run" in run_cli("sweep", *place, "--seeds=0,1", status=2).stderr


def test_a_finished_cell_is_checked_again_when_its_data_or_its_views_change(flags, tmp_path):
    data = shutil.copy(flags[1].removeprefix("--data="), tmp_path / "clinics.npz")
    command = [*flags, f"--data={data}", f"--root_output_dir={tmp_path}", "--total_rounds=1"]
    run_cli(*command, "--seeds=0", "--cell=0")
    cell = tmp_path / "sweep/seed=0"
    assert "finished" in run_cli(*command, "--seeds=0", "--list_cells").stdout
    clients = (cell / "clients.csv").read_bytes()
    (cell / "clients.csv").unlink()
    run_cli(*command, "--seeds=0")
    assert (cell / "clients.csv").read_bytes() == clients

    arrays = dict(np.load(data))
    np.savez(data, **{**arrays, "y": 1 - arrays["y"]})
    run_cli(*command, "--seeds=0,1", "--cell=1")  # Here, it needs no process of its own.
    outcome = run_cli(*command, "--seeds=0,1", status=1)
    assert "seed=0 failed" in outcome.stderr and "data_fingerprint" in outcome.stderr
    assert [row["finished"] for row in read_summary(tmp_path / "sweep")] == ["1 of 2 *"]
    outcome = run_cli("report", tmp_path / "sweep")
    assert "changed between these runs" in outcome.stderr and "data_fingerprint=" in outcome.stdout


def test_a_sweep_of_release_0_1_0_goes_on(tmp_path):
    release = REPO / "tests/releases/0.1.0"
    sweep = shutil.copytree(release / "stored/sweep", tmp_path / "sweep")
    cell = sweep / "aggregator=mean,seed=0"
    model = (cell / "model.keras").read_bytes()
    place = [f"--root_output_dir={tmp_path}", "--exp_name=sweep", f"--data={release}/clinics.csv"]
    flagfile = release / "stored/sweep" / cell.name / "config.flags"
    words = [f"--flagfile={flagfile}", *place, "--grid=aggregator=mean", "--parallel=1"]
    run_cli("sweep", *words, "--backend=tensorflow")
    assert (cell / "model.keras").read_bytes() == model and not list(sweep.rglob("quarantine"))
    assert "finished" in run_cli("sweep", *words, "--backend=tensorflow", "--list_cells").stdout
