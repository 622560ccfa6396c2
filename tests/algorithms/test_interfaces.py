"""How users reach the algorithms: from Python, from their own files and by flags."""

import dataclasses
import re
import textwrap

import numpy as np
import pytest

import fedtrain
from fedtrain.core.settings import OnChange
from tests.algorithms import problem
from tests.algorithms.problem import bits, by_examples, local_sgd, train, vector
from tests.support import REPO, read_results, run_cli


@pytest.mark.slow
def test_optimizer_objects_equal_their_flags(make_process):
    import keras

    from_objects = fedtrain.create_process(
        problem.network,
        client_optimizer=keras.optimizers.SGD(0.25),
        server_optimizer=fedtrain.optimizers.FLARS(2.0, momentum=0.5),
        clients_per_block=4,
    )
    from_flags = make_process(
        client_learning_rate=0.25,
        server_optimizer="flars",
        server_learning_rate=2.0,
        server_momentum=0.5,
        max_ratio=1.0,
    )
    clients = problem.uneven_clients()
    assert bits(train(from_objects, clients, 2)) == bits(train(from_flags, clients, 2))
    from_objects.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"client_learning_rat": 1}, "Did you mean client_learning_rate"),
        ({"server_adam_beta_1": 0.5}, "not an argument of --server_optimizer=sgd"),
        ({"client_batch_size": "20"}, "client_batch_size takes a whole number"),
        ({"algorithm": "scaffold"}, "scaffold needs num_clients"),
        ({"dp_noise_multiplier": 1}, "needs num_clients"),
        ({"algorithm": dict}, "subclass of fedtrain.FedAvg"),
        ({"server_optimizer": 3}, "is not an optimizer"),
        ({"client_optimizer": fedtrain.optimizers.FLARS(1)}, "--client_optimizer"),
        ({"server_optimizer": "flars", "algorithm": fedtrain.FedAvg}, "no other algorithm"),
        (
            {"server_optimizer": fedtrain.optimizers.FLARS(1), "server_learning_rate": 2},
            "set server_learning_rate on it",
        ),
    ],
)
def test_create_process_explains_mistakes(backend, arguments, message):
    with pytest.raises(fedtrain.UsageError, match=message):
        fedtrain.create_process(problem.network, **arguments)


OWN_ALGORITHM = textwrap.dedent("""
    import fedtrain

    class HalfThenCount(fedtrain.FedAvg):
        def initialize(self, weights):
            return 0

        def client_update(self, client, state, visits):
            return fedtrain.ClientUpdate(client.train().delta, state=(visits or 0) + 1)

        def server_update(self, state, aggregate):
            return state + aggregate.num_finished, [change / 2 for change in aggregate.delta]

    class Broken(fedtrain.FedAvg):
        def client_update(self, client, state, client_state):
            return client.trian()
""")


def test_an_algorithm_from_a_file_keeps_its_states_across_a_restart(make_process, tmp_path):
    (tmp_path / "own.py").write_text(OWN_ALGORITHM)
    clients = problem.uneven_clients()
    for rounds in (2, 3):
        process = make_process(algorithm=f"{tmp_path}/own.py:HalfThenCount")
        state = fedtrain.run(process, lambda r: clients[:r], rounds, tmp_path / "run")
    assert state.algorithm_state == {"server": 6, "clients": {"0": 3, "1": 2, "2": 1}}
    control = fedtrain.run(make_process(server_learning_rate=0.5), lambda r: clients[:r], 3)
    np.testing.assert_allclose(vector(state), vector(control), atol=1e-6)

    with pytest.raises(fedtrain.UsageError, match=r"(?s)AttributeError.*own.py:16: return client"):
        train(make_process(algorithm=f"{tmp_path}/own.py:Broken"), clients, 1)


def test_the_algorithm_in_the_released_manual_is_still_fednova(make_process, tmp_path):
    page = (REPO / "tests/releases/0.1.0/manual/algorithms.md").read_text(encoding="utf-8")
    (tmp_path / "fednova.py").write_text(re.search(r"(?s)# fednova.py\n(.*?)```", page)[1])
    process = make_process(algorithm=f"{tmp_path}/fednova.py:FedNova")
    clients, w = problem.uneven_clients(), vector(process.initialize())
    steps = np.array([3, 1, 1, 4, 2])
    per_step = np.array([local_sgd(w, client, 0.1)[0] for client in clients]) / steps[:, None]
    expected = w + by_examples(steps, clients) * by_examples(per_step, clients)
    np.testing.assert_allclose(vector(train(process, clients, 1)[0]), expected, atol=2e-6)


def test_an_algorithm_can_derive_its_own_randomness(make_process):
    class Jitter(fedtrain.FedAvg):
        def client_update(self, client, state, client_state):
            draw = fedtrain.derive_rng(client.seed, client.round_num, client.id, "own").random()
            return fedtrain.ClientUpdate(client.train().delta, state=draw)

        def server_update(self, state, aggregate):
            return fedtrain.derive_seed(aggregate.seed, aggregate.round_num), aggregate.delta

    state, _ = train(make_process(Jitter(), seed=7), problem.uneven_clients()[:1], 2)
    assert state.algorithm_state == {
        "server": 7955425440962899308,
        "clients": {"0": 0.9191167960329971},
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "argument"),
    [({}, "server_sgd_momentum=0.5"), ({"algorithm": "mime_lite"}, "client_sgd_momentum=0.5")],
)
def test_momentum_that_is_turned_on_midway_starts_at_zero(make_process, flags, argument, tmp_path):
    clients = problem.uneven_clients()
    for rounds, arguments in [(1, ()), (3, (argument,))]:
        process = make_process(**flags, optimizer_arguments=arguments)
        config = {"optimizer_arguments": (list(arguments), OnChange.NEEDS_CONSENT)}
        state = fedtrain.run(
            process, lambda _: clients, rounds, tmp_path, config=config, allow_config_change=True
        )
    first, _ = train(make_process(**flags), clients, 1)
    start = dataclasses.replace(process.initialize(), model=first.model, round_num=1)
    assert bits(state) == bits(train(process, clients, 2, start)[0])


def test_weighting_by_tokens_needs_text(tmp_path):
    flags = f"--root_output_dir={tmp_path}", "--client_weighting=tokens"
    assert "is for text" in run_cli("train", *flags, status=2).stderr
    assert not any(tmp_path.iterdir())


def test_the_command_line_reports_epsilon_and_bytes(backend, tmp_path):
    run_cli(
        *("train", f"--root_output_dir={tmp_path}", "--exp_name=run", "--model=linear"),
        *("--total_rounds=2", "--rounds_per_eval=0", "--num_clients=10", "--clients_per_round=5"),
        *("--dp_noise_multiplier=0.1", "--quantization_bits=8", "--server_sgd_momentum=0.5"),
    )
    first, second = read_results(tmp_path / "run")[1:]
    assert 0 < float(first["train/epsilon"]) < float(second["train/epsilon"])
    assert float(first["train/bytes_down"]) == 5 * 650 * 4
    assert float(first["train/bytes_up"]) == 5 * (650 + 2 * 8)
