"""The models that a saved run's clients have of their own."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtrain.algorithms import catalog, kept, personal
from fedtrain.algorithms.baselines import own_weights
from fedtrain.algorithms.fedavg import FedAvg
from fedtrain.assembly import own_classes
from fedtrain.assembly.config import CLASS_FLAGS_GIVEN, Config, is_ours, repeatable
from fedtrain.core import user_code
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import as_list, did_you_mean
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.data.clients import Client
from fedtrain.evaluation.evaluator import Groups
from fedtrain.evaluation.personal import with_own_models


@dataclasses.dataclass(frozen=True)
class SavedClients:
    state: ServerState
    settings: Mapping[str, Any]
    start_backend: Callable[[], Any]  # A user's file may import Keras.
    moved_algorithm: str | None = None

    def has_trained(self, client_id: str) -> bool:
        return personal.has_trained(self.state, client_id)

    def model_of(self, client_id: str) -> ModelWeights:
        if not (self._are_alone or personal.Split.of(self.state).gives_own_models):
            raise UsageError(
                "This run's clients all have the server's model. Leave --client out, or train "
                "with --personal_layers or a method such as --algorithm=ditto."
            )
        if not self.has_trained(client_id):
            parts = self.state.algorithm_state or {}
            ids = sorted({i for slot in kept.MODEL_SLOTS for i in parts.get(slot, ())})
            raise UsageError(
                f"No client {client_id!r} had trained by round {self.state.round_num}, so it has "
                f"no model of its own.{did_you_mean(client_id, ids)} These had:{as_list(ids)}"
            )
        if self._are_alone:
            return own_weights(self.state, client_id)
        return personal.model_of(self._algorithm, self.state, client_id)

    def with_models(self, clients: Sequence[Client]) -> Groups:
        return with_own_models(self._algorithm, self.state, clients)

    @property
    def _are_alone(self) -> bool:
        return self.settings.get("baseline") == "alone"

    @functools.cached_property
    def _algorithm(self) -> FedAvg:
        """It is loaded only if it has a say in a client's weights."""
        reference = self.moved_algorithm or self.settings["algorithm"]
        if not personal.Split.of(self.state).has_whole_models:
            return FedAvg()
        if reference in catalog.ALGORITHMS:
            return Config.from_flags(repeatable(self.settings)).method.algorithm
        if not user_code.names_a_file(reference):
            raise UsageError(
                "This run's algorithm came from a Python program, and it makes the clients' "
                "models. Say where it is, with --algorithm=file.py:Class."
            )
        self.start_backend()
        named = own_classes.named_by({"algorithm": reference})
        given = self.settings.get(CLASS_FLAGS_GIVEN, ())
        flags = {name: self.settings[name] for name in given if name.startswith(named[0].prefixes)}
        return own_classes.make(named, flags, is_ours, str).instances["algorithm"][0]
