"""The client that algorithms are given, written once for NumPy arrays and for a traced program."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fedtrain.algorithms import kept
from fedtrain.algorithms.checks import as_names, check_extras, conform
from fedtrain.algorithms.contract import GradientRule, Loss, Training
from fedtrain.algorithms.results import moved_statistics
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.passes import EVERY_EXAMPLE, ClientRuntime, Pass, Start, TrainOptions
from fedtrain.core.arrays import read_only
from fedtrain.core.errors import UsageError
from fedtrain.core.identity import Function
from fedtrain.core.messages import as_list, did_you_mean
from fedtrain.core.state import Arrays

_ARGUMENTS = {
    "loss": ("model", "weights", "x", "y", "extras"),
    "gradient_rule": ("gradients", "weights", "server_weights", "extras"),
}


class NotFiniteError(Exception):
    """Ends an algorithm's work on a client whose training went to NaN or infinity."""


class LocalClient:
    """A `Participant`, which also notes what its passes came to.

    Attributes:
      is_finite: Whether every pass was.
      own_statistics: Those of its whole personal model, by name, as `personal` passes left them.
    """

    def __init__(self, work: ClientWork, runtime: ClientRuntime, state: kept.Kept) -> None:
        self.seed, self.round_num = work.seed, work.round_num
        self.learning_rate, self.num_examples = work.learning_rate, runtime.num_examples
        self.weight_names, self.personal_names = [*work.weights.trainable], work.split.personal
        self.is_finite: Any = True
        self.own_statistics = state.get(kept.STATISTICS, {})
        self._work, self._runtime, self._personal = work, runtime, state.get(kept.PERSONAL, {})
        self._received = [self._personal.get(n, w) for n, w in work.weights.trainable.items()]
        self.weights = [*map(read_only, self._received)]
        self._trainings: dict[Training, Pass] = {}
        self._first_passes: dict[int, Pass] = {}  # By how well their kind stands for the round.

    @property
    def id(self) -> str:
        if self._runtime.client_id is None:
            raise UsageError(
                f"{self._name}.client_update, or a stage, asks for client.id, but it "
                "is marked traceable, so one call stands for every client. Draw random numbers "
                'from client.rng("purpose"), or remove the mark.'
            )
        return self._runtime.client_id

    @functools.cached_property
    def label_counts(self) -> Any:
        return self._runtime.label_counts()

    def train(
        self,
        *,
        weights: Arrays | None = None,
        epochs: int | None = None,
        learning_rate: Any = None,
        trainable: Iterable[str] | None = None,
        loss: Loss | None = None,
        gradient_rule: GradientRule | None = None,
        extras: Any = (),
        fixed_optimizer_state: Any = None,
        track_gradients: bool = False,
        personal: bool = False,
    ) -> Training:
        self._check_numbers(epochs, learning_rate)
        check_extras(extras := () if extras is None else extras, self._name)
        options = TrainOptions(
            self._function("gradient_rule", gradient_rule),
            fixed_optimizer_state is not None,
            track_gradients,
            loss=self._function("loss", loss),
            frozen=self._frozen(trainable),
        )
        first = self._conformed(weights, "train")
        is_elsewhere = gradient_rule is not None and weights is not None
        start = self._start(first, personal)._replace(
            received=self._by_position(self._received) if is_elsewhere else None,
            learning_rate=learning_rate,
            optimizer_state=fixed_optimizer_state,
            extras=extras,
        )
        done = self._run(options, start, epochs, rank=1 if personal else 0)
        if personal and self.own_statistics:
            self.own_statistics = self.moved(self.own_statistics, done.totals.statistics)
        training = Training(first, done.totals.delta, done.num_steps, done.num_examples)
        if track_gradients:
            sums = [*done.totals.gradient_norms, *done.totals.gradients]
            norms, *means = (total / done.num_examples for total in sums)
            training = dataclasses.replace(training, mean_gradient=means, mean_gradient_norms=norms)
        self._trainings[training] = done._replace(totals=_to_report(done.totals, personal))
        return training

    def gradient(self, weights: Arrays | None = None) -> Arrays:
        options = TrainOptions(tracks_gradients=True, moves_weights=False)
        done = self._run(options, self._start(self._conformed(weights, "gradient")), None, rank=2)
        return [total / done.num_examples for total in done.totals.gradients]

    def evaluate(self, weights: Arrays | None = None, *, personal: bool = False) -> dict[str, Any]:
        options = TrainOptions(moves_weights=False, only_scores=True)
        start = self._start(self._conformed(weights, "evaluate"), personal)
        done = self._run(options, start, EVERY_EXAMPLE, rank=3)
        loss, *sums = done.totals.metric_sums
        return {**self._runtime.metrics(sums), "loss": loss / done.num_examples}

    def rng(self, purpose: str, *narrower: str) -> Any:
        return self._runtime.rng(purpose, *narrower)

    def reported_pass(self, training: Training | None) -> Pass | None:
        """Returns the pass whose loss, metrics and moving statistics stand for the round."""
        if training is None:
            return self._first_passes[min(self._first_passes)] if self._first_passes else None
        if not isinstance(training, Training) or training not in self._trainings:
            raise UsageError(
                f"{self._name} must give ClientUpdate, as `training`, what client.train returned."
            )
        return self._trainings[training]

    def moved(self, own: Mapping[str, Any], changes: Mapping[int, Any]) -> dict[str, Any]:
        """Returns weights by name, with a pass's changes made to those that are statistics."""
        names = [*self._work.weights.non_trainable]
        changes = {place: change for place, change in changes.items() if names[place] in own}
        new = moved_statistics({place: own[names[place]] for place in changes}, changes, 1)
        return {**own, **{names[place]: value for place, value in new.items()}}

    @property
    def _name(self) -> str:
        return type(self._work.algorithm).__name__

    def _run(self, options: TrainOptions, start: Start, epochs: int | None, rank: int) -> Pass:
        done = self._runtime.run_pass(options, start, epochs)
        self.is_finite &= done.totals.is_finite
        if self.is_finite is False:  # Only a trace has to go on, without knowing.
            raise NotFiniteError
        self._first_passes.setdefault(
            rank, done._replace(totals=_to_report(done.totals, rank == 1))
        )
        return done

    def _start(self, weights: Arrays, personal: bool = False) -> Start:
        own = self._personal | (self.own_statistics if personal else {})
        names = enumerate(self._work.weights.non_trainable)
        return Start(self._by_position(weights), {i: own[name] for i, name in names if name in own})

    def _by_position(self, weights: Arrays) -> dict[int, Any]:
        """Leaves out the server's own arrays, which the backend has already."""
        pairs = enumerate(zip(weights, self._work.weights.trainable.values(), strict=True))
        return {place: weight for place, (weight, sent) in pairs if weight is not sent}

    def _conformed(self, weights: Arrays | None, call: str) -> Arrays:
        if weights is None:
            return self._received
        return conform(weights, self._received, f"{self._name}, in client.{call}(weights=...),")

    def _frozen(self, trainable: Iterable[str] | None) -> frozenset[int]:
        if trainable is None:
            return frozenset()
        names = as_names(trainable, f"{self._name}, in client.train(trainable=...),")
        for name in names:
            if name not in self.weight_names:
                raise UsageError(
                    f"{self._name} gave client.train(trainable=...) {name!r:.60}, which is not in "
                    f"client.weight_names.{did_you_mean(str(name), self.weight_names)} They are:"
                    + as_list(self.weight_names)
                )
        return frozenset(i for i, name in enumerate(self.weight_names) if name not in names)

    def _function(self, keyword: str, given: Callable[..., Any] | None) -> Function | None:
        if given is not None and not _takes(given, arguments := _ARGUMENTS[keyword]):
            raise UsageError(
                f"{self._name} must give client.train a function as `{keyword}`, which takes "
                f"({', '.join(arguments)})."
            )
        return None if given is None else Function(given, self._work.algorithm)

    def _check_numbers(self, epochs: Any, rate: Any) -> None:
        if epochs is not None and not (isinstance(epochs, numbers.Integral) and int(epochs) > 0):
            raise UsageError(
                f"{self._name} gave client.train epochs={epochs!r:.60}. Give a whole number above "
                "0, which in a traceable method must be the same for every client."
            )
        is_number = isinstance(rate, numbers.Real) or getattr(rate, "shape", None) == ()
        if rate is not None and not is_number:
            raise UsageError(
                f"{self._name} gave client.train learning_rate={rate!r:.60}. Give one number."
            )


def _takes(function: Any, arguments: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(*arguments)
    except TypeError:
        return False
    except ValueError:  # It does not say.
        pass
    return True


def _to_report(totals: Any, is_personal: bool) -> Any:
    """A personal model's statistics are not the server's business."""
    return totals._replace(statistics={}) if is_personal else totals
