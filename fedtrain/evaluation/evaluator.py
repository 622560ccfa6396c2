"""Scores a model on clients, each and together. TensorFlow is loaded on first use."""

import collections
import concurrent.futures
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedtrain.backends.tensorflow import backend as runtime
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import ArrayClient, Client, Features, Task
from fedtrain.evaluation.packing import Batch, pack
from fedtrain.evaluation.tally import Scores, Tally
from fedtrain.models.building import build_model

if TYPE_CHECKING:
    from fedtrain.backends.tensorflow.scorer import CompiledScoring, Forward

_MAX_OUTPUTS_PER_BATCH = 2**22


@dataclasses.dataclass(eq=False)
class Evaluator:
    """Holds a private copy of the model. No result depends on `workers`."""

    model_fn: Callable[[], Any]  # Returns a Keras model compiled with its loss and metrics.
    task: Task
    seed: int = 0
    workers: int | None = None

    def __post_init__(self) -> None:
        from fedtrain.backends.tensorflow.kernels import accelerate

        self._model = build_model(self.model_fn, self.seed)
        accelerate(self._model)
        weights = {id(weight) for weight in self._model.weights}
        self._seed_states = [(v, v.numpy()) for v in self._model.variables if id(v) not in weights]
        self._batch_size = _batch_size(self._model, self.task)
        self._compiled: CompiledScoring | None = None
        self._threads = _usable_threads(self.workers)
        self._pool = concurrent.futures.ThreadPoolExecutor(self._threads, "fedtrain-evaluation")

    def evaluate(self, weights: ModelWeights, clients: Sequence[Client]) -> Scores:
        return self.evaluate_groups([(weights, clients)])

    def evaluate_groups(self, groups: Iterable[tuple[ModelWeights, Sequence[Client]]]) -> Scores:
        """Scores each group of clients with its own weights, and pools all the predictions."""
        tally = Tally(self.task, self._model.loss)
        for weights, clients in groups:
            tally.num_clients += len(clients)
            for compiled, batch, forward in self._forward_all(weights, clients):
                tally.add(compiled, batch, forward)
        return tally.scores()

    def predict(self, weights: ModelWeights, x: Features) -> np.ndarray:
        """Returns the model's outputs for at least one example, as float32."""
        size = len(next(iter(x.values())) if isinstance(x, dict) else x)
        self._load(weights)
        batches = pack([ArrayClient("", x, np.zeros(size))], self._batch_size)
        return np.concatenate(
            [np.asarray(self._model.predict_on_batch(batch.x), np.float32) for batch in batches]
        )

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _load(self, weights: ModelWeights) -> None:
        weights.assign_weights_to(self._model)
        for variable, value in self._seed_states:
            variable.assign(value)

    def _forward_all(
        self, weights: ModelWeights, clients: Sequence[Client]
    ) -> Iterator[tuple["CompiledScoring", Batch, "Forward"]]:
        """Yields the batches in order, while threads work a few batches ahead."""
        if self._compiled is None:
            from fedtrain.backends.tensorflow.scorer import CompiledScoring

            sample = next(pack(clients, 1), None)
            if sample is None:
                return
            self._compiled = CompiledScoring(self._model, sample, self.task.kind == "next_token")
        compiled = self._compiled
        self._load(weights)
        # An `add_loss` term covers a whole batch, so it could not be split among clients.
        batches = pack(clients, self._batch_size, mix_clients=not compiled.has_input_penalty)
        if self._threads == 1 or compiled.draws_random_numbers:
            yield from ((compiled, batch, compiled.forward(batch)) for batch in batches)
            return
        started = ((batch, self._pool.submit(compiled.forward, batch)) for batch in batches)
        ahead = collections.deque(itertools.islice(started, 2 * self._threads))
        while ahead:
            batch, future = ahead.popleft()
            ahead.extend(itertools.islice(started, 1))
            yield compiled, batch, future.result()


def _batch_size(model: Any, task: Task) -> int:
    """Large for dense models; smaller where an example's activations are many."""
    positions = int(np.prod(task.input_shape)) if task.kind == "next_token" else 1
    has_convolutions = any(len(weight.shape) > 2 for weight in model.weights)
    size = 128 if has_convolutions or positions > 1 else 1024
    return max(1, min(size, _MAX_OUTPUTS_PER_BATCH // (positions * task.num_outputs)))


def _usable_threads(workers: int | None) -> int:
    import tensorflow as tf

    if tf.config.threading.get_intra_op_parallelism_threads() != 1:
        return 1  # The kernels already use the cores.
    return workers or runtime.default_workers()
