"""Real S3 and GCS emulators on loopback, with every way to the real services closed."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import pytest

BUCKET = "runs"

# One request at a time: moto checks a write's condition and writes in two steps, and S3 in one.
_SERVE_S3 = """
import sys, threading
from moto.server import MotoRequestHandler, create_backend_app
from werkzeug.serving import run_simple
moto, lock = create_backend_app("s3"), threading.Lock()
def app(*request):
    with lock:
        return moto(*request)
run_simple("127.0.0.1", int(sys.argv[1]), app, threaded=True, request_handler=MotoRequestHandler)
"""
_SERVE_GCS = f"""
import sys, threading
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="{BUCKET}").start()
threading.Event().wait()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _serving(program, port, environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**environment, "no_proxy": "*", "NO_PROXY": "*"}.items():
            patch.setenv(name, value)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-c", program, str(port)], **quiet) as server:
            try:
                while not _listens(port):
                    assert server.poll() is None, f"the emulator did not start: {program}"
                    time.sleep(0.05)
                yield
            finally:
                server.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def s3():
    """Yields the URL of an empty bucket."""
    port = free_port()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    with _serving(_SERVE_S3, port, environment):
        import s3fs

        s3fs.S3FileSystem.clear_instance_cache()  # One may remember an earlier emulator's port.
        yield new_s3_bucket(BUCKET)


def new_s3_bucket(name):
    """Returns its URL. Only for use inside `s3`."""
    import s3fs

    s3fs.S3FileSystem().mkdir(name)
    return f"s3://{name}"


@contextlib.contextmanager
def gcs():
    port = free_port()
    environment = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}", "NO_GCE_CHECK": "true"}
    with _serving(_SERVE_GCS, port, environment):
        yield f"gs://{BUCKET}"
