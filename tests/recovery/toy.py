"""A NumPy process that is quick enough to kill hundreds of times, and what its runs should give."""

import csv
import io
import sys
import types

import numpy as np

import fedtrain
from fedtrain.checkpoint import inspection, sharing, shelf
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core.client_states import ClientStates
from fedtrain.storage.folder import open_folder

FORMAT = 1


def use_format_2(set_attribute):
    """Gives the toy a frozen base and clients' states, and makes even these worth sharing."""
    set_attribute(sys.modules[__name__], "FORMAT", 2)
    set_attribute(shelf, "WORTH_SHARING_BYTES", 256)
    for name in ("_ON_A_DISK", "_IN_A_BUCKET"):
        set_attribute(sharing, name, getattr(sharing, name)._replace(least_bytes=1))


class Toy:
    """Momentum on noisy gradients: a round that is lost, repeated or torn changes every bit."""

    def __init__(self, size=8):
        self.size = size

    def initialize(self):
        state = {"weights": np.ones(self.size, np.float32), "momentum": np.zeros(self.size)}
        if FORMAT == 2:
            clients = ClientStates({name: np.full(40, ord(name) / 100) for name in "abc"})
            state |= {"base": np.linspace(0, 1, 40), "clients": clients}
        return state

    def next(self, state, noise):
        rest = {}
        if "clients" in state:  # Client c stays idle.
            name = "ab"[int(noise > 0)]
            own = state["clients"][name] * 0.5 + state["base"] * noise
            rest = {"base": state["base"], "clients": state["clients"] | {name: own}}
            noise = noise + own.mean() + state["clients"]["c"][0]
        momentum = 0.9 * state["momentum"] + np.tanh(state["weights"] + noise)
        weights = (state["weights"] - 0.1 * momentum).astype(np.float32)
        return {"weights": weights, "momentum": momentum, **rest}, {
            "loss": np.square(weights).mean()
        }


class InPlaceToy(Toy):
    """The same arithmetic, written over the state that it is given."""

    def next(self, state, noise):
        new, metrics = super().next(state, noise)
        state["momentum"][...] = new["momentum"]
        self.halfway(noise)
        state["weights"][...] = new["weights"]
        return state | {name: new[name] for name in new.keys() & {"clients"}}, metrics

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
    if "clients" in state:
        state["clients"] = dict(state["clients"])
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
    assert bits(saved.state) == bits(state)
    assert saved.hook_results["recorder"]["rounds"] == list(range(rounds + 1))
    assert [
        {name: float(text) for name, text in row.items() if text and not name.endswith("_secs")}
        for row in table(folder)
    ] == rows


def bits(value):
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return {key: bits(item) for key, item in value.items()}


def table(folder):
    text = open_folder(folder).read("results.csv").decode()
    return list(csv.DictReader(io.StringIO(text, newline="")))


def sound_rounds(folder):
    if not any(name[-1].isdigit() and name[0] != "." for name in entries(folder)):
        return []
    return [v.round for v in inspection.verify(open_folder(folder)) if v.status == "sound"]


def entries(folder):
    return sorted(open_folder(folder).list())


def files_in(folder):
    """Returns the content of each file under a folder, on a disk or in a bucket."""
    folder, found = open_folder(folder), {}
    for name, entry in folder.list().items():
        if entry.kind == "folder":
            below = files_in(folder.location(name))
            found |= {f"{name}/{inner}": content for inner, content in below.items()}
        else:
            found[name] = folder.read(name)
    return found


def write_files(folder, files):
    folder = open_folder(folder)
    for name, content in files.items():
        folder.write(name, content)


def damage(folder, round_num, file="arrays.safetensors"):
    """Flips one bit near the end of a checkpoint's file."""
    folder, name = open_folder(folder), f"ckpt_{round_num:06d}/{file}"
    content = bytearray(folder.read(name))
    content[-4] ^= 1
    folder.write(name, bytes(content))
