"""experiments/job.sbatch on a real SLURM."""

import sys

import psutil
import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from tests.queue.toy_job import PAUSE_AT, ROUNDS
from tests.queue.waiting import wait_until
from tests.recovery import toy

TOY = (sys.executable, "-m", "tests.queue.toy_job")


@pytest.fixture
def start(slurm, tmp_path):
    """Submits the toy, and returns the job once it has a round that only a signal will save."""

    def start(*arguments, options=(), folders=("run",)):
        job = slurm.submit(tmp_path, *TOY, *arguments, options=options)
        for folder in folders:
            wait_until((tmp_path / f"{folder}.paused").exists, f"{folder} to pause")
        slurm.wait_for_listeners(len(folders))
        return job

    return start


def assert_saved_and_went_on(folder):
    assert PAUSE_AT - 1 in toy.sound_rounds(folder)
    toy.assert_ends_like_an_unbroken_run(folder, ROUNDS)


def test_the_daemons_listen_on_loopback_alone(slurm):
    sockets = [s for d in slurm.daemons for s in psutil.Process(d.pid).net_connections()]
    assert [s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN] == ["127.0.0.1"] * 2


def test_the_warning_before_the_time_limit_requeues_that_task_alone(slurm, start, tmp_path):
    array = start("run", options=["--array=0-1"], folders=["run0", "run1"])
    first, last = f"{array}_0", f"{array}_1"
    assert slurm.show(last)["JobId"] == array  # The one whose id also means the whole array.
    slurm("scontrol", "update", f"JobId={last}", "TimeLimit=2")  # The warning is now due.
    slurm.wait_for(last, "COMPLETED", restarts=1)
    assert "Received SIGUSR1" in (tmp_path / "job.log").read_text()
    assert_saved_and_went_on(tmp_path / "run1")

    slurm.wait_for(first, "RUNNING")
    slurm("scancel", "--batch", "--signal=USR1", first)
    slurm.wait_for(first, "COMPLETED", restarts=1)
    assert_saved_and_went_on(tmp_path / "run0")


@pytest.mark.parametrize("partition", ["low", "no_grace"])
def test_a_preempted_job_saves_at_once_and_is_requeued(slurm, start, tmp_path, partition):
    job = start("run", options=[f"--partition={partition}"])
    slurm.wait_for(slurm.preempt(), "COMPLETED")
    slurm.wait_for(job, "COMPLETED", restarts=1)
    assert_saved_and_went_on(tmp_path / "run")


def test_scontrol_requeue_restarts_a_job_once_and_its_arguments_stay_text(slurm, start, tmp_path):
    name = "it's a $(run) & `more` *"
    job = start(name + "{task}", options=["--array=3"], folders=[name + "3"])
    slurm("scontrol", "requeue", job)
    slurm.wait_for(job, "COMPLETED", restarts=1)
    assert_saved_and_went_on(tmp_path / (name + "3"))


def test_scancel_saves_and_stays_out_of_the_queue(slurm, start, tmp_path):
    job = start("run")
    slurm("scancel", job)
    slurm.wait_for(job, "CANCELLED")
    wait_until(lambda: not slurm("squeue", "--noheader"), "the job to leave")
    assert slurm.show(job)["Restarts"] == "0"
    assert load_checkpoint(tmp_path / "run").round_num == PAUSE_AT - 1


def test_a_mistake_fails_the_job_for_good(slurm, tmp_path):
    job = slurm.submit(tmp_path, sys.executable, "-m", "fedtrain", "train", "--total_round=3")
    assert slurm.wait_for(job, "FAILED")["ExitCode"] == "2:0"
    assert "Did you mean --total_rounds" in (tmp_path / "job.log").read_text()


def test_a_whole_sweep_in_one_job_is_requeued_by_the_warning(slurm, tmp_path):
    sweep = (sys.executable, "-m", "fedtrain", "sweep", "--seeds=4", "--model=linear")
    pause = "--hooks=tests.queue.pauses:until_terminated"
    job = slurm.submit(tmp_path, *sweep, pause, "--total_rounds=5")
    wait_until((tmp_path / "paused_3").is_symlink, "the cell to pause")
    slurm("scancel", "--batch", "--signal=USR1", job)
    slurm.wait_for(job, "COMPLETED", restarts=1)
    assert toy.sound_rounds(tmp_path / "runs" / "sweep" / "seed=4") == [0, 3, 5]


def test_an_array_trains_the_cells_of_a_sweep(slurm, tmp_path):
    sweep = (sys.executable, "-m", "fedtrain", "sweep", "--seeds=4,5", "--model=linear")
    array = slurm.submit(tmp_path, *sweep, "--total_rounds=2", options=["--array=0-1"])
    for task, seed in enumerate([4, 5]):
        slurm.wait_for(f"{array}_{task}", "COMPLETED")
        saved = load_checkpoint(tmp_path / "runs" / "sweep" / f"seed={seed}")
        assert (saved.finished, saved.config["seed"]) == (True, seed)
