"""Saves and loads nests, and compares them to the last bit."""

import collections
import dataclasses
import struct

import attrs
import numpy as np
import pandas as pd

from fedtrain.checkpoint import format
from fedtrain.checkpoint.contents import Checkpoint
from fedtrain.checkpoint.snapshot import Snapshot
from fedtrain.storage.folder import split_location

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    content: object


@attrs.frozen
class Wrapper:
    _hidden: object = attrs.field(converter=lambda value: [value])  # Must not run a second time.


def save(path, state):
    Snapshot.take(Checkpoint(state)).write(*split_location(path))
    return path


def load(path):
    return format.read(*split_location(path)).state


def assert_identical(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, np.ndarray | np.generic):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind in "OT":
            assert_identical(found.tolist(), wanted.tolist())
        elif wanted.dtype.names:
            for name in wanted.dtype.names:
                assert_identical(found[name], wanted[name])
        else:
            assert found.tobytes() == wanted.tobytes()
    elif isinstance(wanted, pd.DataFrame):
        pd.testing.assert_frame_equal(found, wanted, check_exact=True)
    elif isinstance(wanted, pd.Series):
        pd.testing.assert_series_equal(found, wanted, check_exact=True)
    elif isinstance(wanted, dict):
        assert_identical(list(found.items()), list(wanted.items()))
    elif isinstance(wanted, list | tuple | collections.deque):
        for one, other in zip(found, wanted, strict=True):
            assert_identical(one, other)
    elif isinstance(wanted, Wrapper):
        assert_identical(found._hidden, wanted._hidden)
    elif dataclasses.is_dataclass(wanted):
        assert_identical(vars(found), vars(wanted))
    elif isinstance(wanted, float):
        assert struct.pack("d", found) == struct.pack("d", wanted)
    else:
        assert found == wanted
