"""The errors that the command line shows as a few lines, without a traceback."""


class FedtrainError(Exception):
    """The base of fedtrain's errors. Its message gives the cause and the fix.

    A command prints the message and exits with 1.
    """


class UsageError(FedtrainError, ValueError):
    """A mistake such as a wrong flag, path, shape or label. It is also a `ValueError`.

    A command prints the message and exits with 2.

    Example:
      >>> try:
      ...     fedtrain.train(total_rounds=-1)
      ... except fedtrain.UsageError as error:
      ...     print(error)
      --total_rounds must be at least 0, not -1.
    """


class StorageError(FedtrainError, OSError):
    """The disk or the store failed or refused. This says nothing about what it holds."""


class RunLockedError(FedtrainError):
    """Another job is using the run folder."""
