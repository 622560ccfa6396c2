"""Draws what may happen to a run, and says what of a finished run must not depend on that."""

import csv
import io
import json
import os
import shutil
import signal
import struct
import threading
import zipfile

import numpy as np

import fedtrain
from fedtrain.checkpoint.reading import find_checkpoint, load_checkpoint
from fedtrain.loop.hook_protocol import Scheduled
from tests.recovery import toy

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
VIEWS = ("results.csv", "clients.csv", "participation.csv", "hparams.csv", "model.keras")


def interrupt(state, metrics, round_num):
    """A hook that signals its own process: at once, or a moment into what follows."""
    at, number, delay = json.loads(os.environ.get("INTERRUPTION", "null")) or (None, 0, 0)
    if round_num == at:
        timer = threading.Timer(delay, os.kill, (os.getpid(), number))
        timer.daemon = True
        timer.start() if delay else os.kill(os.getpid(), number)


class Scores:
    """A user's hook whose results and column depend on which rounds were evaluated."""

    def __init__(self):
        self.results = {"losses": [], "calls": np.zeros(1)}

    def __call__(self, state, metrics, round_num):
        self.results["calls"] += 1
        if "eval/loss" in metrics:
            self.results["losses"].append(metrics["eval/loss"])
            return {"mean_loss": np.mean(self.results["losses"])}
        return None


class RareChanges(toy.Toy):
    """Every fifth round writes over an array that the state holds twice, and through a view."""

    def initialize(self):
        bias = np.zeros(8)
        return {**super().initialize(), "round": 0, "bias": bias, "twin": bias, "half": bias[::2]}

    def next(self, state, noise):
        if state["round"] % 5 == 4:
            state["bias"] += noise
        threading.Event().wait(0.001)
        new, metrics = super().next(state, noise + state["twin"][1] + state["half"][1])
        return {**state, **new, "round": state["round"] + 1}, metrics


class ToyEvaluation(Scheduled):
    every = 4

    def __init__(self, total_rounds):
        self.last_round = total_rounds

    def __call__(self, state, metrics, round_num):
        return {"eval/loss": state["momentum"].sum()} if self.is_due(round_num) else None


def train_toy(total_rounds, **flags):
    hooks = [ToyEvaluation(total_rounds), Scores(), interrupt]
    fedtrain.run(RareChanges(), toy.noise, total_rounds, "runs/run", hooks=hooks, **flags)


def live(rng, start, run, total_rounds, jobs, free_flags, round_secs):
    """Takes a run through `jobs` jobs, and returns what happened. `start` starts one."""
    told = []
    for _ in range(jobs):
        saved = find_checkpoint(run) if run.exists() else None
        reached = saved.round_num if saved else 0
        total = rng.choice([reached, rng.randint(reached, total_rounds), total_rounds])
        flags = [f"--{name}={rng.choice(values)}" for name, values in free_flags.items()]
        interruption = None
        if total > reached and rng.random() < 0.7:
            at, delay = rng.randint(reached, total), rng.choice([0, rng.uniform(0, 2 * round_secs)])
            interruption = at, int(rng.choice(SIGNALS)), delay
        job = start([f"--total_rounds={total}", *flags], interruption)
        status, number = job.wait(), interruption[1] if interruption else 0
        told.append((total, flags, interruption, status))
        assert status in (0, -number, 128 + number), (told, job.log)
        told.append(_harm(rng, run))
    return told


def _harm(rng, run):
    sound = toy.sound_rounds(run) if run.exists() else []
    harm = rng.choice(["nothing", "checkpoint", "views"])
    if harm == "checkpoint" and len(sound) > 2 and (run / f"ckpt_{sound[-1]:06d}").exists():
        toy.damage(run, sound[-1], rng.choice(["arrays.safetensors", "manifest.json"]))
    if harm == "views" and sound:
        for name in rng.sample(VIEWS, 2):
            (run / name).unlink(missing_ok=True)
        shutil.rmtree(run / "tensorboard", ignore_errors=True)
    return harm


def contents(run):
    """Returns every file but the earlier checkpoints, without clocks and dates."""
    saved = load_checkpoint(run)
    found = {
        "checkpoint": _plain([saved.round_num, saved.stopped, saved.state, saved.hook_results]),
        "settings": saved.settings,
        "rows": [_without_clocks(row) for row in saved.rows],
    }
    for path in run.rglob("*"):
        name = str(path.relative_to(run))
        if path.is_dir() or name.startswith("ckpt_"):
            continue
        if name.startswith("tensorboard/"):
            found.setdefault("tensorboard", []).append(_scalars(path.read_bytes()))
        elif name == "model.keras":
            found[name] = zipfile.ZipFile(path).read("model.weights.h5")
        elif name == "results.csv":
            rows = csv.DictReader(io.StringIO(path.read_text(), newline=""))
            found[name] = [list(_without_clocks(row).items()) for row in rows]
        else:
            found[name] = path.read_bytes()
    return found


def _without_clocks(row):
    return {name: value for name, value in row.items() if not name.endswith("_secs")}


def _plain(value):
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict) or hasattr(value, "__dataclass_fields__"):
        return {k: _plain(v) for k, v in (value if type(value) is dict else vars(value)).items()}
    return value


def _scalars(content):
    from tensorboardX.proto.event_pb2 import Event

    found = []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        found += [(event.step, str(v)) for v in event.summary.value if not v.tag.endswith("_secs")]
    return found
