"""No command replaces a file that fedtrain did not write, and what it replaces goes together."""

import errno
import os
import shutil
import tempfile

import pytest

from fedtrain.storage import staging
from tests.support import BACKEND, REPO, run_cli, snapshot

pytestmark = pytest.mark.usefixtures("backend", "here")

STORED = REPO / "tests/releases/0.1.0/stored"
PRECIOUS = b"round,client,score\n1,a,0.5\n2,b,0.25\n"


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def each_survives(words, folder, names):
    """Puts a stranger's file at each name in turn, and at the name of each folder above one."""
    parents = {os.path.dirname(name) for name in names} - {""}
    for name in [*names, *sorted(parents)]:
        shutil.rmtree(folder, ignore_errors=True)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(PRECIOUS)
        before = snapshot(folder)
        outcome = run_cli(*words, status=2)
        assert name.partition("/")[0] in outcome.stderr.partition("error: ")[2], name
        assert snapshot(folder) == before, name


@pytest.mark.slow
@pytest.mark.tensorflow
def test_train(here, study_flags):
    words = ["train", *study_flags, "--total_rounds=1", "--exp_name=run"]
    run_cli(*words)
    names = [name for name in files_under(here / "runs/run") if "tensorboard" not in name]
    assert len(names) == 12
    each_survives(words, here / "runs/run", [*names, ".lock", "tensorboard"])


def test_train_does_not_write_scores_over_its_own_data(here, study_flags, patients):
    (here / "study").mkdir()
    shutil.copy(patients, here / "study/clients.csv")
    place = ["--data=study/clients.csv", "--root_output_dir=.", "--exp_name=study"]
    assert "study/clients.csv" in run_cli("train", *study_flags, *place, status=2).stderr
    assert snapshot(here / "study") == {"clients.csv": patients.read_bytes()}


@pytest.mark.slow
@pytest.mark.tensorflow
def test_in_a_run_a_changed_view_is_set_aside_and_a_new_name_is_refused(here, study_flags):
    words, run = ["train", *study_flags, "--exp_name=run", "--best_metric="], here / "runs/run"
    run_cli(*words, "--total_rounds=1", "--rounds_per_eval=0")
    (run / "clients.csv").write_bytes(PRECIOUS)
    assert "clients.csv" in run_cli(*words, "--total_rounds=2", status=2).stderr

    changed = ["config.flags", "hparams.csv", "model.keras", "participation.csv", "results.csv"]
    events = next((run / "tensorboard").iterdir())
    for path in (*(run / name for name in changed), backup := events.with_name(events.name + "~")):
        path.write_bytes(PRECIOUS)
    run_cli(*words, "--total_rounds=2", "--rounds_per_eval=0")
    assert snapshot(run / "quarantine") == dict.fromkeys(changed, PRECIOUS)
    assert (run / "clients.csv").read_bytes() == backup.read_bytes() == PRECIOUS
    assert all((run / name).read_bytes() != PRECIOUS for name in changed)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_sweep(here, study_flags):
    words = ["sweep", *study_flags, "--total_rounds=0", "--seeds=0"]
    run_cli(*words)
    names = [name for name in files_under(here / "runs/sweep") if not name.startswith("seed=0/")]
    assert len(names) == 4
    each_survives(words, here / "runs/sweep", [*names, ".lock"])
    each_survives([*words, "--cell=0"], here / "runs/sweep", ["sweep.json", "logs/seed=0.finished"])


@pytest.mark.slow
@pytest.mark.tensorflow
def test_report(here, study, monkeypatch):
    from fedtrain.report import page

    words, made = ["report", study, "--output=out/paper.html"], []
    build = page.build_report
    monkeypatch.setattr(
        page, "build_report", lambda *a: (made or made.append(build(*a)) or made)[0]
    )
    run_cli(*words)
    names = files_under(here / "out")
    assert "paper/summary.tex" in names and len(names) > 20

    run_cli(*words)
    (here / "out/paper.html").unlink()
    (here / "out/paper/notes.txt").write_bytes(PRECIOUS)
    run_cli(*words)
    assert files_under(here / "out") == sorted([*names, "paper/notes.txt"])
    with open(here / "out/paper/summary.tex", "a") as file:
        file.write("% My own caption.\n")
    assert "summary.tex" in run_cli(*words, status=2).stderr
    each_survives(words, here / "out", names)


@pytest.mark.parametrize("output", ["net.keras", "served"][: 1 + (BACKEND == "tensorflow")])
def test_export(here, study, output):
    words = ["export", study, f"--output=out/{output}"]
    run_cli(*words)
    names = files_under(here / "out")
    run_cli(*words, "--overwrite", "--round=4")
    assert files_under(here / "out") == names
    for flags in ([], ["--overwrite"]):
        each_survives([*words, *flags], here / "out", names)


def test_export_into_the_run(here, study):
    run = shutil.copytree(study, here / "run")
    for _ in range(2):
        run_cli("export", run)
    each_survives(["export", run], run / "exports", files_under(run / "exports"))
    shutil.rmtree(run / "exports")
    (run / "exports").write_bytes(PRECIOUS)
    assert "exports is a file" in run_cli("export", run, status=2).stderr


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("operation", ["write_durably", "make_folders"])
def test_an_export_on_a_disk_that_fills_changes_nothing(here, study, monkeypatch, operation):
    words = ["export", study, "--output=out/net.keras", "--overwrite"]
    (here / "out").mkdir()
    for round_num in (4, 8):  # First into an empty folder, and then over the first export.
        before, calls, real = snapshot(here), iter(range(9)), getattr(staging, operation)
        with monkeypatch.context() as patch:
            failing = lambda *a, c=calls, r=real: full_disk() if next(c) == 2 else r(*a)  # noqa: E731
            patch.setattr(staging, operation, failing)
            outcome = run_cli(*words, f"--round={round_num}", status=1)
        assert "Could not write out/net.keras: No space left" in outcome.stderr
        assert snapshot(here) == before
        run_cli(*words, f"--round={round_num}")


def test_a_full_temporary_folder_is_named(study, monkeypatch):
    monkeypatch.setattr("fedtrain.models.saving.save_keras", full_disk)
    message = run_cli("export", study, "--output=net.keras", status=1).stderr
    assert f"temporary folder {tempfile.gettempdir()}" in message and "TMPDIR" in message


def test_a_sweep_on_a_full_disk_names_the_file(monkeypatch):
    monkeypatch.setattr("fedtrain.storage.local_folder.write_durably", full_disk)
    message = run_cli("sweep", "--seeds=0", status=1).stderr
    assert "runs/sweep/sweep.json: No space left on device. Free some space" in message


@pytest.mark.slow
@pytest.mark.tensorflow
def test_the_files_of_release_0_1_0_are_known_as_ours(here):
    written = REPO / "tests/releases/0.1.0/written"
    run = shutil.copytree(STORED / "adam", here / "adam")
    shutil.copytree(written, run, dirs_exist_ok=True)
    run_cli("report", run)
    assert (run / "report.html").read_bytes() != (written / "report.html").read_bytes()
    run_cli("export", run)
    run_cli("resume", run, "--total_rounds=5", "--hooks=", f"--data={STORED.parent}/clinics.csv")
    assert not (run / "quarantine").exists()
