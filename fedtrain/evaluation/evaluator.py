"""Scores a model on clients, each and together."""

import collections
import concurrent.futures
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtrain.backends.batching import Batch, pack
from fedtrain.backends.protocol import Backend, Forward, Scorer, ScoringSetup
from fedtrain.core import frozen
from fedtrain.core.machine import usable_cores
from fedtrain.core.randomness import derive_seed
from fedtrain.core.state import ModelWeights
from fedtrain.data.clients import (
    ArrayClient,
    Client,
    Features,
    Task,
    count_rows,
    join_rows,
    map_examples,
)
from fedtrain.data.inference import takes_logits
from fedtrain.evaluation.tally import Scores, Tally
from fedtrain.models import keras_internals
from fedtrain.models.building import build_model

Groups = Iterable[tuple[ModelWeights, Sequence[Client]]]  # Clients, by the model that they have.

_MAX_INPUTS_PER_BATCH = 2**25
_MAX_OUTPUTS_PER_BATCH = 2**22


class Evaluator:
    """Holds a private copy of the compiled model of `model_fn`. No result depends on `workers`."""

    def __init__(
        self,
        backend: Backend,
        model_fn: Callable[[], Any],
        task: Task,
        seed: int = 0,
        workers: int | None = None,
    ) -> None:
        self._backend, self._task = backend, task
        self._model = build_model(model_fn, seed, backend.borrow)
        weights = {id(weight) for weight in self._model.weights}
        seed_states = [
            variable for variable in self._model.variables if id(variable) not in weights
        ]
        self._seed_generator = None
        if not keras_internals.is_keras_2():
            import keras

            own_seed = derive_seed(seed, purpose="evaluation") % 2**30
            self._seed_generator = keras.random.SeedGenerator(own_seed)
            seed_states.append(self._seed_generator.state)
        # Every evaluation starts from these, so that none depends on those before it.
        self._seed_states = [(variable, variable.numpy()) for variable in seed_states]
        self._batch_size = _batch_size(self._model, task)
        self._scorer: Scorer | None = None
        # By the id of a sequence of clients, which is kept too so that its id stays its own.
        self._held: dict[int, tuple[Sequence[Client], list[Batch]]] = {}
        # Kernels of several threads already use the cores.
        is_one_core = backend.kernel_threads == 1 and not backend.gpus
        self._workers = (workers or usable_cores()) if is_one_core else 1
        self._pool = concurrent.futures.ThreadPoolExecutor(self._workers, "fedtrain-evaluation")

    @property
    def gives_logits(self) -> bool:
        return takes_logits(self._model.loss)

    def hold(self, clients: Sequence[Client]) -> None:
        """Says that this very sequence will be scored again, so that a GPU may keep its inputs."""
        if id(clients) in self._held or not self._backend.gpus:
            return
        held: list[Batch] = []
        with self._backend.computing_with(self._model):
            scorer = self._scorer_for(clients)
            for batch in map(scorer.hold, _batches(scorer, clients)) if scorer else ():
                if batch is None:  # There is no room for all.
                    held.clear()
                    break
                held.append(batch)
        self._held[id(clients)] = clients, held

    def evaluate(self, weights: ModelWeights, clients: Sequence[Client]) -> Scores:
        return self.evaluate_groups([(weights, clients)])

    def evaluate_groups(self, groups: Groups) -> Scores:
        """Scores each group of clients with its own weights, and pools all the predictions."""
        tally = Tally(self._task, self._model)
        with self._backend.computing_with(self._model):
            for weights, clients in groups:
                tally.num_clients += len(clients)
                for scorer, batch, forward in self._forward_all(weights, clients):
                    tally.add(scorer, batch, forward)
        tally.has_users_perplexity = self._has_users_perplexity()
        return tally.scores()

    def predict(self, weights: ModelWeights, x: Features) -> Any:
        """Returns the outputs for at least one example: an array, or a dict or tuple of them."""
        batches = pack([ArrayClient("", x, np.zeros(count_rows(x)))], self._batch_size)
        with (
            self._backend.computing_with(self._model),
            keras_internals.unseeded_draws_from(self._seed_generator),
        ):
            self._load(weights)
            outputs = [self._model.predict_on_batch(batch.x) for batch in batches]
        return join_rows(*map_examples(_widened, outputs))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _has_users_perplexity(self) -> bool:
        from fedtrain.models import objectives, padding  # They import Keras.

        is_ours = any(type(m) is objectives.Perplexity for m in padding.metrics_of(self._model))
        return not is_ours and bool(self._scorer and "perplexity" in self._scorer.metric_names)

    def _load(self, weights: ModelWeights) -> None:
        others = weights.non_trainable.items()
        lent = {name: frozen.lent(weight, self._backend.borrow) for name, weight in others}
        weights._replace(non_trainable=lent).assign_weights_to(self._model)
        for variable, value in self._seed_states:
            variable.assign(value)

    def _scorer_for(self, clients: Sequence[Client]) -> Scorer | None:
        """Returns None until some client has an example to take the shapes from."""
        if self._scorer is None and (sample := next(pack(clients, 1), None)):
            is_text = self._task.kind == "next_token"
            self._scorer = self._backend.scorer(
                ScoringSetup(self._model, sample, self._batch_size, is_text, self._seed_generator)
            )
        return self._scorer

    def _forward_all(
        self, weights: ModelWeights, clients: Sequence[Client]
    ) -> Iterator[tuple[Scorer, Batch, Forward]]:
        """Yields the batches in order, while threads work a few batches ahead."""
        if (scorer := self._scorer_for(clients)) is None:
            return
        self._load(weights)
        batches = self._held.get(id(clients), (clients, []))[1] or _batches(scorer, clients)
        if self._workers == 1 or scorer.draws_random_numbers:
            yield from ((scorer, batch, scorer.forward(batch)) for batch in batches)
            return
        started = ((batch, self._pool.submit(scorer.forward, batch)) for batch in batches)
        ahead = collections.deque(itertools.islice(started, 2 * self._workers))
        while ahead:
            batch, future = ahead.popleft()
            ahead.extend(itertools.islice(started, 1))
            yield scorer, batch, future.result()


def _widened(array: Any) -> np.ndarray:
    """Floats of any precision become float32."""
    array = np.asarray(array)
    return array.astype(np.float32, copy=False) if "float" in array.dtype.name else array


def _batches(scorer: Scorer, clients: Sequence[Client]) -> Iterable[Batch]:
    return pack(clients, scorer.batch_size, mix_clients=scorer.mixes_clients)


def _batch_size(model: Any, task: Task) -> int:
    """Large for dense models; smaller where an example's inputs or activations are many."""
    positions = int(np.prod(task.input_shape)) if task.kind == "next_token" else 1
    has_convolutions = any(len(weight.shape) > 2 for weight in model.weights)
    size = 128 if has_convolutions or positions > 1 else 1024
    size = min(size, _MAX_INPUTS_PER_BATCH // max(task.num_inputs, 1))
    num_outputs = positions * task.num_outputs
    if task.kind == "compiled":  # A target such as a token may stand for many outputs.
        shapes = [output.shape[1:] for output in getattr(model, "outputs", None) or ()]
        known = sum(int(np.prod([side or num_outputs for side in shape])) for shape in shapes)
        num_outputs = max(num_outputs, known, 1)
        size = size if shapes else min(size, 128)
    return max(1, min(size, _MAX_OUTPUTS_PER_BATCH // num_outputs))
