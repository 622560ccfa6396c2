"""What can be wrong with a checkpoint. Recovery treats each kind differently."""

from fedtrain.core.errors import FedtrainError, UsageError


class CorruptCheckpointError(FedtrainError, OSError):
    """Provably damaged: a wrong digest or size, a missing file, a missing or broken manifest."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"The checkpoint {path} is corrupt: {reason}.")
        self.reason = reason


class StrayEntryError(CorruptCheckpointError):
    """Named like a checkpoint and not a sound one, but not provably ours to delete."""


class IncompatibleCheckpointError(UsageError):
    """Undamaged, but not one that this run or this release can use."""


class ForeignCheckpointError(IncompatibleCheckpointError):
    """Written by another program."""


class NoCheckpointError(UsageError, FileNotFoundError):
    """There is no such run or checkpoint."""
