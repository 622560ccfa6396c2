"""The built-in aggregators by name, and the chain that a run's flags choose."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms.aggregators.base import LastLink, Link, Mean
from fedtrain.algorithms.aggregators.bounds import Clipping, Zeroing
from fedtrain.algorithms.aggregators.byzantine import Krum, Median, TrimmedMean
from fedtrain.algorithms.aggregators.chain import Chain
from fedtrain.algorithms.aggregators.geometric_median import GeometricMedian
from fedtrain.algorithms.aggregators.own import Combiner, OwnCombiner, OwnStage
from fedtrain.algorithms.aggregators.privacy import PrivateMean
from fedtrain.algorithms.aggregators.quantization import Quantization
from fedtrain.algorithms.aggregators.top_k import TopK
from fedtrain.core.errors import UsageError
from fedtrain.core.settings import build

# What --aggregator can name.
STAGES: dict[str, type[Link]] = {stage.name: stage for stage in (Zeroing, Clipping, TopK)}
COMBINERS: dict[str, type[Link]] = {
    combiner.name: combiner for combiner in (Mean, Median, TrimmedMean, Krum, GeometricMedian)
}
# The links that a flag of their own adds at the end. Rounding comes before the private mean's
# clip, so that it cannot take an update past it.
SWITCHED_ON: tuple[type[Link], ...] = (Quantization, PrivateMean)
LINKS = (*STAGES.values(), *COMBINERS.values(), *SWITCHED_ON)


def choose_chain(
    names: Sequence[str],
    own: Sequence[Any],
    flags: Mapping[str, Any],
    private_parts: Callable[[], dict[str, Any]],
) -> Chain:
    """Takes what --aggregator names, and the user's instances for those names that are theirs.

    Until those are loaded, `own` is empty, and the chain is made without them.
    """
    text, instances = flags["aggregator"], iter(own)
    links = [_link(name, instances, flags) for name in names if own or ":" not in name]
    stages = [link for link in links if link and not isinstance(link, LastLink)]
    combiner = links[-1] if links and isinstance(links[-1], LastLink) else Mean()
    if len({stage.name for stage in stages}) != len(links) - (combiner in links):
        raise UsageError(
            f"--aggregator={text} is not a chain of aggregators. Give any of the stages "
            f"{', '.join(STAGES)} (robust is zeroing+clipping), once each, then at most one of the "
            f"combiners {', '.join(COMBINERS)}, joined by +. An example: clipping+median. Your "
            "own of either kind is file.py:Class."
        )
    if switch := PrivateMean.switch_in(flags):
        if list(names) != [Mean.name]:
            raise UsageError(
                f"--{switch} clips and averages by itself, and its epsilon would not "
                f"cover --aggregator={text}. Remove that flag; --dp_clip_norm sets the clip."
            )
        combiner = build(PrivateMean, flags, **private_parts())
    if switch := Quantization.switch_in(flags):
        if TopK.name in names:
            raise UsageError(
                f"--{switch} would round top_k's zeros to other values, so that all would have to "
                "be sent. Drop one of the two."
            )
        stages.append(build(Quantization, flags))
    return Chain(tuple(stages), combiner)


def _link(name: str, instances: Any, flags: Mapping[str, Any]) -> Link | None:
    if ":" in name:
        own, flag = next(instances), f"--aggregator={name}"
        if type(own).__name__ in (link.name for link in LINKS):  # States are kept by name.
            raise UsageError(f"{flag} has the name of a built-in aggregator. Rename the class.")
        return OwnCombiner(own, flag) if isinstance(own, Combiner) else OwnStage(own, flag)
    kind = (STAGES | COMBINERS).get(name)
    return build(kind, flags) if kind else None
