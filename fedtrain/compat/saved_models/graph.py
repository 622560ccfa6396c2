"""Takes the values out of a SavedModel that serves as a checkpoint, without running its graph.

The 2019 code stored a flat list behind a function `build_obj_fn`, and TFF's
`FileProgramStateManager` stores a nest behind `__call__`. Each result of either function leads
back, through copies, to a constant or a variable. `tf.saved_model.load` would run whatever else a
stranger had put there.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from fedtrain.backends.tensorflow.internals import ObjectGraphProto, SavedModelProto
from fedtrain.core.errors import FedtrainError

_COPIES = ("Identity", "ReadVariableOp")


class UnreadableSavedModelError(FedtrainError, OSError):
    """A SavedModel that is damaged, or is not a checkpoint."""


class Stored(NamedTuple):
    values: list[np.ndarray | None]  # In the order of `tf.nest.flatten`.
    paths: list[tuple[str, ...]] | None  # The 2019 format has none.


def read_values(folder: Path, shown_as: str) -> Stored:
    try:
        model = SavedModelProto.FromString((folder / "saved_model.pb").read_bytes())
        return _Reader(folder, model.meta_graphs[0]).read()
    except (DecodeError, LookupError, TypeError, ValueError, tf.errors.OpError) as error:
        reason = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
        raise UnreadableSavedModelError(
            f"{shown_as} is a SavedModel that is damaged or is not a checkpoint ({reason}).\n"
            "Restore it from a copy, or move it away to go on from an earlier one."
        ) from error


class _Reader:
    def __init__(self, folder: Path, meta_graph: Any) -> None:
        self._variables_prefix = str(folder / "variables" / "variables")
        self._variables: Any = None
        self._objects = meta_graph.object_graph_def
        self._graph = meta_graph.graph_def

    def read(self) -> Stored:
        root = {child.local_name: child.node_id for child in self._objects.nodes[0].children}
        entry = "build_obj_fn" if "build_obj_fn" in root else "__call__"
        if entry not in root:
            raise ValueError("it has no function that returns a state")
        name = self._objects.nodes[root[entry]].function.concrete_functions[0]
        saved = self._objects.concrete_functions[name]
        function = {f.signature.name: f for f in self._graph.library.function}[name]
        if len(function.signature.input_arg) != len(saved.bound_inputs):
            raise ValueError("its function takes inputs, as a model's does")
        results = iter(self._results(function, saved.bound_inputs))
        leaves = list(_leaves(saved.output_signature, ()))
        values = [next(results) if is_tensor else None for _, is_tensor in leaves]
        return Stored(values, None if entry == "build_obj_fn" else [path for path, _ in leaves])

    def _results(self, function: Any, bound_inputs: Any) -> list[np.ndarray]:
        names = [argument.name for argument in function.signature.input_arg]
        captured = dict(zip(names, bound_inputs, strict=True))
        nodes = {node.name: node for node in function.node_def}
        results = []
        for output in function.signature.output_arg:
            name = function.ret[output.name].split(":")[0]
            for _ in nodes:
                if name in captured or nodes[name].op not in _COPIES:
                    break
                name = nodes[name].input[0].split(":")[0]
            results.append(
                self._captured(captured[name]) if name in captured else _constant(nodes[name])
            )
        return results

    def _captured(self, node_id: int) -> np.ndarray:
        saved = self._objects.nodes[node_id]
        if saved.HasField("constant"):
            return _constant({n.name: n for n in self._graph.node}[saved.constant.operation])
        if self._variables is None:
            self._variables = tf.train.load_checkpoint(self._variables_prefix)
            self._trackables = ObjectGraphProto.FromString(
                self._variables.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
            )
        value = self._variables.get_tensor(
            self._trackables.nodes[node_id].attributes[0].checkpoint_key
        )
        return np.asarray(value, dtype=object if isinstance(value, bytes) else None)


def _constant(node: Any) -> np.ndarray:
    if node.op != "Const":
        raise ValueError(f"it computes a result with {node.op}")
    return tf.make_ndarray(node.attr["value"].tensor)


def _leaves(structure: Any, path: tuple[str, ...]) -> Any:
    """Yields each leaf's path, and whether the function returns a tensor for it."""
    kind = structure.WhichOneof("kind")
    if kind in ("list_value", "tuple_value"):
        children = list(enumerate(getattr(structure, kind).values))
    elif kind == "dict_value":
        children = sorted(structure.dict_value.fields.items(), key=lambda item: item[0])
    elif kind == "named_tuple_value":
        children = [(pair.key, pair.value) for pair in structure.named_tuple_value.values]
    elif kind in ("tensor_spec_value", "none_value"):
        yield path, kind == "tensor_spec_value"
        return
    else:
        raise ValueError(f"it holds a {kind}")
    for key, child in children:
        yield from _leaves(child, (*path, str(key)))
