"""One job at a time in a run folder."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
import secrets
import socket
import threading
import time
import weakref
from typing import Any, ClassVar

from fedtrain.core.errors import RunLockedError, StorageError
from fedtrain.core.retries import with_retries
from fedtrain.storage.folder import RunFolder
from fedtrain.storage.local_folder import make_folders
from fedtrain.storage.ownership import OwnFiles

_LOCK_FILE = ".lock"
_LEASE = re.compile(r"\.lease-([0-9]+)")
_GRACE_SECS = 1.0  # For a killed job that the system has not finished taking down.
_RENEWALS_PER_TERM = 5
_LOOKS_PER_TERM = 20  # By a newcomer that waits for a lease to run out.
_ADVICE = "choose another --exp_name"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)

_logger = logging.getLogger(__name__)


def acquire_lock(folder: RunFolder, lease_secs: float) -> "FileLock | Lease":
    """Takes the folder's lock, which also proves that the folder can be written."""
    try:
        if folder.is_local:
            try:
                return FileLock(folder)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                _logger.info("The file system of %s has no locks; using a lease.", folder)
        return Lease(folder, lease_secs)
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write to {folder}: {error}. Check that it is a folder or a bucket that you "
            "may write to, or choose another --root_output_dir."
        ) from error


def holder_of(folder: RunFolder) -> dict[str, Any] | None:
    """Returns the host and pid of the job in the folder, if any, and leaves the lock as it is.

    A lease whose holder died on another machine counts until some job has waited it out.
    """
    try:
        if folder.is_local:
            with open(folder.path(_LOCK_FILE), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return None
    except BlockingIOError:
        return _host_and_pid(_read_holder(folder, _LOCK_FILE))
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            return None
    leases = _leases(folder)
    holder = _read_holder(folder, leases[max(leases)]) if leases else None
    return None if holder and _has_died(holder) else _host_and_pid(holder)


def _host_and_pid(holder: dict[str, Any] | None) -> dict[str, Any] | None:
    return None if holder is None else {key: holder.get(key) for key in ("host", "pid")}


class FileLock:
    """The operating system's lock, which ends with its process.

    On some FUSE mounts, and on Lustre with `localflock`, it holds on one machine only. So the
    holder also writes a token into the file, and has lost the lock once it reads another there.
    """

    _held: ClassVar["weakref.WeakSet[FileLock]"] = weakref.WeakSet()

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._path = folder.path(_LOCK_FILE)
        OwnFiles(folder).claim([_LOCK_FILE], _ADVICE)
        self._new_folders = make_folders(folder.path())
        deadline = time.monotonic() + _GRACE_SECS
        while not self._try_to_lock():
            if time.monotonic() > deadline:
                raise _in_use(folder, _read_holder(folder, _LOCK_FILE))
            time.sleep(0.05)
        self._held.add(self)
        with contextlib.suppress(OSError):  # On a full disk, the job may be about to make room.
            self._file.truncate(0)
            self._file.write(
                json.dumps({**_this_process(), "token": secrets.token_hex(8)}).encode()
            )
            os.fsync(self._file.fileno())
        self._token = self._read_token()

    def _try_to_lock(self) -> bool:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_same_file():  # The last holder removes the file as it leaves.
                return True
        except (BlockingIOError, PermissionError):
            pass
        except BaseException:
            self._file.close()
            raise
        self._file.close()
        return False

    def _read_token(self) -> bytes:
        try:
            # Opened anew, since that is when a network file system drops what it has cached.
            return self._folder.read(_LOCK_FILE)
        except FileNotFoundError:
            return b"gone"
        except PermissionError:  # SMB lets only the holder's own handle read a locked file.
            return os.pread(self._file.fileno(), 4096, 0)

    def _is_ours(self) -> bool:
        return self._is_same_file() and self._read_token() == self._token

    def _is_same_file(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._path))
        except FileNotFoundError:
            return False

    def check(self) -> None:
        if not with_retries(self._is_ours, self._path):
            raise _lost(self._folder)

    def release(self) -> None:
        with contextlib.suppress(OSError), self._file:
            if not self._file.closed and self._is_ours():
                os.unlink(self._path)
        with contextlib.suppress(OSError):  # A job that wrote nothing leaves nothing.
            for folder in self._new_folders:
                os.rmdir(folder)

    @classmethod
    def _drop_in_child(cls) -> None:
        """A forked worker that outlived a killed job would otherwise keep the job's lock."""
        for lock in cls._held:
            lock._file.close()


os.register_at_fork(after_in_child=FileLock._drop_in_child)


class Lease:
    """A numbered file that its holder keeps rewriting. The highest number holds the folder.

    A newcomer that sees it unchanged for its whole term creates the next number, which only one
    newcomer can. No two machines' clocks are ever compared.
    """

    def __init__(self, folder: RunFolder, term_secs: float) -> None:
        self._folder = folder
        self._holder = {**_this_process(), "token": secrets.token_hex(8), "secs": term_secs}
        while True:
            leases = _leases(folder)
            OwnFiles(folder).claim(leases.values(), _ADVICE)
            if leases and not self._wait_out(leases[max(leases)], term_secs):
                continue
            self._number = max(leases, default=0) + 1
            self._name = f".lease-{self._number}"
            try:
                folder.create(self._name, json.dumps(self._holder).encode())
            except FileExistsError:
                # The store's library repeats a request whose answer got lost.
                if _read_holder(folder, self._name) != self._holder:
                    continue
            break
        for name in leases.values():
            folder.remove(name)
        self._is_lost = False
        self._released = threading.Event()
        interval_secs = term_secs / _RENEWALS_PER_TERM
        self._renewer = threading.Thread(target=self._renew, args=(interval_secs,), daemon=True)
        self._renewer.start()

    def _wait_out(self, name: str, default_secs: float) -> bool:
        """Returns whether the lease is dead, or False if its holder gave it up."""
        holder = _read_holder(self._folder, name)
        if holder is None or _has_died(holder):
            return holder is not None
        term_secs = holder["secs"] if isinstance(holder.get("secs"), int | float) else default_secs
        _logger.info("Waiting up to %g s for the last job's lease on %s.", term_secs, self._folder)
        deadline = time.monotonic() + term_secs
        while time.monotonic() < deadline:
            time.sleep(term_secs / _LOOKS_PER_TERM)
            latest = _read_holder(self._folder, name)
            if latest is None:
                return False
            if latest != holder:
                raise _in_use(self._folder, latest)
        return True

    def _renew(self, interval_secs: float) -> None:
        renewals = 0
        while not self._released.wait(interval_secs):
            renewals += 1
            try:
                if max(_leases(self._folder), default=0) != self._number or not self._is_ours():
                    self._is_lost = True
                    return
                content = json.dumps({**self._holder, "renewals": renewals})
                self._folder.write(self._name, content.encode())
            except OSError as error:
                _logger.warning("Could not renew the lease on %s: %s", self._folder, error)

    def _is_ours(self) -> bool:
        """Checks the lease without listing the folder, which may hold thousands of checkpoints."""
        successor = f".lease-{self._number + 1}"
        return _read_holder(self._folder, successor) is None and self._has_our_token()

    def _has_our_token(self) -> bool:
        return (_read_holder(self._folder, self._name) or {}).get("token") == self._holder["token"]

    def check(self) -> None:
        if self._is_lost or not self._is_ours():
            raise _lost(self._folder)

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(OSError):  # It then runs out by itself.
            if self._has_our_token():
                self._folder.remove(self._name)


def _leases(folder: RunFolder) -> dict[int, str]:
    names = with_retries(folder.list, str(folder))
    return {int(match[1]): match[0] for match in map(_LEASE.fullmatch, names) if match}


def _read_holder(folder: RunFolder, name: str) -> dict[str, Any] | None:
    def read() -> dict[str, Any] | None:
        try:
            return dict(json.loads(folder.read(name)))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return {}

    return with_retries(read, folder.location(name))


def process_table() -> str | None:
    """Names the processes among which a pid has a meaning."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def _this_process() -> dict[str, Any]:
    return {"host": socket.gethostname(), "pid": os.getpid(), "process_table": process_table()}


def _has_died(holder: dict[str, Any]) -> bool:
    """Whether the holder was a process on this very system that no longer exists."""
    here = _this_process()
    return (
        here["process_table"] is not None
        and all(holder.get(key) == here[key] for key in ("host", "process_table"))
        and not os.path.exists(f"/proc/{holder.get('pid')}")
    )


def _in_use(folder: RunFolder, holder: dict[str, Any] | None) -> RunLockedError:
    who = f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""
    return RunLockedError(
        f"{folder} is locked: another job{who} is running in it. Let that job end, or choose "
        "another --exp_name."
    )


def _lost(folder: RunFolder) -> RunLockedError:
    return RunLockedError(
        f"This job has lost its lock on {folder}: the folder was moved or deleted, or another job "
        "took it over. It stops here and saves nothing more."
    )
