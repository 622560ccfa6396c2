"""A lab's binary, with a flag of its own and a tracker, on a queue that preempts."""

import os
import signal
import subprocess
import sys

from fedtrain.checkpoint.reading import load_checkpoint
from tests.queue.waiting import wait_until
from tests.recovery import toy
from tests.support import REPO, read_results

BINARY = (sys.executable, REPO / "experiments" / "own_model.py")
FLAGS = ("--hidden=24", "--total_rounds=10", "--rounds_per_checkpoint=4")
HOOKS = "--hooks=tests.queue.pauses:until_terminated,tests.queue.waiting:Patient"


def test_preempted_and_killed_it_ends_with_the_same_bits_and_one_mlflow_run(
    slurm, experiment, tmp_path
):
    def paused_in(round_num):
        mark = tmp_path / f"paused_{round_num}"
        wait_until(mark.is_symlink, f"round {round_num}")
        wait_until(lambda: experiment.has_reached(round_num - 1), "MLflow")
        return int(os.readlink(mark))

    command = (*BINARY, *FLAGS, "--trackers=mlflow", HOOKS)
    broken, unbroken = tmp_path / "runs" / "own_model", tmp_path / "runs" / "unbroken"
    job = slurm.submit(tmp_path, *command)
    paused_in(3)
    slurm.wait_for_listeners(1)
    slurm.preempt()
    subprocess.run([*BINARY, *FLAGS, "--exp_name=unbroken"], check=True)

    pid = paused_in(7)
    wait_until((broken / "ckpt_000004").exists, "the save in the background")
    os.kill(pid, signal.SIGKILL)
    assert slurm.wait_for(job, "FAILED", restarts=1)["ExitCode"] == "137:0"
    assert {3, 4} <= set(toy.sound_rounds(broken))  # So rounds 5 and 6, in MLflow, are replayed.
    slurm.wait_for(slurm.submit(tmp_path, *command), "COMPLETED")

    assert bits(broken) == bits(unbroken)
    assert read_results(broken) == read_results(unbroken)
    experiment.assert_matches(broken)
    assert [step for step, _ in experiment.points("model/weight_norm")] == list(range(11))
    assert experiment.outcome() == ("FINISHED", "finished")
    assert experiment.only_run().data.params["hidden"] == "24"
    assert (24,) in [w.shape for w in load_checkpoint(broken).state.model.trainable.values()]


def bits(folder):
    model = load_checkpoint(folder).state.model
    return {name: w.tobytes() for name, w in {**model.trainable, **model.non_trainable}.items()}
