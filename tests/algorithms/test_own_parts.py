"""Users' own stages, combiners and attacks, their mistakes, and combinations that are refused."""

import collections

import numpy as np
import pytest

import fedtrain
from tests.algorithms import own_parts, problem
from tests.algorithms.problem import bits, local_sgd, train, vector

CLIENTS = problem.uneven_clients()
FILE = own_parts.__file__


def cohort(round_num):
    return [client for place, client in enumerate(CLIENTS) if place != round_num]


@pytest.mark.slow
@pytest.mark.parametrize("is_attacked", [False, True])
def test_own_parts_keep_their_states_across_a_restart(make_process, is_attacked, tmp_path):
    from_file = {"aggregator": f"{FILE}:Smoothing+{FILE}:Seniority", "smoothing_decay": 0.25}
    from_python = {"aggregator": [own_parts.Smoothing(0.25), own_parts.Seniority]}
    if is_attacked:
        from_file |= {"attack": f"{FILE}:Echo", "attacker_fraction": 0.4}
        from_python |= {"attack": own_parts.Echo(), "attacker_fraction": 0.4}
    for rounds in (2, 3):
        resumed = fedtrain.run(make_process(**from_file), cohort, rounds, tmp_path)

    process = make_process(**from_python)
    state = process.initialize()
    w, totals, visits, last = vector(state), {}, collections.Counter(), None
    for clients in map(cohort, (1, 2, 3)):
        state, metrics = process.next(state, clients)
        marks = metrics.get("client_is_attacker", [False] * 4)
        would_send = []
        for client, attacks in zip(clients, marks, strict=True):
            seen = fedtrain.ArrayClient(client.id, client.x / (1 + attacks), client.y)
            delta = local_sgd(w, seen, 0.1)[0]
            would_send += [delta] * attacks
            sent = last if attacks and last is not None else delta
            totals[client.id] = totals.get(client.id, 0) / 4 + sent / client.num_examples
            visits[client.id] += 1
        last = would_send[0] if would_send else last
        shares = [client.num_examples * visits[client.id] for client in clients]
        w = w + np.average([totals[client.id] for client in clients], 0, shares)
    assert (last is not None) == is_attacked
    np.testing.assert_allclose(vector(state), w, rtol=0, atol=1e-6)
    assert bits(resumed) == bits(state)


FLAGS = {
    fedtrain.FedAvg: "algorithm",
    fedtrain.Stage: "aggregator",
    fedtrain.Combiner: "aggregator",
    fedtrain.Attack: "attack",
}


def passing_on(self, client, delta, client_state):
    return delta, None


@pytest.mark.parametrize(
    ("base", "name", "body", "message"),
    [
        (fedtrain.FedAvg, "server_update", lambda _, state, found: found.delta, "Return the pair"),
        (fedtrain.FedAvg, "server_update", lambda _, state, found: (state, 0.0), "gave a float"),
        (fedtrain.FedAvg, "personal_names", lambda *_: None, "list of names"),
        (fedtrain.FedAvg, "personal_names", lambda _, weights, matched: weights, "gave a Weight"),
        (fedtrain.FedAvg, "personal_names", lambda *_: "head", "'head', which is none of"),
        (fedtrain.Stage, "transform", lambda _, client, delta, state: delta, "Return the pair"),
        (fedtrain.Stage, "transform", lambda _, client, delta, state: (delta[1:], None), "shapes"),
        (fedtrain.Stage, "encoded_bytes", lambda *_: None, "number of bytes"),
        (fedtrain.Combiner, "combine", lambda _, state, found: (state, found.deltas), "shapes"),
        (fedtrain.Combiner, "combine", lambda *_: None, "returned None"),
        (fedtrain.Attack, "poison", lambda _, x, y, *rest: (x[1:], y), "must keep them"),
        (fedtrain.Attack, "poison", lambda _, x, y, *rest: (x.tolist(), y), "must keep them"),
        (fedtrain.Attack, "poison", lambda _, x, y, *rest: (x, y + 0.5), "whole numbers"),
        (fedtrain.Attack, "forge", lambda _, state, known: (state, known.own[0]), "each of"),
        (fedtrain.Attack, "forge", lambda _, state, known: (state, [None] * 5), "gave None"),
    ],
)
def test_a_wrong_result_is_told_with_the_methods_name(make_process, base, name, body, message):
    flags = {FLAGS[base]: type("Mine", (base,), {"transform": passing_on, name: body})}
    flags |= {"attacker_fraction": 1} if base is fedtrain.Attack else {}
    with pytest.raises(fedtrain.UsageError, match=rf"Mine\.{name}.*{message}") as caught:
        train(make_process(**flags), CLIENTS, 1)
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"algorithm": "fednova", "client_optimizer": "adam"}, "only for --client_optimizer=sgd"),
        (
            {"algorithm": "fednova", "client_sgd_momentum": 0.5, "fednova_proximal_strength": 1},
            "but not both",
        ),
        ({"algorithm": "fednova", "aggregator": "geometric_median"}, "would bypass"),
        ({"algorithm": "feddyn", "client_weighting": "examples"}, "counts every client the same"),
        ({"algorithm": "feddyn", "num_clients": None}, "needs num_clients"),
        ({"algorithm": "ditto", "personal_layers": "dense"}, "works on the whole model"),
        ({"algorithm": "scaffold", "personal_layers": "dense"}, "works on the whole model"),
        ({"personal_layers": "haed"}, "matches none of the model's weights"),
        ({"personal_layers": "*"}, "not a regular expression"),
        ({"moon_mu": 2}, "no effect without --algorithm=moon"),
        ({"aggregator": "top_k", "quantization_bits": 8}, "Drop one of the two"),
        ({"aggregator": "top_k", "dp_noise_multiplier": 1}, "would not cover"),
        ({"aggregator": "geometric_median+top_k"}, "not a chain"),
        ({"aggregator": [own_parts.Seniority, "median"]}, "not a chain"),
        ({"aggregator": own_parts.Echo}, "not an aggregator"),
        ({"attacker_fraction": 0.2}, "no effect without --attack"),
        ({"attack": "backdoor", "attacker_fraction": 1, "backdoor_target": 10}, "is no class"),
    ],
)
def test_what_makes_no_sense_is_refused(make_process, flags, message):
    with pytest.raises(fedtrain.UsageError, match=message):
        train(make_process(**flags), CLIENTS, 1)
