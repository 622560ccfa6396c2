"""What the readers of TensorFlow Federated's data share: the shapes of its images."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtrain.data.records import Records, array_records

# SQLite stores images flat, and no format gives EMNIST's a channel axis. These restore the shapes.
_SHAPES = {("pixels", 784): (28, 28, 1), ("image", 3072): (32, 32, 3)}


def client_records(file_name: str, client_id: str, features: Mapping[str, Any]) -> Records:
    records = array_records(f"{file_name}, client {client_id!r}", features)
    for name, values in records.columns.items():
        shape = _SHAPES.get((name, int(np.prod(values.shape[1:]))))
        if shape and (values.ndim == 2 or values.shape[1:] == shape[:2]):
            records.columns[name] = values.reshape(len(values), *shape)
    return records
