"""How many clients or examples a GPU takes at once. Only the model and the settings have a say."""

import math
from typing import Any

import keras

from fedtrain.models import keras_internals
from fedtrain.models.weight_layers import count_parameters

# Cohorts are mostly round numbers, which these divide without leaving places idle.
_DEFAULT_WIDTHS = (1, 2, 5, 10, 20, 50, 200)
_BLOCK_BYTES = 4 << 30  # Enough to keep a large card busy, and little enough for a small one.
_EVALUATION_BYTES = 1 << 30
_COPIES = 3  # Of a client's weights and activations, with their gradients and temporaries.
_UNKNOWN_SIZE = 128  # Of a batch or an axis.
_ROUND_NUMBERS = (1, 5, 25)  # Times a power of two.


def default_width(model: Any, batch_size: int) -> int:
    """Returns the clients of a block, where --clients_per_block is left out."""
    weights = count_parameters(model.trainable_weights)
    activations = _activations(model) * (_UNKNOWN_SIZE if batch_size == -1 else batch_size)
    most = _BLOCK_BYTES / (4 * _COPIES * max(weights + activations, 1))
    return max(width for width in _DEFAULT_WIDTHS if width <= max(most, 1))


def places_for(num_clients: int, width: int) -> int:
    """Rounds a short block up, so that few widths are compiled."""
    rounded = (base << (-(-num_clients // base) - 1).bit_length() for base in _ROUND_NUMBERS)
    return min(*rounded, width)


def evaluation_batch_size(model: Any, on_a_cpu: int) -> int:
    fits = _EVALUATION_BYTES // (4 * _activations(model) * on_a_cpu)
    return on_a_cpu << min(max(fits, 1).bit_length() - 1, 4)


def _activations(model: Any) -> int:
    """Estimates the values that the layers put out for one example."""
    nodes = keras_internals.graph_nodes(model)
    if not nodes:  # A subclassed model does not tell, so it is taken to be large.
        return max(count_parameters(model.weights) // 8, 2**14)
    total = 0
    for node in nodes:
        if isinstance(node.operation, keras.Model):
            total += _activations(node.operation)
        else:
            shapes = [tensor.shape[1:] for tensor in keras.tree.flatten(node.outputs)]
            total += sum(math.prod(size or _UNKNOWN_SIZE for size in shape) for shape in shapes)
    return total
