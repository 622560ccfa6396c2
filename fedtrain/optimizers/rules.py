"""SGD and the adaptive rules of Reddi et al. (2021, arXiv 2003.00295), as TFF 0.87 has them.

The server runs them on NumPy arrays, and a backend traces them on its own. Augmented assignment
is used on fresh temporaries only: it saves NumPy an allocation, and merely rebinds the others.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from fedtrain.core.arrays import library_of
from fedtrain.core.errors import UsageError
from fedtrain.core.state import Arrays

State = dict[str, Any]


class Optimizer:
    """An update rule over an explicit state, for the arrays of any library."""

    # For each side that it can run on.
    default_rates: ClassVar[Mapping[str, float]] = {"client": 0.001, "server": 0.01}
    # Arguments that the server has a short flag for, such as --server_momentum, with its default.
    short_flags: ClassVar[Mapping[str, float]] = {}
    # What clients must send beside their updates. `next` gets the means as further arguments.
    needs_extras: ClassVar[tuple[str, ...]] = ()

    def initialize(self, weights: Arrays) -> Any:
        """Returns a nest of NumPy arrays, given the weights as NumPy arrays."""
        raise NotImplementedError

    def next(
        self, state: Any, weights: Arrays, gradients: Arrays, learning_rate: Any
    ) -> tuple[Any, Arrays]:
        """Returns the new state and weights. Changes none of its arguments."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class SGD(Optimizer):
    """a = momentum * a + g, then w -= rate * a; with Nesterov, w -= rate * (momentum * a + g)."""

    default_rates: ClassVar = {"client": 0.1, "server": 1.0}
    short_flags: ClassVar = {"momentum": 0.0}

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        _require(0 <= self.momentum <= 1, "momentum", "from 0 to 1", self.momentum)
        if self.nesterov and not self.momentum:
            raise UsageError("Nesterov's rule needs a momentum above 0, such as 0.9.")

    def initialize(self, weights: Arrays) -> State:
        return {"accumulator": _filled(weights, 0)} if self.momentum else {}

    def next(
        self, state: State, weights: Arrays, gradients: Arrays, learning_rate: Any
    ) -> tuple[State, Arrays]:
        directions = gradients
        if self.momentum:
            directions = _scale_and_add(state["accumulator"], self.momentum, gradients)
            state = {"accumulator": directions}
            if self.nesterov:
                directions = _scale_and_add(directions, self.momentum, gradients)
        return state, _scale_and_add(directions, -learning_rate, weights)


@dataclasses.dataclass(frozen=True)
class Adagrad(Optimizer):
    """v += g * g, then w -= rate * g / sqrt(v + epsilon), or as in the paper, sqrt(v) + epsilon."""

    default_rates: ClassVar = {"client": 0.1, "server": 0.1}

    initial_accumulator_value: float = 0.1
    epsilon: float = 1e-7
    epsilon_outside_root: bool = False

    def __post_init__(self) -> None:
        start = self.initial_accumulator_value
        _require(start >= 0, "initial_accumulator_value", "0 or more", start)
        _require(self.epsilon >= 0 and start + self.epsilon > 0, "epsilon", "above 0", self.epsilon)

    def initialize(self, weights: Arrays) -> State:
        return {"preconditioner": _filled(weights, self.initial_accumulator_value)}

    def next(
        self, state: State, weights: Arrays, gradients: Arrays, learning_rate: Any
    ) -> tuple[State, Arrays]:
        squares, directions = [], []
        for previous, gradient in zip(state["preconditioner"], gradients, strict=True):
            square = gradient * gradient
            square += previous
            squares.append(square)
            root, epsilon = library_of(square).sqrt, self.epsilon
            scale = root(square) + epsilon if self.epsilon_outside_root else root(square + epsilon)
            directions.append(gradient / scale)
        return {"preconditioner": squares}, _scale_and_add(directions, -learning_rate, weights)


@dataclasses.dataclass(frozen=True)
class Adam(Optimizer):
    """Moving means m of g and v of g * g, then w -= rate * c * m / (sqrt(v) + epsilon).

    At step t, c = sqrt(1 - beta_2 ** t) / (1 - beta_1 ** t) corrects the bias of both means.
    """

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        for name, beta in (("beta_1", self.beta_1), ("beta_2", self.beta_2)):
            _require(0 <= beta < 1, name, "at least 0 and below 1", beta)
        _require(self.epsilon > 0, "epsilon", "above 0", self.epsilon)

    def initialize(self, weights: Arrays) -> State:
        return {
            "step": np.zeros((), np.float32),
            "accumulator": _filled(weights, 0),
            "preconditioner": _filled(weights, 0),
        }

    def next(
        self, state: State, weights: Arrays, gradients: Arrays, learning_rate: Any
    ) -> tuple[State, Arrays]:
        library = library_of(state["step"])
        # Rounded once, so that 1 - beta agrees with the float32 powers in the correction.
        beta_1, beta_2 = float(np.float32(self.beta_1)), float(np.float32(self.beta_2))
        step = state["step"] + np.float32(1)
        correction = library.sqrt(1 - beta_2**step) / (1 - beta_1**step)

        means, squares, stepped = [], [], []
        for old_mean, old_square, weight, gradient in zip(
            state["accumulator"], state["preconditioner"], weights, gradients, strict=True
        ):
            mean = gradient - old_mean
            mean *= 1 - beta_1
            mean += old_mean
            square = self._pull(gradient * gradient, old_square)
            square *= 1 - beta_2
            square += old_square
            scale = library.sqrt(square)
            scale += self.epsilon
            moved = mean / scale
            moved *= correction * -learning_rate
            moved += weight
            means.append(mean)
            squares.append(square)
            stepped.append(moved)
        return {"step": step, "accumulator": means, "preconditioner": squares}, stepped

    def _pull(self, squared_gradient: Any, square: Any) -> Any:
        """Returns the change of v, before its factor of 1 - beta_2. May reuse its first array."""
        squared_gradient -= square
        return squared_gradient


@dataclasses.dataclass(frozen=True)
class Yogi(Adam):
    """Adam with v += (1 - beta_2) * sign(g * g - v) * g * g (Zaheer et al., 2018)."""

    epsilon: float = 1e-3
    initial_accumulator_value: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        start = self.initial_accumulator_value
        _require(start >= 0, "initial_accumulator_value", "0 or more", start)

    def initialize(self, weights: Arrays) -> State:
        squares = _filled(weights, self.initial_accumulator_value)
        return super().initialize(weights) | {"preconditioner": squares}

    def _pull(self, squared_gradient: Any, square: Any) -> Any:
        squared_gradient *= library_of(square).sign(squared_gradient - square)
        return squared_gradient


def _scale_and_add(scaled: Arrays, factor: Any, added: Arrays) -> Arrays:
    results = []
    for first, second in zip(scaled, added, strict=True):
        result = first * factor
        result += second
        results.append(result)
    return results


def _filled(weights: Arrays, value: float) -> list[np.ndarray]:
    return [np.full_like(weight, value) for weight in weights]


def _require(holds: bool, name: str, expected: str, value: float) -> None:
    if not holds:
        raise UsageError(f"The optimizer's {name} must be {expected}, not {value}.")
