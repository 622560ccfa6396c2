"""FLARS: the federated form of LARS (You, Gitman and Ginsburg, 2017, arXiv 1708.03888)."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from fedtrain.core.arrays import all_finite, l2_norm, library_of, scalar, zeroed_if
from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays
from fedtrain.optimizers.rules import Optimizer

GRADIENT_NORMS = "gradient_norms"


@dataclasses.dataclass(frozen=True)
class FLARS(Optimizer):
    """A server optimizer that gives each trainable tensor a rate of its own.

    With it, clients send the mean G of their steps' gradients and the mean N of those gradients'
    norms, in place of a weight difference. For each tensor w:

        ratio = eeta * |w| / (N + epsilon), or 1 where |w| or N is 0
        a = momentum * a - learning_rate * min(ratio, max_ratio) * G
        w = w + a

    Attributes:
      learning_rate: The server's rate.
      momentum: From 0 to 1.
      eeta: The trust coefficient.
      epsilon: It keeps the ratio's divisor away from 0.
      nesterov: Whether to step by Nesterov's rule.
      max_ratio: The cap on each tensor's ratio. The flag `--max_ratio` has another default, 0.1.
      name: It is accepted as by a Keras optimizer, and has no effect on training.

    Example:
      >>> flars = fedtrain.optimizers.FLARS(learning_rate=2.0, momentum=0.5)
      >>> process = fedtrain.create_process(compiled_model, server_optimizer=flars)
      >>> process.next(process.initialize(), clients)[1]["server_learning_rate"]
      2.0
    """

    default_rates: ClassVar = {"server": 1.0}
    short_flags: ClassVar = {"momentum": 0.9, "max_ratio": 0.1}
    needs_extras = (GRADIENT_NORMS,)

    learning_rate: float
    momentum: float = 0.9
    eeta: float = 0.01
    epsilon: float = 0.0
    nesterov: bool = False
    max_ratio: float = 1.0
    name: str = "FLARSOptimizer"

    def __post_init__(self) -> None:
        if not 0 <= self.momentum <= 1:
            raise UsageError(f"FLARS needs a momentum from 0 to 1, not {self.momentum}.")
        for name in ("learning_rate", "eeta", "epsilon", "max_ratio"):
            if not getattr(self, name) >= 0:
                raise UsageError(f"FLARS needs {name} to be 0 or more, not {getattr(self, name)}.")

    def initialize(self, weights: Arrays) -> dict[str, Arrays]:
        """Returns the first state: an accumulator of zeros for each of `weights`."""
        return {"accumulator": [np.zeros_like(weight) for weight in weights]}

    def next(
        self,
        state: dict[str, Arrays],
        weights: Arrays,
        gradients: Arrays,
        learning_rate: float,
        gradient_norms: np.ndarray | None = None,
    ) -> tuple[dict[str, Arrays], Arrays]:
        """Returns the next `state` and `weights`, after a step on `gradients` at `learning_rate`.

        Without `gradient_norms` it uses the norms of `gradients`, as LARS does.
        """
        if gradient_norms is None:
            gradient_norms = np.array([l2_norm([gradient]) for gradient in gradients])
        # A NaN norm fails every comparison, and would pass for the fallback ratio of 1.
        is_broken = all_finite([gradient_norms, *gradients]) ^ True  # `not` cannot be traced.
        gradients = zeroed_if(is_broken, gradients)

        accumulators, stepped = [], []
        for previous, weight, gradient, gradient_norm in zip(
            state["accumulator"], weights, gradients, gradient_norms, strict=True
        ):
            step = gradient * (-learning_rate * self._ratio(weight, scalar(gradient_norm)))
            accumulator = previous * self.momentum + step
            accumulators.append(accumulator)
            stepped.append(
                weight + (accumulator * self.momentum + step if self.nesterov else accumulator)
            )
        return {"accumulator": accumulators}, stepped

    def _ratio(self, weight: Any, gradient_norm: Any) -> Any:
        weight_norm, library = l2_norm([weight]), library_of(weight)
        has_both = (weight_norm > 0) & (gradient_norm > 0)
        ratio = self.eeta * weight_norm / library.where(has_both, gradient_norm + self.epsilon, 1.0)
        return scalar(library.minimum(library.where(has_both, ratio, 1.0), self.max_ratio))
