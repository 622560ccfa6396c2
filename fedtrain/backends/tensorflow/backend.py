"""Starts TensorFlow quietly and tuned, and describes what the bits depend on."""

import contextlib
import ctypes
import importlib.metadata
import itertools
import logging
import math
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Names from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2"}
_XLA_FLAGS = "--xla_cpu_prefer_vector_width=512"
# Where clients fill the cores, XLA should not split a loop among threads.
_XLA_ONE_THREAD = " --xla_disable_hlo_passes=cpu-parallel-task-assigner"


def usable_cores() -> int:
    """Counts the cores that this process may use, under its affinity and container quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores or 1, math.ceil(int(quota) / int(period)))
    return cores or 1


def start_tensorflow(kernel_threads: int = 1, workers: int | None = None) -> None:
    """Imports TensorFlow without its start-up noise, set up to run clients side by side.

    Thread counts are process-wide. Where TensorFlow is already running, they stay as they are.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
    os.environ.setdefault("XLA_FLAGS", _XLA_FLAGS + _XLA_ONE_THREAD * (kernel_threads == 1))
    os.environ["KERAS_BACKEND"] = "tensorflow"  # ~/.keras/keras.json may name another.
    workers = workers or _workers_for(kernel_threads)
    _keep_freed_memory()
    with _stderr_hidden():
        import tensorflow as tf

        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(kernel_threads)
            # With one thread for each worker, a call often waits until another's has ended.
            tf.config.threading.set_inter_op_parallelism_threads(2 * workers)
            # XLA hands work to its device's threads, so workers on one device would queue there.
            devices = [tf.config.LogicalDeviceConfiguration()] * workers
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, devices)
        # It would merge additions into sums whose order depends on the threads' timing.
        tf.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
        tf.get_logger().setLevel(logging.ERROR)
        tf.config.list_logical_devices()


def default_workers() -> int:
    """Returns how many clients to run side by side so that every core has one thread."""
    import tensorflow as tf

    return _workers_for(tf.config.threading.get_intra_op_parallelism_threads() or 1)


def _workers_for(kernel_threads: int) -> int:
    return max(1, usable_cores() // kernel_threads)


def has_gpu() -> bool:
    import tensorflow as tf

    return bool(tf.config.get_visible_devices("GPU"))


def describe() -> dict[str, str]:
    """Returns the versions, processor and kernel settings that the same bits are promised for."""
    import keras
    import tensorflow as tf

    try:
        version = importlib.metadata.version("fedtrain")
    except importlib.metadata.PackageNotFoundError:
        version = "not installed"
    return {
        "fedtrain": version,
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "numpy": sys.modules["numpy"].__version__,
        "processor": "GPU" if has_gpu() else processor_name(),
        "kernel_threads": str(tf.config.threading.get_intra_op_parallelism_threads()),
        "onednn": os.environ.get("TF_ENABLE_ONEDNN_OPTS", "default"),
    }


def processor_name() -> str:
    """Adds the widest vectors, since clouds give several generations one name."""
    facts = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in itertools.takewhile(str.strip, lines):
            name, _, value = line.partition(":")
            facts[name.strip()] = value.strip()
    name = facts.get("model name") or platform.processor() or platform.machine()
    widest = [kind for flag, kind in _VECTORS.items() if flag in facts.get("flags", "").split()]
    return f"{name} with {widest[0]}" if widest else name


def _keep_freed_memory() -> None:
    """Stops glibc from giving each freed tensor back to the kernel, to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)
        libc.mallopt(_M_TOP_PAD, 64 << 20)


@contextlib.contextmanager
def _stderr_hidden() -> Iterator[None]:
    """Holds back what C++ code writes to standard error, and shows it only after a failure."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            stderr.write(held.read())
            raise
        finally:
            os.dup2(stderr.fileno(), 2)
