"""Runs the links of an aggregator in order, and keeps their states and counts apart."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtrain.algorithms.aggregators.base import LastLink, Link, Mean, Sender, Sizes, Updates
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import Arrays

States = Mapping[str, Any]  # By the link's name.


@dataclasses.dataclass(frozen=True)
class Chain:
    stages: tuple[Link, ...] = ()
    combiner: LastLink = dataclasses.field(default_factory=Mean)

    @property
    def links(self) -> tuple[Link, ...]:
        return (*self.stages, self.combiner)

    @property
    def users_parts(self) -> list[Any]:
        return [link.own for link in self.links if link.own is not None]

    @property
    def is_plain_mean(self) -> bool:
        return not self.stages and self.combiner.is_weighted_mean

    def bounds(self, states: States) -> Sizes | None:
        """Returns them if no more is done to an update than to zero it and then to clip it."""
        each = [bounds for link in self.links if (bounds := link.bounds(states[link.name]))]
        if len(each) < len(self.links) or any(later.entry < math.inf for later in each[1:]):
            return None
        return Sizes(each[0].entry, min(bounds.norm for bounds in each))

    def counts_at(self, states: States, each: Sequence[Sizes]) -> dict[str, float]:
        """For such a chain, returns the sums of the counts that `prepare` gives these updates."""
        counts: dict[str, float] = collections.defaultdict(float)
        for sizes in each:
            for link in self.links:
                for key, count in link.counts_at(states[link.name], sizes).items():
                    counts[f"{link.name}/{key}"] += count
                bounds = link.bounds(states[link.name]) or Sizes()
                norm = 0 if sizes.entry > bounds.entry else min(sizes.norm, bounds.norm)
                sizes = sizes._replace(norm=norm)
        return dict(counts)

    def states(self, saved: States, rounds_done: int) -> States:
        """Returns each link's state: the saved one, or a new one for a link that has none."""
        return {
            link.name: saved[link.name] if link.name in saved else link.initialize(rounds_done)
            for link in self.links
        }

    def for_clients(self, states: States) -> States:
        return {link.name: link.for_clients(states[link.name]) for link in self.links}

    def initial_client_states(self, weights: Arrays) -> States:
        """Leaves out the links that keep nothing for clients."""
        states = {link.name: link.initial_client_state(weights) for link in self.links}
        return {name: state for name, state in states.items() if state is not None}

    def prepare(
        self, sender: Sender, states: States, update: Arrays, own: States
    ) -> tuple[Arrays, dict[str, Any], States]:
        """Takes one client's update through every link. Also returns counts, and its new `own`."""
        counts, kept = {}, {}
        with np.errstate(over="ignore", invalid="ignore"):
            for link in self.links:
                name = link.name
                update, found, new = link.prepare_for(sender, states[name], update, own.get(name))
                counts.update({f"{name}/{key}": count for key, count in found.items()})
                if new is not None or name in own:
                    kept[name] = own[name] if new is None else new
        return update, counts, kept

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
        return min(link.encoded_bytes(update) for link in self.links)


def _seen_by(link: Link, updates: Updates) -> Updates:
    """Gives a link its own counts, and a seed of its own."""
    prefix = f"{link.name}/"
    counts = {
        name.removeprefix(prefix): total
        for name, total in updates.counts.items()
        if name.startswith(prefix)
    }
    seed = derive_seed(updates.seed, purpose=link.name)
    return dataclasses.replace(updates, counts=counts, seed=seed)
