"""Takes what a block's program gave to where the server works, and each client's part apart."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends.batching import ClientBatches
from fedtrain.backends.contribution import Contribution, Unsummed, results_of
from fedtrain.backends.jax import memory
from fedtrain.backends.jax.programs import in_order
from fedtrain.backends.jax.runner import Runner
from fedtrain.core.arrays import library_of
from fedtrain.core.device import HOST, Device, on_host

_SHARE_FOR_CLIENTS = 0.5  # Past this share of a card's memory, clients' states go to the host.


@dataclasses.dataclass(frozen=True)
class Gatherer:
    _first: Runner  # The server works on its device, if that is a GPU.
    _server_device: Device
    _on_gpu: bool

    def results(
        self, work: ClientWork, runner: Runner, clients: Sequence[ClientBatches], sums: Contribution
    ) -> ClientResults:
        """On a GPU, only a few numbers for each client come to the host."""
        own = sums.own
        large = sums.delta, sums.extras, sums.statistics, (own.delta, own.state, own.others)
        if not self._on_gpu:
            large = on_host(large)
        elif runner is not self._first:
            large = self._first.put(large)
        delta, extras, statistics, stacked = large
        kept = self._apart(stacked, len(sums.is_finite))
        # Read last, since this waits for the device.
        small = sums.is_finite, sums.counts, sums.metric_sums, own[:4]
        is_finite, counts, metric_sums, (losses, norms, sizes, metrics) = on_host(small)

        places = np.flatnonzero(is_finite[: len(clients)]).tolist()
        results = ClientResults()
        if places:
            each = [
                Unsummed(
                    None if losses is None else losses[i],
                    norms[i],
                    sizes[i],
                    {name: values[i] for name, values in metrics.items()},
                    *kept[i],
                )
                for i in places
            ]
            finished = [clients[place] for place in places]
            totals = Contribution(delta, extras, statistics, counts, metric_sums)
            results = results_of(work, finished, totals, each)
        results.non_finite = [
            one.client_id for one, ok in zip(clients, is_finite, strict=False) if not ok
        ]
        return results

    def _apart(self, stacked: Any, count: int) -> list[Any]:
        """Returns each client's part as a copy, since a view would keep the block's in memory."""
        if not (arrays := jax.tree.leaves(stacked)):
            return [in_order(stacked, dict)] * count
        size, device = sum(array.nbytes for array in arrays), self._server_device
        if self._on_gpu and not memory.has_room_to_keep(
            self._first.programs.device, size, _SHARE_FOR_CLIENTS
        ):
            stacked, device = on_host(stacked), HOST
        return in_order(device.run(_unstacked, stacked, count=count), dict)


def _unstacked(nest: Any, count: int) -> list[Any]:
    return [jax.tree.map(lambda a, i=i: library_of(a).array(a[i]), nest) for i in range(count)]
