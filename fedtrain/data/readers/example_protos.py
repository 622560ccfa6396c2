"""Decoding `tf.train.Example` with protobuf alone, since TensorFlow takes seconds to import."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.failures import damaged

_DTYPES = {"bytes_list": object, "float_list": np.float32, "int64_list": np.int64}


def decode_examples(blobs: Iterable[bytes], place: str) -> dict[str, np.ndarray]:
    """Returns an array for each feature, by name, with examples along the first axis."""
    from google.protobuf.message import DecodeError

    parse = _example_class().FromString
    found: dict[str, list[np.ndarray]] = {}
    for index, blob in enumerate(blobs):
        try:
            entries = parse(blob).features.feature
        except (DecodeError, TypeError) as error:
            raise damaged(place, f"example {index + 1} is not a tf.train.Example") from error
        for entry in entries:
            kind = entry.value.WhichOneof("kind") or "bytes_list"
            values = getattr(entry.value, kind).value
            found.setdefault(entry.key, []).append(np.array(values, _DTYPES[kind]))
        if any(len(arrays) != index + 1 for arrays in found.values()):
            raise UsageError(
                f"{place}: example {index + 1} has other features than the first. "
                "Give all examples the same ones."
            )
    features = {}
    for name, arrays in sorted(found.items()):
        if len({(array.shape, array.dtype) for array in arrays}) > 1:
            raise UsageError(f"{place}: {name!r} differs in length or type. Pad it to one length.")
        stacked = np.stack(arrays)
        features[name] = stacked[:, 0] if stacked.shape[1] == 1 else stacked
    return features


@functools.cache
def _example_class() -> Any:
    """Builds a message class that parses the same bytes as `tf.train.Example`."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    lists = zip(_DTYPES, (field.TYPE_BYTES, field.TYPE_FLOAT, field.TYPE_INT64), strict=True)
    for number, (name, kind) in enumerate(lists, 1):
        values = file.message_type.add(name=name.title())
        values.field.add(name="value", number=1, label=many, type=kind)
        feature.field.add(
            name=name, number=number, label=one, type_name=f".{values.name}", oneof_index=0
        )
    entry = file.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, label=one, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, label=one, type_name=".Feature")
    features = file.message_type.add(name="Features")
    features.field.add(name="feature", number=1, label=many, type_name=".Entry")
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, label=one, type_name=".Features")
    # A pool of our own cannot clash with TensorFlow's definitions.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
