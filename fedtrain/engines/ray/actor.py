"""What runs in each of Ray's worker processes."""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import socket
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import ray

from fedtrain.algorithms.work import RoundWork
from fedtrain.backends.tensorflow import backend as runtime
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.data.clients import Client
from fedtrain.engine.partial import Partial
from fedtrain.engines.ray import examples as ray_examples
from fedtrain.engines.ray.cluster import cores_per_worker
from fedtrain.engines.ray.shipping import Parcel


@dataclasses.dataclass(frozen=True)
class Sample:
    """A client as the driver reads it, by which a worker shows that it sees the same data."""

    pickled_client: bytes  # Its class may be in a file that the worker has yet to unpack.
    digest: bytes

    @classmethod
    def of(cls, cohort: Sequence[Client]) -> "Sample":
        client = min(cohort, key=lambda client: client.num_examples or float("inf"))
        return cls(ray.cloudpickle.dumps(client), _digest(client))

    def check(self) -> None:
        client = pickle.loads(self.pickled_client)
        if _digest(client) != self.digest:
            raise UsageError(f"its copy of the client {client.id!r} differs from this machine's.")


class ClientActor:
    """Keeps a `Worker`, and so its compiled model, for as long as the run or the node lasts."""

    def start(self, parcel: Parcel, sample: Sample, driver: Mapping[str, str]) -> dict[str, str]:
        """Sets TensorFlow up as the driver's is. Both sides are `runtime.describe()`."""
        if driver["onednn"] != "default":
            os.environ["TF_ENABLE_ONEDNN_OPTS"] = driver["onednn"]
        try:
            runtime.start_tensorflow(cores_per_worker(driver), workers=1)
            from fedtrain.backends.tensorflow.trainer import Worker

            # Actors are killed, not stopped, so their files go where Ray's own leftovers are.
            leftovers = ray.get_runtime_context().get_temp_dir()
            folder = tempfile.mkdtemp(prefix="fedtrain-", dir=leftovers)
            self._worker = Worker(parcel.unpack(Path(folder)))
        except (FedtrainError, ImportError, OSError) as error:
            raise UsageError(
                f"A Ray worker on {socket.gethostname()} cannot build the model: {error}\n"
                "The model's file and the modules that it imports from its folder are sent to the "
                "workers. Install its libraries on every node, and put any other file that it "
                "reads at the same path there."
            ) from error
        with _blaming_the_nodes_data():
            sample.check()
        self._work: tuple[int, RoundWork] | None = None
        return runtime.describe()

    def run_block(
        self,
        serial: int,
        work: RoundWork,
        clients: Sequence[Client],
        inputs: Mapping[str, Any],
        *arrays: np.ndarray,
    ) -> Partial:
        """`serial` numbers the driver's rounds, and `arrays` hold the clients' examples."""
        # The worker converts weights once for each `work` object, and Ray makes one for each call.
        if self._work is None or self._work[0] != serial:
            self._work = serial, work
        clients = ray_examples.attach(clients, arrays)
        try:
            return self._worker.run_block(self._work[1], clients, inputs)
        except (FedtrainError, OSError):
            with _blaming_the_nodes_data():  # If it is the data, say on which node.
                for client in clients:
                    client.load()
            raise


@contextlib.contextmanager
def _blaming_the_nodes_data() -> Iterator[None]:
    try:
        yield
    except (FedtrainError, OSError) as error:
        # The readers' own advice is for a damaged file, and more likely there is none.
        cause = error.__cause__ or error
        raise UsageError(
            f"A Ray worker on {socket.gethostname()} cannot read the data: {cause}\n"
            "Workers read this kind of data themselves, so the same files must lie at the same "
            "path on every node. Put --data on a shared file system, or copy it to each."
        ) from error


def _digest(client: Client) -> bytes:
    x, y = client.load()
    digest = hashlib.blake2b()
    for array in (*(x.values() if isinstance(x, dict) else [x]), y):
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.digest()
