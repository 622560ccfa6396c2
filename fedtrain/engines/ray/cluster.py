"""Starts Ray on this machine, or joins a cluster without hanging on one that is not there."""

import contextlib
import logging
import math
import os
import signal
import socket
import threading
import time
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from fedtrain.core import caller
from fedtrain.core.errors import FedtrainError, UsageError
from fedtrain.core.machine import usable_cores

_log = logging.getLogger(__name__)

# Together under a minute. Left to itself, Ray goes on trying for many.
_PORT_WAIT_SECS = 15  # A job script often starts the head just before the driver.
_JOIN_WAIT_SECS = 30
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# Those that are set here, and one that `ray.init` sets.
_VARIABLES = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "PYTHONBREAKPOINT")


@contextlib.contextmanager
def connect(address: str | None, cpus: int | None = None) -> Iterator[Any]:
    """Yields the `ray` module, connected. A connection that already exists is used and left open.

    Args:
      address: The cluster to join. None starts Ray on this machine.
      cpus: How many cores Ray is given when it is started here. Default: all that we may use.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(caller.remember_variables(*_VARIABLES))
        ray = _import_ray(address)
        if not ray.is_initialized():
            with _sigterm_kept():
                if address is None:
                    _start(ray, cpus)
                else:
                    _join(ray, address)
            stack.callback(ray.shutdown)
        yield ray


def sharers_of_a_gpu(ray: Any, processes: int, cores_each: int) -> int:
    """Returns how many must share a card for `processes` to run at once, or 0 if none can have one.

    Ray fills one card before the next, so counting any that have no cores would leave cards idle.
    """
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [node for node in nodes if node.get("GPU") and node.get("CPU", 0) >= cores_each]
    if not nodes:
        return 0
    room = sum(node["CPU"] // cores_each for node in nodes)
    return math.ceil(min(processes, room) / sum(node["GPU"] for node in nodes))


def gpu_fraction(sharers: int) -> float:
    """Rounded down to Ray's four decimals, so that all of them fit."""
    return sharers and 10_000 // sharers / 10_000


def _import_ray(address: str | None) -> Any:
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
    return ray


@contextlib.contextmanager
def _sigterm_kept() -> Iterator[None]:
    """`ray.init` sets a handler that exits with 15 or 1, where a scheduler expects 143."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:  # Only the main thread can set one.
            signal.signal(signal.SIGTERM, signal.SIG_DFL if handler is None else handler)


def _start(ray: Any, cpus: int | None) -> None:
    _log.info("Starting Ray on this machine")
    # Ray would take -1, which hides every card, for the id of one.
    gpus = 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "-1" else None
    cpus = cpus or usable_cores()
    try:
        ray.init("local", num_cpus=cpus, num_gpus=gpus, include_dashboard=False, **_QUIET)
    except Exception as error:
        raise FedtrainError(f"Ray did not start on this machine: {error}") from error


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


def _unreachable(address: str, cause: str) -> FedtrainError:
    """The head may only be late, so this is no `UsageError`, on which a scheduler gives up."""
    return FedtrainError(
        f"Cannot join the Ray cluster at --ray_address={address}: {cause.rstrip('.')}.\n"
        "If its head is still starting, run the same command again. Otherwise check that this "
        "machine is one of its nodes, and that `ray status` answers here. Without --ray_address, "
        "Ray is started here."
    )
