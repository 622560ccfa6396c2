"""All that a method can ask of a client, against the same steps in float64."""

import functools

import numpy as np
import pytest

import fedtrain
from tests.algorithms import problem
from tests.algorithms.problem import bits, by_examples, flat, local_sgd, tensors, train, vector
from tests.support import documented_rng

RATE = 0.1
CLIENTS = problem.uneven_clients((47, 20, 9))
SHUFFLED = [fedtrain.ArrayClient(client.id, client.x, client.y) for client in CLIENTS]


def method(update, traced=True):
    """Returns an algorithm whose `client_update` is `update(client)`."""

    class Mine(fedtrain.FedAvg):
        def client_update(self, client, state, client_state):
            return update(client)

    if traced:
        fedtrain.traceable(Mine.client_update)
    return Mine()


def training_with(traced=True, **arguments):
    return method(lambda client: fedtrain.ClientUpdate(client.train(**arguments).delta), traced)


def assert_close(found, expected, atol=3e-6):
    np.testing.assert_allclose(found, expected, rtol=0, atol=atol)


def constrained():
    import keras

    model = problem.network()
    for weight in model.trainable_weights[::2]:
        weight.constraint = lambda w: keras.ops.clip(w, -0.2, 0.2)
    model.layers[0].name = "hidden"
    return model


@pytest.mark.slow
def test_every_argument_of_train_at_once(make_process, either_way):
    @fedtrain.traceable
    def loss(model, weights, x, y, extras):
        hidden = model(weights, x, layer="hidden")
        return model.loss(weights, x, y) + extras["size"] * model.ops.sum(hidden**2, 1)

    def update(client):
        training = client.train(
            weights=[0.8 * weight for weight in client.weights],
            epochs=2,
            learning_rate=client.learning_rate / 10,
            trainable=client.weight_names[::3],
            loss=loss,
            gradient_rule=lambda gradients, weights, received, extras: [
                g + extras["pull"] * (w - r)
                for g, w, r in zip(gradients, weights, received, strict=True)
            ],
            extras={"size": 0.1, "pull": np.float32(0.5)},
        )
        delta = [new - old for new, old in zip(training.weights, client.weights, strict=True)]
        return fedtrain.ClientUpdate(delta, metrics={"steps": training.num_steps})

    process = make_process(
        method(update),
        model=constrained,
        client_optimizer="adamw",
        client_learning_rate=RATE,
        client_adamw_weight_decay=0.5,
        client_adamw_epsilon=0.01,
        client_clip_norm=0.6,
    )
    received, places = vector(process.initialize()), np.arange(problem.NUM_PARAMETERS)
    kernel, moves, trained = places < 1024, (places < 1024) | (places >= 1200), []
    for client in SHUFFLED:
        rng = documented_rng(0, 1, client.id, "shuffle")
        order = np.concatenate([rng.permutation(client.num_examples) for _ in range(2)])
        w, first, second = 0.8 * received, 0, 0
        for step, start in enumerate(range(0, len(order), 20), 1):
            x, y = client.x[order[start : start + 20]], client.y[order[start : start + 20]]
            hidden = problem.forward(w, x)[0]
            g = problem.loss_and_gradient(w, x, y)[1] + 0.5 * (w - received)
            g[kernel] += (x.T @ (0.2 * hidden * (1 - hidden**2))).ravel() / len(y)
            g = g * moves * min(1, 0.6 / np.linalg.norm(g * moves))
            first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g**2
            rate = 0.01 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            new = w * (1 - 0.01 * 0.5) - rate * first / (np.sqrt(second) + 0.01)
            w = np.where(moves, np.where(kernel, new.clip(-0.2, 0.2), new), w)
        trained.append(w)
    state, metrics = train(process, SHUFFLED, 1)
    assert_close(vector(state), by_examples(trained, SHUFFLED))
    assert metrics["steps"] == pytest.approx(by_examples([5, 2, 1], SHUFFLED))
    assert metrics["num_examples"] == 2 * 76


@pytest.mark.slow
def test_a_loss_that_mixes_rows_sees_no_padding(make_process, either_way):
    def spread(model, weights, x, y, extras):
        outputs = model(weights, x)
        return model.ops.sum((outputs - model.ops.mean(outputs, 0)) ** 2, 1)

    def gradient(w, x):
        hidden, outputs = problem.forward(w, x)
        outer = 2 * (outputs - outputs.mean(0)) / len(x)
        inner = outer @ tensors(w)[2].T * (1 - hidden**2)
        return flat([x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)])

    process, cohort = make_process(training_with(loss=spread)), problem.uneven_clients((47, 27))
    w, trained = vector(process.initialize()), []
    for client in cohort:
        trained.append(w)
        for start in range(0, client.num_examples, 20):
            trained[-1] = trained[-1] - RATE * gradient(trained[-1], client.x[start : start + 20])
    assert_close(vector(train(process, cohort, 1)[0]), by_examples(trained, cohort))


@pytest.mark.slow
def test_what_a_client_can_find_out_about_its_data(make_process, either_way):
    def update(client):
        halves = [weight / 2 for weight in client.weights]
        scores = client.evaluate(halves)
        client.train(weights=halves)
        return fedtrain.ClientUpdate(
            client.gradient(halves),
            metrics={
                "loss": scores["loss"],
                "hits": scores["accuracy"],
                "threes": client.label_counts[3],
                "size": client.num_examples,
            },
            training=client.train(),
        )

    process = make_process(method(update), max_elements_per_client=30)
    w, expected = vector(process.initialize()), []
    for client in SHUFFLED:
        x, y = client.x, client.y
        rows = documented_rng(0, 1, client.id, "shuffle").permutation(len(y))[:30]
        steps = local_sgd(w, client, RATE, order=rows)[1]
        expected.append({
            "delta": problem.loss_and_gradient(w / 2, x[rows], y[rows])[1],
            "loss": sum(size * loss for size, loss, _ in steps) / len(rows),
            "metric_loss": problem.loss_and_gradient(w / 2, x, y)[0],
            "hits": np.mean(problem.forward(w / 2, x)[1].argmax(1) == y),
            "threes": np.sum(y == 3),
            "size": len(y),
        })  # fmt: skip
    state, metrics = train(process, SHUFFLED, 1)
    metrics["delta"] = vector(state) - w
    for name in expected[0]:
        assert_close(metrics[name], np.average([one[name] for one in expected], 0, [30, 20, 9]))


def test_a_client_that_returns_none_does_not_report(make_process):
    def update(client):
        delta = client.train().delta
        return None if client.id == "1" else fedtrain.ClientUpdate(delta)

    process = make_process(method(update, traced=False))
    w, others = vector(process.initialize()), CLIENTS[::2]
    state, metrics = train(process, CLIENTS, 1)
    assert_close(vector(state), w + by_examples([local_sgd(w, c, RATE)[0] for c in others], others))
    assert metrics["client_reasons"] == [None, "dropped", None]
    assert (metrics["num_dropped"], metrics["num_examples"]) == (1, 56)
    assert metrics["bytes_up"] == 2 * 4 * problem.NUM_PARAMETERS

    state, metrics = train(make_process(method(lambda client: None)), CLIENTS, 1)
    assert (vector(state) == w).all()
    assert metrics["num_dropped"] == 3


@pytest.mark.slow
def test_a_closure_is_compiled_again_when_what_it_holds_has_changed(make_process):
    held = {"factors": [np.ones((), np.float32)]}

    def update(client):
        held["factors"][0] *= 0.5
        rule = lambda gradients, *_: [held["factors"][0] * g for g in gradients]  # noqa: E731
        return fedtrain.ClientUpdate(client.train(gradient_rule=rule).delta)

    process = make_process(method(update, traced=False))
    w = vector(process.initialize())
    for factor in (0.5, 0.25):
        w = w + local_sgd(w, CLIENTS[1], RATE * factor)[0]
    assert_close(vector(train(process, CLIENTS[1:2], 2)[0]), w)


def test_which_functions_share_compiled_code():
    from fedtrain.core.identity import Function

    def closure(value):
        return Function(lambda: value, None)

    def partial(value):
        return Function(functools.partial(max, key=value), None)

    class Scaled:
        def __call__(self):
            return self.scale

    for make in (closure, partial):
        for same, other in [(0.5, 0.25), (1, 1.0), (np.float32(2), np.float32(3))]:
            assert make(same) == make(same + type(same)(0)) != make(other)
        assert make([np.ones(3)]) == make([np.ones(3)]) != make([np.zeros(3)])
        assert make({"a": (1, 2)}) == make({"a": (1, 2)}) != make({"b": (1, 2)})
    scaled = Scaled()
    scaled.scale = 1
    before = Function(scaled, None)
    assert Function(scaled, None) == before
    scaled.scale = 2
    assert Function(scaled, None) != before
    unfinished = Function(lambda: later, None)
    later = 1
    assert unfinished != closure(later)


@pytest.mark.parametrize("first", [lambda weights: weights, lambda weights: [*map(abs, weights)]])
def test_a_state_that_is_changed_in_place_reaches_nobody_else(make_process, first):
    class Summing(fedtrain.FedAvg):
        def initial_client_state(self, weights):
            return first(weights)

        def client_update(self, client, state, totals):
            delta = client.train().delta
            for total, change in zip(totals, delta, strict=True):
                total += change
            return fedtrain.ClientUpdate(delta, state=totals)

    process = make_process(Summing())
    start = process.initialize()
    w, before = vector(start), bits(start)
    state, _ = process.next(start, CLIENTS)
    assert bits(start) == before
    for client in CLIENTS:
        found = flat(state.algorithm_state["clients"][client.id])
        assert_close(found, flat(first([w])) + local_sgd(w, client, RATE)[0])
    before = bits(state)
    process.next(state, CLIENTS)
    assert bits(state) == before


def returning(**parts):
    return lambda client: fedtrain.ClientUpdate(**{"delta": client.weights, **parts})


def calling(**arguments):
    return lambda client: fedtrain.ClientUpdate(client.train(**arguments).delta)


def with_loss(loss):
    return calling(loss=lambda model, weights, x, y, extras: loss(model, weights, x, y))


MISTAKES = {
    "Return fedtrain.ClientUpdate": lambda client: client.weights,
    "shapes": lambda client: fedtrain.ClientUpdate([w.T for w in client.weights]),
    "gave a Training": lambda client: fedtrain.ClientUpdate(client.train()),
    "gave a dict": lambda client: fedtrain.ClientUpdate(dict(enumerate(client.weights))),
    "gave an array of shape": returning(delta=np.float32(1)),
    "one for each trainable": returning(delta=[[[1], [1, 2]]] * 4),
    "one number": returning(metrics={"each": np.ones(3)}),
    "list of NumPy arrays": returning(extras={"steps": 3}),
    "what client.train returned": returning(training=3),
    r"train\(weights=": calling(weights=[np.zeros(3)]),
    "Did you mean": lambda client: client.train(trainable=[client.weight_names[0][:-1]]),
    "list of names": calling(trainable=True),
    "epochs=0.5": calling(epochs=0.5),
    "learning_rate='0.1'": calling(learning_rate="0.1"),
    "a function as `loss`": calling(loss="mse"),
    r"\(model, weights, x, y, extras\)": calling(loss=lambda y, outputs: y),
    r"\(gradients, weights, server_weights, extras\)": calling(gradient_rule=lambda g: g),
    "extras.*a str": calling(gradient_rule=lambda g, *_: g, extras={"layer": "hidden"}),
    "A gradient_rule returns": calling(gradient_rule=lambda gradients, *_: gradients[1:]),
    "takes no mean": with_loss(lambda model, w, x, y: model.ops.mean(model.loss(w, x, y))),
    r"shape \(10,\)": with_loss(lambda model, w, x, y: model.ops.mean(model(w, x), 0)),
    r"shape \(1, 1\)": with_loss(lambda model, w, x, y: model.ops.sum(model(w, x), keepdims=True)),
    "weights first": with_loss(lambda model, w, x, y: model(x, w)),
    "the layer 'hiden'": with_loss(lambda model, w, x, y: model(w, x, layer="hiden")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_told_in_a_few_lines_with_the_methods_name(make_process, message, either_way):
    with pytest.raises(fedtrain.UsageError, match=message) as caught:
        train(make_process(method(MISTAKES[message])), CLIENTS, 1)
    assert "Mine" in str(caught.value)
    assert len(str(caught.value).splitlines()) < 7
