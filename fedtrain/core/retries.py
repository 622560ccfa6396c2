"""Trying again, where a failure may pass."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from fedtrain.core.errors import FedtrainError, StorageError

RETRY_DELAYS_SECS = (0.2, 0.4, 0.8, 1.6, 3.2)

_logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")


def with_retries(action: Callable[[], _Result], path: str) -> _Result:
    """Retries a read that fails for a reason that may pass."""
    delays = iter(RETRY_DELAYS_SECS)
    while True:
        try:
            return action()
        except FedtrainError:
            raise
        except OSError as error:
            if (delay := next(delays, None)) is None:
                raise StorageError(
                    f"Could not read {path}: {error}. Nothing was deleted. Check the permissions "
                    "and the mount or connection, then run the same command again."
                ) from error
            _logger.warning("Could not read %s (%s); trying again in %g s.", path, error, delay)
            time.sleep(delay)
