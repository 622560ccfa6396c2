"""Measures fedtrain alone: other algorithms, uneven clients, cores, cohorts, long runs, restarts.

python -m experiments.benchmark.scaling [--only=workers,restart]
"""

import argparse
import dataclasses
import functools
import statistics
import sys
import tempfile
import time
import types
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fedtrain
from experiments.benchmark import reporting, systems
from experiments.benchmark.environments import REPOSITORY
from experiments.benchmark.processes import CommandFailed, run_watched
from experiments.benchmark.systems import FedtrainRun
from experiments.benchmark.workloads import WORKLOADS, Workload, write_data

Rows = Iterator[tuple[str, str]]

_PROBE = f"{Path(__file__).with_name('probe_hook.py')}:probe"
_MLP, _CROWD, _LSTM = WORKLOADS["mlp"], WORKLOADS["crowd"], WORKLOADS["lstm"]
_CNN = WORKLOADS["cnn"]
_METHODS = (
    *("FedProx", "FedNova", "FedDyn", "SCAFFOLD", "FedPer"),  # One pass over a client's data.
    *("FedRep", "Ditto", "FedSAM", "MOON"),
)


class Sitting:
    """Each public method is a measurement. A run that several of them need is made once."""

    def __init__(self, scratch: Path, mnist: str, shakespeare: str, rounds: int | None) -> None:
        self._rounds = rounds
        self._scratch, self._mnist, self._shakespeare = scratch, mnist, shakespeare
        self._data_file = functools.cache(lambda workload: write_data(workload, scratch))
        self._run = functools.cache(self._run_workload)

    def algorithms(self) -> Rows:
        """The machine's speed drifts, so each run is set against one of FedAvg just before it."""
        cases: dict[str, dict[str, object]] = {
            name: {"algorithm": name.lower()} for name in _METHODS
        }
        cases["client Adam"] = {"client_optimizer": "adam", "client_learning_rate": 0.001}
        for label, flags in cases.items():
            plain = self._run_workload(_MLP)
            yield f"mlp: {label}, in FedAvg rounds", _ratio(self._run(_MLP, **flags), plain)

    def clipping(self) -> Rows:
        cases = {"dp_noise_multiplier": 0.1, "aggregator": "clipping", "client_clip_norm": 1}
        for flag, value in [*cases.items(), ("aggregator", "robust")]:
            plain, run = self._run_workload(_CROWD), self._run_workload(_CROWD, **{flag: value})
            yield f"crowd: --{flag}={value}, in plain rounds", _ratio(run, plain)

    def evaluation(self) -> Rows:
        test_set = {"test_data": self._data_file(_MLP), "test_fraction": ""}
        run = self._run(_MLP, **test_set, rounds_per_eval=1, hooks=_PROBE)
        examples = _MLP.population * _MLP.examples_per_client
        rate = examples / statistics.median(_secs_outside_training(run))
        training_rate = _examples_a_second(self._run(_MLP))
        yield "mlp: examples evaluated a second", f"{rate:,.0f}"
        yield "mlp: that against examples trained a second", f"{rate / training_rate:.2f}"

    def uneven(self) -> Rows:
        flags = {
            "data": self._shakespeare,
            "model": "char_lstm",
            "clients_per_round": 10,
            "client_batch_size": _LSTM.batch_size,
            "client_learning_rate": _LSTM.learning_rate,
            "total_rounds": 5,
        }
        run, alone = self._train(flags), self._train({**flags, "workers": 1})
        rate = _examples_a_second(run)
        yield "Shakespeare roles, 10 a round: rows a second", f"{rate:.0f}"
        even_rate = _examples_a_second(self._run(_LSTM))
        yield "Shakespeare roles: that against lstm's even clients", f"{rate / even_rate:.2f}"
        speedup = rate / _examples_a_second(alone)
        yield "Shakespeare roles: speed of a worker a core against one worker", f"{speedup:.2f}"
        is_same = run.column("train/loss") == alone.column("train/loss")
        yield "Shakespeare roles: their losses", "the same bits" if is_same else "DIFFERENT"

    def workers(self) -> Rows:
        for workload in (_MLP, _CROWD, _CNN, _LSTM):
            speedup = _ratio(self._run(workload, workers=1), self._run(workload))
            yield f"{workload.name}: speed of a worker a core against one worker", speedup

    def kernel_threads(self) -> Rows:
        one, two = (
            self._run(_CNN, clients_per_round=1, total_rounds=10, kernel_threads=threads)
            for threads in (1, 2)
        )
        yield "cnn, a cohort of one: speed of two kernel threads against one", _ratio(one, two)

    def cohort(self) -> Rows:
        throng = dataclasses.replace(
            _CROWD, name="throng", clients_per_round=2000, cohorts=1, rounds=6
        )
        small, large = (self._run(throng, clients_per_round=size) for size in (200, 2000))
        yield "crowd: time of 2,000 clients against 200", _ratio(large, small)
        before, after = small.measurement.peak_mib, large.measurement.peak_mib
        yield "crowd: their peak memory", f"{after / before:.2f} ({after:.0f} / {before:.0f} MiB)"

    def long_run(self) -> Rows:
        run = self._run(_CROWD, clients_per_round=4, total_rounds=2000, hooks=_PROBE)
        memory = run.column("probe/mib")
        tenths = np.array_split(memory, min(10, len(memory)))
        early, late = np.median(tenths[0]), np.median(tenths[-1])
        label = f"Memory in the first and last tenth of {len(memory):,} rounds, MiB"
        yield label, f"{early:.0f} and {late:.0f}"
        milliseconds = _secs_outside_training(run) * 1000
        yield "All but training in `fedtrain train`: ms a round", _with_mean(milliseconds)

    def loop(self) -> Rows:
        process = types.SimpleNamespace(
            initialize=lambda: np.zeros(1), next=lambda state, cohort: (state, {"loss": 0.5})
        )
        clock: list[float] = []
        fedtrain.run(
            process,
            lambda round_num: [],
            total_rounds=self._rounds or 2000,
            output_dir=self._scratch / "loop",
            rounds_per_checkpoint=10**6,
            hooks=[lambda state, metrics, round_num: clock.append(time.perf_counter())],
        )
        milliseconds = np.diff(clock[1:]) * 1000
        yield "The loop and results.csv, on an idle process: ms a round", _with_mean(milliseconds)

    def restart(self) -> Rows:
        """Through one more round and its evaluation. Both sides are timed to their exit."""
        for name, data in {"digits": "digits", "MNIST": self._mnist}.items():
            flags, folder = {"data": data, "rounds_per_eval": None}, self._scratch / name
            systems.run_fedtrain(flags | {"total_rounds": 1}, folder)
            ratios = []
            for last in range(2, 5):
                imports = run_watched([sys.executable, "-c", "import tensorflow, keras"])
                run = systems.run_fedtrain(flags | {"total_rounds": last}, folder)
                ratios.append(run.usage.wall_secs / imports.wall_secs)
            label = f"{name}: a restart, against importing TensorFlow and Keras"
            yield label, reporting.with_quartiles(ratios)

    def large_model(self) -> Rows:
        """Two workers, with an evaluation and a checkpoint in each round."""
        flags = {
            "model": f"{Path(__file__).with_name('keras_models.py')}:large",
            **{"num_clients": 48, "clients_per_round": 26, "max_elements_per_client": 20},
            **{"total_rounds": 2, "rounds_per_eval": 1, "rounds_per_checkpoint": 1},
            **{"client_learning_rate": 0.01, "workers": 2},
        }
        watch = functools.partial(run_watched, sample_every_secs=0)
        small, large = (
            max(systems.run_fedtrain(flags | {"model_width": width}, watch=watch).usage.memory_mib)
            for width in (64, 4096)
        )
        copies = (large - small) / (3 * 4096**2 * 4 / 2**20)
        yield "50 million parameters: copies of the weights at the peak", f"{copies:.1f}"

    def _run_workload(self, workload: Workload, **flags: object) -> FedtrainRun:
        return self._train(systems.workload_flags(workload, self._data_file(workload)) | flags)

    def _train(self, flags: dict[str, object]) -> FedtrainRun:
        return systems.run_fedtrain(flags | {"total_rounds": self._rounds or flags["total_rounds"]})


def _ratio(run: FedtrainRun, baseline: FedtrainRun) -> str:
    return reporting.ratio_with_spread(run.measurement.round_secs, baseline.measurement.round_secs)


def _with_mean(values: np.ndarray) -> str:
    return f"{reporting.with_quartiles(values.tolist())}, mean {values.mean():.3g}"


def _examples_a_second(run: FedtrainRun) -> float:
    return sum(run.column("train/num_examples")[1:]) / sum(run.measurement.round_secs)


def _secs_outside_training(run: FedtrainRun) -> np.ndarray:
    return np.diff(run.column("probe/clock_secs")) - run.column("train/training_secs")[1:]


def _local_copy_or_name(name: str, path: str) -> str:
    local_copy = REPOSITORY.parent / "shared" / "data" / path
    return str(local_copy) if local_copy.exists() else name


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    reporting.add_subset_option(
        parser, "--only", [name for name in vars(Sitting) if name[0] != "_"]
    )
    for name, path in {"mnist": "mnist", "shakespeare": "shakespeare/shakespeare_train.h5"}.items():
        default = _local_copy_or_name(name, path)
        parser.add_argument(f"--{name}", default=default, help=f"--data for {name}")
    reporting.add_rounds_option(parser)
    options = parser.parse_args()
    rows, failed = [], False
    with tempfile.TemporaryDirectory() as scratch:
        sitting = Sitting(Path(scratch), options.mnist, options.shakespeare, options.rounds)
        for name in options.only:
            try:
                for row in getattr(sitting, name)():
                    print(*row, sep=": ", file=sys.stderr)
                    rows.append(row)
            except CommandFailed as error:
                print(f"{name} FAILED: {error}", file=sys.stderr)
                failed = True
    reporting.print_table(f"fedtrain on {reporting.machine()}", ["Measurement", "Result"], rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
