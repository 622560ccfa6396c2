"""The work that every system is given: FedAvg, plain SGD, one epoch, float32.

The data is drawn from a seed, so nothing is downloaded. It is learnable, so that a system that
does not really train is caught by a loss that does not fall.
"""

import dataclasses
import itertools
from pathlib import Path

import numpy as np

VOCABULARY = 90
ROW_LENGTH = 80
_TEXT_MODELS = ("lstm", "gru", "transformer")
PERCENTILES = (0, 10, 25, 50, 75, 90, 97, 99, 100)
_COLOURS = np.array([rgb for rgb in itertools.product((0, 0.5, 1), repeat=3) if 1 in rgb], "f4")[
    ::2
]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    model: str
    clients_per_round: int
    examples_per_client: int
    batch_size: int
    learning_rate: float
    rounds: int  # Enough for a few seconds of the faster systems.
    cohorts: int = 3  # That the population would fill.
    image_shape: tuple[int, ...] = (28, 28, 1)
    uneven_sizes: tuple[int, ...] = ()  # Examples of the client at each of PERCENTILES.

    @property
    def population(self) -> int:
        return self.cohorts * self.clients_per_round

    def client_sizes(self) -> np.ndarray:
        """Uneven sizes lie at evenly spaced ranks, so that even a small population has the ends."""
        if not self.uneven_sizes:
            return np.full(self.population, self.examples_per_client)
        ranks = np.linspace(0, 100, self.population)
        sizes = np.exp(np.interp(ranks, PERCENTILES, np.log(self.uneven_sizes)))
        return np.random.default_rng(0).permutation(np.rint(sizes).astype(int))

    @property
    def gigaflop_per_round(self) -> float | None:
        if self.model not in _MULTIPLY_ADDS:
            return None
        examples = self.clients_per_round * self.examples_per_client
        return 2 * _MULTIPLY_ADDS[self.model] * examples / 1e9


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", "mlp", 10, 600, 10, 0.1, rounds=16),
        Workload("crowd", "mlp", 200, 20, 10, 0.1, rounds=16),
        Workload("cnn", "cnn", 10, 200, 20, 0.05, rounds=6),
        Workload("lstm", "lstm", 4, 16, 4, 1.0, rounds=10),
        Workload("clinics", "dense", 40, 37, 16, 0.1, rounds=40, image_shape=(48,)),
        Workload("gru", "gru", 8, 24, 8, 1.0, rounds=10),
        Workload("transformer", "transformer", 8, 24, 8, 0.1, rounds=10),
        Workload("cnn5", "cnn5", 10, 60, 20, 0.05, rounds=8),
        Workload("strided", "strided", 10, 60, 20, 0.05, rounds=8, image_shape=(32, 32, 3)),
        Workload("resnet", "resnet", 2, 40, 20, 0.01, rounds=5, image_shape=(24, 24, 3)),
    )
}

CLASSICS = ("mlp", "crowd", "cnn", "lstm")  # Every peer runs these, and pfl the others too.

# To train on one example. A layer takes three products: its output and the gradients of its
# weights and its input. A layer that reads the data needs no gradient of its input.
_MULTIPLY_ADDS = {
    "mlp": 2 * 784 * 200 + 3 * (200 * 200 + 200 * 10),
    "cnn": 2 * 26 * 26 * 9 * 32 + 3 * (24 * 24 * 9 * 32 * 64 + 12 * 12 * 64 * 128 + 128 * 10),
    "lstm": 3 * ROW_LENGTH * ((8 + 256) * 1024 + (256 + 256) * 1024 + 256 * VOCABULARY),
}


def write_data(workload: Workload, folder: Path) -> Path:
    """Writes the workload's clients as the arrays `x`, `y` and `client` of one file."""
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(workload.population), workload.client_sizes())
    count = len(client)
    x, y = _text(count, rng) if workload.model in _TEXT_MODELS else _images(workload, count, rng)
    path = folder / f"{workload.name}.npz"
    np.savez(path, x=x, y=y, client=client)
    return path


def write_bytes_with_test(workload: Workload, folder: Path) -> Path:
    """Writes images as CIFAR has them: in bytes, and a fifth as many again for a central test."""
    client = np.repeat(np.arange(workload.population), workload.client_sizes())
    count = len(client)
    x, y = _images(workload, count + count // 5, np.random.default_rng(0))
    x = (x * 255).astype(np.uint8)
    path = folder / f"{workload.name}.npz"
    np.savez(
        path,
        x_train=x[:count],
        y_train=y[:count],
        client=client,
        x_test=x[count:],
        y_test=y[count:],
    )
    return path


def _images(
    workload: Workload, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each class is a pattern of ink, of which an image shows a random part among specks."""
    patterns = rng.random((10, *workload.image_shape)) < 0.2
    labels = rng.integers(10, size=count, dtype=np.int32)
    draws = rng.random((count, *workload.image_shape), dtype=np.float32)
    inked = np.where(patterns[labels], draws < 0.6, draws < 0.1)
    images = inked * rng.random(draws.shape, dtype=np.float32)
    if workload.image_shape[-1] == 3:
        images *= _COLOURS[labels, None, None]
    if workload.model in ("resnet", "strided"):  # They pool, so ink alone is slow to learn.
        images = 0.2 * images + 0.8 * _COLOURS[labels, None, None]
    return images, labels


def _text(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Characters have Zipf frequencies, as in real text. There is no padding."""
    characters = np.arange(1, VOCABULARY, dtype=np.int32)
    frequencies = 1 / characters
    rows = rng.choice(characters, (count, ROW_LENGTH + 1), p=frequencies / frequencies.sum())
    return rows[:, :-1], rows[:, 1:]
