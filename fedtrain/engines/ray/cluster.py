"""Starts Ray on this machine, or joins a cluster without hanging on one that is not there."""

import contextlib
import logging
import os
import socket
import threading
import time
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.core.machine import usable_cores

_log = logging.getLogger(__name__)

# Together under a minute. Left to itself, Ray goes on trying for many.
_PORT_WAIT_SECS = 15  # A job script often starts the head just before the driver.
_JOIN_WAIT_SECS = 30
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextlib.contextmanager
def connect(address: str | None, cpus: int | None = None) -> Iterator[Any]:
    """Yields the `ray` module, connected. A connection that already exists is used and left open.

    Args:
      address: The cluster to join. None starts Ray on this machine.
      cpus: How many cores Ray is given when it is started here. Default: all that we may use.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        # No other machine needs this Ray, so it uses loopback. It reads this as it is imported.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        import ray
    except ImportError:
        raise UsageError(
            'Ray is not installed. In the fedtrain folder, run: pip install ".[ray]"'
        ) from None
    if ray.is_initialized():
        yield ray
        return
    if address is None:
        _log.info("Starting Ray on this machine")
        cpus = cpus or usable_cores()
        try:
            ray.init("local", num_cpus=cpus, include_dashboard=False, **_QUIET)
        except Exception as error:
            raise FedtrainError(f"Ray did not start on this machine: {error}") from error
    else:
        _join(ray, address)
    try:
        yield ray
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    _log.info("Joining the Ray cluster at %s", address)
    if address != "auto":
        _wait_for_port(address)
    joined: Future[object] = Future()

    def init() -> None:
        try:
            joined.set_result(ray.init(address, **_QUIET))
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=init, name="fedtrain-ray-join", daemon=True).start()
    try:
        joined.result(_JOIN_WAIT_SECS)
    except Exception as error:
        cause = str(error).strip() or f"no answer from Ray in {_JOIN_WAIT_SECS} s"
        raise _unreachable(address, cause) from error


def _wait_for_port(address: str) -> None:
    try:
        url = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not port or url.scheme not in ("", "ray"):
        raise UsageError(
            f"--ray_address={address} is not a cluster's address. Write the HOST:PORT that "
            "`ray start --head` printed, or auto on one of the cluster's nodes."
        )
    deadline = time.monotonic() + _PORT_WAIT_SECS
    while True:
        try:
            socket.create_connection((host, port), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise _unreachable(address, error.strerror or str(error)) from error
        time.sleep(0.5)


def _unreachable(address: str, cause: str) -> UsageError:
    return UsageError(
        f"Cannot join the Ray cluster at --ray_address={address}: {cause.rstrip('.')}.\n"
        "Check that this machine is one of its nodes, and that `ray status` answers here. "
        "Without --ray_address, Ray is started here."
    )
