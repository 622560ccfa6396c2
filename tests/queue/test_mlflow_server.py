"""--trackers=mlflow against MLflow's own server, which is killed, frozen and started again."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import urllib.request

import pytest

from fedtrain.hooks.trackers import courier
from fedtrain.hooks.trackers.hook import Trackers
from tests.queue.processes import only_descendant, own_port
from tests.queue.waiting import wait_until
from tests.recovery import toy


class Server:
    def __init__(self, store, folder):
        self.store, self.folder, self.port, self.process = store, folder, own_port("mlflow"), None
        self.address = f"http://127.0.0.1:{self.port}"

    def start(self):
        options = [f"--backend-store-uri={self.store}", f"--port={self.port}", "--workers=1"]
        with open(self.folder / "server.log", "w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", *options],
                env={**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self._is_healthy, "MLflow's server")

    def _is_healthy(self):
        assert self.process.poll() is None, (self.folder / "server.log").read_text()
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.address}/health"):
            return True

    def send(self, number):
        os.killpg(self.process.pid, number)

    def kill(self):
        if self.process:
            self.send(signal.SIGKILL)
            self.process.wait()
            self.process = None


@pytest.fixture(scope="module")
def shared_server(mlflow_store, tmp_path_factory):
    server = Server(mlflow_store, tmp_path_factory.mktemp("server"))
    yield server
    server.kill()


@pytest.fixture
def server(shared_server, experiment, monkeypatch, caplog):
    if not shared_server.process:
        shared_server.start()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_server.address)
    monkeypatch.setattr(courier, "_RETRY_DELAYS_SECS", (0.1,))
    caplog.set_level(logging.INFO, courier.__name__)
    return shared_server


def train(rounds, before_round, trackers=None):
    def cohort(round_num):
        before_round.get(round_num, lambda: None)()
        return toy.noise(round_num)

    toy.train("run", rounds, hooks=[trackers or Trackers(["mlflow"])], cohort=cohort)
    toy.assert_ends_like_an_unbroken_run("run", rounds)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_an_outage_warns_once_and_is_made_up_in_the_same_job(server, experiment, caplog):
    def kill():
        wait_until(lambda: experiment.has_reached(2), "round 2")
        server.kill()

    def start():
        wait_until(lambda: warnings(caplog), "the warning")
        server.start()
        wait_until(lambda: "has caught up" in caplog.text, "the good news")
        assert experiment.has_reached(5)

    train(8, {3: kill, 6: start})
    (warning,) = warnings(caplog)
    assert "mlflow is not taking results" in warning and str(server.port) in warning
    experiment.assert_matches("run")
    assert experiment.outcome() == ("FINISHED", "finished")


def test_a_frozen_server_holds_nothing_up_and_the_next_job_catches_up(
    server, experiment, caplog, monkeypatch
):
    def wait_for_the_warning():
        wait_until(lambda: warnings(caplog), "the warning")

    trackers = Trackers(["mlflow"])
    with monkeypatch.context() as patch:

        def freeze():
            wait_until(lambda: experiment.has_reached(2), "round 2")
            # So that the warning is about the next request, which holds round 5 at the most.
            wait_until(lambda: trackers._couriers[0]._asked_at is None, "the server's answer")
            server.send(signal.SIGSTOP)
            patch.setattr(courier, "_PATIENCE_SECS", 0.5)

        try:
            train(8, {3: freeze, 6: wait_for_the_warning}, trackers)
        finally:
            server.send(signal.SIGCONT)
    during, at_the_end = warnings(caplog)
    assert "has not answered" in during and "mlflow is behind: it has not answered" in at_the_end
    assert not experiment.has_reached(8)

    train(8, {})
    experiment.assert_matches("run")
    assert experiment.outcome() == ("FINISHED", "finished")


def test_a_trackers_process_that_dies_is_replaced(server, experiment):
    def kill():
        wait_until(lambda: experiment.has_reached(2), "round 2")
        only_descendant(lambda process: process.cmdline()[-1:] == ["mlflow"]).kill()

    train(5, {3: kill})
    experiment.assert_matches("run")


def test_a_run_finishes_with_nobody_listening(experiment, caplog, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hidden@127.0.0.1:{own_port('nobody')}")
    train(3, {})
    assert "Connection refused" in warnings(caplog)[-1]
    assert "same command" in warnings(caplog)[-1]
    assert "hidden" not in caplog.text
