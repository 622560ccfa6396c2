"""One client's part of a round, written once for NumPy arrays and for a traced program."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedtrain.algorithms.contract import GradientRule, Training
from fedtrain.algorithms.norms import checked_norm
from fedtrain.algorithms.work import ClientWork
from fedtrain.core.arrays import all_finite
from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng, derive_seed
from fedtrain.core.state import Arrays


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    """The choices about a pass over a client's batches that each need their own compiled code."""

    gradient_rule: GradientRule | None = None
    fixes_optimizer_state: bool = False
    tracks_gradients: bool = False
    moves_weights: bool = True


class TrainingTotals(NamedTuple):
    """What such a pass adds up to."""

    delta: Arrays
    gradients: Arrays  # Each step's times its batch size, and likewise their norms.
    gradient_norms: Arrays
    statistics: dict[int, Any]  # As in `ClientResults`, and so is the next.
    metric_sums: Arrays

    @property
    def is_finite(self) -> Any:
        """Judges the update and the loss. A user's metric may be NaN for reasons of its own."""
        changes = (*self.delta, *self.gradients, *self.gradient_norms, *self.statistics.values())
        return all_finite([*changes, *self.metric_sums[:1]])


# Runs one pass, given the gradient rule's extras and the optimizer's fixed state or None.
RunPass = Callable[[TrainOptions, Any, Any], TrainingTotals]


class Unsummed(NamedTuple):
    """What is kept apart for each client. None stands for what it does not have."""

    loss_sum: Any  # Over its examples.
    update_norm: Any
    delta: Arrays | None = None  # Where the combiner needs each.
    state: Any = None
    others: Any = None  # Its extras and its statistics' changes, where the work `keeps_each`.


class Contribution(NamedTuple):
    """What one client adds to the `ClientResults` of those names, if it `is_finite`."""

    delta: Arrays
    extras: dict[str, Arrays]
    statistics: dict[int, Any]
    counts: dict[str, Any]
    metric_sums: Arrays
    own: Any = None  # An `Unsummed`. Sums over several clients have none.
    is_finite: Any = True


class LocalClient:
    """The `Participant` that algorithms are given. Under a trace it has no id."""

    def __init__(
        self,
        work: ClientWork,
        client_id: str | None,
        run_pass: RunPass,
        make_rng: Callable[..., Any],
        num_steps: Any,
        num_examples: Any,
    ) -> None:
        self.seed, self.round_num = work.seed, work.round_num
        self.learning_rate = work.learning_rate
        self._work, self._id, self._run_pass, self._make_rng = work, client_id, run_pass, make_rng
        self._num_steps, self._num_examples = num_steps, num_examples
        self._first_passes: dict[bool, TrainingTotals] = {}  # By `moves_weights`.
        self._is_finite: Any = True

    @property
    def id(self) -> str:
        if self._id is None:
            raise UsageError(
                f"{type(self._work.algorithm).__name__}.client_update asks for client.id, but it "
                "is marked traceable, so one call stands for every client. Draw random numbers "
                'from client.rng("purpose"), or remove the mark.'
            )
        return self._id

    def train(
        self,
        *,
        gradient_rule: GradientRule | None = None,
        extras: Any = (),
        fixed_optimizer_state: Any = None,
        track_gradients: bool = False,
    ) -> Training:
        options = TrainOptions(gradient_rule, fixed_optimizer_state is not None, track_gradients)
        totals = self._run(options, extras, fixed_optimizer_state)
        training = Training(totals.delta, self._num_steps, self._num_examples)
        if not track_gradients:
            return training
        norms, *gradients = self._means([*totals.gradient_norms, *totals.gradients])
        return dataclasses.replace(training, mean_gradient=gradients, mean_gradient_norms=norms)

    def gradient(self) -> Arrays:
        options = TrainOptions(tracks_gradients=True, moves_weights=False)
        return self._means(self._run(options, (), None).gradients)

    def rng(self, purpose: str, *narrower: str) -> Any:
        return self._make_rng(purpose, *narrower)

    def contribute(self, client_state: Any, weight: Any) -> Contribution:
        """Does the round's work, and weights what it sends."""
        update, counts, is_finite, norm = self._work.run(self, client_state)
        untrained = TrainingTotals([], [], [], {}, [])
        recorded = self._first_passes.get(True) or self._first_passes.get(False) or untrained
        is_summed = self._work.is_summed
        with np.errstate(over="ignore", invalid="ignore"):
            delta = [array * weight for array in update.delta] if is_summed else []
            extras = {name: [a * weight for a in arrays] for name, arrays in update.extras.items()}
            statistics = {place: a * weight for place, a in recorded.statistics.items()}
        if norm is None:
            norm, has_finite_delta = checked_norm(delta, weight)
        else:
            has_finite_delta = all_finite(delta)
        loss_sum = recorded.metric_sums[0] if recorded.metric_sums else None
        others = (dict(update.extras), recorded.statistics) if self._work.keeps_each else None
        return Contribution(
            delta=delta,
            extras=extras,
            statistics=statistics,
            counts=counts,
            metric_sums=recorded.metric_sums,
            own=Unsummed(loss_sum, norm, None if is_summed else update.delta, update.state, others),
            is_finite=self._is_finite
            & is_finite
            & has_finite_delta
            & all_finite(itertools.chain(*extras.values())),
        )

    def _run(self, options: TrainOptions, extras: Any, optimizer_state: Any) -> TrainingTotals:
        totals = self._run_pass(options, extras, optimizer_state)
        self._is_finite &= totals.is_finite
        if self._is_finite is False:  # Only a trace has to go on, without knowing.
            raise NotFiniteError
        self._first_passes.setdefault(options.moves_weights, totals)
        return totals

    def _means(self, totals: Arrays) -> Arrays:
        return [total / self._num_examples for total in totals]


class NotFiniteError(Exception):
    """Ends an algorithm's work on a client whose training went to NaN or infinity."""


def client_rng(work: ClientWork, client_id: str, purpose: str, *narrower: str) -> Any:
    """Returns the generator behind `Participant.rng`."""
    key = work.seed, work.round_num, client_id, purpose
    for part in narrower:
        key = derive_seed(*key), 0, "", part
    return derive_rng(*key)
