"""Makes up a compiled model from a seed, with an optimizer and examples that suit it."""

import random

import numpy as np

from fedtrain.data.clients import ArrayClient

STEPS, SIDE, CLASSES = 5, 6, 3
SHAPES = {
    "vector": (6,),
    "wide": (130,),  # Enough inputs for the first layer's faster steps.
    "sequence": (STEPS, 2),
    "tokens": (STEPS,),
    "image": (SIDE, SIDE, 2),
}
# The activation, the loss with its arguments, the labels, and a metric.
HEADS = [
    (None, "MeanSquaredError", {}, "numbers", "mae"),
    (None, "MeanSquaredError", {"reduction": "sum"}, "numbers", "mse"),
    (None, "Huber", {"reduction": "mean_with_sample_weight"}, "numbers", "mae"),
    (None, "LogCosh", {}, "numbers", "RootMeanSquaredError"),
    (None, "SparseCategoricalCrossentropy", {"from_logits": True}, "classes", "accuracy"),
    ("softmax", "SparseCategoricalCrossentropy", {}, "classes", "accuracy"),
    ("softmax", "CategoricalCrossentropy", {"label_smoothing": 0.1}, "one-hot", "accuracy"),
    ("sigmoid", "BinaryCrossentropy", {}, "tags", "binary_accuracy"),
    ("sigmoid", "BinaryCrossentropy", {}, "yes or no", "mae"),
    ("sigmoid", "Dice", {}, "tags", "mae"),
]
# Large epsilons, so that a gradient which is only rounding error makes no step.
OPTIMIZERS = [
    *[("SGD", {})] * 4,
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("SGD", {"global_clipnorm": 0.2}),
    ("Adam", {"epsilon": 0.01}),
    ("AdamW", {"epsilon": 0.01, "weight_decay": 0.5}),
    ("RMSprop", {"epsilon": 0.01, "clipvalue": 0.1}),
    ("Adagrad", {}),
]


class RandomProblem:
    def __init__(self, seed):
        self.seed = seed
        choose = random.Random(f"problem {seed}").choice
        self.inputs = [choose([*SHAPES, "wide"]) for _ in range(choose([1, 1, 2]))]
        self.heads = [choose(HEADS) for _ in range(choose([1, 1, 2]))]
        self.input_nest, self.output_nest = (
            choose([dict, list]) if parts[1:] else None for parts in (self.inputs, self.heads)
        )
        self.weighting = choose([None, "examples", "positions", "outputs"])
        self.optimizer_name, self.optimizer_options = choose(OPTIMIZERS)
        # Sequences and images may have a label at each position.
        is_dense = self.inputs in (["sequence"], ["tokens"], ["image"]) and choose([True, False])
        self.positions = SHAPES[self.inputs[0]][: 1 + (self.inputs == ["image"])] * is_dense
        if is_dense and self.heads[1:] and self.weighting:
            self.weighting = "outputs"  # `evaluate` shares only a vector among outputs.

    def optimizer(self, rate):
        import keras

        optimizer = getattr(keras.optimizers, self.optimizer_name)(rate, **self.optimizer_options)
        if self.optimizer_name == "AdamW":
            optimizer.exclude_from_weight_decay(var_names=["bias", "gamma"])
        return optimizer

    def model(self, optimizer="sgd", **options):
        import keras

        choose = random.Random(f"model {self.seed}").choice
        inputs = [
            keras.Input(SHAPES[kind], dtype="int32" if kind == "tokens" else None, name=name)
            for kind, name in zip(self.inputs, "ba", strict=False)
        ]
        parts = [self._body(keras, choose, *pair) for pair in zip(self.inputs, inputs, strict=True)]
        hidden = keras.layers.Concatenate()(parts) if parts[1:] else parts[0]
        outputs = [
            keras.layers.Dense(1 if head[3] == "yes or no" else CLASSES, head[0], name=name)(hidden)
            for head, name in zip(self.heads, "zy", strict=False)
        ]
        model = keras.Model(
            _nest(self.input_nest, inputs, "ba"), _nest(self.output_nest, outputs, "zy")
        )

        def by_output(values):
            return _nest(self.output_nest, values, "zy")

        model.compile(
            optimizer,
            by_output([getattr(keras.losses, head[1])(**head[2]) for head in self.heads]),
            loss_weights=by_output([0.5, 0.25]) if outputs[1:] else None,
            metrics=by_output([[head[4]] for head in self.heads]),
            weighted_metrics=by_output([[head[4]] for head in self.heads]),
            **options,
        )
        return model

    def client(self, size):
        rng = np.random.default_rng([self.seed, size])
        x = [
            rng.integers(1, 7, (size, STEPS), np.int32)
            * (np.arange(STEPS) < rng.integers(1, STEPS + 1, (size, 1)))
            if kind == "tokens"
            else rng.normal(size=(size, *SHAPES[kind])).astype(np.float32)
            for kind in self.inputs
        ]
        shape = (size, *self.positions)
        classes = rng.integers(CLASSES, size=shape, dtype=np.int32)
        labels = {
            "numbers": rng.normal(size=(*shape, CLASSES)).astype(np.float32),
            "classes": classes,
            "one-hot": np.eye(CLASSES, dtype=np.float32)[classes],
            "tags": rng.integers(2, size=(*shape, CLASSES)).astype(np.float32),
            "yes or no": (classes == 1).astype(np.float32),
        }
        y = [labels[head[3]] for head in self.heads]
        if self.positions and "yes or no" in (head[3] for head in self.heads):
            y = [a[..., None] if a is labels["yes or no"] else a for a in y]
        if self.weighting != "positions":
            shape = (size, *[1] * len(self.positions))
        each = [rng.uniform(0, 2, shape).astype(np.float32) for _ in y]
        weights = _nest(self.output_nest, each, "zy") if self.weighting == "outputs" else each[0]
        has_weights = self.weighting and all(head[1] != "Dice" for head in self.heads)
        return ArrayClient(
            f"client of {size}",
            _nest(self.input_nest, x, "ba"),
            _nest(self.output_nest, y, "zy"),
            sample_weight=weights if has_weights else None,
        )

    def _body(self, keras, choose, kind, x):
        layers, is_dense = keras.layers, bool(self.positions)
        if kind == "tokens":
            x = layers.Embedding(7, 3, mask_zero=choose([True, False]))(x)
        if kind in ("tokens", "sequence"):
            recurrent = choose([layers.LSTM, layers.GRU, layers.SimpleRNN])
            direction = choose(["forwards", "backwards", "both"])
            layer = recurrent(3, return_sequences=is_dense, go_backwards=direction == "backwards")
            x = (layers.Bidirectional(layer) if direction == "both" else layer)(x)
        elif kind == "image":
            x = layers.Conv2D(3, choose([1, 3]), padding="same", activation="tanh")(x)
            if not is_dense:
                x = choose([layers.MaxPooling2D, layers.AveragePooling2D])(2)(x)
                x = choose([layers.Flatten, layers.GlobalAveragePooling2D])()(x)
        first = layers.Dense(4, "tanh", kernel_regularizer=choose([None, None, "l2"]))
        x = first(x)
        for _ in range(choose([0, 1, 1, 2])):
            x = choose(_blocks(keras, first))(x)
        return x


def _blocks(keras, first):
    """Each keeps the shape. Several mix a batch's rows, or read the first layer's kernel."""
    layers, ops = keras.layers, keras.ops

    def twice(x):
        shared = layers.Dense(4, "tanh")
        return shared(shared(x))

    return [
        twice,
        lambda x: layers.Dense(4, "gelu", kernel_constraint="unit_norm")(x),
        lambda x: layers.Dense(4, "tanh", activity_regularizer="l2")(x),
        lambda x: layers.Dense(4, trainable=False)(x),
        lambda x: layers.BatchNormalization(epsilon=0.1)(x),
        lambda x: layers.LayerNormalization(epsilon=0.1)(x),
        lambda x: layers.Add()([x, layers.Dense(4)(x)]),
        lambda x: layers.Softmax(axis=-len(x.shape))(ops.copy(x)),
        lambda x: layers.Lambda(lambda a: a - ops.max(a, axis=0) / 2)(x),
        lambda x: layers.Activation(lambda a: a * ops.mean(a))(x),
        lambda x: ops.tanh(x) * x + 0.5,
        lambda x: x - ops.mean(x, axis=0),
        lambda x: x - ops.average(x),
        lambda x: ops.softmax(x, axis=0),
        lambda x: ops.flip(x, axis=0),
        lambda x: ops.reshape(ops.softmax(ops.reshape(x, (1, -1))), (-1, *x.shape[1:])),
        lambda x: ops.einsum("...u,iu,iv->...v", x, first.kernel, first.kernel),
        lambda x: layers.Activation(lambda a: a * ops.sum(first.kernel[:2]))(x),
    ]


def _nest(kind, parts, names):
    if kind is None:
        return parts[0]
    return dict(zip(names, parts, strict=False)) if kind is dict else parts
