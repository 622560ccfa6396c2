import math
import subprocess
import sys

import pytest

import fedtrain
from fedtrain.assembly.process import method_of_keywords
from fedtrain.core.errors import UsageError
from tests.support import REPO

PRIVATE = {"dp_noise_multiplier": 1.0}
COSINE = {"client_lr_schedule": "cosine", "client_lr_decay_steps": 5}


def arguments(*entries):
    return {"optimizer_arguments": entries}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"client_batch_size": 0}, "--client_batch_size"),
        ({"client_learning_rate": math.nan}, "--client_learning_rate"),
        ({"server_learning_rate": math.inf}, "--server_learning_rate"),
        ({"client_dropout_rate": 1.0}, "no client ever reports"),
        ({"quantization_bits": 32}, "at most 16"),
        ({"algorithm": "fedadam"}, "set by --server_optimizer"),
        ({"algorithm": "fedprox", "server_optimizer": "flars"}, "decides what clients send"),
        ({"algorithm": "scaffold", "client_optimizer": "adam"}, "plain SGD"),
        ({"algorithm": "scaffold", **arguments("client_sgd_momentum=0.9")}, "plain SGD"),
        ({"algorithm": "scaffold", "client_weighting": "examples"}, "every client the same"),
        ({"algorithm": "fedsgd", "client_epochs_per_round": 5}, "take no steps"),
        ({"algorithm": "fedsgd", **COSINE}, "take no steps"),
        ({"proximal_strength": 0.1}, "no effect without --algorithm=fedprox"),
        ({"server_optimizer": "adam", "server_momentum": 0.9}, "no effect without"),
        ({"max_ratio": 0.5}, "no effect without --server_optimizer=flars"),
        (arguments("client_adam_beta_1=0.5"), "not an argument of --client_optimizer=sgd"),
        (arguments("server_sgd_momentun=0.5"), "sgd takes: momentum, nesterov"),
        (arguments("server_sgd_momentum=high"), "takes a number"),
        (arguments("server_sgd_momentum=2"), "from 0 to 1"),
        (arguments("server_sgd_nesterov=true"), "needs a momentum"),
        (arguments("server_sgd_learning_rate=1"), "Use --server_learning_rate"),
        ({"server_momentum": 0.5, **arguments("server_sgd_momentum=0.9")}, "contradicts"),
        ({"server_optimizer": "adam", **arguments("server_adam_beta_2=1")}, "below 1"),
        ({"client_lr_schedule": "cosine"}, "needs --client_lr_decay_steps"),
        ({**COSINE, "client_lr_schedule": "exp_decay"}, "needs --client_lr_decay_rate"),
        ({**COSINE, "client_lr_decay_rate": 2}, "would raise the rate"),
        ({**COSINE, "client_lr_staircase": True}, "single period"),
        ({"server_lr_decay_rate": 0.5}, "has no decay"),
        ({"aggregator": "median+clipping"}, "not a chain"),
        ({"aggregator": "robust+clipping"}, "not a chain"),
        ({"aggregator": ""}, "not a chain"),
        ({"aggregator": "median", "client_weighting": "examples"}, "every client the same"),
        ({"aggregator": "median", "algorithm": "mime_lite"}, "would bypass"),
        ({"aggregator": "krum", "clients_per_round": 2}, "Krum needs 3 clients"),
        ({"aggregator": "krum", "byzantine_fraction": 0.4}, "Krum needs 11 clients"),
        ({"aggregator": "krum", "krum_selected": 9}, "8 or less"),
        ({"aggregator": "krum", "krum_selected": 8, "byzantine_fraction": 0.25}, "7 or less"),
        ({"aggregator": "trimmed_mean", "byzantine_fraction": 0.5}, "half of the clients"),
        ({"clipping_norm": 1}, "no effect without --aggregator=clipping"),
        ({"dp_clip_norm": 1}, "no effect without --dp_noise_multiplier"),
        ({**PRIVATE, "aggregator": "robust"}, "epsilon would not cover"),
        ({**PRIVATE, "aggregator": "median"}, "epsilon would not cover"),
        ({**PRIVATE, "algorithm": "scaffold"}, "would bypass the noise"),
        ({**PRIVATE, "server_optimizer": "flars"}, "would bypass the noise"),
        ({**PRIVATE, "client_weighting": "examples"}, "every client the same"),
    ],
)
def test_senseless_settings_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        method_of_keywords(flags)


@pytest.mark.parametrize(
    ("flags", "filled"),
    [
        ({}, {"server_learning_rate": 1, "server_momentum": 0, "client_weighting": "examples"}),
        ({"server_optimizer": "flars"}, {"server_learning_rate": 1, "server_momentum": 0.9}),
        ({"server_optimizer": "adam"}, {"server_learning_rate": 0.01}),
        ({"algorithm": "fedprox"}, {"proximal_strength": 0.01}),
        (arguments("server_sgd_momentum=0.9"), {"server_learning_rate": 1}),
        ({"algorithm": "fedsgd"}, {"server_learning_rate": 0.1}),
        ({"server_optimizer": "Adam"}, {"server_optimizer": "adam"}),
        (PRIVATE, {"client_weighting": "uniform"}),
    ],
)
def test_filled_in_defaults_can_be_given_back(flags, filled):
    settings = method_of_keywords(flags)
    recorded = settings.flags()
    assert filled.items() <= recorded.items()
    assert method_of_keywords(recorded).flags() == recorded


def test_nothing_heavy_is_imported_before_it_is_used():
    code = (
        "import sys, fedtrain.assembly.process as p;"
        "p.method_of_keywords(dict(client_optimizer='lion', dp_noise_multiplier=1));"
        "print(*{'tensorflow', 'jax', 'keras', 'dp_accounting', 'scipy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=REPO, text=True) == "\n"


class Uniform(fedtrain.FedAvg):
    needs_uniform_weights = needs_plain_sgd = sends_extras = True


def test_an_algorithm_of_ones_own_declares_what_it_needs():
    assert method_of_keywords({"algorithm": Uniform}).weighting == "uniform"
    for flags, message in [
        ({"client_weighting": "examples"}, "Uniform counts every client the same"),
        ({"client_optimizer": "adam"}, "Uniform needs plain SGD"),
        (PRIVATE, "would bypass the noise"),
    ]:
        with pytest.raises(UsageError, match=message):
            method_of_keywords({"algorithm": Uniform, **flags})
