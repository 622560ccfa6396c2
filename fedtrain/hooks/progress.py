"""What a run shows while it trains: a progress bar or plain lines."""

import logging
import math
import sys
import time
from typing import Any

from tqdm import tqdm

from fedtrain.algorithms.aggregators.accounting import assumptions_in
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import Row
from fedtrain.loop.views import View
from fedtrain.storage.ownership import OwnFiles

_log = logging.getLogger(__name__)

_SECS_BETWEEN_LINES = 5
_HEADLINE_METRICS = ("accuracy", "recall_at_5", "rmse", "loss")


class Progress(View):
    """A bar on a terminal. Elsewhere, a line at the first and last rounds and every few seconds."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._latest: dict[str, tuple[Any, int]] = {}  # Each column's last value, and its round.
        self._round_num = 0

    def start(self, files: OwnFiles | None, checkpoint: Checkpoint) -> None:
        self._epsilon_assumes = assumptions_in(checkpoint.config)
        for row in checkpoint.history:
            self._note(row)
        self._first_round, self._last_round = checkpoint.round_num, checkpoint.total_rounds or 0
        self._began_at, self._shown_at = time.monotonic(), -math.inf
        if checkpoint.finished and checkpoint.path:
            advice = "" if checkpoint.stopped else " A larger --total_rounds extends it."
            _log.info("This run has already finished.%s", advice)
        elif sys.stderr.isatty() and not checkpoint.finished:
            self._bar = tqdm(
                initial=self._first_round,
                total=self._last_round,
                bar_format="Round {n_fmt}/{total_fmt} |{bar}| {remaining} left{postfix}",
                dynamic_ncols=True,
                miniters=1,
                leave=False,
            )

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        self._note(row)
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
            line += f", {tqdm.format_interval(pace * (self._last_round - round_num))} left"
        if checkpoint.finished or now - self._shown_at >= _SECS_BETWEEN_LINES:
            self._shown_at = now
            _log.info("%s", line)

    def finish(self, checkpoint: Checkpoint) -> None:
        self.close()
        ending = "Stopped at round {}" if checkpoint.stopped else "Finished {} rounds"
        _log.info(
            "%s in %s: %s.",
            ending.format(checkpoint.round_num),
            tqdm.format_interval(checkpoint.elapsed_secs),
            self._metrics(),
        )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _note(self, row: Row) -> None:
        self._round_num = row["round"]
        for name, value in row.items():
            if isinstance(value, int | float):
                self._latest[name] = value, self._round_num

    def _metrics(self) -> str:
        columns = ["train/loss"]
        for split in ("validation", "eval"):
            names = [f"{split}/{name}" for name in _HEADLINE_METRICS]
            columns += [name for name in names if name in self._latest][:1]
        columns.append("train/epsilon")
        shown = []
        for name in filter(self._latest.__contains__, columns):
            value, round_num = self._latest[name]
            age = "" if round_num == self._round_num else f" (round {round_num})"
            shown.append(f"{name} {value:.4g}{age}")
        if self._epsilon_assumes and "train/epsilon" in self._latest:
            shown[-1] += f" ({self._epsilon_assumes})"
        return ", ".join(shown) or "no metrics"
