import concurrent.futures
import os
import signal
import time

import pytest

from fedtrain.checkpoint.reading import load_checkpoint
from tests.recovery import jobs, toy
from tests.support import start_cli

pytestmark = pytest.mark.usefixtures("both_formats_slowly")

SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]


def paused(parent, run, place, **options):
    job = parent.start(jobs.pause, run, 10, 7, place, rounds_per_checkpoint=5, **options)
    job.wait_for("paused")
    return job


def assert_resumes_from(run, round_num):
    assert load_checkpoint(run).round_num == round_num
    toy.train(run, 10)
    toy.assert_ends_like_an_unbroken_run(run, 10)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_gives_up_the_round_and_saves_the_one_before(parent, run, number):
    job = paused(parent, run, "next")
    job.send(number)
    assert job.wait() == 128 + number
    assert f"Received {number.name}" in job.log and "Round 6 is saved" in job.log
    assert_resumes_from(run, 6)


@pytest.mark.parametrize(("place", "in_place"), [("hook", False), ("next", True)])
def test_work_that_cannot_be_undone_finishes_first(parent, run, tmp_path, place, in_place):
    job = paused(parent, run, place, gate=tmp_path / "gate", in_place=in_place)
    job.send(signal.SIGTERM)
    time.sleep(0.05)
    (tmp_path / "gate").touch()
    assert job.wait() == 143
    assert_resumes_from(run, 7)


def test_a_second_interrupt_exits_at_once(parent, run):
    job = paused(parent, run, "hook")
    job.wait_for("ckpt_000005")
    while not job.has_ended():  # Signals that come while it is not scheduled count as one.
        job.send(signal.SIGINT)
        time.sleep(0.03)
    assert job.wait() == 130
    assert_resumes_from(run, 5)


@pytest.mark.parametrize("reaction", ["swallows", "converts"])
def test_a_library_that_catches_the_interruption_does_not_lose_it(run, reaction):
    def cohort(round_num):
        try:
            if round_num == 4:
                os.kill(os.getpid(), signal.SIGUSR1)
                time.sleep(10)
        except BaseException:
            if reaction == "converts":
                raise RuntimeError("cancelled") from None
        return toy.noise(round_num)

    with pytest.raises(SystemExit) as stop:
        toy.train(run, 10, cohort=cohort, rounds_per_checkpoint=100)
    assert stop.value.code == 128 + signal.SIGUSR1
    assert_resumes_from(run, 3)


def test_earlier_handlers_come_back(run):
    def mine(*_):
        pass

    earlier = {number: signal.signal(number, mine) for number in SIGNALS}
    try:
        with pytest.raises(SystemExit):
            toy.train(run, 5, hooks=[lambda *_: signal.raise_signal(signal.SIGTERM)])
        assert [signal.getsignal(number) for number in SIGNALS] == [mine] * 3
        toy.train(run, 5)
        assert [signal.getsignal(number) for number in SIGNALS] == [mine] * 3
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def test_a_run_works_off_the_main_thread(run):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(toy.train, run, 5).result()
    toy.assert_ends_like_an_unbroken_run(run, 5)


def test_a_stop_and_restart_after_every_round(run):
    for round_num in range(1, 12):
        with pytest.raises(SystemExit) as stop:
            toy.train(run, 12, rounds_per_checkpoint=100, max_wall_secs=1e-9)
        assert stop.value.code == 143
        assert load_checkpoint(run).round_num == round_num
    toy.train(run, 12, max_wall_secs=1e-9)
    toy.assert_ends_like_an_unbroken_run(run, 12)
    assert [event["round"] for event in load_checkpoint(run).events] == list(range(1, 12))


@pytest.fixture
def ten_second_rounds(monkeypatch):
    """A cohort function during which the clock jumps."""
    real, skipped = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + 10 * len(skipped))
    return lambda round_num: skipped.append(round_num) or toy.noise(round_num)


def test_the_wall_budget_leaves_before_a_round_that_would_not_fit(run, ten_second_rounds):
    with pytest.raises(SystemExit):
        toy.train(run, 10, cohort=ten_second_rounds, max_wall_secs=39, rounds_per_checkpoint=0)
    assert toy.sound_rounds(run) == [0, 3]


def test_saves_by_the_clock(run, ten_second_rounds):
    toy.train(run, 10, cohort=ten_second_rounds, checkpoint_every_secs=28, rounds_per_checkpoint=0)
    assert toy.sound_rounds(run) == [0, 3, 6, 9, 10]


def test_training_time_adds_up_across_restarts(run, ten_second_rounds):
    toy.train(run, 3, cohort=ten_second_rounds)
    ten_second_rounds(0)  # Time in the queue does not count.
    toy.train(run, 5, cohort=ten_second_rounds)
    assert 50 <= load_checkpoint(run).elapsed_secs < 60
    assert [float(row["train/elapsed_secs"]) // 10 for row in toy.table(run)[1:]] == [1, 2, 3, 4, 5]


def test_sighup_saves_unless_under_nohup(run):
    def hang_up(state, metrics, round_num):
        if round_num in (2, 4):
            signal.raise_signal(signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            toy.train(run, 6, hooks=[hang_up], rounds_per_checkpoint=0)
        assert toy.sound_rounds(run) == [0, 2]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        toy.train(run, 6, hooks=[hang_up])
    finally:
        signal.signal(signal.SIGHUP, before)
    toy.assert_ends_like_an_unbroken_run(run, 6)


def test_a_signal_before_the_loop_is_handled_as_process_1_needs(tmp_path):
    os.mkfifo(pipe := tmp_path / "flags")
    job = start_cli("train", f"--flagfile={pipe}", cwd=tmp_path)
    with open(pipe, "w"):  # It opens once the command is reading its flags.
        job.terminate()
    job.communicate()  # With the pipe closed: a signal just before a read does not interrupt it.
    assert job.returncode == 143  # Without a handler it would be -15, and process 1 would go on.
    assert os.listdir(tmp_path) == ["flags"]
