"""The hook that warns of clients whose training gives NaN, and of a loss that explodes."""

import logging
import math
import statistics
from collections.abc import Mapping
from typing import Any

_log = logging.getLogger(__name__)

_GROWTH = 1000  # A loss has exploded at this many times the size that the run began with.
_MOST_NAMES = 3  # In one warning.
_MOST_EARLY_WARNINGS = 5  # Of one kind. Later ones come ever more rarely.
_ADVICE = (
    "If few clients are affected, look at {}; if many, lower --client_learning_rate or set "
    "--client_clip_norm. participation.csv lists each client's loss, update norm and outcome."
)


class Divergence:
    """Its state is saved, so a resumed run gives the warnings that an unbroken one would."""

    name = "divergence_warnings"  # A user's hook may well be called "divergence".

    def __init__(self) -> None:
        quiet = {"rounds": 0, "warnings": 0, "named": []}
        self.results: dict[str, Any] = {"first_loss": None, "non_finite": quiet, "exploded": quiet}

    def __call__(self, state: Any, train_metrics: Any, round_num: int) -> None:
        clients = train_metrics.get("sampled_clients", ())
        reasons = zip(clients, train_metrics.get("client_reasons", ()), strict=True)
        failed = {client: repr(client) for client, reason in reasons if reason == "non_finite"}
        if named := self._to_name("non_finite", failed):
            _log.warning(
                "Round %d: left out for NaN or infinity in training: %s.%s\n%s",
                *(round_num, named, self._so_far("non_finite")),
                _ADVICE.format("their data for missing or huge values"),
            )

        pairs = zip(clients, train_metrics.get("client_losses", ()), strict=True)
        losses = {client: loss for client, loss in pairs if loss is not None}
        # TFF's engine and the pooled baseline have a loss for the whole round alone.
        sizes = [*map(abs, losses.values())] or _size_of(train_metrics.get("loss"))
        self._note_first_loss(sizes, train_metrics, round_num)
        limit = _GROWTH * max(self.results["first_loss"] or 0, 1)
        if max(sizes, default=0) > limit:
            self._warn_of_explosion(losses, max(sizes), limit, round_num)

    def _note_first_loss(self, sizes: list[float], metrics: Any, round_num: int) -> None:
        """Records the loss to compare with. Round 0's covers a run that explodes in round 1."""
        known = _size_of(self.results["first_loss"])
        if round_num == 0:
            known = _size_of(metrics.get("eval/loss"))
        elif sizes and (round_num == 1 or not known):
            known.append(statistics.median_low(sizes))
        self.results = {**self.results, "first_loss": min(known, default=None)}

    def _warn_of_explosion(
        self, losses: Mapping[str, float], largest: float, limit: float, round_num: int
    ) -> None:
        worst_first = sorted(losses, key=lambda client: -abs(losses[client]))
        culprits = {c: f"{c!r} ({losses[c]:.3g})" for c in worst_first if abs(losses[c]) > limit}
        if named := self._to_name("exploded", culprits or {"": f"{largest:.3g} overall"}):
            _log.warning(
                "Round %d: the training loss has exploded from about %.3g: %s.%s\n%s",
                *(round_num, self.results["first_loss"], named, self._so_far("exploded")),
                _ADVICE.format("the scale of their features and labels"),
            )

    def _to_name(self, kind: str, culprits: Mapping[str, str]) -> str | None:
        """Counts a round that has culprits, and returns their listing if a warning is due."""
        if not culprits:
            return None
        record = self.results[kind]
        rounds = record["rounds"] + 1
        new = [client for client in culprits if client not in record["named"]]
        is_news = bool(new) and record["warnings"] < _MOST_EARLY_WARNINGS
        shown = [*(new if is_news else culprits)][:_MOST_NAMES]
        record = {
            "rounds": rounds,
            "warnings": record["warnings"] + is_news,
            "named": [*record["named"], *shown] if is_news else record["named"],
        }
        self.results = {**self.results, kind: record}
        if not is_news and str(rounds).rstrip("0") != "1":  # Reminders at 10, 100, 1,000...
            return None
        others = len(culprits) - len(shown)
        listing = ", ".join(("client " if c else "") + culprits[c] for c in shown)
        return listing + (f" and {others} more" if others else "")

    def _so_far(self, kind: str) -> str:
        rounds = self.results[kind]["rounds"]
        return f" That makes {rounds} such rounds." if rounds > 1 else ""


def _size_of(loss: float | None) -> list[float]:
    return [] if loss is None or not math.isfinite(loss) else [abs(loss)]
