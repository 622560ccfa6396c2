"""Pours a SavedModel's values into a template, which supplies the structure and the classes."""

import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedtrain.checkpoint.errors import IncompatibleCheckpointError
from fedtrain.core import nest
from fedtrain.core.errors import UsageError
from fedtrain.core.messages import as_list
from fedtrain.storage.folder import Location, open_folder
from fedtrain.storage.staging import scratch_folder

if TYPE_CHECKING:
    from fedtrain.compat.saved_models.graph import Stored

_GRAPH = "saved_model.pb"


def is_saved_model(location: Location) -> bool:
    return _GRAPH in open_folder(location).list()


def read_nest(location: Location, template: Any) -> Any:
    """Returns what was saved, as the template's classes and kinds of leaf."""
    stored = read_stored(location)
    return fill(template, stored.values, str(location), stored.paths)


def read_stored(location: Location) -> "Stored":
    if importlib.util.find_spec("tensorflow") is None:
        raise UsageError(
            f"{location} is a SavedModel, which only TensorFlow can read, and that is not "
            "installed. In the fedtrain folder, run: pip install ."
        )
    from fedtrain.compat.saved_models.graph import read_values

    folder = open_folder(location)
    if folder.is_local:
        return read_values(Path(str(folder)), str(folder))
    with scratch_folder() as scratch:
        (scratch / "variables").mkdir()
        files = [f"variables/{n}" for n, e in folder.list("variables").items() if e.kind == "file"]
        for name in (_GRAPH, *files):
            (scratch / name).write_bytes(folder.read(name))
        return read_values(scratch, str(folder))


def fill(
    template: Any,
    values: Sequence[Any],
    source: str,
    paths: Sequence[tuple[str, ...]] | None = None,
) -> Any:
    """Returns the template with `values`, which are in `tf.nest`'s order, if they fit it."""
    wanted = dict(leaves(template))
    if paths is None and len(values) != len(wanted):
        raise does_not_fit(source, [f"{len(values)} values in the checkpoint, {len(wanted)} here"])
    found = dict(zip(wanted if paths is None else paths, values, strict=True))
    expected = {path: b"" if _is_serializable(leaf) else leaf for path, leaf in wanted.items()}
    if differences := nest.layout_differences(_layout(found), _layout(expected)):
        raise does_not_fit(source, differences)
    return _filled(template, found, ())


def does_not_fit(source: str, differences: Sequence[str]) -> IncompatibleCheckpointError:
    return IncompatibleCheckpointError(
        f"{source} holds the state of another model or optimizer:{as_list(differences)}\n"
        "Nothing was changed. Build the model and the optimizer that saved it."
    )


def leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields paths and leaves in `tf.nest`'s order, which sorts the keys of every mapping."""
    items = None if _is_serializable(value) else nest.children(value)
    if items is None:
        yield path, value
        return
    for key in sorted(items) if isinstance(value, Mapping) else items:
        yield from leaves(items[key], (*path, str(key)))


def _layout(by_path: Mapping[tuple[str, ...], Any]) -> dict[str, str]:
    return nest.layout({"/".join(path): leaf for path, leaf in by_path.items()})


def _filled(template: Any, found: Mapping[tuple[str, ...], Any], path: tuple[str, ...]) -> Any:
    if _is_serializable(template):
        return type(template).from_bytes(found[path].item())
    if (items := nest.children(template)) is None:
        return nest.restore(found[path], template)
    filled = {key: _filled(item, found, (*path, str(key))) for key, item in items.items()}
    return nest.rebuild(template, filled)


def _is_serializable(value: Any) -> bool:
    """Whether this is one of TFF's `Serializable`s, which it saves as bytes."""
    return any(kind.__name__ == "Serializable" for kind in type(value).__mro__)
