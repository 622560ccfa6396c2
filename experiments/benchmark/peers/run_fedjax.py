"""FedJAX: its own federated averaging over Haiku models, with its default `jit` backend.

Its `pmap` backend does not run on this JAX. Patched to run, with a CPU device for each core, it
took three times as long on mlp.
"""

import time
from typing import Any

import haiku as hk
import jax
import optax

from experiments.benchmark.peers.trial import Trial
from experiments.benchmark.workloads import VOCABULARY


def mlp(x: jax.Array) -> jax.Array:
    return hk.nets.MLP([200, 200, 10])(hk.Flatten()(x))


def cnn(x: jax.Array) -> jax.Array:
    for channels in (32, 64):
        x = jax.nn.relu(hk.Conv2D(channels, 3, padding="VALID")(x))
    x = hk.max_pool(x, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return hk.nets.MLP([128, 10])(hk.Flatten()(x))


def lstm(x: jax.Array) -> jax.Array:
    rows = hk.Embed(VOCABULARY, 8)(x.T)
    core = hk.DeepRNN([hk.LSTM(256), hk.LSTM(256)])
    rows, _ = hk.dynamic_unroll(core, rows, core.initial_state(len(x)))
    return hk.Linear(VOCABULARY)(rows).swapaxes(0, 1)


def main(trial: Trial) -> None:
    vars(jax)["tree_map"] = jax.tree_util.tree_map  # FedJAX still uses the name that JAX removed.
    import fedjax
    from fedjax.algorithms import fed_avg

    workload = trial.workload
    forward = {"mlp": mlp, "cnn": cnn, "lstm": lstm}[workload.model]
    network = hk.without_apply_rng(hk.transform(forward))

    def loss(params: Any, batch: Any, rng: Any = None) -> jax.Array:
        logits = network.apply(params, batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    clients = [fedjax.ClientDataset({"x": x, "y": y}) for x, y in trial.load_clients()]
    probe = clients[0].all_examples()
    algorithm = fed_avg.federated_averaging(
        jax.jit(jax.grad(loss)),
        client_optimizer=fedjax.optimizers.sgd(workload.learning_rate),
        server_optimizer=fedjax.optimizers.sgd(1.0),
        client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(workload.batch_size),
    )
    key = jax.random.PRNGKey(0)
    state = algorithm.init(jax.jit(network.init)(key, probe["x"][:1]))
    probe_loss = jax.jit(loss)
    first_loss = probe_loss(state.params, probe).item()
    round_ends = []
    for round_num in range(trial.rounds):
        cohort = [(b"%d" % index, clients[index], key) for index in trial.cohort(round_num)]
        state, _ = algorithm.apply(state, cohort)
        jax.block_until_ready(state.params)
        round_ends.append(time.perf_counter())
    trial.report(round_ends, first_loss, probe_loss(state.params, probe).item())


if __name__ == "__main__":
    main(Trial.from_command_line())
