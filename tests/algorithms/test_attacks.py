"""Each attack beside its formula, alone and against the defences."""

import numpy as np
import pytest

import fedtrain
from fedtrain.assembly.process import method_of_keywords
from tests.algorithms import clocks, problem
from tests.algorithms.problem import by_examples, local_sgd, train, vector
from tests.support import documented_rng

RATE = 0.1
CLIENTS = problem.uneven_clients((47, 20, 9, 63, 31, 25, 40))
SIZES = np.array([client.num_examples for client in CLIENTS])


def flipped(w, client):
    return local_sgd(w, fedtrain.ArrayClient(client.id, client.x, 9 - client.y), RATE)[0]


# The flags, and what an attacker sends, given the weights, itself and the honest updates.
ATTACKS = {
    "label_flip": ({}, lambda w, client, honest: flipped(w, client)),
    "sign_flip": ({"sign_flip_scale": 3}, lambda w, client, _: -3 * local_sgd(w, client, RATE)[0]),
    "ipm": ({"ipm_epsilon": 4}, lambda w, client, honest: -4 * honest.mean(0)),
    "alie": ({}, lambda w, client, honest: honest.mean(0) + 1.5 * honest.std(0)),
}


def clipped(deltas, bound=0.2):
    return deltas * np.minimum(1, bound / np.linalg.norm(deltas, axis=1, keepdims=True))


DEFENCES = {
    "mean": ({}, lambda sent: by_examples(sent, CLIENTS)),
    "clipping+median": (
        {"aggregator": "clipping+median", "clipping_norm": 0.2},
        lambda sent: np.median(clipped(sent), 0),
    ),
    "privacy": (
        {"dp_noise_multiplier": 1e-7, "dp_clip_norm": 0.2},
        lambda sent: clipped(sent).mean(0),
    ),
    "personal layers": (
        {"algorithm": "fedper"},
        lambda sent: by_examples(sent, CLIENTS) * (np.arange(sent.shape[1]) < 1040),
    ),
}


def attacked(make_process, attack, **flags):
    """Returns the first weights, the state after a round, its metrics, and who attacked."""
    process = make_process(attack=attack, attacker_fraction=0.4, **flags)
    state, metrics = train(process, CLIENTS, 1)
    marks = np.array(metrics["client_is_attacker"])
    assert 1 < marks.sum() == metrics["num_attackers"] < len(CLIENTS) - 1
    return vector(process.initialize()), state, metrics, marks


def sent_by_all(attack, w, marks):
    sent = np.array([local_sgd(w, client, RATE)[0] for client in CLIENTS])
    sent[marks] = [ATTACKS[attack][1](w, CLIENTS[i], sent[~marks]) for i in np.flatnonzero(marks)]
    return sent


@pytest.mark.parametrize("defence", DEFENCES)
@pytest.mark.parametrize("attack", ATTACKS)
def test_an_attack_reaches_the_defence(make_process, attack, defence):
    flags, combine = DEFENCES[defence]
    w, state, _, marks = attacked(make_process, attack, **ATTACKS[attack][0], **flags)
    expected = w + combine(sent_by_all(attack, w, marks))
    np.testing.assert_allclose(vector(state), expected, rtol=0, atol=2e-6)


def test_a_backdoor_replaces_the_model(make_process):
    flags = {"backdoor_target": 7, "backdoor_fraction": 0.25, "server_learning_rate": 0.5}
    w, state, _, marks = attacked(make_process, "backdoor", backdoor_trigger_value=2, **flags)
    sent = []
    for client, attacks in zip(CLIENTS, marks, strict=True):
        x, y = client.x.copy(), client.y.copy()
        if attacks:
            order = documented_rng(0, 1, client.id, "poison").permutation(len(y))
            rows = order[: int(np.ceil(len(y) / 4))]
            x[rows, :3], y[rows] = 2, 7
        sent.append(local_sgd(w, fedtrain.ArrayClient(client.id, x, y), RATE)[0])
    sent = np.array(sent)
    their_model = w + np.average(sent[marks], 0, SIZES[marks])
    honest_pull = 0.5 * by_examples(sent * ~marks[:, None], CLIENTS)
    np.testing.assert_allclose(vector(state), their_model + honest_pull, rtol=0, atol=2e-6)


def test_an_attack_on_a_full_buffer_is_that_on_a_round(make_process, tmp_path):
    profiles = clocks.write_profiles(tmp_path, CLIENTS, secs_per_example=[1.0] * 7)
    flags = {"client_profiles": profiles, "buffer_size": 7, "clients_per_round": 7}
    process = make_process(attack="alie", attacker_fraction=0.4, num_clients=7, **flags)
    cohort = problem.uneven_clients([40] * 7)
    state, metrics = train(clocks.with_profiles(process), cohort, 1)
    w, marks = vector(process.initialize()), np.array(metrics["client_is_attacker"])
    sent = np.array([local_sgd(w, cohort[int(i)], RATE)[0] for i in metrics["sampled_clients"]])
    sent[marks] = ATTACKS["alie"][1](w, None, sent[~marks])
    assert marks.any()
    np.testing.assert_allclose(vector(state), w + sent.mean(0), rtol=0, atol=2e-6)


def test_attackers_are_a_share_of_all_clients_that_follows_from_the_seed():
    clients = clocks.sized_clients([1] * 50)

    def attackers(seed, fraction, population=clients):
        method = method_of_keywords({"attack": "ipm", "attacker_fraction": fraction})
        drawn = method.attackers(seed, population)
        return {client.id for client in clients if client.id in drawn}

    assert [len(attackers(0, share)) for share in (0, 0.1, 0.3, 1)] == [0, 5, 15, 50]
    assert attackers(0, 0.1) < attackers(0, 0.3) == attackers(0, 0.3, clients[::-1])
    assert attackers(0, 0.3) != attackers(1, 0.3)
    with pytest.raises(fedtrain.UsageError, match=r"is nobody. Raise it to at least 0\.02"):
        attackers(0, 0.005)
