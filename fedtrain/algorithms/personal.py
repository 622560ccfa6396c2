"""Which weights stay with clients, and the model that each client has."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedtrain.algorithms import kept
from fedtrain.algorithms.checks import as_names, conform
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.core import user_code
from fedtrain.core.arrays import writable_copy
from fedtrain.core.device import on_host
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import as_list
from fedtrain.core.state import Arrays, ModelWeights, ServerState

if TYPE_CHECKING:
    from fedtrain.algorithms.work import Engine

_NAMES, _WHOLE = "personal_names", "has_whole_models"  # In `algorithm_state`, where they apply.


@dataclasses.dataclass(frozen=True)
class Split:
    """What is personal. A state records it, so that a saved run needs no code to tell.

    The server keeps the first values of personal weights, for clients that have not trained.
    """

    personal: frozenset[str] = frozenset()
    has_whole_models: bool = False  # Whether `FedAvg.personal_weights` makes each client one.

    @classmethod
    def choose(cls, algorithm: FedAvg, pattern: str | None, engine: "Engine") -> "Split":
        has_whole_models = _overrides(algorithm, "personal_weights")
        if not pattern and not _overrides(algorithm, "personal_names"):
            return cls(frozenset(), has_whole_models)
        weights = engine.describe_weights()
        names = [weight.name for weight in weights]
        matched = {name for name in names if pattern and re.search(pattern, name)}
        if pattern and not matched:
            raise UsageError(
                f"--personal_layers={pattern} matches none of the model's weights:"
                f"{as_list(names, limit=40)}"
            )
        source = f"{type(algorithm).__name__}.personal_names"
        chosen = frozenset(as_names(algorithm.personal_names(weights, matched), source))
        if unknown := sorted(chosen - {*names}):
            raise UsageError(
                f"{source} gave {unknown[0]!r}, which is none of the model's weights:"
                + as_list(names, limit=40)
            )
        return cls(chosen, has_whole_models)

    @classmethod
    def of(cls, state: ServerState) -> "Split":
        parts = state.algorithm_state if isinstance(state.algorithm_state, dict) else {}
        return cls(frozenset(parts.get(_NAMES, ())), _WHOLE in parts)

    def recorded_in(self, state: ServerState) -> ServerState:
        if Split.of(state) == self:
            return state
        parts = {k: v for k, v in state.algorithm_state.items() if k not in (_NAMES, _WHOLE)}
        own = {_NAMES: sorted(self.personal), _WHOLE: self.has_whole_models}
        parts |= {key: value for key, value in own.items() if value}
        return dataclasses.replace(state, algorithm_state=parts)

    @property
    def gives_own_models(self) -> bool:
        return bool(self.personal) or self.has_whole_models

    def shared(self, names: Iterable[str], arrays: Arrays) -> Arrays:
        """Puts an empty array in each personal weight's place, so that the others keep theirs."""
        pairs = zip(names, arrays, strict=True)
        return [np.zeros(0, a.dtype) if name in self.personal else a for name, a in pairs]

    def shared_of(self, model: ModelWeights) -> Arrays:
        return self.shared(model.trainable, [*model.trainable.values()])

    def sent(self, model: ModelWeights) -> ModelWeights:
        return ModelWeights(
            *({name: w for name, w in part.items() if name not in self.personal} for part in model)
        )

    def joined(self, model: ModelWeights, own: Mapping[str, Any]) -> ModelWeights:
        """Returns the server's model with a client's own weights in their places."""
        return _replaced(model, {name: w for name, w in own.items() if name in self.personal})


def may_give_own_models(algorithm: FedAvg, pattern: str | None) -> bool:
    """Whether clients may have models of their own, as far as can be told without the model."""
    methods = ("personal_weights", "personal_names")
    return bool(pattern) or any(_overrides(algorithm, method) for method in methods)


def has_trained(state: ServerState, client_id: str) -> bool:
    """Whether the client has anything of its own that may go into its model."""
    parts = state.algorithm_state or {}  # A baseline's state may have none.
    return any(client_id in parts.get(slot, ()) for slot in kept.MODEL_SLOTS)


def model_of(algorithm: FedAvg, state: ServerState, client_id: str) -> ModelWeights:
    """Returns the model that a client is scored with."""
    own = kept.kept_by(state, [client_id]).get(client_id, {})
    split = Split.of(state)
    model = split.joined(state.model, own.get(kept.PERSONAL, {}))
    if not split.has_whole_models:
        return model
    model, own, server_state = on_host((model, own, state.algorithm_state["server"]))
    weights = [*model.trainable.values()]
    source = f"{type(algorithm).__name__}.personal_weights"
    if (client_state := own.get(kept.ALGORITHM)) is None:
        with user_code.blaming(f"{type(algorithm).__name__}.initial_client_state"):
            client_state = algorithm.initial_client_state(weights)
    culprit = f"{source}, for a client without a state," if client_state is None else source
    with user_code.blaming(culprit):
        chosen = algorithm.personal_weights(*writable_copy((weights, server_state, client_state)))
    chosen = conform(chosen, weights, source)
    trainable = dict(zip(model.trainable, chosen, strict=True))
    return _replaced(model, trainable | own.get(kept.STATISTICS, {}))


def _replaced(model: ModelWeights, others: Mapping[str, Any]) -> ModelWeights:
    return ModelWeights(*({n: others.get(n, w) for n, w in part.items()} for part in model))


def _overrides(algorithm: FedAvg, method: str) -> bool:
    return getattr(type(algorithm), method) is not getattr(FedAvg, method)
