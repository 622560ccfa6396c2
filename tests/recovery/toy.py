"""A NumPy process that is quick enough to kill hundreds of times, and what its runs should give."""

import csv
import io
import types

import numpy as np

import fedtrain
from fedtrain.checkpoint import inspection
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.storage.folder import open_folder


class Toy:
    """Momentum on noisy gradients: a round that is lost, repeated or torn changes every bit."""

    def __init__(self, size=8):
        self.size = size

    def initialize(self):
        return {"weights": np.ones(self.size, np.float32), "momentum": np.zeros(self.size)}

    def next(self, state, noise):
        momentum = 0.9 * state["momentum"] + np.tanh(state["weights"] + noise)
        weights = (state["weights"] - 0.1 * momentum).astype(np.float32)
        return {"weights": weights, "momentum": momentum}, {"loss": np.square(weights).mean()}


class InPlaceToy(Toy):
    """The same arithmetic, written over the state that it is given."""

    def next(self, state, noise):
        new, metrics = super().next(state, noise)
        state["momentum"][...] = new["momentum"]
        self.halfway(noise)
        state["weights"][...] = new["weights"]
        return dict(state), metrics

    def halfway(self, noise):
        pass


def process_of(initialize, next):
    return types.SimpleNamespace(initialize=initialize, next=next)


def noise(round_num):
    return np.random.default_rng(round_num).normal()


class Recorder:
    """A hook with results of its own, and a column that first appears in round 3."""

    name = "recorder"

    def __init__(self):
        self.results = {"rounds": [], "total": np.zeros(1)}

    def __call__(self, state, metrics, round_num):
        self.results["rounds"].append(round_num)
        self.results["total"] += state["weights"][0]
        return {"total": self.results["total"][0]} if round_num >= 3 else None


def train(folder, rounds, process=None, hooks=(), cohort=noise, **options):
    options = {"rounds_per_checkpoint": 1, **options}
    hooks = [Recorder(), *hooks]
    return fedtrain.run(process or Toy(), cohort, rounds, folder, hooks=hooks, **options)


def assert_ends_like_an_unbroken_run(folder, rounds, size=8):
    """Checks the state, the hook's results and results.csv against a plain loop."""
    process = Toy(size)
    state = process.initialize()
    total = float(state["weights"][0])
    rows = [{"round": 0}]
    for round_num in range(1, rounds + 1):
        state, metrics = process.next(state, noise(round_num))
        total += float(state["weights"][0])
        rows.append({"round": round_num, "train/loss": float(metrics["loss"])})
        if round_num >= 3:
            rows[-1]["total"] = total

    saved = load_checkpoint(folder)
    assert (saved.round_num, saved.finished) == (rounds, True)
    assert {k: v.tobytes() for k, v in saved.state.items()} == {
        k: v.tobytes() for k, v in state.items()
    }
    assert saved.hook_results["recorder"]["rounds"] == list(range(rounds + 1))
    assert [
        {name: float(text) for name, text in row.items() if text and not name.endswith("_secs")}
        for row in table(folder)
    ] == rows


def table(folder):
    text = open_folder(folder).read("results.csv").decode()
    return list(csv.DictReader(io.StringIO(text, newline="")))


def sound_rounds(folder):
    if not any(name[-1].isdigit() and name[0] != "." for name in entries(folder)):
        return []
    return [v.round for v in inspection.verify(open_folder(folder)) if v.status == "sound"]


def entries(folder):
    return sorted(open_folder(folder).list())


def damage(folder, round_num, file="arrays.safetensors"):
    """Flips one bit near the end of a checkpoint's file."""
    folder, name = open_folder(folder), f"ckpt_{round_num:06d}/{file}"
    content = bytearray(folder.read(name))
    content[-4] ^= 1
    folder.write(name, bytes(content))
