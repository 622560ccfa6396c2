import importlib
import math

import numpy as np
import pytest

import fedtrain
from fedtrain.assembly.process import method_of_keywords
from fedtrain.models.keras_optimizer import from_object
from fedtrain.optimizers.catalog import CLIENT_OPTIMIZERS, needs_keras
from fedtrain.optimizers.rules import SGD, Adagrad, Adam, Yogi
from tests.algorithms.problem import bits, flat
from tests.support import BACKEND

RULES = [
    SGD(),
    SGD(0.9),
    SGD(0.9, True),
    Adagrad(0.2, 1e-2),
    Adam(0.8, 0.95, 1e-3),
    Yogi(0.8, 0.95),
    Adagrad(0, 1e-2, epsilon_outside_root=True),
]


def client_optimizer(name, arguments):
    flags = {f"client_{name}_{key}": value for key, value in arguments.items()}
    return method_of_keywords({"client_optimizer": name, **flags}).client_optimizer


def traced(function):
    if BACKEND == "jax":
        return importlib.import_module("jax").jit(function)
    return importlib.import_module("tensorflow").function(function, autograph=False)


def arrays(seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(0, 0.3, shape), np.float32) for shape in [(4, 3), (3,), ()]]


def five_steps(step, state):
    weights = arrays(0)
    for seed in range(1, 6):
        state, weights = step(state, weights, arrays(seed), np.float32(0.1))
    return flat(weights)


def five_keras_steps(optimizer):
    import keras

    variables = [keras.Variable(array) for array in arrays(0)]
    for seed in range(1, 6):
        optimizer.apply([keras.ops.convert_to_tensor(array) for array in arrays(seed)], variables)
    return flat([variable.numpy() for variable in variables])


@pytest.mark.parametrize(
    ("rule", "name", "arguments"),
    [
        (RULES[0], "SGD", {}),
        (RULES[1], "SGD", {"momentum": 0.9}),
        (RULES[2], "SGD", {"momentum": 0.9, "nesterov": True}),
        (RULES[3], "Adagrad", {"initial_accumulator_value": 0.2, "epsilon": 1e-2}),
        (RULES[4], "Adam", {"beta_1": 0.8, "beta_2": 0.95, "epsilon": 1e-3}),
    ],
)
def test_rules_equal_those_of_keras(backend, rule, name, arguments):
    import keras

    expected = five_keras_steps(getattr(keras.optimizers, name)(0.1, **arguments))
    found = five_steps(rule.next, rule.initialize(arrays(0)))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("name", [n for n in CLIENT_OPTIMIZERS if needs_keras("client", n, {})])
def test_keras_optimizers_step_as_in_keras_on_both_sides(backend, name):
    import keras

    expected = five_keras_steps(
        keras.optimizers.get({"class_name": name, "config": {"learning_rate": 0.1}})
    )
    optimizer = client_optimizer(name, {})
    state = optimizer.initialize(arrays(0))
    for step in (optimizer.next, traced(optimizer.next)):
        np.testing.assert_allclose(five_steps(step, state), expected, atol=1e-6)


def test_yogi():
    w, m, v = flat(arrays(0)), 0, 0.05
    for t in range(1, 6):
        g = flat(arrays(t))
        m, v = 0.8 * m + 0.2 * g, v + 0.05 * np.sign(g**2 - v) * g**2
        w = w - 0.1 * math.sqrt(1 - 0.95**t) / (1 - 0.8**t) * m / (np.sqrt(v) + 1e-3)
    yogi = Yogi(0.8, 0.95, initial_accumulator_value=0.05)
    np.testing.assert_allclose(five_steps(yogi.next, yogi.initialize(arrays(0))), w, atol=1e-6)


@pytest.mark.parametrize("side", ["client", "server"])
def test_adagrad_with_epsilon_outside_the_root_is_the_papers(side):
    w, v = flat(arrays(0)), 0
    for t in range(1, 6):
        g = flat(arrays(t))
        v = v + g**2
        w = w - 0.1 * g / (np.sqrt(v) + 0.01)
    arguments = {"epsilon": 0.01, "initial_accumulator_value": 0, "epsilon_outside_root": True}
    flags = {f"{side}_adagrad_{name}": value for name, value in arguments.items()}
    method = method_of_keywords({f"{side}_optimizer": "adagrad", **flags})
    rule = getattr(method, f"{side}_optimizer")
    np.testing.assert_allclose(five_steps(rule.next, rule.initialize(arrays(0))), w, atol=1e-6)


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_rules_give_the_same_when_traced(backend, rule):
    state = rule.initialize(arrays(0))
    np.testing.assert_allclose(
        five_steps(traced(rule.next), state), five_steps(rule.next, state), atol=1e-6
    )


@pytest.mark.parametrize("rule", [*RULES, fedtrain.optimizers.FLARS(1.0)], ids=repr)
def test_rules_change_no_argument(rule):
    state, weights = rule.next(rule.initialize(arrays(0)), arrays(0), arrays(1), 0.1)
    arguments = state, weights, arrays(2)
    before = bits(arguments)
    rule.next(*arguments, 0.1)
    assert bits(arguments) == before


@pytest.mark.parametrize("broken", ["gradient", "norm"])
def test_flars_takes_only_its_momentum_step_on_nan(broken):
    flars, gradients, norms = fedtrain.optimizers.FLARS(1.0, momentum=0.5), arrays(2), np.ones(3)
    (gradients[1] if broken == "gradient" else norms)[0] = np.nan
    _, weights = flars.next({"accumulator": arrays(1)}, arrays(0), gradients, 1.0, norms)
    np.testing.assert_allclose(flat(weights), flat(arrays(0)) + flat(arrays(1)) / 2, atol=1e-7)


@pytest.mark.parametrize("arguments", [{"momentum": 1.1}, {"momentum": -0.1}, {"eeta": math.nan}])
def test_flars_refuses_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        fedtrain.optimizers.FLARS(1.0, **arguments)


@pytest.mark.parametrize(
    ("kind", "rate", "staircase", "after_warmup"),
    [
        ("exp_decay", 0.25, False, [1, 0.5, 0.25, 0.125]),
        ("exp_decay", 0.25, True, [1, 1, 0.25, 0.25]),
        ("inv_lin_decay", 2, False, [1, 1 / 2, 1 / 3, 1 / 4]),
        ("inv_sqrt_decay", 2, False, [1, 2**-0.5, 3**-0.5, 1 / 2]),
        ("cosine", None, False, [1, 0.5, 0, 0]),
        ("cosine", 0.2, False, [1, 0.6, 0.2, 0.2]),
    ],
)
def test_schedules(kind, rate, staircase, after_warmup):
    flags = {
        "server_learning_rate": 3,
        "server_lr_schedule": kind,
        "server_lr_warmup_steps": 3,
        "server_lr_decay_steps": 2,
        "server_lr_decay_rate": rate,
        "server_lr_staircase": staircase,
    }
    schedule = method_of_keywords(flags).server.rate
    expected = [1, 2, 3, *(3 * share for share in after_warmup)]
    assert [schedule(round_num) for round_num in range(1, 8)] == pytest.approx(expected)


def test_the_research_code_s_spellings_reach_yogi():
    given = ("server_yogi_beta1=0.5", "server_yogi_initial_accumulator_value=1")
    method = method_of_keywords({"server_optimizer": "yogi", "optimizer_arguments": given})
    assert method.server_optimizer == Yogi(0.5, 0.999, 1e-3, 1.0)


def test_a_client_argument_that_only_keras_has(backend):
    optimizer = client_optimizer("sgd", {"weight_decay": 0.5})
    zeros = [np.zeros_like(array) for array in arrays(0)]
    _, weights = optimizer.next(optimizer.initialize(arrays(0)), arrays(0), zeros, 0.1)
    np.testing.assert_allclose(flat(weights), 0.95 * flat(arrays(0)), atol=1e-7)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("adam", {"beta": 0.5}, "--client_adam_beta is unknown. adam takes: amsgrad, beta_1"),
        ("sgd", {"momentum": 7.0, "weight_decay": 1}, "Keras refused the --client_sgd_"),
        ("rmsprop", {"rho": "high"}, "--client_rmsprop_rho takes a number"),
    ],
)
def test_bad_keras_arguments(backend, name, arguments, message):
    with pytest.raises(fedtrain.UsageError, match=message):
        client_optimizer(name, arguments).initialize(arrays(0))


def test_only_plain_keras_sgd_takes_the_fast_path(backend):
    from keras import optimizers

    assert from_object(optimizers.SGD(0.25)) == (SGD(), 0.25)
    for other in (
        optimizers.SGD(0.25, clipnorm=1.0),
        optimizers.SGD(optimizers.schedules.ExponentialDecay(0.25, 1, 0.5)),
    ):
        assert from_object(other)[0] != SGD()
