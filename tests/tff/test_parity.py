"""From the same weights and batches, our arithmetic is that of live TFF."""

import numpy as np
import pytest

from fedtrain.assembly.process import method_of_keywords
from fedtrain.compat.tff.process import build_tff_process
from fedtrain.data.conversion import as_client
from tests.tff import parity
from tests.tff.programs import tff_model

TOLERANCE = 1e-5


def pure_tff_process(tff, name):
    """Builds a case as a user of TFF would, with nothing of fedtrain's."""
    import tensorflow as tf

    algorithms, optimizers = tff.learning.algorithms, tff.learning.optimizers
    sgd = optimizers.build_sgdm
    adaptive_clipping = tff.learning.robust_aggregator(zeroing=False)

    def fed_avg(client=0.1, server=None, aggregator=None):
        return algorithms.build_weighted_fed_avg(
            tff_model, sgd(client), server, model_aggregator=aggregator
        )

    return {
        "FedAvg": fed_avg,
        "FedAvg, uniform": lambda: algorithms.build_unweighted_fed_avg(tff_model, sgd(0.1)),
        "FedAvg, client momentum": lambda: algorithms.build_weighted_fed_avg(
            tff_model, sgd(0.1, 0.5)
        ),
        "FedAvg, client schedule": lambda: (
            algorithms.build_weighted_fed_avg_with_optimizer_schedule(
                tff_model, lambda round_num: 0.1 * 0.5 ** (tf.cast(round_num, tf.float32) / 2), sgd
            )
        ),
        "FedAvgM": lambda: fed_avg(server=sgd(0.7, 0.9)),
        "FedAdagrad": lambda: fed_avg(server=optimizers.build_adagrad(0.1)),
        "FedAdam": lambda: fed_avg(server=optimizers.build_adam(0.05, beta_2=0.99, epsilon=1e-3)),
        "FedYogi": lambda: fed_avg(server=optimizers.build_yogi(0.05)),
        "FedSGD": lambda: algorithms.build_fed_sgd(tff_model, sgd(0.5)),
        "Mime Lite": lambda: algorithms.build_weighted_mime_lite(tff_model, sgd(0.1, 0.9)),
        "adaptive clipping": lambda: fed_avg(0.5, aggregator=adaptive_clipping),
        "zeroing and clipping": lambda: fed_avg(
            0.5, aggregator=tff.aggregators.zeroing_factory(0.4, adaptive_clipping)
        ),
    }[name]()


@pytest.mark.parametrize("name", parity.CASES)
def test_the_local_engine_matches_tff(tff, local_engine, name):
    process = pure_tff_process(tff, name)
    weights = tff.learning.models.ModelWeights(parity.initial_weights(), [])
    state = process.set_model_weights(process.initialize(), weights)
    rows, aggregated = [], []
    for round_num in range(1, parity.ROUNDS + 1):
        state, metrics = process.next(state, parity.cohort(round_num))
        accuracy = metrics["client_work"]["train"]["accuracy"]
        rows.append([*parity.flat(state.global_model_weights.trainable), accuracy])
        aggregated.append(metrics["aggregator"])

    print(f"{name}: the largest difference is {np.abs(local_engine[name] - rows).max():.1e}")
    np.testing.assert_allclose(local_engine[name], rows, rtol=0, atol=TOLERANCE)
    # The bounds must bite, and not on every client, for the comparison to say anything of them.
    for count in ("clipped_count", "zeroed_count"):
        if count in aggregated[0]:
            assert 0 < sum(metrics[count] for metrics in aggregated) < 4 * parity.ROUNDS


def test_the_cases_lie_far_apart(local_engine):
    ends = [parity.flat(parity.initial_weights()), *(h[-1, :-1] for h in local_engine.values())]
    gaps = [np.abs(a - b).max() for i, a in enumerate(ends) for b in ends[:i]]
    assert min(gaps) > 1000 * TOLERANCE


@pytest.mark.parametrize("name", parity.CASES)
def test_the_same_flags_give_the_same_weights_on_both_engines(tff, local_engine, name):
    settings = method_of_keywords(parity.CASES[name])
    clients = [as_client(parity.cohort(1)[0], "a")]
    process = build_tff_process(settings, parity.compiled_model, clients, seed=0)
    np.testing.assert_allclose(parity.history(process), local_engine[name], rtol=0, atol=TOLERANCE)
