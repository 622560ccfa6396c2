"""The errors that the command line shows as a few lines, without a traceback."""


class FedtrainError(Exception):
    """A failure whose message gives the cause and the fix."""


class UsageError(FedtrainError, ValueError):
    """A wrong flag, path, shape or label."""


class StorageError(FedtrainError, OSError):
    """The disk or the store failed or refused. This says nothing about what it holds."""


class RunLockedError(FedtrainError):
    """Another job is using the run folder."""
