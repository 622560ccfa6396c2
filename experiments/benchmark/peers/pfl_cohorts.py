"""Gives pfl set cohorts, dealt to its processes by its own rule. Only a worker may import this."""

from collections.abc import Iterator, Sequence

import numpy as np
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset


class SetCohorts(FederatedDataset):
    """Deals as pfl does with `user_id_to_weight`: the heaviest first, each to the least loaded.

    pfl does that in a child process, which draws 10,000 clients ahead during the first rounds.
    Here it is done before the clock starts.
    """

    def __init__(
        self,
        clients: Sequence[Dataset],
        cohorts: Sequence[Sequence[int]],
        batch_size: int,
        rank: int,
        processes: int,
    ) -> None:
        super().__init__(clients.__getitem__, user_sampler=None)
        # A client costs its steps, and about one more to copy the weights.
        costs = [-(-len(client) // batch_size) + 1 for client in clients]
        self._shares = iter([_deal(cohort, costs, processes)[rank] for cohort in cohorts])

    def get_cohort(self, cohort_size: int) -> Iterator[tuple[Dataset, int]]:
        for index in next(self._shares):
            yield self.make_dataset_fn(index), 0  # The seed is for noise, of which there is none.


def _deal(cohort: Sequence[int], costs: Sequence[int], processes: int) -> list[list[int]]:
    shares: list[list[int]] = [[] for _ in range(processes)]
    loads = np.zeros(processes)
    for index in sorted(cohort, key=costs.__getitem__, reverse=True):
        lightest = int(loads.argmin())
        shares[lightest].append(index)
        loads[lightest] += costs[index]
    return shares
