"""Setting examples, or whole clients, aside for validation and testing."""

import dataclasses

import numpy as np

from fedtrain.core.errors import UsageError
from fedtrain.core.randomness import derive_rng
from fedtrain.data.names import fold

PARTS = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True)
class Holdout:
    """The shares of the data that are held out, and the seed that picks them.

    A client's split depends only on its own examples and the seed, so adding or removing another
    client leaves it as it is.
    """

    test_fraction: float
    validation_fraction: float
    seed: int
    takes_last: bool = False

    def sizes(self, total: int) -> dict[str, int]:
        """Returns how many of `total` go to each part. Training keeps at least one."""
        spare = max(total - 1, 0)
        test = min(int(total * self.test_fraction + 0.5), spare)
        validation = min(int(total * self.validation_fraction + 0.5), spare - test)
        return {"train": total - test - validation, "validation": validation, "test": test}

    def held_parts(self) -> list[str]:
        fractions = {"validation": self.validation_fraction, "test": self.test_fraction}
        return [part for part, fraction in fractions.items() if fraction]

    def split_examples(
        self, client_id: str, total: int, labels: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        """Returns the indices of each part's examples: in order, or with the same mix of labels."""
        if self.takes_last:
            ends = np.cumsum([self.sizes(total)[part] for part in PARTS])
            return dict(zip(PARTS, np.split(np.arange(total), ends[:-1]), strict=True))
        rng = derive_rng(self.seed, client_id=fold(client_id), purpose="holdout")
        return self._split(self.sizes(total), labels, rng)

    def split_clients(self, total: int) -> dict[str, np.ndarray]:
        """Returns the indices of the clients in each part."""
        sizes = self.sizes(total)
        for part in self.held_parts():
            if not sizes[part]:
                raise UsageError(
                    f"--holdout=clients leaves no {part} client among {total}. "
                    f"Raise --{part}_fraction, or use --holdout=examples."
                )
        return self._split(sizes, None, derive_rng(self.seed, purpose="holdout"))

    @staticmethod
    def _split(
        sizes: dict[str, int], labels: np.ndarray | None, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        # The examples are sorted by label and then picked at even intervals. That gives each class
        # its share to within one example, and it works for a continuous label too.
        rest = rng.permutation(sum(sizes.values()))
        if labels is not None:
            rest = rest[np.argsort(labels[rest], kind="stable")]
        parts = {}
        for part in ("test", "validation"):
            count = sizes[part]
            start = rng.integers(max(len(rest), 1))
            picks = (np.arange(count) * len(rest) + start) // max(count, 1)
            parts[part] = np.sort(rest[picks])
            rest = np.delete(rest, picks)
        return {"train": np.sort(rest), **parts}
