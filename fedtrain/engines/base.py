"""What every engine answers without running a client."""

from collections.abc import Sequence

from fedtrain.algorithms.contract import Weight
from fedtrain.backends.trainer import Trainer
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import Client


class TrainerEngine:
    """The part of an `Engine` that a trainer in this process answers, wherever clients run."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.uses_gpu = trainer.num_gpus > 0

    def initial_weights(self) -> ModelWeights:
        return self._trainer.initial_weights()

    def describe_weights(self) -> list[Weight]:
        return self._trainer.describe_weights()

    def moving_statistics(self, sample: Client) -> Sequence[int]:
        return self._trainer.moving_statistics(sample)
