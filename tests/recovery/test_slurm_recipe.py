"""experiments/job.sbatch around the toy process, with stand-ins for SLURM's commands.

tests/queue runs it on a real SLURM. These cases are the quick ones, and the races.
"""

import os
import signal
import subprocess
import sys

import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from tests.support import REPO

TRAIN = f"""#!{sys.executable}
import sys, time
from tests.recovery import toy

def cohort(round_num):
    if round_num == 3:
        print("paused", flush=True)
        time.sleep(60)
    return toy.noise(round_num)

toy.train(sys.argv[2], int(sys.argv[3]), cohort=cohort, rounds_per_checkpoint=0)
"""


@pytest.fixture
def submit(tmp_path):
    programs = {
        "fedtrain": TRAIN,
        "scontrol": '#!/bin/sh\necho "scontrol $*"\n',
        "squeue": '#!/bin/sh\necho "${STATE-RUNNING}"\n',
        "srun": "#!/bin/sh\n",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    environment = {"PATH": path, "PYTHONPATH": str(REPO), "SLURM_JOB_ID": "7"}
    return lambda *command, **variables: subprocess.Popen(
        ["bash", REPO / "experiments/job.sbatch", *map(str, command)],
        env={**os.environ, "SLURM_ARRAY_TASK_ID": "", **environment, **variables},
        stdout=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize(
    ("number", "output"), [(signal.SIGUSR1, "scontrol requeue 7\n"), (signal.SIGTERM, "")]
)
def test_a_signal_is_passed_on_and_only_the_warning_requeues(submit, run, number, output):
    with submit("fedtrain", "train", run, 5) as job:
        assert job.stdout.readline() == "paused\n"
        job.send_signal(number)
        assert job.wait() == 128 + number
        assert load_checkpoint(run).round_num == 2
        assert job.stdout.read() == output


@pytest.mark.parametrize(("rounds", "status"), [(2, 0), (-1, 1)])
def test_a_job_that_finishes_or_fails_is_not_requeued(submit, run, rounds, status):
    with submit("fedtrain", "train", run, rounds) as job:
        assert (job.stdout.read(), job.wait()) == ("", status)


@pytest.mark.parametrize(
    ("status", "state", "output"),
    [
        (143, "RUNNING", "scontrol requeue 7\n"),  # As for --max_wall_secs.
        (143, "", "scontrol requeue 7\n"),  # The controller was too busy to say.
        (138, "COMPLETING", ""),  # Cancelled just after the warning.
        (137, "RUNNING", ""),
    ],
)
def test_a_run_that_left_by_itself_is_requeued_unless_the_job_is_ending(
    submit, status, state, output
):
    with submit("sh", "-c", f"exit {status}", STATE=state) as job:
        assert (job.stdout.read(), job.wait()) == (output, status)


@pytest.mark.parametrize(
    ("argument", "received"),
    [("a  *", "[a  *][--cell=2]"), ("--exp_name=$x{task}&{task}", "[--exp_name=$x2&2]")],
)
def test_a_task_of_an_array_learns_its_index(submit, argument, received):
    array = {"SLURM_ARRAY_JOB_ID": "5", "SLURM_ARRAY_TASK_ID": "2"}
    with submit("printf", "[%s]", argument, **array) as job:
        assert (job.stdout.read(), job.wait()) == (received, 0)


def test_it_needs_a_command_and_a_job(submit, capfd):
    with submit() as without_command, submit("true", SLURM_JOB_ID="") as without_job:
        assert (without_command.wait(), without_job.wait()) == (2, 2)
    assert capfd.readouterr().err.count("sbatch job.sbatch fedtrain train") == 2
