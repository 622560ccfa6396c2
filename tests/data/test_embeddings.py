"""Ids and tokens on their way into a model's Embedding layers."""

import pandas as pd
import pytest

from fedtrain.core.errors import UsageError
from fedtrain.models.model_fn import ModelFn
from tests.data.writers import load, write
from tests.support import run_cli

RATINGS = pd.DataFrame({"movieId": [5, 70, 900] * 4, "label": [1.5, 2, 4] * 4})
REVIEWS = pd.DataFrame({"text": ["a good film", "bad"] * 6, "label": ["pos", "neg"] * 6})


def net(rows):
    import keras

    layers = keras.layers
    return keras.Sequential([layers.Embedding(rows, 2), layers.Flatten(), layers.Dense(1)])


@pytest.mark.parametrize(
    ("data", "flags", "advice", "rows"),
    [
        (RATINGS, {}, {"embedding_columns": "movieId"}, 3),
        (REVIEWS, {"text_column": "text"}, {"preprocessing": "tokens"}, 6),
    ],
)
def test_the_advice_for_an_embedding_works(data, flags, advice, rows, keras):
    with pytest.raises(UsageError, match=f"(?s)would get fractions.*--{next(iter(advice))}"):
        ModelFn(lambda: net(99), load(data, **flags).task)()
    task = load(data, **flags, **advice).task
    with pytest.raises(UsageError, match=rf"Make it Embedding\({rows}, "):
        ModelFn(lambda: net(rows - 1), task)()
    model = ModelFn(lambda vocabulary_sizes: net(*vocabulary_sizes.values()), task)()
    assert model.layers[0].input_dim == rows
    with pytest.raises(UsageError, match="has no Embedding"):
        ModelFn("linear", task)


RECOMMENDER = """
import keras
from keras import layers

def net(vocabulary_sizes):
    x = {name: keras.Input((1,), name=name) for name in (*vocabulary_sizes, "features")}
    ids = [layers.Embedding(size, 2)(x[name]) for name, size in vocabulary_sizes.items()]
    parts = [layers.Flatten()(part) for part in (*ids, x["features"])]
    model = keras.Model(x, layers.Dense(2)(layers.Concatenate()(parts)))
    model.compile(loss="mse")
    return model
"""


@pytest.mark.slow
def test_a_weighted_recommender_trains_and_predicts(tmp_path, monkeypatch, keras):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "model.py", RECOMMENDER)
    rows = [[i % 2, i % 3, i, 1 + i % 2, 1.5 + i % 3, i % 2] for i in range(60)]
    write(tmp_path / "a.csv", [["client", "movie", "age", "w", "stars", "again"], *rows])
    flags = "--label_column=stars,again", "--embedding_columns=client,movie", "--weight_column=w"
    run_cli(
        "train", "--data=a.csv", "--model=model.py:net", "--total_rounds=40", "--exp_name=a", *flags
    )

    write(tmp_path / "new.csv", [["client", "movie", "age"], [0, 0, 6], [1, 2, 5], [1, 99, 5]])
    header, *lines = run_cli("predict", "runs/a", "new.csv").stdout.splitlines()
    assert header == "client,movie,prediction_stars,prediction_again"
    stars = [float(line.split(",")[2]) for line in lines]
    assert stars[:2] == pytest.approx([1.5, 3.5], abs=0.2)
    assert 1 < stars[2] < 4
