"""How fast each client's device is, and when it is on: from a table, or drawn from the seed."""

import dataclasses
import functools
import hashlib
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.data import sources
from fedtrain.data.encoders import cells
from fedtrain.data.names import column_key, fold, listing, suggestion
from fedtrain.data.numerals import read_cell
from fedtrain.data.readers.tables import TableHints
from fedtrain.data.records import Records, as_text, objects

LOGNORMAL = "lognormal"
DAY_SECS = 86_400

_FLAG = "--client_profiles"
_HOURS = ("available_from", "available_until")
_COLUMNS = ("client", "secs_per_example", "bytes_per_sec", *_HOURS)
_MEDIAN_SECS_PER_EXAMPLE, _MEDIAN_BYTES_PER_SEC = 0.05, 1e6
_TIME_OF_DAY = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d))?(?: ?([ap])m)?")

_log = logging.getLogger(__name__)


class Profile(NamedTuple):
    secs_per_example: float
    bytes_per_sec: float = math.inf
    opens: int = 0  # The second of the day at which the client becomes available.
    open_secs: int = DAY_SECS  # For how long it then is, perhaps past midnight.


@dataclasses.dataclass(frozen=True)
class Profiles:
    """Without a table, each client's two speeds are lognormal, with a deviation of 1."""

    seed: int
    name: str = LOGNORMAL
    table: Mapping[str, Profile] | None = None  # By the folded id.

    def of(self, client_id: str) -> Profile:
        if self.table is None:
            slowness, speed = derive_rng(self.seed, 0, client_id, "profile").lognormal(size=2)
            return Profile(_MEDIAN_SECS_PER_EXAMPLE * slowness, _MEDIAN_BYTES_PER_SEC * speed)
        return self.table[fold(str(client_id))]

    @functools.cached_property
    def has_hours(self) -> bool:
        return any(profile.open_secs < DAY_SECS for profile in (self.table or {}).values())

    @functools.cached_property
    def has_bandwidth(self) -> bool:
        return self.table is None or any(p.bytes_per_sec < math.inf for p in self.table.values())

    @property
    def fingerprint(self) -> str:
        rows = sorted((self.table or {}).items())
        return hashlib.blake2b(repr(rows).encode(), digest_size=8).hexdigest()

    def check(self, client_ids: Iterable[str]) -> None:
        """Refuses a table that lacks one of these clients, or in which none is ever available."""
        if self.table is None:
            return
        ids = list(map(str, client_ids))
        if missing := [client_id for client_id in ids if fold(client_id) not in self.table]:
            raise UsageError(
                f"{self.name} has no row for {len(missing):,} of the {len(ids):,} clients: "
                f"{listing(missing)}. Add them. Its own clients are {listing(self.table)}."
            )
        if not any(self.of(client_id).open_secs for client_id in ids):
            raise UsageError(
                f"{self.name}: nobody is ever available, since each client's available_from "
                "equals its available_until. For all day, write 0 and 24, or leave both blank."
            )


def load_profiles(
    given: str, seed: int, decimal_mark: str | None = None, encoding: str | None = None
) -> Profiles:
    if given == LOGNORMAL:
        return Profiles(seed)
    if "." not in given and not os.path.exists(os.path.expanduser(given)):
        raise UsageError(f"{_FLAG}={given} is unknown. Give {LOGNORMAL}, or the path of a table.")
    records = sources.read_table(given, _FLAG, TableHints(_COLUMNS, decimal_mark, encoding))
    column = records.find("client", "client_id") or records.require("client", _FLAG)
    _check_other_columns(records, column)
    named: Any = cells.with_client_ids(records, column).clients
    ids = objects(map(fold, named))
    is_repeat = np.ones(len(ids), bool)
    is_repeat[np.unique(ids, return_index=True)[1]] = False
    records.refuse(column, is_repeat, "has a row already", "Keep one row for each client.")

    column = records.require("secs_per_example", _FLAG)
    secs = _numbers(records, column)
    records.refuse(column, ~(secs >= 0), "is not a time", "Give 0 seconds or more.")
    speeds = np.full(len(ids), math.inf)
    if bandwidth := records.find("bytes_per_sec"):
        speeds = _numbers(records, bandwidth, may_be_infinite=True)
        speeds[np.isnan(speeds)] = math.inf
        fix = "Give more than 0, or leave it blank for no limit."
        records.refuse(bandwidth, speeds <= 0, "is not a speed", fix)
    opens, open_secs = _hours(records)
    if open_secs.any() and not open_secs.all():  # 8 to 8 may have been meant as all day.
        _log.warning(
            "%s: %s will never take part, since available_from equals available_until. For all "
            "day, write 0 and 24.",
            *(records.name, listing(named[open_secs == 0])),
        )
    rows = zip(*(values.tolist() for values in (secs, speeds, opens, open_secs)), strict=True)
    return Profiles(seed, records.name, dict(zip(ids, map(Profile._make, rows), strict=True)))


def _check_other_columns(records: Records, client_column: str) -> None:
    """A column that was meant as one of ours would be passed over, and the clock would be wrong."""
    absent = [name for name in _COLUMNS[2:] if not records.find(name)]
    known = {*map(column_key, (*_COLUMNS, client_column))}
    others = [column for column in records.columns if column_key(column) not in known]
    for column in others:
        if hint := suggestion(column, absent, otherwise=""):
            raise UsageError(f"{records.name}: the column {column!r} is unknown. {hint}")
    if others and absent and records.find("secs_per_example"):
        _log.warning(
            "%s: the clock does not use %s, and finds no %s.",
            *(records.name, listing(others), listing(absent)),
        )


def _numbers(records: Records, column: str, may_be_infinite: bool = False) -> np.ndarray:
    """Blank cells are NaN, and so is infinity where it may stand."""
    values, unread = cells.numbers_in(records, column)
    for row in unread:
        text = as_text(records.columns[column][row])
        if may_be_infinite and fold(text) in ("inf", "infinity"):
            continue
        if not np.isnan(read_cell(text)).all():  # A number, if --decimal_mark says which.
            cells.refuse_number(records, column, np.array([row]))
        is_wrong = np.arange(len(values)) == row
        records.refuse(column, is_wrong, "is not a number", "Give a plain one, without a unit.")
    return values


def _hours(records: Records) -> tuple[np.ndarray, np.ndarray]:
    """Returns the last two fields of each `Profile`."""
    columns = [column for name in _HOURS if (column := records.find(name))]
    if not columns:
        return np.zeros(len(records), int), np.full(len(records), DAY_SECS)
    if len(columns) == 1:
        raise UsageError(
            f"{records.name} has only one of the columns {' and '.join(_HOURS)}. Give both, or "
            "neither."
        )
    start, end = (_seconds_of_the_day(records, column) for column in columns)
    for column, own, other in zip(columns, (start, end), (end, start), strict=True):
        fix = "Give both hours, or neither."
        records.refuse(column, np.isnan(own) & ~np.isnan(other), "is not an hour", fix)
    start, end = np.nan_to_num(start).astype(int), np.nan_to_num(end, nan=DAY_SECS).astype(int)
    return start % DAY_SECS, np.where(end >= start, end - start, end - start + DAY_SECS)


def _seconds_of_the_day(records: Records, column: str) -> np.ndarray:
    hours, unread = cells.numbers_in(records, column)
    is_wrong = np.zeros(len(hours), bool)
    for row in unread:
        hours[row] = _hour_of(as_text(records.columns[column][row]))
        is_wrong[row] = math.isnan(hours[row])
    is_wrong |= (hours < 0) | (hours > 24)
    records.refuse(column, is_wrong, "is not an hour", "Give 0 to 24, as in 8, 17.5 or 17:30.")
    return np.rint(hours * 3600)


def _hour_of(text: str) -> float:
    """Reads 17:30, and a spreadsheet's 5:30:00 PM. Anything else is NaN."""
    if not (time := _TIME_OF_DAY.fullmatch(fold(text))):
        return math.nan
    hour, minute, second = (int(part or 0) for part in time.groups()[:3])
    if half := time[4]:
        if not 1 <= hour <= 12:
            return math.nan
        hour = hour % 12 + 12 * (half == "p")
    return hour + minute / 60 + second / 3600
