"""TensorBoard's view of a run: every numeric column as a scalar, and the settings.

The folder holds one event file, which is a function of the checkpoint. After a rollback another
takes its place, so no reader ever finds a round twice.
"""

import re
import struct
import time
from typing import Any

from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.history import Row
from fedtrain.core.csv_text import csv_bytes
from fedtrain.loop.growing_file import GrowingFile
from fedtrain.loop.views import View
from fedtrain.storage.ownership import OwnFiles

_FOLDER = "tensorboard"
_OUR_FILE = re.compile(r"events\.out\.tfevents\.(\d+)\.fedtrain\.(\d+)")


class TensorBoard(View):
    def __init__(self) -> None:
        self._file: GrowingFile | None = None
        self._began_at = int(time.time())

    def names(self, saved: Checkpoint) -> dict[str, bool]:
        return {f"{_FOLDER}/{_file_name(self._began_at, 0)}": True}

    def start(self, files: OwnFiles | None, checkpoint: Checkpoint) -> None:
        if files is None:
            return
        folder = files.folder
        names = sorted(name for name, entry in folder.list(_FOLDER).items() if entry.kind == "file")
        found = [match for match in map(_OUR_FILE.fullmatch, names) if match]
        self._began_at, serial = map(int, found[-1].groups()) if found else (self._began_at, 0)
        content = _head(self._began_at, checkpoint.settings) + b"".join(
            _scalars(self._began_at, row) for row in checkpoint.history
        )
        if found and folder.read(f"{_FOLDER}/{found[-1].string}") != content:
            serial += 1  # A TensorBoard that is watching moves on only to a later name.
        name = _file_name(self._began_at, serial)
        self._file = GrowingFile(files, f"{_FOLDER}/{name}", content)
        for earlier in found:
            if earlier.string != name:
                files.remove(f"{_FOLDER}/{earlier.string}")

    def add_row(self, row: Row, checkpoint: Checkpoint) -> None:
        if self._file:
            self._file.append(_scalars(self._began_at, row))

    def close(self) -> None:
        if self._file:
            self._file.close()


def _file_name(began_at: int, serial: int) -> str:
    return f"events.out.tfevents.{began_at}.fedtrain.{serial:06d}"


def _head(began_at: int, config: dict[str, Any]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

    plugin_data = HParamsPluginData()
    settings = plugin_data.session_start_info.hparams
    for name, value in config.items():
        if isinstance(value, bool):
            settings[name].bool_value = value
        elif isinstance(value, int | float):
            settings[name].number_value = value
        elif value:
            text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            settings[name].string_value = text.encode(errors="replace").decode()
    # With no experiment record, TensorBoard works the columns out from all the runs it is shown.
    hparams = Event(wall_time=began_at)
    metadata = hparams.summary.value.add(tag="_hparams_/session_start_info").metadata
    metadata.plugin_data.plugin_name = "hparams"
    metadata.plugin_data.content = plugin_data.SerializeToString(deterministic=True)
    return (
        _record(Event(wall_time=began_at, file_version="brain.Event:2"))
        # Tells a TensorBoard that is watching to forget what it read from an earlier file.
        + _record(Event(wall_time=began_at, session_log=SessionLog(status=SessionLog.START)))
        + _record(hparams)
    )


def _scalars(began_at: int, row: Row) -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    event = Event(wall_time=began_at + row.get("train/elapsed_secs", 0), step=row["round"])
    for name in sorted(row.keys() - {"round"}):
        if isinstance(row[name], int | float):
            event.summary.value.add(tag=csv_bytes(name).decode(), simple_value=row[name])
    return _record(event)


def _record(event: Any) -> bytes:
    """Frames an event as a TFRecord."""
    from tensorboardX.record_writer import masked_crc32c

    data = event.SerializeToString()
    parts = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
