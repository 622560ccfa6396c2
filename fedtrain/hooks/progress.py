"""What a run shows while it trains: its settings, then a progress bar or plain lines."""

import logging
import math
import shlex
import sys
import textwrap
import time
from collections.abc import Mapping
from typing import Any

from fedtrain.assembly.config import Config
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import Row
from fedtrain.cli.flags import OPTIMIZER_ARGUMENTS, text_of
from fedtrain.loop.views import View
from fedtrain.storage.folder import RunFolder

_log = logging.getLogger(__name__)

_SECS_BETWEEN_LINES = 5
_ALWAYS_SHOWN = (
    *("total_rounds", "algorithm", "clients_per_round", "client_epochs_per_round"),
    *("client_batch_size", "client_optimizer", "client_learning_rate", "server_optimizer"),
    *("server_learning_rate", "seed"),
)
_SHOWN_ELSEWHERE = ("root_output_dir", "exp_name", "data", "model", OPTIMIZER_ARGUMENTS)
_HEADLINE_METRICS = ("accuracy", "recall_at_5", "rmse", "loss")


def describe_settings(config: Config, given: Mapping[str, Any], model: Any) -> str:
    """Returns the lines that open a run: the model, the main settings, and all that were given."""
    values, defaults = config.values(), Config.from_flags().values()
    changed = [name for name in given if values.get(name) != defaults.get(name)]
    shown = dict.fromkeys([*_ALWAYS_SHOWN, *changed])
    entries = [
        f"{name}={shlex.quote(text_of(values[name]))}"
        for name in shown
        if name not in _SHOWN_ELSEWHERE
    ]
    settings = textwrap.fill(
        " ".join(["Settings:", *entries, *config.training.optimizer_arguments]),
        width=100,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    trainable, fixed = (
        sum(math.prod(weight.shape) for weight in weights)
        for weights in (model.trainable_weights, model.non_trainable_weights)
    )
    size = f"{trainable + fixed:,} parameters" + (f" ({trainable:,} trainable)" if fixed else "")
    return f"Model: {config.run.model}, with {size}.\n{settings}\nRun folder: {config.folder}"


class Progress(View):
    """A bar on a terminal. Elsewhere, a line at the first and last rounds and every few seconds."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._latest: Row = {}

    def start(self, folder: RunFolder | None, checkpoint: Checkpoint) -> None:
        for row in checkpoint.history:
            self._latest.update(row)
        self._first_round, self._last_round = checkpoint.round_num, checkpoint.total_rounds or 0
        self._began_at, self._shown_at = time.monotonic(), -math.inf
        if checkpoint.finished and checkpoint.path:
            advice = "" if checkpoint.stopped else " A larger --total_rounds extends it."
            _log.info("This run has already finished.%s", advice)
        elif sys.stderr.isatty() and not checkpoint.finished:
            from tqdm import tqdm

            self._bar = tqdm(
                initial=self._first_round,
                total=self._last_round,
                bar_format="Round {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
                dynamic_ncols=True,
                miniters=1,
                leave=False,
            )

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        self._latest.update(row)
        if self._bar is not None:
            self._bar.set_postfix_str(self._metrics(), refresh=False)
            self._bar.update()
            return
        now, round_num = time.monotonic(), checkpoint.round_num
        line = f"Round {round_num}/{self._last_round}: {self._metrics()}"
        if round_num == self._first_round + 1:
            self._began_at = now  # The first round includes compilation, so it predicts nothing.
        elif not checkpoint.finished:
            pace = (now - self._began_at) / (round_num - self._first_round - 1)
            line += f", {_duration(pace * (self._last_round - round_num))} left"
        if checkpoint.finished or now - self._shown_at >= _SECS_BETWEEN_LINES:
            self._shown_at = now
            _log.info("%s", line)

    def finish(self, checkpoint: Checkpoint) -> None:
        self.close()
        ending = "Stopped at round {}" if checkpoint.stopped else "Finished {} rounds"
        _log.info(
            "%s in %s: %s.",
            ending.format(checkpoint.round_num),
            _duration(checkpoint.elapsed_secs),
            self._metrics(),
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _metrics(self) -> str:
        columns = ["train/loss"]
        for split in ("validation", "eval"):
            names = [f"{split}/{name}" for name in _HEADLINE_METRICS]
            columns += [name for name in names if name in self._latest][:1]
        columns.append("train/epsilon")
        shown = [f"{name} {self._latest[name]:.4g}" for name in columns if name in self._latest]
        return ", ".join(shown) or "no metrics"


def _duration(secs: float) -> str:
    minutes, seconds = divmod(round(secs), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{secs:.1f} s"
