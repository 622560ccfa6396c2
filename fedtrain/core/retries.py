"""Trying again after a failure that may pass, such as a dropped connection."""

import errno
import logging
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from fedtrain.core.errors import FedtrainError, StorageError

RETRY_DELAYS_SECS = (0.2, 0.4, 0.8, 1.6, 3.2)

# These say that a path or a request is wrong, which asking again will not mend.
_MISTAKES = (
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG),
    *(errno.EACCES, errno.EPERM, errno.EINVAL),
)

_logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")


def is_storage_failure(error: BaseException) -> bool:
    """Whether the system reports a fault that may pass, such as EIO or NFS's ESTALE."""
    return isinstance(error, OSError) and error.errno not in (None, *_MISTAKES)


def retry(
    action: Callable[[], _Result],
    delays_secs: Iterable[float],
    may_pass: Callable[[Exception], bool],
    describe: Callable[[Exception], str],
) -> _Result:
    """Returns the result of `action`, calling it again after each failure that may pass.

    Args:
      action: What to try.
      delays_secs: The pause before each further attempt. The last attempt's error is raised.
      may_pass: Whether an error is worth another attempt. Any other is raised at once.
      describe: Puts an error into words, for the warning that precedes each pause.
    """
    for delay in delays_secs:
        try:
            return action()
        except Exception as error:
            if not may_pass(error):
                raise
            _logger.warning("%s; trying again in %g s.", describe(error), delay)
            time.sleep(delay)
    return action()


def with_retries(action: Callable[[], _Result], path: str) -> _Result:
    """Retries a read of `path`, and raises a `StorageError` if the storage keeps failing."""
    try:
        return retry(
            action,
            RETRY_DELAYS_SECS,
            may_pass=lambda error: (
                isinstance(error, OSError) and not isinstance(error, FedtrainError)
            ),
            describe=lambda error: f"Could not read {path} ({error})",
        )
    except FedtrainError:
        raise
    except OSError as error:
        raise StorageError(
            f"Could not read {path}: {error}. Nothing was deleted. Check the permissions "
            "and the mount or connection, then run the same command again."
        ) from error
