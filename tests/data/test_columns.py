"""Several labels, ids, labelled text, many categories, and holding out the last examples."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from fedtrain.backends.batching import pack
from fedtrain.core.errors import UsageError
from fedtrain.data import inference
from fedtrain.data.encoders import one_hot
from fedtrain.data.loading import federated_data
from tests.data.writers import contents, load, pooled, write_hdf5

DAYS = np.array([8.0, 676, 390, 20, 55, 140])
SURVIVAL = pd.DataFrame({"age": range(6), "E": [1, 0, 1, 1, 0, 1], "T": DAYS, "client": "a"})
RATINGS = pd.DataFrame(
    {"client": ["u2", "u10"] * 3, "movieId": [900, 20, 20, 5, 900, 20], "label": DAYS + 0.5}
)


@pytest.mark.parametrize("given", ["E,T", "e, t", ["E", "T"]])
def test_several_labels(given):
    data = load(SURVIVAL, label_column=given)
    x, y = data.train[0].load()
    assert (data.task.kind, x.shape) == ("regression", (6, 1))
    assert y[:, 0].tolist() == SURVIVAL["E"].tolist()
    np.testing.assert_allclose(y[:, 1], (DAYS - DAYS.mean()) / DAYS.std(), rtol=1e-6)
    np.testing.assert_allclose(inference.labels_of(data.assets).unscaled(y)[:, 1], DAYS, rtol=1e-5)
    assert inference.load_inputs(SURVIVAL[["age"]], data.assets).y is None
    assert contents(inference.load_clients(SURVIVAL, data.assets)) == contents(data.train)
    assert contents(load(SURVIVAL, assets=data.assets).train) == contents(data.train)


def test_labels_in_the_flags_order_without_rows_that_lack_one():
    frame = SURVIVAL.assign(T=[-9, *DAYS[1:]])
    data = load(frame, label_column="T,E", standardize_label=False, missing_values="T=-9")
    assert data.train[0].load()[1].tolist() == SURVIVAL[["T", "E"]][1:].values.tolist()


def test_several_answers():
    frame = SURVIVAL.assign(T=np.where(SURVIVAL["E"], "no", "yes"))
    data = load(frame, label_column="E,T")
    assert (data.task.kind, data.task.class_names) == ("multilabel", ("E", "T"))
    assert data.train[0].load()[1][:2].tolist() == [[1, 0], [0, 1]]
    classes = load(frame, label_column="E,T", label_type="classification")
    assert classes.train[0].load()[1].tolist() == [0, 1, 0, 0, 1, 0]
    with pytest.raises(UsageError, match="must hold numbers, or yes and no"):
        load(SURVIVAL.assign(T=list("abcabc")), label_column="E,T")


def test_a_column_with_a_comma_in_its_name_wins():
    data = load(SURVIVAL.assign(**{"E,T": list("ababab")}), label_column="E,T")
    assert (data.task.class_names, data.task.input_shape) == (("a", "b"), (3,))


def test_the_advice_for_an_id_works(warnings_logged, caplog):
    load(RATINGS)
    assert "'movieId' is named like an id" in warnings_logged()
    assert "--embedding_columns" in warnings_logged()
    caplog.clear()
    data = load(RATINGS, embedding_columns="movieId")
    x = pooled(data.train)[0]
    assert (x.dtype, x.tolist()) == (np.int32, [[2], [1], [2], [1], [0], [1]])
    assert data.task.vocabulary_sizes == {"movieId": 3}
    assert not warnings_logged()


def test_ids_beside_other_columns():
    data = load(
        RATINGS.assign(age=[1, 3] * 3).rename(columns=str.upper), embedding_columns="client,movieId"
    )
    assert data.task.input_dtype == {"client": "int32", "movieId": "int32", "features": "float32"}
    x = data.train[1].load()[0]
    assert {name: values[:, 0].tolist() for name, values in x.items()} == {
        "client": [1, 1, 1],
        "movieId": [1, 0, 1],
        "features": [1, 1, 1],
    }
    assert inference.task_of(data.assets) == data.task


def test_unseen_ids_stay_in_range(warnings_logged):
    new = pd.DataFrame({"movieId": ["900.0", "77", ""]})
    found = inference.load_inputs(new, load(RATINGS, embedding_columns="movieId").assets)
    assert found.x[:, 0].tolist() == [2, 0, 0]
    assert found.identifiers == {"movieId": ["900.0", "77", ""]}
    assert "For 2 such row(s) the model gets the rarest id, '5'," in warnings_logged()
    with_blank = load(RATINGS.replace(5, np.nan), embedding_columns="movieId")
    assert inference.load_inputs(new, with_blank.assets).x[:, 0].tolist() == [1, 2, 2]


def test_ids_that_cannot_be_embedded():
    with pytest.raises(UsageError, match="both name 'movieId'"):
        load(RATINGS, embedding_columns="movieId", drop_columns="movieId")
    with pytest.raises(UsageError, match="both the label and an input"):
        load(RATINGS, embedding_columns="label")
    with pytest.raises(UsageError, match="is for a table"):
        load((DAYS, DAYS + 0.5), embedding_columns="x")


def test_labelled_text_as_tokens():
    frame = pd.DataFrame({"text": ["Good, good", "bad", "good"], "label": list("pnp"), "client": 1})
    data = load(frame, preprocessing="tokens", vocabulary_size=2)
    assert contents(data.train) == {"1": ([[1, 2, 1], [3, 0, 0], [1, 0, 0]], [1, 0, 1])}
    assert (data.task.kind, data.task.vocabulary_sizes) == ("classification", {"text": 4})
    new = pd.DataFrame({"text": ["so good , really good", ""]})
    assert inference.load_inputs(new, data.assets).x.tolist() == [[3, 1, 2], [0, 0, 0]]
    again = load(frame, text_column="text", assets=data.assets)
    assert contents(again.train) == contents(data.train)


def test_the_last_examples_are_held_out(tmp_path):
    x, y = np.arange(20.0)[::-1, None], np.arange(20) // 10
    stored = {key: {"x": x[start::2], "y": y[start::2]} for start, key in enumerate("ab")}
    for source in ((x, y, ["a", "b"] * 10), write_hdf5(tmp_path / "a.h5", stored)):
        data = federated_data(source, holdout="last_examples", validation_fraction=0.1)
        found = [p[0].load()[0][:, 0].tolist() for p in (data.train, data.validation, data.test)]
        assert found == [[19, 17, 15, 13, 11, 9, 7], [5], [3, 1]]


def towns(rows, count, clients):
    row = np.arange(rows)
    age = np.where(row % 7, row % 50, np.nan)
    return pd.DataFrame(
        {"age": age, "town": row % count, "label": row % 2, "client": row % clients}
    )


@pytest.mark.parametrize("flags", [{}, {"embedding_columns": "client"}, {"model": "autoencoder"}])
def test_late_expansion_changes_no_bit(flags, monkeypatch):
    def everything():
        data = federated_data(towns(400, 90, 2), categorical_columns="town", **flags)
        batches = [(batch.x, batch.y) for batch in pack(data.test, 3)]
        return [pickle.loads(pickle.dumps(client)).load() for client in data.train], batches

    early = everything()
    monkeypatch.setattr(one_hot, "_MOST_BYTES_AT_ONCE", 2000)
    np.testing.assert_equal(everything(), early)


def test_memory_is_in_proportion_to_a_table_of_many_categories():
    frame = towns(24_000, 6_000, 100)  # 550 MiB as one-hot rows.
    tracemalloc.start()
    try:
        data = federated_data(frame, frame.drop(columns="client"), categorical_columns="town")
        assert data.train[0].load()[0].shape == (240, 6_002)
        assert sum(batch.x[:, 2:].sum() for batch in pack(data.test, 256)) == 24_000
        assert inference.load_inputs(frame, data.assets).x[5:6][0, 2 + 5] == 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 50 << 20


def test_the_advice_for_a_client_too_large_to_expand_works():
    frame = towns(24_000, 6_000, 1)
    with pytest.raises(UsageError, match=r"'town' has 6,000 categories.*--embedding_columns"):
        load(frame, categorical_columns="town")
    assert load(frame, embedding_columns="town").task.vocabulary_sizes == {"town": 6_000}
