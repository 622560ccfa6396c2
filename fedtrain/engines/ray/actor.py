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

from fedtrain.algorithms.results import ClientResults
from fedtrain.algorithms.work import ClientWork
from fedtrain.backends import catalog
from fedtrain.backends.protocol import Backend
from fedtrain.core import frozen
from fedtrain.core.errors import FedtrainError, StorageError, UsageError
from fedtrain.data.clients import Client, map_examples
from fedtrain.data.failures import DataChangedError
from fedtrain.engines.ray import examples
from fedtrain.engines.ray.shipping import PackedSetup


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


@dataclasses.dataclass(frozen=True)
class DriverBackend:
    """The driver's backend, as far as a worker needs to know it to round the same way."""

    name: str
    kernel_threads: int
    variables: Mapping[str, str]
    description: Mapping[str, str]

    @classmethod
    def of(cls, backend: Backend) -> "DriverBackend":
        return cls(backend.name, backend.kernel_threads or 1, backend.variables, backend.describe())


class ClientActor:
    """Keeps a `Trainer`, and so its compiled model, for as long as the run or the node lasts."""

    def start(self, setup: PackedSetup, sample: Sample, driver: DriverBackend) -> dict[str, str]:
        """Sets the backend up as the driver's is, and returns its description."""
        os.environ.update(driver.variables)
        try:
            backend = catalog.start(driver.name, driver.kernel_threads, workers=1)
            # Actors are killed, not stopped, so their files go where Ray's own leftovers are.
            leftovers = ray.get_runtime_context().get_temp_dir()
            folder = tempfile.mkdtemp(prefix="fedtrain-", dir=leftovers)
            self._trainer = backend.trainer(setup.unpack(Path(folder)))
        except (FedtrainError, ImportError, OSError) as error:
            raise UsageError(
                f"A Ray worker on {socket.gethostname()} cannot build the model: {error}\n"
                "The model's file and the modules that it imports from its folder are sent to the "
                "workers. Install its libraries on every node, and put any other file that it "
                "reads at the same path there."
            ) from error
        with _blaming_the_nodes_data():
            sample.check()
        self._work: tuple[int, ClientWork] | None = None
        self._frozen: dict[Any, np.ndarray] = {}  # By the driver's references to them.
        return backend.describe()

    def run_block(
        self,
        serial: int,
        work: ClientWork,
        clients: Sequence[Client],
        states: Mapping[str, Any],
        *arrays: np.ndarray,
    ) -> ClientResults:
        """`serial` numbers the driver's rounds, and `arrays` hold the clients' examples."""
        # The trainer converts weights once for each `work` object, and Ray makes one for each call.
        if self._work is None or self._work[0] != serial:
            self._work = serial, self._with_frozen(work)
        clients = examples.attach(clients, arrays)
        try:
            block = self._trainer.load_block(self._work[1], clients)
            return self._trainer.run_block(self._work[1], block, states).on_host()
        except DataChangedError as error:
            raise DataChangedError(f"On {socket.gethostname()}: {error}") from error
        except (FedtrainError, OSError):
            with _blaming_the_nodes_data():  # If it is the data, say on which node.
                for client in clients:
                    client.load()
            raise

    def _with_frozen(self, work: ClientWork) -> ClientWork:
        others: dict[str, Any] = work.weights.non_trainable
        references = {name: w for name, w in others.items() if isinstance(w, ray.ObjectRef)}
        self._frozen = {
            each: self._frozen[each] if each in self._frozen else frozen.shared(ray.get(each))
            for each in references.values()
        }
        others = others | {name: self._frozen[each] for name, each in references.items()}
        return dataclasses.replace(work, weights=work.weights._replace(non_trainable=others))


@contextlib.contextmanager
def _blaming_the_nodes_data() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise StorageError(f"On {socket.gethostname()}: {error}") from error
    except (FedtrainError, OSError) as error:
        # The readers' own advice is for a damaged file, and more likely there is none.
        cause = error.__cause__ or error
        raise UsageError(
            f"A Ray worker on {socket.gethostname()} cannot read the data: {cause}\n"
            "Workers read this kind of data themselves, so the same files must lie at the same "
            "path on every node. Put --data on a shared file system, or copy it to each."
        ) from error


def _digest(client: Client) -> bytes:
    digest = hashlib.blake2b()

    def add(array: np.ndarray) -> None:
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())

    map_examples(add, client.load())
    return digest.digest()
