"""Runs the links of an aggregator in order, and keeps their states and counts apart."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fedtrain.algorithms.aggregators.base import Combiner, Mean, Stage, Updates
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import Arrays

States = Mapping[str, Any]  # By the link's name.


@dataclasses.dataclass(frozen=True)
class Chain:
    stages: tuple[Stage, ...] = ()
    combiner: Combiner = dataclasses.field(default_factory=Mean)

    @property
    def links(self) -> tuple[Stage, ...]:
        return (*self.stages, self.combiner)

    @property
    def is_plain_mean(self) -> bool:
        return not self.stages and self.combiner.is_weighted_mean

    def states(self, saved: States, rounds_done: int) -> States:
        """Returns each link's state: the saved one, or a new one for a link that has none."""
        return {
            link.name: saved[link.name] if link.name in saved else link.initialize(rounds_done)
            for link in self.links
        }

    def for_clients(self, states: States) -> States:
        return {link.name: link.for_clients(states[link.name]) for link in self.links}

    def prepare(
        self, states: States, update: Arrays, rng_for: Callable[[str], Any]
    ) -> tuple[Arrays, dict[str, Any]]:
        """Takes one client's update through every link. `rng_for` is given the link's name."""
        counts = {}
        for link in self.links:
            update, own = link.prepare(states[link.name], update, rng_for(link.name))
            counts.update({f"{link.name}/{name}": count for name, count in own.items()})
        return update, counts

    def combine(self, states: States, updates: Updates) -> tuple[Arrays, States]:
        link = self.combiner
        update, own = link.combine_and_keep(states[link.name], _seen_by(link, updates))
        return update, {**states, link.name: own}

    def advance(self, states: States, updates: Updates) -> tuple[States, Mapping[str, float]]:
        advanced, metrics = {}, {}
        for link in self.links:
            advanced[link.name], own = link.advance(states[link.name], _seen_by(link, updates))
            metrics.update(own)
        return advanced, metrics

    def encoded_bytes(self, update: Arrays) -> int:
        """Returns the size of one client's update on the wire, as the tightest link packs it."""
        return sum(min(link.encoded_bytes(array) for link in self.links) for array in update)


def _seen_by(link: Stage, updates: Updates) -> Updates:
    """Gives a link its own counts, and a seed of its own."""
    prefix = f"{link.name}/"
    counts = {
        name.removeprefix(prefix): total
        for name, total in updates.counts.items()
        if name.startswith(prefix)
    }
    seed = derive_seed(updates.seed, purpose=link.name)
    return dataclasses.replace(updates, counts=counts, seed=seed)
