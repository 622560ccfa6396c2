"""A table's column of ids as whole numbers from 0, for an Embedding layer."""

import dataclasses
import logging

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.data.encoders import cells
from fedtrain.data.names import listing
from fedtrain.data.records import Records

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class IdColumn:
    """The training rows' ids, in their natural order. A blank, if they have one, is the last.

    An Embedding needs no spare row: an unseen id shares that of the rarest id, which training has
    moved least.
    """

    name: str
    missing: list[str]
    ids: list[str]
    unseen: int

    @classmethod
    def fit(cls, train: Records, name: str, missing: list[str]) -> "IdColumn":
        found = cells.categories_in(train, train.require(name, "--embedding_columns"), missing)
        if not found.keys:
            raise UsageError(
                f"{train.name}: the column {name!r} is blank in every training row. "
                "Move it from --embedding_columns to --drop_columns."
            )
        ids = found.keys + [""] * bool((found.codes < 0).any())
        rarest = np.bincount(found.codes % len(ids)).argmin() if ids[-1] else len(ids) - 1
        return cls(name, missing, ids, int(rarest))

    def encode(self, records: Records) -> np.ndarray:
        column = records.require(self.name, "the model")
        found = cells.categories_in(records, column, self.missing)
        known = {key: number for number, key in enumerate(self.ids)}
        numbers = np.array([known.get(key, -1) for key in (*found.keys, "")], np.int32)[found.codes]
        if len(rows := np.flatnonzero(numbers < 0)):
            _log.warning(
                "%s: no training row has %s. For %d such row(s) the model gets %s instead.",
                records.where(rows[0], column),
                listing(np.array([*found.names, ""], object)[np.unique(found.codes[rows])]),
                len(rows),
                f"the rarest id, {self.ids[self.unseen]!r}," if self.ids[-1] else "a blank",
            )
            numbers[rows] = self.unseen
        return numbers[:, None]
