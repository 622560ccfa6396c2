"""What a GPU keeps and computes must equal what the host does with NumPy."""

import contextlib
import functools
import logging
import threading

import numpy as np
import pytest

import fedtrain
from fedtrain.core.nest import arrays_in
from fedtrain.data.clients import Task
from fedtrain.data.prepared import CompactClient
from fedtrain.evaluation.evaluator import Evaluator
from fedtrain.models.building import build_model, weights_of
from tests.algorithms import problem
from tests.algorithms.problem import bits, flat
from tests.backends.rounds import compiled, make_clients
from tests.support import read_results, run_cli, snapshot


def with_batch_norm():
    import keras

    layers = keras.layers
    stack = [keras.Input((64,)), layers.Dense(8), layers.BatchNormalization(), layers.Dense(10)]
    return compiled(keras.Sequential(stack))


@contextlib.contextmanager
def process_of(model_fn=problem.network, **flags):
    flags = {"backend": "jax", "num_clients": 10, "clients_per_block": 3, **flags}
    with contextlib.closing(fedtrain.create_process(model_fn, **flags)) as process:
        yield process


class WithNumpy(fedtrain.FedAvg):
    def initialize(self, weights):
        return {"third": np.float64(1) / 3}

    def server_update(self, state, aggregate):
        assert all(type(array) is np.ndarray for array in aggregate.delta + aggregate.weights)
        return {"third": state["third"] * 3}, [np.tanh(change) for change in aggregate.delta]


@pytest.mark.parametrize(
    "flags",
    [
        {"model_fn": with_batch_norm, "algorithm": "scaffold", "server_optimizer": "yogi"},
        {"aggregator": "zeroing+clipping+trimmed_mean", "server_optimizer": "rmsprop"},
        {"aggregator": "krum", "krum_selected": 2, "algorithm": WithNumpy},
        {"server_optimizer": "flars"},
        {
            "model_fn": with_batch_norm,
            "algorithm": "fedrep",
            "aggregator": "top_k+geometric_median",
        },
        {"model_fn": with_batch_norm, "algorithm": "ditto", "attack": "backdoor"},
        pytest.param({"algorithm": "fednova", "attack": "alie"}, marks=pytest.mark.gpu),
        pytest.param({"algorithm": "feddyn", "attack": "label_flip"}, marks=pytest.mark.gpu),
        pytest.param({"algorithm": "moon", "attack": "ipm"}, marks=pytest.mark.gpu),
        pytest.param({"algorithm": "fedsam", "attack": "sign_flip"}, marks=pytest.mark.gpu),
        pytest.param({"algorithm": "mime_lite", "client_optimizer": "adam"}, marks=pytest.mark.gpu),
        pytest.param({"aggregator": "median", "algorithm": "fedprox"}, marks=pytest.mark.gpu),
    ],
    ids=lambda flags: str([*flags.values()][-1]),
)
def test_the_server_computes_there_what_numpy_does(gpu, monkeypatch, flags):
    cohort = [*problem.uneven_clients(), problem.nan_client(), problem.empty_client()]
    flags = flags | ({"attacker_fraction": 0.4} if "attack" in flags else {})
    with process_of(**flags) as process:
        state, metrics = problem.train(process, cohort, 2)
    monkeypatch.setattr(gpu, "gpus", [])
    with process_of(**flags) as process:
        expected, expected_metrics = problem.train(process, cohort, 2)

    assert (metrics["num_finished"], metrics["num_non_finite"]) == (5, 1)
    for name, value in expected_metrics.items():
        is_text = name.endswith(("_clients", "_reasons"))
        found, wanted = (np.array(v, None if is_text else float) for v in (metrics[name], value))
        assert found.tolist() == (value if is_text else pytest.approx(wanted, 1e-3, nan_ok=True))
    assert all(isinstance(array, np.ndarray) for array in arrays_in(state))
    np.testing.assert_allclose(flat(arrays_in(state)), flat(arrays_in(expected)), 1e-3, 1e-4)


def test_a_run_leaves_states_there_while_they_fit_and_hooks_get_numpy(gpu, jax, card_of):
    seen, cohort = [], problem.uneven_clients()
    with process_of(algorithm="scaffold", server_optimizer="adam") as process:
        there, _ = problem.train(process.on_device(), cohort, 3)
        card_of(2**30, in_use=2**29)
        spilled, _ = problem.train(process.on_device(), cohort, 3)
        last = fedtrain.run(process, lambda _: cohort, 3, hooks=[lambda s, *_: seen.append(s)])

    assert all(isinstance(array, jax.Array) for array in arrays_in(there) if array.ndim)
    assert all(type(array) is np.ndarray for array in arrays_in(spilled.algorithm_state["clients"]))
    assert all(type(array) is np.ndarray for array in arrays_in([*seen, last]))
    assert bits(there) == bits(spilled) == bits(last) == bits(seen[-1])


def test_noise_drawn_there_has_its_deviation_and_is_new_each_time(gpu):
    flags = {"dp_noise_multiplier": 3.0, "dp_clip_norm": 0.5, "client_learning_rate": 0.0}
    with process_of(**flags) as process:
        states = [process.initialize()]
        for _ in range(4):
            states.append(process.next(states[-1], problem.uneven_clients())[0])
    noise = np.diff([*map(problem.vector, states)], axis=0) / (3.0 * 0.5 / 5)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.05)
    assert np.abs(np.corrcoef(noise) - np.eye(4)).max() < 0.12
    assert abs(np.corrcoef(noise[:, :160].ravel(), noise[:, 1040:1200].ravel())[0, 1]) < 0.15


def test_each_client_rounds_its_update_with_numbers_of_its_own(gpu):
    (one,) = problem.uneven_clients([20])
    twins = [type(one)(str(place), one.x, one.y, one.batch_sizes) for place in range(64)]
    with process_of(quantization_bits=1, clients_per_block=32) as process:
        start = problem.vector(process.initialize())
        alone, together = (
            problem.vector(problem.train(process, twins[:n], 1)[0]) for n in (32, 64)
        )
    exact = start + problem.local_sgd(start, one, 0.1)[0]
    # Unbiased and independent, so twice the clients leave half the squared error.
    assert np.var(together - exact) / np.var(alone - exact) == pytest.approx(0.5, abs=0.1)


def test_data_that_fits_is_read_once_and_other_data_a_round_ahead(
    gpu, card_of, monkeypatch, tmp_path, caplog
):
    readers, load = [], CompactClient.load

    def noting(client, rng=None):
        readers.append(threading.current_thread().name if rng else None)
        return load(client, rng)

    monkeypatch.setattr(CompactClient, "load", noting)
    train = functools.partial(
        fedtrain.train,
        **{"backend": "jax", "model": "linear", "partition": "dirichlet", "total_rounds": 5},
        **{"clients_per_round": 4, "client_epochs_per_round": 2, "root_output_dir": tmp_path},
    )
    held = train(exp_name="held")
    assert not any(readers)

    card_of(2**30, in_use=2**29)
    with caplog.at_level(logging.INFO, "fedtrain"):
        streamed = train(exp_name="streamed")
    assert "too large to stay on the GPU" in caplog.text
    assert ["loader" in name for name in readers if name] == [False] * 4 + [True] * 16
    assert bits(streamed) == bits(held)
    assert read_results(tmp_path / "streamed") == read_results(tmp_path / "held")


def test_evaluation_there_gives_each_client_its_own_scores(gpu, keras, monkeypatch):
    def model_fn():
        return compiled(keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)]))

    clients = make_clients([3, 200, 0, 17_000, *range(1, 129, 9)])
    clients[0].x[1] = np.nan
    weights = weights_of(build_model(model_fn, 0))
    evaluator = Evaluator(gpu, model_fn, Task("classification", (6,), "float32", 3))
    with contextlib.closing(evaluator):
        streamed = evaluator.evaluate(weights, clients)
        evaluator.hold(clients)
        scores = evaluator.evaluate(weights, clients)

    kernel, bias = weights.trainable.values()
    for place, client in list(enumerate(c for c in clients if c.num_examples))[1:]:
        logits = client.x.astype(np.float64) @ kernel + bias
        loss = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), client.y]
        found = scores.by_client["loss"][place], scores.by_client["accuracy"][place]
        assert found == pytest.approx((loss.mean(), np.mean(logits.argmax(1) == client.y)), 1e-4)
    assert np.isnan(scores.by_client["loss"][0])
    assert bits(scores.by_client) == bits(streamed.by_client)


def test_a_block_too_large_is_explained_and_the_advice_works(gpu, card_of, tmp_path):
    command = "train", f"--root_output_dir={tmp_path}", "--exp_name=run", "--backend=jax"
    command += "--num_clients=50", "--clients_per_round=50", "--rounds_per_eval=0"
    assert "--clients_per_block=200" in run_cli(*command, "--total_rounds=1").stderr
    saved = snapshot(tmp_path / "run" / "ckpt_000001")

    card_of(20 << 20)
    log = run_cli(*command, "--total_rounds=2", status=1).stderr
    assert "--clients_per_block=1 --allow_config_change" in log
    assert "Traceback" not in log
    assert snapshot(tmp_path / "run" / "ckpt_000001") == saved
    run_cli(*command, "--total_rounds=2", "--clients_per_block=1", "--allow_config_change")
    assert "--clients_per_block=1." in run_cli(*command, "--total_rounds=3").stderr


@pytest.mark.gpu
def test_a_card_that_really_runs_out_is_explained(gpu, jax):
    from fedtrain.backends.jax import memory

    def wide():
        import keras

        layers = keras.layers
        stack = [keras.Input((64,)), layers.Dense(400_000), layers.Dense(10)]
        return compiled(keras.Sequential(stack))

    cohort = make_clients([20] * 1000, (64,), 10)
    message = "memory is full(.|\n)*--clients_per_block"
    with process_of(wide, clients_per_block=1000) as process:
        with pytest.raises(fedtrain.FedtrainError, match=message):
            problem.train(process, cohort, 1)
        assert problem.train(process, cohort[:2], 1)[1]["num_finished"] == 2
    with pytest.raises(fedtrain.FedtrainError, match=message), memory.explained():
        jax.block_until_ready(jax.jit(lambda x: jax.numpy.full(2**38, x))(1.0))


def test_mixed_bfloat16_learns_as_float32_does_and_keeps_its_weights_whole(gpu, keras):
    def model_fn(policy):
        layers = keras.layers
        stack = [
            layers.Reshape((8, 8, 1), dtype=policy),
            layers.Conv2D(8, 3, activation="relu", dtype=policy),
            layers.MaxPooling2D(2, dtype=policy),
            layers.Reshape((9, 8), dtype=policy),
            layers.GRU(16, dtype=policy),
            layers.Dense(10, dtype=policy),
        ]
        return compiled(keras.Sequential([keras.Input((64,)), *stack]))

    changes = []
    for policy in ("float32", "mixed_bfloat16"):
        with process_of(functools.partial(model_fn, policy), clients_per_block=5) as process:
            state, _ = problem.train(process, problem.uneven_clients(), 3)
            changes.append(problem.vector(state) - problem.vector(process.initialize()))
    assert {weight.dtype.name for weight in state.model.trainable.values()} == {"float32"}
    assert 1e-4 < np.linalg.norm(changes[1] - changes[0]) / np.linalg.norm(changes[0]) < 0.05
