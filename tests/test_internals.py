"""The private names of Keras and TensorFlow that we use exist, and do what we take them to do.

Run this first after raising a ceiling in setup.py. Keras 2's are met by `make test-tff`.
"""

import re

import numpy as np
import pytest

from fedtrain.models import keras_internals as internals
from tests.support import REPO

X, Y = np.ones((2, 3), np.float32), np.ones((2, 1), np.float32)


@pytest.fixture
def model(keras):
    inner = keras.Sequential([keras.layers.Dropout(0.5, name="drop")], name="inner")
    head = keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l1", name="head")
    inputs = keras.Input((3,), name="x")
    model = keras.Model(inputs, head(inner(inputs) * 2), name="model")
    model.compile(loss=keras.losses.MeanSquaredError(), metrics=["mae"])
    return model


def test_private_modules_are_named_in_their_own_files_alone():
    """ruff does the same for private attributes."""
    private = re.compile(r"keras\.src|tensorflow\.(python|core|compiler)|__internal__|\"_keras_")
    sources = REPO.glob("fedtrain/**/*.py")
    users = {path.name for path in sources if private.search(path.read_text(encoding="utf-8"))}
    assert users == {"keras_internals.py", "internals.py"}


def test_a_models_structure(keras, model):
    assert {"model", "inner", "drop", "head"} <= {
        layer.name for layer in internals.all_layers(model)
    }
    kinds = [type(node.operation).__name__ for node in internals.graph_nodes(model)]
    assert kinds == ["InputLayer", "Sequential", "Multiply", "Dense"]
    assert len(internals.graph_nodes(model.get_layer("inner"))) == 2
    assert internals.num_calls(model.get_layer("head")) == 1
    keras.layers.Dense(1)
    internals.restart_automatic_names()
    assert keras.layers.Dense(1).name == "dense"


def test_a_models_loss_and_metrics(keras, model):
    assert internals.is_compiled(model)
    assert internals.compile_arguments(model)["metrics"] == ["mae"]
    outputs = internals.call(model, X, training=False)
    assert float(internals.compiled_loss(model, Y, outputs)) == 25
    assert float(internals.total_loss(model, X, Y, outputs, training=False)) == pytest.approx(25.03)
    internals.compiled_metrics(model).update_state(Y, outputs)
    (metric,) = internals.compiled_metrics(model).metrics
    assert float(metric.result()) == 5
    assert internals.wrapped_function(metric) is keras.losses.mean_absolute_error
    assert internals.wrapped_function(model.loss) is keras.losses.mean_squared_error


def test_masks_reach_a_loss(keras):
    outputs = keras.ops.convert_to_tensor([[1.0], [9.0]])
    assert internals.mask_of(outputs) is None
    internals.set_mask(outputs, keras.ops.convert_to_tensor([True, False]))
    assert list(np.asarray(internals.mask_of(outputs))) == [True, False]
    assert float(keras.losses.MeanAbsoluteError()(0 * Y, outputs)) == 1


def test_a_losss_reduction_can_be_taken_over(keras):
    loss = keras.losses.MeanAbsoluteError()
    with internals.losses_reduced_by(lambda original: lambda values, **_: values):
        assert np.asarray(loss(Y, np.float32([[2], [4]]))).tolist() == [1, 3]
    assert float(loss(Y, np.float32([[2], [4]]))) == 2


def test_each_outputs_loss_can_be_read(keras):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {"a": inputs * 2, "b": inputs * 4})
    model.compile(loss={"a": "mae", "b": "mse"}, loss_weights={"a": 1.0, "b": 0.5})
    arguments = model, {"a": X, "b": X}, model(X)
    assert internals.output_losses(model) == []
    internals.compiled_loss(*arguments)
    model.reset_metrics()
    with internals.output_losses_diverted(model) as values:
        assert float(internals.compiled_loss(*arguments)) == 5.5
    assert [*map(float, values)] == [1, 9]
    outputs = internals.output_losses(model)
    found = [(each.tracker.name, float(each.tracker.result()), each.weight) for each in outputs]
    assert found == [("a_loss", 0, 1), ("b_loss", 0, 0.5)]


def test_exclusions_from_weight_decay_can_be_read(keras):
    optimizer = keras.optimizers.AdamW()
    assert internals.weight_decay_exclusions(optimizer) == (None, False)
    optimizer.exclude_from_weight_decay([keras.Variable(1.0)], ["bias"])
    assert internals.weight_decay_exclusions(optimizer) == ("bias", True)


def test_draws_can_be_taken_over(keras):
    def unseeded(seed):
        with internals.unseeded_draws_from(keras.random.SeedGenerator(seed)):
            return float(keras.random.normal(()))

    assert unseeded(1) == unseeded(1) != unseeded(2)
    with internals.draws_made_by({"uniform": lambda original: lambda *args, **kwargs: "ours"}):
        assert keras.initializers.GlorotUniform()((2, 2)) == "ours"
    assert keras.initializers.GlorotUniform()((2, 2)).shape == (2, 2)


def test_activations_can_be_taken_over_and_their_outputs_marked(keras):
    def marking(original):
        def softmax(x, axis):
            outputs = original(x, axis=axis)
            internals.note_on(outputs, "_mark", axis)
            return outputs

        return softmax

    with internals.nn_ops_made_by({"softmax": marking}):
        assert internals.noted_on(keras.layers.Softmax()(X), "_mark") in (-1, 1)
    assert internals.noted_on(keras.layers.Softmax()(X), "_mark") is None


def test_an_optimizer_keeps_within_a_stateless_scope(keras):
    optimizer, weight = (
        internals.stateless_optimizer_class(keras.optimizers.SGD)(0.5),
        keras.Variable(1.0),
    )
    optimizer.build([weight])
    with keras.StatelessScope() as scope:
        optimizer.apply([keras.ops.convert_to_tensor(1.0)], [weight])
    assert (float(scope.get_current_value(weight)), float(weight.numpy())) == (0.5, 1)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    assert internals.rate_or_schedule(keras.optimizers.SGD(schedule)) is schedule


def test_tensorflows_own(tensorflow, keras):
    from fedtrain.backends.tensorflow import internals as tf_internals

    tf, seen = tensorflow, []

    @tf.function(jit_compile=True)
    def replace(matrix):
        seen.append(tf_internals.is_in_xla())
        return tf_internals.with_row(tf_internals.barrier(matrix), tf.constant(1), tf.zeros(3))

    matrix = tf_internals.borrow(X)
    function = tf.function(lambda matrix: replace(matrix)).get_concrete_function(matrix)
    result = tf_internals.call_unchecked(function, [matrix], function.captured_inputs)
    assert tf_internals.view(result).tolist() == [[1, 1, 1], [0, 0, 0]]
    assert seen[0] and not tf_internals.is_in_xla()
    with tf.GradientTape():
        assert tf_internals.is_taped()
    assert not tf_internals.is_taped()
    assert sum(map(tf_internals.is_xla_call, function.graph.as_graph_def().node)) == 1
    assert (
        not tf_internals.SavedModelProto().meta_graphs and not tf_internals.ObjectGraphProto().nodes
    )

    probabilities = internals.slice_with_logits(
        keras.activations.softmax(tf.constant([[0.0, 99.0]])), slice(1)
    )
    assert float(keras.losses.SparseCategoricalCrossentropy()(np.zeros(1), probabilities)) == 99
    assert len(tf.data.Dataset.range(3).batch(2)._inputs()) == 1  # For data/readers/in_memory.py.
