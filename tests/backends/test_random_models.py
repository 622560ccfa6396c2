"""Made-up models train, score and predict as Keras's own methods have them do.

FEDTRAIN_TEST_SEEDS=100:200 tries other models.
"""

import contextlib
import os
import sys

import numpy as np
import pytest

from fedtrain.backends import catalog
from fedtrain.data.clients import Task, count_rows, join_rows, take_rows
from fedtrain.evaluation.evaluator import Evaluator
from fedtrain.models import keras_optimizer
from fedtrain.models.building import build_model, weights_of
from fedtrain.models.model_fn import ModelFn
from tests.backends.random_models import RandomProblem
from tests.backends.rounds import RATE, batches_of, first_round, mean_delta, open_engine
from tests.support import BACKEND

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
SEEDS = range(*map(int, os.environ.get("FEDTRAIN_TEST_SEEDS", "0:6").split(":")))
EAGER = BACKEND == "tensorflow"  # Whichever is faster for a few steps.


def checked(problem, client):
    return ModelFn(problem.model, Task.compiled(*client.load()))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_round_equals_train_on_batch(keras, seed):
    problem = RandomProblem(seed)
    # On JAX, two clients with last batches of one size share a traced block.
    clients = [problem.client(size) for size in ([11, 7] if seed % 2 else [11])]
    model_fn = checked(problem, clients[0])
    rule, _ = keras_optimizer.from_object(problem.optimizer(RATE))
    keras_optimizer.name_weights([rule], model_fn, seed=0)
    with open_engine(model_fn, optimizer=rule, batch_size=4) as engine:
        start, result = engine.initial_weights(), first_round(engine, clients)
    found = [w + d for w, d in zip(start.trainable.values(), mean_delta(result), strict=True)]
    found += result.non_trainable(start).values()

    model = build_model(lambda: problem.model(problem.optimizer(RATE), run_eagerly=EAGER), seed=0)
    variables = model.trainable_weights + model.non_trainable_weights
    model.optimizer.build(model.trainable_weights)
    if BACKEND == "tensorflow":
        # There alone, Keras squares and clips an embedding's gradient before it adds repeated ids.
        apply, dense = model.optimizer.apply, sys.modules["tensorflow"].convert_to_tensor
        model.optimizer.apply = lambda gradients, weights: apply([*map(dense, gradients)], weights)
    fresh = [(variable, variable.numpy()) for variable in variables + model.optimizer.variables]
    trained = []
    model.reset_metrics = lambda: None  # So that they add up over the batches.
    for client in clients:
        for variable, value in fresh:
            variable.assign(value)
        for rows in batches_of(client, batch_size=4):
            logs = model.train_on_batch(*take_rows(client.load(), rows), return_dict=True)
        trained.append([variable.numpy() for variable in variables])
    sizes = [client.num_examples for client in clients]
    for variable, ours, *each in zip(variables, found, *trained, strict=True):
        expected = np.average(each, axis=0, weights=sizes)
        np.testing.assert_allclose(ours, expected, atol=1e-5, rtol=1e-5, err_msg=variable.path)
    assert result.total_weight == sum(sizes)
    assert result.metrics == pytest.approx({**logs, "num_examples": sum(sizes)}, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("seed", SEEDS[::3])
def test_scores_and_predictions_equal_kerass(keras, seed):
    problem = RandomProblem(seed)
    clients = [problem.client(7), problem.client(4)]
    model = build_model(lambda: problem.model(run_eagerly=EAGER), seed=0)
    model_fn, weights = checked(problem, clients[0]), weights_of(model)
    with contextlib.closing(Evaluator(catalog.start(BACKEND), model_fn, model_fn.task)) as ours:
        scores, predicted = ours.evaluate(weights, clients), ours.predict(weights, clients[0].x)

    expected = keras.tree.lists_to_tuples(model.predict_on_batch(clients[0].x))
    keras.tree.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), predicted, expected
    )
    # Keras reports a summed loss for a batch, and we for an example.
    has_sum = any(head[2].get("reduction") == "sum" for head in problem.heads)

    def compare(found, logs):
        assert found.keys() == logs.keys()
        for name in (name for name in logs if not (has_sum and name.endswith("loss"))):
            assert found[name] == pytest.approx(logs[name], rel=1e-4, abs=1e-5), name

    for place, client in enumerate(clients):
        logs = model.test_on_batch(*client.load(), return_dict=True)
        compare({name: values[place] for name, values in scores.by_client.items()}, logs)
        assert scores.num_examples[place] == count_rows(client.x)
    pooled = join_rows(*(client.load() for client in clients))
    compare(scores.pooled, model.evaluate(*pooled[:2], 7, 0, *pooled[2:], return_dict=True))
