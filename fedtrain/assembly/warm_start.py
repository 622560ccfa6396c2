"""Begins a new run from the weights, and perhaps more, of another run or of a Keras file."""

import dataclasses
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedtrain.algorithms.kept import PERSONAL, SLOTS
from fedtrain.algorithms.personal import Split
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.errors import NoCheckpointError
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.checkpoint.settings import WarmStartSettings
from fedtrain.core import nest
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import as_list
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.models import weight_files

_log = logging.getLogger(__name__)


class WarmStart:
    """Reads the source that `--init_from` names. `apply` is the loop's `warm_start`."""

    def __init__(self, settings: WarmStartSettings) -> None:
        self._settings = settings
        self._location = settings.init_from or ""
        self._flag = f"--init_from={self._location}"
        self._run: Checkpoint | None = None
        if self._location.lower().endswith(weight_files.SUFFIXES):
            if settings.init_keep:
                raise UsageError(
                    f"{self._flag} gives weights alone, so leave out --init_keep, or name a run."
                )
            self._file = weight_files.KerasFile(self._location)
            return
        try:
            self._run = load_checkpoint(self._location)
        except NoCheckpointError as error:
            raise UsageError(
                f"--init_from takes a run, a checkpoint, a .keras or a .weights.h5 file. {error}"
            ) from None
        if not isinstance(self._run.state, ServerState):
            raise UsageError(
                f"{self._flag} holds the state of a process other than fedtrain's own, so its "
                "weights have no names. Save them as a .keras file and start from that."
            )

    @property
    def assets(self) -> Any:
        """The source's vocabulary, label names and scalers, which its weights depend on."""
        return self._run.assets if self._run else None

    @property
    def inherited_settings(self) -> dict[str, Any]:
        """The source's settings for the parts that are kept. Flags that are given override them."""
        config, keep = self._run.config if self._run else {}, self._settings.init_keep
        inherited = {}
        for name, value in config.items():
            if name.startswith(("client_lr_", "server_lr_")):
                wanted = "schedule" in keep
            elif name in ("client_learning_rate", "server_learning_rate"):
                wanted = "schedule" in keep or "optimizer" in keep
            else:
                of_optimizer = name.startswith("server_") or "optimizer" in name
                wanted = "optimizer" in keep and (of_optimizer or name == "max_ratio")
            if wanted:
                inherited[name] = value
        return inherited

    @property
    def foreseen(self) -> Checkpoint | None:
        """The rounds and the aggregator's state that the run will begin with, if its model fits."""
        if not self._run or not (keep := self._settings.init_keep):
            return None
        source = self._run.state
        state = dataclasses.replace(
            source,
            round_num=source.round_num if "schedule" in keep else 0,
            aggregator_state=source.aggregator_state if "optimizer" in keep else {},
        )
        return Checkpoint(state, round_num=self._run.round_num if "metrics" in keep else 0)

    def apply(self, fresh: Checkpoint, model_fn: Callable[[], Any] | None = None) -> Checkpoint:
        """Returns the new run's beginning. Only a Keras file needs `model_fn`."""
        if not isinstance(fresh.state, ServerState):
            raise UsageError(
                "--init_from cannot begin a run on --engine=tff. Leave one of the two out."
            )
        if self._run:
            offered, aliases = _by_name(self._run.state.model), {}
        else:
            offered, aliases = self._file.weights, self._file.names_in(model_fn)
        sources = self._match(offered, aliases, _by_name(fresh.state.model))

        def filled(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {
                name: offered[sources[name]].astype(value.dtype) if name in sources else value
                for name, value in weights.items()
            }

        state = dataclasses.replace(
            fresh.state, model=ModelWeights(*map(filled, fresh.state.model))
        )
        begun = dataclasses.replace(fresh, state=state)
        if self._run:
            begun = self._carry_over(self._run, begun, sources)
            personal = sorted(Split.of(self._run.state).personal)
            if personal and not (begun.state.algorithm_state or {}).get(PERSONAL):
                _log.warning(
                    "The server of %s never trained its personal weights, such as %s, so they "
                    "start afresh. With the same method, --init_keep=optimizer keeps the clients'.",
                    *(self._flag, personal[0]),
                )
        detail = (
            f"{len(sources)} of {len(_by_name(state.model))} weights"
            + "".join(f", the {part}" for part in self._settings.init_keep)
            + f" from {self._run.path if self._run else self._location}"
        )
        _log.info("Starting with %s", detail)
        return begun.with_event("warm_start", detail)

    def _match(
        self,
        offered: Mapping[str, np.ndarray],
        aliases: Mapping[str, str],
        wanted: Mapping[str, np.ndarray],
    ) -> dict[str, str]:
        """Returns, for each of the model's weights that the source has, the source's name."""
        renamed: dict[str, str] = {}
        for old, new in self._renamed(list(offered)).items():
            new = aliases.get(new, new)
            if renamed.setdefault(new, old) != old:
                raise UsageError(
                    f"--init_rename gives both {renamed[new]} and {old} the name {new}."
                )
        sources, problems = {}, []
        for name, value in wanted.items():
            if name not in renamed:
                problems.append(f"missing: {name} {list(value.shape)}")
            elif (found := offered[renamed[name]]).shape != value.shape:
                problems.append(
                    f"mis-shaped: {name} is {list(found.shape)} there, {list(value.shape)} here"
                )
            elif found.dtype.kind == "f" and not np.isfinite(found).all():
                raise UsageError(f"{self._flag} has NaN or infinity in {name}. Use another source.")
            else:
                sources[name] = renamed[name]
        problems += [
            f"unexpected: {name} {list(offered[old].shape)}"
            for name, old in renamed.items()
            if name not in wanted
        ]
        report = as_list(problems, limit=40)
        if problems and (self._settings.init_strict or not sources):
            partial = (
                "Add --noinit_strict to take the weights that fit, or use" if sources else "Use"
            )
            raise UsageError(
                f"{self._flag} does not fit the model:{report}\n{partial} "
                "--init_rename=PATTERN=REPLACEMENT where only names differ."
            )
        if problems:
            _log.warning("%s fits in part; the rest starts afresh:%s", self._flag, report)
        return sources

    def _renamed(self, names: list[str]) -> dict[str, str]:
        current = names
        for rule in self._settings.init_rename:
            pattern, _, replacement = rule.rpartition("=")
            if not any(re.search(pattern, name) for name in current):
                raise UsageError(
                    f"--init_rename={rule} matches none of the source's weights:{as_list(current)}"
                )
            current = [re.sub(pattern, replacement, name) for name in current]
        return dict(zip(names, current, strict=True))

    def _carry_over(
        self, run: Checkpoint, begun: Checkpoint, sources: dict[str, str]
    ) -> Checkpoint:
        keep, state = self._settings.init_keep, begun.state
        if "optimizer" in keep:
            state = self._with_optimizer(run, begun, sources)
        if "schedule" in keep:
            state = dataclasses.replace(state, round_num=run.state.round_num)
        if "metrics" not in keep:
            return dataclasses.replace(begun, state=state)
        if begun.total_rounds is not None and begun.total_rounds <= run.round_num:
            raise UsageError(
                f"With --init_keep=metrics the rounds go on from {run.round_num}, so "
                f"--total_rounds must be above that, not {begun.total_rounds}."
            )
        if nest.layout(run.state.model) != nest.layout(state.model):
            raise UsageError(
                "--init_keep=metrics needs the same model as the source, whose best weights are "
                "part of its metrics. Leave metrics out."
            )
        return dataclasses.replace(
            begun,
            state=state,
            round_num=run.round_num,
            elapsed_secs=run.elapsed_secs,
            history=run.history,
            hook_results=run.hook_results,
            events=run.events,
        )

    def _with_optimizer(
        self, run: Checkpoint, begun: Checkpoint, sources: dict[str, str]
    ) -> ServerState:
        old, new = run.state, begun.state
        kinds = [checkpoint.config.get("server_optimizer") for checkpoint in (run, begun)]
        places = {name: place for place, name in enumerate(old.model.trainable)}
        origins = [places.get(sources.get(name, "")) for name in new.model.trainable]
        slots = _remap(old.optimizer_state, new.optimizer_state, origins, len(places))
        differences = nest.layout_differences(nest.layout(slots), nest.layout(new.optimizer_state))
        if None not in kinds and kinds[0] != kinds[1]:
            differences = [f"server_optimizer: {kinds[0]} there, {kinds[1]} here"]
        if differences:
            raise UsageError(
                f"{self._flag} has the state of another optimizer:{as_list(differences)}\n"
                "Leave optimizer out of --init_keep to start it afresh."
            )
        new = dataclasses.replace(new, optimizer_state=slots)
        if origins != list(places.values()):
            return new
        # Control variates, adaptive bounds and the privacy spent are for this very model.
        if all(run.config.get(n) == begun.config.get(n) for n in ("algorithm", "personal_layers")):
            carried = old.algorithm_state
            if "metrics" not in self._settings.init_keep and "server" in (carried or ()):
                # The clock and the sampler count the rounds of the run that they were in.
                carried = {part: carried[part] for part in ("server", *SLOTS) if part in carried}
            new = dataclasses.replace(new, algorithm_state=carried)
            new = Split.of(begun.state).recorded_in(new)
        return dataclasses.replace(new, aggregator_state=old.aggregator_state)


def _by_name(model: ModelWeights) -> dict[str, np.ndarray]:
    """A layer may be frozen in one model and not in the other."""
    return {**model.trainable, **model.non_trainable}


def _remap(old: Any, new: Any, origins: list[int | None], old_count: int) -> Any:
    """Returns `old`, with each list that has an array per weight fitted to the new weights."""
    if isinstance(old, list) and isinstance(new, list):
        if (len(old), len(new)) != (old_count, len(origins)):
            return old
        pairs = zip(origins, new, strict=True)
        return [slot if origin is None else old[origin] for origin, slot in pairs]
    if isinstance(old, dict) and isinstance(new, dict):
        # A slot that only the new settings use, such as momentum's, starts afresh.
        return {
            key: _remap(old[key], slot, origins, old_count) if key in old else slot
            for key, slot in new.items()
        }
    return old
