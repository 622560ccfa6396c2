"""Every private name of TensorFlow that fedtrain uses, but for one in data/readers/tf_data.py.

setup.py caps TensorFlow's version for their sake, and tests/test_internals.py calls each of them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.core.protobuf import saved_model_pb2, trackable_object_graph_pb2
from tensorflow.python.eager import record
from tensorflow.python.ops import control_flow_util

SavedModelProto = saved_model_pb2.SavedModel
ObjectGraphProto = trackable_object_graph_pb2.TrackableObjectGraph


def call_unchecked(function: Any, arguments: Sequence[Any], captures: Sequence[Any]) -> Any:
    """Calls a concrete function on tensors that fit it. A plain call checks for a millisecond."""
    return function._call_flat(arguments, captures)


def borrow(array: np.ndarray) -> tf.Tensor:
    """Makes a tensor of an array that will not change. `convert_to_tensor` would copy it twice."""
    return tf.__internal__.EagerTensor(array, "")


def view(tensor: tf.Tensor) -> np.ndarray:
    """Returns a tensor's values, read-only. `.numpy()` would copy them."""
    return np.asarray(tensor._numpy())


def is_in_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def is_taped() -> bool:
    """Tells whether a `GradientTape` is recording."""
    return record.could_possibly_record()


def is_xla_call(node: Any) -> bool:
    return "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b


def with_row(tensor: tf.Tensor, index: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    """Replaces `tensor[index]`, which XLA does in place."""
    return xla.dynamic_update_slice(tensor, row[None], [index] + [0] * row.shape.rank)


@tf.custom_gradient
def barrier(tensor: tf.Tensor) -> Any:
    """Makes XLA compute a tensor as it is written, and not fold it into what uses it."""
    return xla.optimization_barrier(tensor)[0], tf.identity
