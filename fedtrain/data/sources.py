"""Finding out what a name, path or object is, and handing it to its reader."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.data import archives, layout, named
from fedtrain.data.encoders.text import Tokens
from fedtrain.data.failures import unreadable
from fedtrain.data.layout import DataFile
from fedtrain.data.names import listing, names_in, suggestion
from fedtrain.data.planning import USUAL_CLIENTS, USUAL_LABELS
from fedtrain.data.preprocessing import Preprocessing
from fedtrain.data.readers import (
    delimited,
    excel,
    hdf5,
    idx,
    in_memory,
    json_files,
    npz,
    parquet,
    sqlite,
)
from fedtrain.data.readers.files import check_compression_suffix
from fedtrain.data.readers.tables import TableHints
from fedtrain.data.records import Records, concatenate, owned_by
from fedtrain.data.settings import DataSettings
from fedtrain.data.stores import Part, Source

_log = logging.getLogger(__name__)

_WHOLE_SET_READERS = {"sqlite": sqlite.read, "npz": npz.read}


def open_source(
    data: Any,
    settings: DataSettings,
    saved: Preprocessing | None = None,
    siblings: Sequence[str] = (),
    flag: str = "--data",
    wants_prose: bool = False,
) -> Source:
    """Reads a named set, a path or a Python object.

    `saved` is a checkpoint's preprocessing, whose columns help to find a table's header. For each
    role in `siblings` that `data` lacks, such as `test`, a file named for it is looked for beside
    `data`. `flag` is what messages call the data. With `wants_prose`, a .txt file is running text
    even if it looks delimited.
    """
    hints = _hints(settings, saved, wants_prose)
    try:
        if not isinstance(data, str | os.PathLike):
            source = Source(in_memory.read(data, hints))
        elif isinstance(data, str) and data in named.NAMES:
            source = named.read(data, settings)
        else:
            path = _existing(data, flag)
            source = _read_path(path, settings, hints)
            for role in siblings:
                if getattr(source, role) is None and (other := layout.sibling(path, role)):
                    _log.info("Found %s data by its name: %s", role, other)
                    part: Any = _read_path(other, settings, hints).train
                    source = dataclasses.replace(source, **{role: part})
    except FedtrainError:
        raise
    except OSError as error:
        raise unreadable(data, error) from error
    for part in (source.train, source.validation, source.test):
        if part is not None and not len(part if isinstance(part, Records) else part.clients):
            raise UsageError(f"{part.name} has no examples. Check that it is the right file.")
    return source


def read_table(path: str, flag: str, hints: TableHints) -> Records:
    """Reads a table that is not the examples, such as the clients' profiles."""
    if "://" in path or not (file := Path(path).expanduser()).is_file():
        raise UsageError(f"{flag}: there is no file {path!r} on this machine.")
    kind, _ = layout.survey(file)
    if kind not in ("delimited", "text", "unknown", "excel", "json", "parquet"):
        raise UsageError(f"{flag} takes a CSV, JSON or Parquet table, which {path} is not.")
    table = _read_file("delimited" if kind == "text" else kind, file, hints)
    if not isinstance(table, Records) or not len(table):
        raise UsageError(f"{flag}: {path} has no rows. Check that it is the right file.")
    return table


def _hints(settings: DataSettings, saved: Preprocessing | None, wants_prose: bool) -> TableHints:
    names = [settings.label_column, settings.client_column, settings.text_column]
    names += [*names_in(settings.label_column), settings.weight_column, *settings.embedding_columns]
    names += [*settings.drop_columns, *settings.categorical_columns, *USUAL_LABELS, *USUAL_CLIENTS]
    names += saved.inputs.columns if saved else []
    optional = [*saved.labels.columns, settings.weight_column] if saved and saved.labels else []
    return TableHints(
        tuple(filter(None, names)),
        settings.decimal_mark,
        settings.encoding,
        is_headerless=bool(settings.column_names) or not settings.header,
        column_names=settings.column_names,
        optional=tuple(filter(None, optional)),
        dropped=settings.drop_columns,
        sheet=settings.sheet,
        wants_prose=wants_prose or bool(saved and isinstance(saved.inputs, Tokens)),
    )


def _existing(data: str | os.PathLike[str], flag: str) -> Path:
    if "://" in str(data):
        raise UsageError(
            f"{flag} must be on this machine, and {data} is a URL. Copy it here first."
        )
    path = Path(data).expanduser()
    if path.exists():
        return path
    beside = sorted(os.listdir(path.parent)) if path.parent.is_dir() else []
    hint = suggestion(path.name, [*beside, *named.NAMES], otherwise="")
    raise UsageError(
        f"{flag}: there is no file or folder {str(path)!r}. "
        + (hint or f"Give a path, or one of {listing(named.NAMES)}.")
    )


def _read_path(path: Path, settings: DataSettings, hints: TableHints) -> Source:
    name = str(path)
    if archives.needs_unpacking(path):
        path = archives.unpacked(path, named.cache_dir(settings))
    kind, files_by_role = layout.survey(path)
    if (
        kind not in ("delimited", "text", "unknown", "excel")
        and settings.column_names
        and not hints.optional
    ):
        _log.warning("%s names its own columns, so --column_names does not apply to it.", name)
    if kind == "idx":
        return idx.read(path)
    every_file = [file for files in files_by_role.values() for file in files]
    if kind in layout.SEEKABLE_KINDS:  # Their libraries would call a misnamed file damaged.
        for file in every_file:
            check_compression_suffix(file.path)
    if kind in _WHOLE_SET_READERS and len(every_file) == 1:
        source = _WHOLE_SET_READERS[kind](every_file[0].path)
    else:
        parts = {
            role: _read_files(kind, files, name, hints) for role, files in files_by_role.items()
        }
        source = Source(parts["train"], parts.get("test"), parts.get("validation"))
    if kind in ("sqlite", "hdf5"):
        return named.with_vocabularies(source, every_file[0].path.parent, settings.encoding)
    return source


def _read_files(kind: str, files: list[DataFile], name: str, hints: TableHints) -> Part:
    if kind == "images":
        return layout.image_records(files, name)
    if kind in ("hdf5", "sqlite") and len(files) > 1:
        raise UsageError(
            f"{name} holds several data sets: {listing(file.path.name for file in files)}. "
            "Give the path of one."
        )
    parts = [_read_file(kind, file.path, hints) for file in files]
    if len(parts) == 1:
        return parts[0]
    by_client = []
    for file, part in zip(files, parts, strict=True):
        if isinstance(part, Records):
            by_client.append(owned_by(part, file.client) if part.clients is None else part)
            if not len(part):
                _log.warning("%s has no examples, so it makes no client.", file.path)
    return concatenate(by_client, name)


def _read_file(kind: str, path: Path, hints: TableHints) -> Part:
    if kind == "hdf5":
        return hdf5.read(path)
    if kind == "text":
        return delimited.read_txt(path, hints)
    if kind == "unknown":
        return delimited.read_unknown(path, hints)
    if kind in _WHOLE_SET_READERS:
        source = _WHOLE_SET_READERS[kind](path)
        return source.train
    table_readers = {"delimited": delimited, "excel": excel, "json": json_files, "parquet": parquet}
    return table_readers[kind].read(path, hints)
