"""Fine-tunes all-MiniLM-L6-v2 with LoRA across clients. It takes every flag of `fedtrain train`.

    pip install huggingface_hub safetensors "tokenizers>=1"
    python experiments/minilm_lora.py [--texts=reviews.csv]

The table has the columns client, text and label. Without one, it trains on made-up reviews.
"""

import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import app, flags
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Padding, Tokenizer, Truncation

import fedtrain

fedtrain.define_flags(
    exp_name="minilm_lora",
    total_rounds=10,
    rounds_per_checkpoint=2,
    client_batch_size=8,
    client_optimizer="adam",
    client_learning_rate=0.003,
)
flags.FLAGS.set_default("verbosity", -1)  # Or the Hub's client lists its requests.
BASE = flags.DEFINE_string("base", "sentence-transformers/all-MiniLM-L6-v2", "A BERT on the Hub.")
TEXTS = flags.DEFINE_string("texts", None, "A CSV file with the columns client, text and label.")
LENGTH = flags.DEFINE_integer("length", 12, "Tokens kept of each text.", lower_bound=3)
RANK = flags.DEFINE_integer("rank", 4, "Of the changes to queries and values.", lower_bound=1)


def made_up_reviews() -> pd.DataFrame:
    """Each client writes of one thing, in the same words of praise and blame."""
    things = ["hotel", "film", "phone", "meal"]
    verdicts = {
        "good": ["wonderful", "superb", "a delight", "excellent", "lovely", "worth every penny"],
        "bad": ["terrible", "awful", "a disaster", "dreadful", "useless", "a waste of money"],
    }
    rows = [
        (thing, form.format(thing, verdict), label)
        for label, words in verdicts.items()
        for thing, form, verdict in itertools.product(
            things, ["the {} was {}", "my {} is {}"], words
        )
    ]
    return pd.DataFrame(rows, columns=["client", "text", "label"])


def token_ids(texts: list[str]) -> np.ndarray:
    tokenizer = Tokenizer.from_file(hf_hub_download(BASE.value, "tokenizer.json")).compile()
    cut, padding = Truncation(LENGTH.value), Padding(length=LENGTH.value)
    encodings = tokenizer.encode_batch(texts, truncation=cut, padding=padding)
    return np.array([each.ids for each in encodings], np.int32)


def encoder() -> Any:
    """Returns the pretrained model, from token ids to a sentence's embedding. Only LoRA trains."""
    import keras  # Here, so that --help is instant and fedtrain starts the backend quietly.
    from keras import layers, ops

    config = json.loads(Path(hf_hub_download(BASE.value, "config.json")).read_bytes())
    stored = safe_open(hf_hub_download(BASE.value, "model.safetensors"), "numpy").get_tensor
    width, heads = config["hidden_size"], config["num_attention_heads"]

    def pretrained(layer: Any, x: Any, *weights: np.ndarray) -> Any:
        layer.build(x.shape)
        layer.set_weights(weights)
        layer.trainable = False
        return layer(x)

    def dense(x: Any, path: str, activation: str | None = None) -> Any:
        kernel, bias = stored(f"{path}.weight").T, stored(f"{path}.bias")
        return pretrained(layers.Dense(len(bias), activation), x, kernel, bias)

    def normalized(x: Any, path: str) -> Any:
        layer = layers.LayerNormalization(epsilon=config["layer_norm_eps"])
        return pretrained(layer, x, *(stored(f"{path}.LayerNorm.{n}") for n in ("weight", "bias")))

    def by_head(x: Any, path: str) -> Any:
        y, name = dense(x, path), path.replace(".", "_")
        if not path.endswith("key"):
            down = layers.Dense(RANK.value, use_bias=False, name=f"{name}_lora_a")
            up = layers.Dense(width, None, False, "zeros", name=f"{name}_lora_b")
            y += up(down(x))
        return layers.Reshape((LENGTH.value, heads, width // heads))(y)

    ids = keras.Input((LENGTH.value,), dtype="int32")
    is_text = ops.cast(ops.not_equal(ids, 0), "float32")
    words, positions, types = (
        stored(f"embeddings.{name}_embeddings.weight")
        for name in ("word", "position", "token_type")
    )
    x = pretrained(layers.Embedding(*words.shape), ids, words)
    x = normalized(x + (positions[: LENGTH.value] + types[0]), "embeddings")
    for path in (f"encoder.layer.{number}" for number in range(config["num_hidden_layers"])):
        q, k, v = (by_head(x, f"{path}.attention.self.{n}") for n in ("query", "key", "value"))
        scores = ops.einsum("bqhd,bkhd->bhqk", q, k) * (width // heads) ** -0.5
        shares = ops.softmax(scores + (is_text[:, None, None, :] - 1) * 1e9)
        mixed = layers.Reshape(x.shape[1:])(ops.einsum("bhqk,bkhd->bqhd", shares, v))
        x = normalized(
            x + dense(mixed, f"{path}.attention.output.dense"), f"{path}.attention.output"
        )
        inner = dense(x, f"{path}.intermediate.dense", config["hidden_act"])
        x = normalized(x + dense(inner, f"{path}.output.dense"), f"{path}.output")
    mean = ops.einsum("btd,bt->bd", x, is_text) / ops.sum(is_text, axis=1, keepdims=True)
    return keras.Model(ids, mean, name="encoder")


def main(argv: list[str]) -> None:
    table = pd.read_csv(TEXTS.value, dtype=str) if TEXTS.value else made_up_reviews()
    classes, labels = np.unique(table["label"], return_inverse=True)

    def classifier() -> Any:
        import keras

        model = keras.Sequential([encoder(), keras.layers.Dense(len(classes), name="head")])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(loss=loss, metrics=["accuracy"])
        return model

    data = {"x": token_ids([*table["text"]]), "y": labels, "client": table["client"].to_numpy()}
    fedtrain.train_from_flags(model=classifier, data=data)


if __name__ == "__main__":
    app.run(main)
