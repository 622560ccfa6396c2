"""The clock of synchronous rounds, against sums by hand."""

import numpy as np
import pytest

import fedtrain
from fedtrain.core.errors import UsageError
from tests.algorithms import problem
from tests.algorithms.clocks import (
    HOUR,
    idle_process,
    play,
    sized_clients,
    with_profiles,
    write_profiles,
)

MODEL_BYTES = 4 * problem.NUM_PARAMETERS


@pytest.mark.parametrize(
    ("flags", "secs"),
    [
        ({}, 10 * 0.5 + 200 / 50),  # The idle model has 100 bytes.
        # A byte for each weight goes up, with the least and the greatest value.
        ({"quantization_bits": 8}, 10 * 0.5 + (100 + 25 + 8) / 50),
        ({"client_epochs_per_round": 3}, 3 * 30 * 0.25),
        ({"client_epochs_per_round": 3, "max_elements_per_client": 24}, 24 * 0.5 + 200 / 50),
    ],
)
def test_a_round_lasts_as_long_as_its_slowest_client(tmp_path, flags, secs):
    clients = sized_clients([10, 30])
    table = write_profiles(tmp_path, clients, secs_per_example=[0.5, 0.25], bytes_per_sec=[50, ""])
    _, metrics = play(idle_process(client_profiles=table, clients_per_round=2, **flags), clients, 3)
    assert metrics["simulated_time"] == pytest.approx([secs, 2 * secs, 3 * secs], 1e-12)
    assert "num_late" not in metrics


def test_a_client_that_comes_in_batches_is_not_repeated(tmp_path):
    clients = problem.uneven_clients([47])
    table = write_profiles(tmp_path, clients, secs_per_example=[2])
    process = idle_process(client_profiles=table, clients_per_round=1, client_epochs_per_round=3)
    assert play(process, clients, 1)[1]["simulated_time"] == [94]


class Chatty(fedtrain.FedAvg):
    """Sends extras without declaring them."""

    def client_update(self, client, state, client_state):
        return fedtrain.ClientUpdate(client.train().delta, {"more": [np.zeros(250, np.float32)]})


@pytest.mark.parametrize(
    ("flags", "down", "up"),
    [
        ({}, MODEL_BYTES, MODEL_BYTES),
        ({"algorithm": "scaffold"}, 2 * MODEL_BYTES, 2 * MODEL_BYTES),
        ({"algorithm": Chatty}, MODEL_BYTES, MODEL_BYTES + 1000),
    ],
    ids=["fedavg", "scaffold", "own_extras"],
)
def test_all_that_is_sent_takes_time(make_process, tmp_path, flags, down, up):
    clients = [problem.empty_client(), *problem.uneven_clients([20])]
    table = write_profiles(tmp_path, clients, secs_per_example=[1, 0.5], bytes_per_sec=["", 8])
    process = make_process(client_profiles=table, clients_per_round=2, num_clients=2, **flags)
    _, metrics = play(with_profiles(process), clients, 2)
    assert (metrics["bytes_down"][0], metrics["bytes_up"][0]) == (2 * down, up)
    assert metrics["simulated_time"] == [n * (10 + (down + up) / 8) for n in (1, 2)]


def test_hours_wrap_past_midnight_turns_finish_and_the_clock_jumps(tmp_path):
    clients = sized_clients([HOUR] * 3)
    hours = {"available_from": [22, 1, 9], "available_until": [2, 4, "9:30"]}
    table = write_profiles(tmp_path, clients, secs_per_example=[1.5, 2.5, 1], **hours)
    _, metrics = play(idle_process(client_profiles=table, clients_per_round=3), clients, 7)
    ends = [time / HOUR for time in metrics["simulated_time"]]
    assert [*zip(map("".join, metrics["sampled_clients"]), ends, strict=True)] == [
        ("0", 1.5),
        ("01", 4),  # The first works on past 2:00. At 4:00 sharp the second is gone.
        ("2", 10),
        ("0", 23.5),
        ("0", 25),
        ("01", 27.5),
        ("1", 30),
    ]


@pytest.mark.parametrize("buffer_size", [None, 1])
def test_an_empty_client_alone_does_not_hold_the_clock(tmp_path, buffer_size):
    clients = sized_clients([0, 60])
    hours = {"available_from": [0, 8], "available_until": [2, 9]}
    flags = {"clients_per_round": 1, "buffer_size": buffer_size}
    flags["client_profiles"] = write_profiles(tmp_path, clients, secs_per_example=[1, 1], **hours)
    assert play(idle_process(**flags), clients, 1)[1]["simulated_time"] == [8 * HOUR + 60]
    with pytest.raises(UsageError, match="No client that has examples is ever available"):
        play(idle_process(**flags), sized_clients([0, 0]), 1)


def test_a_client_that_drops_out_does_not_lengthen_the_round(tmp_path):
    clients = sized_clients([1, 2, 4])
    table = write_profiles(tmp_path, clients, secs_per_example=[1] * 3)
    process = idle_process(client_profiles=table, clients_per_round=3, client_dropout_rate=0.5)
    _, metrics = play(process, clients, 40)
    lengths = [max((2 ** int(i) for i in ids), default=0) for ids in metrics["finished_clients"]]
    assert metrics["simulated_time"] == np.cumsum(lengths).tolist()
    assert set(lengths) == {0, 1, 2, 4}


@pytest.mark.parametrize(
    ("deadline", "late", "secs"), [(31, "03", 31), (40, "03", 40), (99, "", 63), (5, "01234", 5)]
)
def test_late_clients_are_left_out(make_process, tmp_path, caplog, deadline, late, secs):
    clients = problem.uneven_clients()  # Of 47, 20, 9, 63 and 31 examples.
    table = write_profiles(tmp_path, clients, secs_per_example=[1] * 5)
    flags = {"client_profiles": table, "round_deadline_secs": deadline, "clients_per_round": 5}
    state, metrics = play(with_profiles(make_process(num_clients=5, **flags)), clients, 2)

    assert metrics["simulated_time"] == [secs, 2 * secs]
    assert metrics["client_reasons"][0] == ["late" if c.id in late else None for c in clients]
    assert (metrics["num_late"][0], metrics["num_dropped"][0]) == (len(late), 0)
    assert metrics["bytes_down"][0] == 5 * MODEL_BYTES
    assert metrics["bytes_up"][0] == (5 - len(late)) * MODEL_BYTES
    punctual = [client for client in clients if client.id not in late]
    assert problem.bits(state.model) == problem.bits(
        problem.train(make_process(), punctual, 2)[0].model
    )
    assert caplog.text.count("The quickest needs 9 seconds") == (not punctual)
