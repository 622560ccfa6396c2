"""An embedding whose gradient adds the rows of a repeated id in a fixed order.

A GPU's own scatter adds them in the order in which its threads happen to come.
"""

from typing import Any

import jax
import jax.numpy as jnp
import keras

_MOST_IDS_FOR_A_PRODUCT = 512  # Up to here, a product with one-hot rows is cheaper than a sort.


def embed(layer: Any, inputs: Any) -> Any:
    """Stands in for `call`."""
    table = keras.ops.convert_to_tensor(layer.embeddings)
    return _rows(table, jnp.asarray(inputs, jnp.int32)).astype(layer.compute_dtype)


@jax.custom_vjp
def _rows(table: Any, ids: Any) -> Any:
    return jnp.take(table, ids, axis=0)


def _gradient(operands: tuple[Any, Any], d_rows: Any) -> tuple[Any, None]:
    table, ids = operands
    size, ids, d_rows = len(table), ids.ravel(), d_rows.reshape(-1, table.shape[1])
    ids = jnp.where(ids < 0, ids + size, ids)
    if size <= _MOST_IDS_FOR_A_PRODUCT:
        one_hot = jax.nn.one_hot(ids, size, dtype=d_rows.dtype, axis=0)
        return jnp.matmul(one_hot, d_rows, precision="highest"), None
    order = jnp.argsort(ids, stable=True)
    ids = ids[order]
    _, sums = jax.lax.associative_scan(_add_within_an_id, (ids[:, None], d_rows[order]))
    # An id's last row now has its sum. The others go past the table's end, each to its own place.
    is_last = jnp.append(ids[1:] != ids[:-1], True) & (ids >= 0) & (ids < size)
    places = jnp.where(is_last, ids, size + jnp.arange(len(ids)))
    return jnp.zeros_like(table).at[places].set(sums, mode="drop", unique_indices=True), None


def _add_within_an_id(earlier: tuple[Any, Any], later: tuple[Any, Any]) -> tuple[Any, Any]:
    return later[0], later[1] + jnp.where(earlier[0] == later[0], earlier[1], 0)


_rows.defvjp(lambda table, ids: (jnp.take(table, ids, axis=0), (table, ids)), _gradient)
