"""Runs the links of an aggregator in order, and keeps their states and counts apart."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fedtrain.algorithms.aggregators.base import Combiner, Mean, Reports, Stage, Updates
from fedtrain.algorithms.aggregators.privacy import PrivateMean
from fedtrain.algorithms.aggregators.quantization import Quantization
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import Arrays

States = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...] = ()
    combiner: Combiner = dataclasses.field(default_factory=Mean)

    @property
    def links(self) -> tuple[Stage, ...]:
        return (*self.stages, self.combiner)

    @property
    def is_plain_mean(self) -> bool:
        return not self.stages and isinstance(self.combiner, Mean)

    @property
    def is_private(self) -> bool:
        return isinstance(self.combiner, PrivateMean)

    def states(self, saved: States, rounds_done: int) -> States:
        """Returns each link's state: the saved one, or a new one for a link that has none."""
        return {
            link.name: saved[link.name] if link.name in saved else link.initialize(rounds_done)
            for link in self.links
        }

    def prepare(self, states: States, update: Arrays, seed: int) -> tuple[Arrays, dict[str, float]]:
        """Takes one client's update through every link."""
        counts = {}
        for link in self.links:
            link_seed = derive_seed(seed, purpose=link.name)
            update, own = link.prepare(states[link.name], update, link_seed)
            counts.update({f"{link.name}/{name}": count for name, count in own.items()})
        return update, counts

    def combine(self, states: States, updates: Updates, reports: Reports) -> Arrays:
        link = self.combiner
        return link.combine(states[link.name], updates, _reports_for(link, reports))

    def advance(self, states: States, reports: Reports) -> tuple[States, Mapping[str, float]]:
        advanced, metrics = {}, {}
        for link in self.links:
            advanced[link.name], own = link.advance(states[link.name], _reports_for(link, reports))
            metrics.update(own)
        return advanced, metrics

    def encoded_bytes(self, update: Arrays) -> int:
        """The size of one client's update on the wire."""
        for stage in self.stages:
            if isinstance(stage, Quantization):
                return sum(stage.encoded_bytes(array) for array in update)
        return sum(array.nbytes for array in update)


def _reports_for(link: Stage, reports: Reports) -> Reports:
    prefix = f"{link.name}/"
    sums = {
        name.removeprefix(prefix): total
        for name, total in reports.sums.items()
        if name.startswith(prefix)
    }
    return dataclasses.replace(
        reports, sums=sums, seed=derive_seed(reports.seed, purpose=link.name)
    )
