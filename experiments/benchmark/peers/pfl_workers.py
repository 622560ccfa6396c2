"""Starts the running script again as each of pfl's processes."""

import os
import subprocess
import sys

RANK_VARIABLE = "PFL_WORKER_RANK"
_PORT = 29500  # Free on a CPU, where each peer has a network of its own. Not used on a GPU.


def start_workers(count: int, device: str) -> int:
    addresses = ",".join(f"127.0.0.1:{_PORT + rank}" for rank in range(count))
    variables = {"PFL_WORKER_ADDRESSES": addresses, "PFL_PYTORCH_DEVICE": device}
    workers = [
        subprocess.Popen(
            [sys.executable, *sys.orig_argv[1:]],
            env={**os.environ, **variables, RANK_VARIABLE: str(rank), "OMP_NUM_THREADS": "1"},
        )
        for rank in range(count)
    ]
    return int(any(worker.wait() for worker in workers))
