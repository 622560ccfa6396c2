"""Any nest comes back as it was, and any damage is caught."""

import collections
import datetime
import enum
import itertools
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from fedtrain.checkpoint import format
from fedtrain.checkpoint.errors import CorruptCheckpointError
from fedtrain.checkpoint.reading import load_checkpoint
from fedtrain.core import nest
from fedtrain.core.errors import UsageError
from fedtrain.core.state import ModelWeights, ServerState
from fedtrain.storage.folder import split_location
from tests.recovery import toy
from tests.recovery.nests import Box, Pair, Wrapper, assert_identical, load, save

DTYPES = [
    *"? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 g c8 c16 >f4 >i8 S3 U2 >U1 V5 M8[ns] m8[D]".split(),  # noqa: SIM905
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    np.dtype([("id", "u1"), ("point", "f8", (2,)), ("inner", [("tag", "S2")])], align=True),
]
LAYOUTS = {
    "plain": lambda array: array,
    "transposed": np.transpose,
    "fortran": lambda array: array.copy("F"),
    "reversed": lambda array: np.flip(array) if array.ndim else array,
    "strided": lambda array: array[..., ::2] if array.ndim else array,
    "broadcast": lambda array: np.broadcast_to(array, (2, *array.shape)),
    "unaligned": lambda a: np.ndarray(a.shape, a.dtype, b"x" + a.tobytes(), offset=1),
}


def random_array(dtype, shape, seed=0):
    """Random bits, so that NaN payloads and subnormal numbers are among the values."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind in "bU" or dtype.char == "g":  # Not every bit pattern is a value of these.
        return np.asarray(rng.integers(0, 3, shape)).astype(dtype)
    return np.ndarray(shape, dtype, bytearray(rng.bytes(dtype.itemsize * int(np.prod(shape)))))


arrays = st.builds(
    lambda dtype, shape, seed, layout: LAYOUTS[layout](random_array(dtype, shape, seed)),
    st.sampled_from(DTYPES),
    numpy_st.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3),
    st.integers(0, 99),
    st.sampled_from(list(LAYOUTS)),
)
keys = st.text(max_size=4) | st.integers() | st.tuples(st.integers(), st.text(max_size=2))
nests = st.recursive(
    arrays | st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        st.builds(Wrapper, inner),
    ),
    max_leaves=12,
)


def test_any_nest_round_trips(tmp_path):
    paths = (tmp_path / str(number) for number in itertools.count())
    untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}

    @settings(max_examples=200, derandomize=True, database=None, **untimed)
    @given(nests)
    def check(state):
        loaded = load(save(next(paths), state))
        assert_identical(nest.restore(loaded, state, convert_leaves=False), state)
        assert_identical(nest.restore(loaded, state), state)

    check()


def test_every_dtype_in_every_layout_round_trips(tmp_path):
    state = [
        layout(random_array(dtype, shape))
        for dtype in DTYPES
        for layout in LAYOUTS.values()
        for shape in [(), (0, 2), (3, 4, 2)]
    ]
    loaded = load(save(tmp_path / "ckpt", state))
    assert_identical(loaded, state)
    for found, wanted in zip(loaded, state, strict=True):
        assert found.flags.writeable and found.flags.aligned and found.flags.owndata
        assert found.flags.f_contiguous or not wanted.flags.f_contiguous


def test_rarer_values_round_trip_without_a_template(tmp_path):
    frame = pd.DataFrame(
        {
            "round": [1, 2],
            "loss": np.array([0.1, np.nan], "f4"),
            "name": ["=a", None],
            "mixed": np.array([1, "x"], object),
            "count": pd.array([1, None], "Int64"),
            "kind": pd.Categorical(["b", "a"], ["b", "a"], ordered=True),
            "when": pd.to_datetime(["2020-01-01", None]),
            "where": pd.to_datetime(["2020-01-01", None], utc=True),
        }
    )
    state = {
        "frames": [frame, frame.set_index(["round", "kind"]), frame[:0], pd.DataFrame()],
        "transposed": frame[["round", "loss", "mixed"]].T,
        "series": frame.set_index("name")["loss"],
        "scalars": [
            np.float32(0.1),
            np.bool_(1),
            np.str_("é"),
            ml_dtypes.bfloat16(3),
            2**20000,
            1j,
        ],
        "text": [
            np.array([b"a\0", "b"], object),
            np.array(["a", "bc"], "T"),
            "\ud800",
            np.str_(""),
        ],
        "sets": [{1, "a"}, frozenset([(1, 2)]), collections.deque([1], 3)],
        "dates": [datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)],
        "same name": {"a/b": np.ones(1), "a": {"b": np.zeros(1)}, 1: np.ones(2), "1": np.ones(3)},
        "ours": ServerState(ModelWeights({"z": np.ones(1), "a": np.ones(2)}, {}), {"step": 1}),
    }
    assert_identical(load(save(tmp_path / "ckpt", state)), state)


def test_records_load_without_their_classes(tmp_path):
    loaded = load(save(tmp_path / "ckpt", Box(Pair(1, [2]))))
    assert type(loaded) is not Box and loaded.content.right == [2] and loaded.content[0] == 1


def test_leaves_come_back_as_the_templates_kind(tmp_path, tensorflow):
    tf, mode = tensorflow, enum.Enum("Mode", {"FAST": "fast", "SLOW": "slow"})
    saved = [tf.constant([1.5]), np.array([2.5], "f4"), tf.constant(3), 4, tf.constant("é\0"), "ü"]
    saved += [tf.Variable([5.0]), mode.SLOW, tf.constant([1, 2], tf.bfloat16)]
    template = [np.zeros(1, "f4"), tf.zeros(1), 0, np.int32(0), "", tf.constant("")]
    template += [tf.Variable([0.0]), mode.FAST, tf.zeros(2, tf.bfloat16)]
    loaded = load(save(tmp_path / "ckpt", saved))
    assert nest.layout_differences(nest.layout(loaded), nest.layout(template)) == []
    restored = nest.restore(loaded, template)
    assert [type(leaf) for leaf in restored] == [type(leaf) for leaf in template]
    values = [leaf.numpy() if hasattr(leaf, "numpy") else leaf for leaf in restored[:-1]]
    assert values == [[1.5], [2.5], 3, 4, "é\0", "ü".encode(), [5.0], mode.SLOW]
    assert restored[-1].dtype == tf.bfloat16


def test_what_cannot_be_saved_is_named(tmp_path):
    loop = []
    loop.append(loop)
    for state, message in [
        ({"a": [1, object()]}, "state/a/1, which is a object"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (np.zeros(1, [("a", object)]), "an array of"),
        (loop, "contain themselves"),
    ]:
        with pytest.raises(UsageError, match=message):
            save(tmp_path / "ckpt", state)
    assert os.listdir(tmp_path) == []


def test_a_checkpoint_is_never_replaced(tmp_path):
    save(tmp_path / "ckpt", 1)
    with pytest.raises(FileExistsError):
        save(tmp_path / "ckpt", 2)
    assert load(tmp_path / "ckpt") == 1


def test_the_safetensors_library_reads_our_arrays(tmp_path):
    kernel, mask = np.arange(6, dtype="f4").reshape(2, 3).T, np.array([True, False, True])
    save(tmp_path / "ckpt", {"mask": mask, "dense": {"kernel": kernel}, "text": np.array(["a"])})
    found = safetensors.numpy.load_file(tmp_path / "ckpt/arrays.safetensors")
    assert_identical(found["state/dense/kernel"], kernel)
    assert_identical(found["state/mask"], mask)


@pytest.mark.parametrize("file", ["manifest.json", "arrays.safetensors", "history.jsonl"])
def test_any_flipped_byte_truncation_or_missing_file_is_caught(run, file):
    toy.train(run, 1)
    checkpoint, rng = split_location(run / "ckpt_000001"), np.random.default_rng(0)
    path = run / "ckpt_000001" / file
    original = path.read_bytes()

    def flipped(place, bits):
        return original[:place] + bytes([original[place] ^ bits]) + original[place + 1 :]

    versions = [flipped(place, rng.integers(1, 256)) for place in range(len(original))]
    versions += [original[:length] for length in range(len(original))] + [original + b"\n"]
    if file == "manifest.json":  # No change to the version may pass for a newer release.
        place = original.index(b'"format": ') + len('"format": ')
        versions += [flipped(at, bits) for bits in range(1, 256) for at in (place, place + 1)]
    with path.open("r+b", buffering=0) as writer:
        for content in versions:
            os.pwrite(writer.fileno(), content, 0)
            writer.truncate(len(content))
            with pytest.raises(CorruptCheckpointError):
                format.read(*checkpoint)
    path.unlink()
    with pytest.raises(OSError, match=f"{file} is missing"):
        format.read(*checkpoint)
    path.write_bytes(original)
    assert load_checkpoint(run).round_num == 1


def test_saving_takes_one_extra_copy_of_the_state(run):
    weights = np.ones((4, 2**19))
    process = toy.Toy()
    process.initialize = lambda: {"weights": np.ones(1), "rest": list(weights)}
    process.next = lambda state, _: (dict(state), {})
    tracemalloc.start()
    try:
        toy.train(run, 3, process)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert weights.nbytes <= peak < 1.2 * weights.nbytes
