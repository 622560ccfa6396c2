"""Starts TensorFlow quietly and tuned. Its other modules import it, so they are imported after."""

import contextlib
import functools
import io
import os
import warnings
from pathlib import Path
from typing import Any

from fedtrain.backends import startup
from fedtrain.backends.protocol import Scorer, ScoringSetup
from fedtrain.backends.trainer import ClientSetup, Trainer
from fedtrain.core import machine, user_code
from fedtrain.data.clients import Task
from fedtrain.models.keras_internals import is_keras_2

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_XLA_FLAGS = "--xla_cpu_prefer_vector_width=512"
# Where clients fill the cores, XLA should not split a loop among threads.
_XLA_ONE_THREAD = " --xla_disable_hlo_passes=cpu-parallel-task-assigner"


def start(kernel_threads: int, workers: int | None) -> "TensorFlowBackend":
    sets_xla_flags = "XLA_FLAGS" not in os.environ
    startup.set_defaults(
        {
            "TF_CPP_MIN_LOG_LEVEL": "3",
            _ONEDNN: "1",
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
            "TF_OVERRIDE_GLOBAL_THREADPOOL": "1",
            "XLA_FLAGS": _XLA_FLAGS + _XLA_ONE_THREAD * (kernel_threads == 1),
        }
    )
    workers = workers or machine.share_of_cores(kernel_threads)
    startup.keep_freed_memory()
    # ~/.keras/keras.json may name another backend.
    with startup.stderr_hidden(), startup.environment({"KERAS_BACKEND": "tensorflow"}):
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
        startup.show_errors_only(tf.get_logger())
        tf.config.list_logical_devices()
        import keras  # noqa: F401

        if sets_xla_flags and not is_keras_2():  # TFF's older XLA would abort on ours.
            _let_xla_read_its_flags()
    return TensorFlowBackend(tf.config.threading.get_intra_op_parallelism_threads())


@functools.cache
def _let_xla_read_its_flags() -> None:
    """It reads them once, as it first compiles. That may be after a library call has unset them."""
    import tensorflow as tf

    with tf.device("CPU"):
        tf.function(lambda: tf.constant(0), jit_compile=True, autograph=False)()


class TensorFlowBackend:
    """A `Backend`. On Keras 2 it scores and exports, and leaves training to TFF."""

    name = "tensorflow"

    def __init__(self, kernel_threads: int) -> None:
        import tensorflow as tf

        self.kernel_threads = kernel_threads
        details = map(
            tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")
        )
        self.gpus = [each.get("device_name", "GPU") for each in details]
        self.variables = {name: os.environ[name] for name in (_ONEDNN, "XLA_FLAGS")}

    def describe(self) -> dict[str, str]:
        import tensorflow as tf

        return {
            **startup.versions(tensorflow=tf.__version__),
            **startup.hardware(self.gpus),
            "kernel_threads": str(self.kernel_threads),
            "onednn": self.variables[_ONEDNN],
        }

    def describe_step(self, model: Any, batch_size: int) -> dict[str, str]:
        from fedtrain.backends.tensorflow.xla_rule import uses_xla

        return {"client_step": "XLA" if uses_xla(model, batch_size) else "graph"}

    def default_clients_per_block(self, model: Any, batch_size: int) -> None:
        return None

    def borrow(self, array: Any) -> Any:
        from fedtrain.backends.tensorflow import internals

        return internals.borrow(array)

    def trainer(self, setup: ClientSetup) -> Trainer:
        from fedtrain.backends.tensorflow.trainer import TensorFlowTrainer

        return TensorFlowTrainer(setup)

    def computing_with(self, model: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def scorer(self, setup: ScoringSetup) -> Scorer:
        from fedtrain.backends.tensorflow.scorer import TensorFlowScorer

        return TensorFlowScorer(setup)

    def save_saved_model(self, model: Any, path: Path, task: Task) -> None:
        import keras

        spec = _input_spec(task.input_shape, task.input_dtype)
        with user_code.blaming("Exporting a SavedModel"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not is_keras_2():
                model.export(str(path), "tf_saved_model", input_signature=[spec], verbose=False)
                return
            archive = keras.export.ExportArchive()
            archive.track(model)
            archive.add_endpoint("serve", lambda x: model(x, training=False), [spec])
            with contextlib.redirect_stdout(io.StringIO()):
                archive.write_out(str(path))


def _input_spec(shapes: Any, dtypes: Any, name: str = "") -> Any:
    """Each array is named by its keys, and else as `inputs`, or `inputs_0`, `inputs_1`..."""
    import tensorflow as tf

    if isinstance(dtypes, dict):
        prefix = name and f"{name}_"
        return {key: _input_spec(shapes[key], dtypes[key], f"{prefix}{key}") for key in dtypes}
    name = name or "inputs"
    if isinstance(dtypes, tuple | list):
        return [_input_spec(shapes[i], dtype, f"{name}_{i}") for i, dtype in enumerate(dtypes)]
    return tf.TensorSpec((None, *shapes), dtypes, name)
