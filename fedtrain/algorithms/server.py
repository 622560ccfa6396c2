"""The server's step, written once for NumPy arrays and for a program on a GPU."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from fedtrain.algorithms.checks import conform, pair
from fedtrain.algorithms.contract import Aggregate, has_mark, traceable
from fedtrain.algorithms.kept import keeping, with_parts
from fedtrain.algorithms.method import Method
from fedtrain.algorithms.norms import checked_norm
from fedtrain.algorithms.personal import Split
from fedtrain.algorithms.results import ClientResults, moved_statistics
from fedtrain.core.arrays import all_finite, library_of
from fedtrain.core.device import HOST, on_host
from fedtrain.core.nest import arrays_in
from fedtrain.core.state import Arrays, ModelWeights, ServerState
from fedtrain.optimizers.rules import SGD


class _Server(NamedTuple):
    """What a step changes."""

    weights: Arrays
    statistics: dict[int, Any]  # By their position among the non-trainable weights.
    optimizer_state: Any
    algorithm_state: Any


class _Round(NamedTuple):
    """What a step is given. The sums are as in `ClientResults`."""

    delta: Arrays
    extra_sums: dict[str, Arrays]
    statistic_sums: dict[int, Any]
    total_weight: Any
    num_finished: Any
    round_num: Any
    client_rate: Any
    server_rate: Any


@dataclasses.dataclass(frozen=True, eq=False)
class ServerStep:
    """The algorithm's `server_update`, then the server's optimizer."""

    method: Method
    population_size: int | None

    def apply(
        self, state: ServerState, delta: Arrays, results: ClientResults, num_finished: int
    ) -> tuple[ServerState, bool, float | None]:
        """Returns the new state, whether all was finite, and the norm of a finite update.

        A state that is not finite is given up for `state`.
        """
        method, (trainable, non_trainable) = self.method, state.model
        sums = {} if method.aggregator.combiner.adds_noise else results.statistics
        statistics = {i: weight for i, weight in enumerate(non_trainable.values()) if i in sums}
        own_state = state.algorithm_state["server"]
        server = _Server([*trainable.values()], statistics, state.optimizer_state, own_state)
        rates = method.client.rate(state.round_num), method.server.rate(state.round_num)
        counts = results.total_weight, num_finished, state.round_num
        values = server, _Round(delta, results.extras, sums, *counts, *rates)
        device = results.device
        if device is not HOST and not has_mark(method.algorithm.server_update, traceable):
            values, device = on_host(values), HOST
        personal = tuple(map(Split.of(state).personal.__contains__, trainable))
        new, norm, has_finite_update, is_finite = device.run(
            self._step, *values, seed=state.seed, personal=personal
        )
        norm = float(norm) if has_finite_update else None
        if not is_finite:
            return state, False, norm

        model = ModelWeights(
            dict(zip(trainable, new.weights, strict=True)),
            {name: new.statistics.get(i, w) for i, (name, w) in enumerate(non_trainable.items())},
        )
        stepped = dataclasses.replace(state, model=model, optimizer_state=new.optimizer_state)
        if new.algorithm_state:
            stepped = with_parts(stepped, server=new.algorithm_state[0])
        # An optimizer may have stepped on its momentum alone.
        return keeping(stepped, results.client_states), bool(has_finite_update), norm

    def _step(
        self, server: _Server, given: _Round, *, seed: int, personal: tuple[bool, ...]
    ) -> tuple[_Server, Any, Any, Any]:
        def unless_personal(arrays: Arrays, instead: Callable[[Any], Any]) -> Arrays:
            parts = zip(arrays, server.weights, personal, strict=True)
            return [instead(weight) if stays else array for array, weight, stays in parts]

        algorithm, optimizer = self.method.algorithm, self.method.server_optimizer
        extras = {
            name: [total / given.total_weight for total in totals]
            for name, totals in given.extra_sums.items()
        }
        aggregate = Aggregate(
            delta=unless_personal(given.delta, lambda w: library_of(w).zeros_like(w)),
            extras=extras,
            weights=list(server.weights),
            seed=seed,
            round_num=given.round_num,
            client_learning_rate=given.client_rate,
            num_finished=given.num_finished,
            population_size=self.population_size,
        )
        source = f"{type(algorithm).__name__}.server_update"
        returned: Any = algorithm.server_update(server.algorithm_state, aggregate)
        # Release 0.1.0 took a list for the pair too.
        returned = tuple(returned) if _is_state_and_list(returned) else returned
        own_state, delta = pair(returned, source, "(state, delta)")
        delta = conform(delta, server.weights, source)
        norm, has_finite_update = checked_norm(delta)
        # Plain SGD gives the same bits with the sign on its rate, which saves a copy.
        is_plain = optimizer == SGD()
        optimizer_state, weights = optimizer.next(
            server.optimizer_state,
            aggregate.weights,
            delta if is_plain else [-change for change in delta],
            -given.server_rate if is_plain else given.server_rate,
            *(array for name in optimizer.needs_extras for array in extras[name]),
        )
        new = _Server(
            unless_personal(conform(weights, server.weights, "The optimizer"), lambda w: w),
            moved_statistics(server.statistics, given.statistic_sums, given.total_weight),
            optimizer_state,
            # A state that is only handed back stays out of the program, which would round it.
            () if own_state is server.algorithm_state else (own_state,),
        )
        is_finite = all_finite(arrays_in((new[:-1], own_state)))
        return new, norm, has_finite_update, is_finite


def _is_state_and_list(returned: Any) -> bool:
    return isinstance(returned, list) and bool(returned) and isinstance(returned[-1], list | tuple)
