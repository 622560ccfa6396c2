"""pfl over PyTorch: a process for each core with one thread each, as its speed guide advises."""

import os
import sys

from experiments.benchmark.peers.pfl_workers import RANK_VARIABLE, start_workers
from experiments.benchmark.peers.trial import CORES, Trial


def work(trial: Trial) -> None:
    # pfl joins the other workers as it is imported, so the parent must not import it.
    import numpy as np
    from pfl.data import FederatedDataset
    from pfl.data.sampling import get_user_sampler

    from experiments.benchmark.peers import pfl_training, torch_models

    np.random.seed(0)
    clients = [torch_models.as_tensors(x, y) for x, y in trial.load_clients()]
    network = torch_models.build(trial.workload.model)
    sampler = get_user_sampler("minimize_reuse", range(len(clients)))
    dataset = FederatedDataset.from_slices(clients, sampler)
    first_loss = network.loss(*clients[0]).item()
    round_ends = pfl_training.train(network, dataset, trial.workload, trial.rounds)
    if os.environ[RANK_VARIABLE] == "0":
        trial.report(round_ends, first_loss, network.loss(*clients[0]).item())


if __name__ == "__main__":
    if RANK_VARIABLE not in os.environ:
        sys.exit(start_workers(CORES, "cpu"))
    work(Trial.from_command_line())
