"""One small problem for both stacks, which cannot share a process.

Run in the default environment, it trains each case with the local engine and saves the weights.
"""

import sys

import numpy as np

ROUNDS = 5
SIZES = (23, 8, 40, 15, 31, 3)
BATCH_SIZE = 8

# As keywords of `fedtrain.create_process`. test_parity.py states each again in TFF's own terms.
CASES = {
    "FedAvg": {},
    "FedAvg, uniform": {"client_weighting": "uniform"},
    "FedAvg, client momentum": {"client_sgd_momentum": 0.5},
    "FedAvg, client schedule": {
        "client_lr_schedule": "exp_decay",
        "client_lr_decay_steps": 2,
        "client_lr_decay_rate": 0.5,
    },
    "FedAvgM": {"server_learning_rate": 0.7, "server_momentum": 0.9},
    "FedAdagrad": {"server_optimizer": "adagrad", "server_learning_rate": 0.1},
    "FedAdam": {
        "server_optimizer": "adam",
        "server_learning_rate": 0.05,
        "server_adam_beta_2": 0.99,
        "server_adam_epsilon": 1e-3,
    },
    "FedYogi": {"server_optimizer": "yogi", "server_learning_rate": 0.05},
    "FedSGD": {"algorithm": "fedsgd", "server_learning_rate": 0.5},
    "Mime Lite": {"algorithm": "mime_lite", "client_sgd_momentum": 0.9},
    "adaptive clipping": {"aggregator": "clipping", "client_learning_rate": 0.5},
    "zeroing and clipping": {
        "aggregator": "robust",
        "zeroing_norm": 0.4,
        "client_learning_rate": 0.5,
    },
}


def initial_weights():
    rng = np.random.default_rng(0)
    return [rng.normal(0, 0.4, shape).astype("float32") for shape in [(6, 10), 10, (10, 3), 3]]


def uncompiled_model():
    import keras

    return keras.Sequential(
        [
            keras.Input((6,)),
            keras.layers.Dense(10, "tanh", kernel_regularizer=keras.regularizers.L2(1e-2)),
            keras.layers.Dense(3, "softmax"),
        ]
    )


def compiled_model():
    import keras

    model = uncompiled_model()
    model.set_weights(initial_weights())
    accuracy = keras.metrics.SparseCategoricalAccuracy("accuracy")
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=[accuracy])
    return model


def cohort(round_num):
    """Returns four of the clients, each as a list of batches whose last is short."""
    batches = []
    for client in np.random.default_rng(round_num).permutation(len(SIZES))[:4]:
        rng = np.random.default_rng(100 + client)
        x = rng.normal(rng.normal(0, 0.5, 6), 1, (SIZES[client], 6)).astype("float32")
        y = x[:, :3].argmax(axis=1).astype("int32")
        starts = range(0, len(y), BATCH_SIZE)
        batches.append([(x[i : i + BATCH_SIZE], y[i : i + BATCH_SIZE]) for i in starts])
    return batches


def flat(weights):
    return np.concatenate([np.ravel(weight) for weight in weights])


def history(process):
    """Returns the flat weights, and then the training accuracy, as a row for each round."""
    state, rows = process.initialize(), []
    for round_num in range(1, ROUNDS + 1):
        state, metrics = process.next(state, cohort(round_num))
        rows.append([*flat(state.model.trainable.values()), metrics["accuracy"]])
    return np.array(rows)


if __name__ == "__main__":
    from fedtrain.assembly.process import create_process

    np.savez(
        sys.argv[1],
        **{
            name: history(create_process(compiled_model, client_batch_size=BATCH_SIZE, **settings))
            for name, settings in CASES.items()
        },
    )
