"""Downloads, from a server on loopback that stands in for the publishers'."""

import concurrent.futures
import dataclasses
import gzip
import hashlib
import http.server
import io
import json
import lzma
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest

from fedtrain.core.errors import FedtrainError
from fedtrain.data import download, inference, named
from fedtrain.data.loading import federated_data
from tests.data.writers import idx_bytes, write_sqlite
from tests.support import REPO

IMAGES = np.zeros((20, 28, 28), np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        content = server.files.get(self.path[1:])
        fault = server.faults.pop(0) if server.faults else None
        if content is None or fault == "busy":
            self.send_error(503 if fault else 404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault else content)
        if fault == "stall":
            server.stalled.set()
            self.rfile.read()  # Until the client is gone.

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "_RETRY_DELAYS_SECS", [0] * len(download._RETRY_DELAYS_SECS))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.faults = {}, [], []
        server.stalled = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"

        def publish(name, files):
            """Serves the set's files, and puts their hashes in place of the published ones."""
            known = named.SETS[name]
            assert set(files) == set(known.files)
            server.files.update(files)
            hashes = {}
            for file, digest in known.files.items():
                kind = digest and digest.partition(":")[0]
                hashes[file] = kind and f"{kind}:{hashlib.new(kind, files[file]).hexdigest()}"
            monkeypatch.setitem(named.SETS, name, dataclasses.replace(known, files=hashes))

        server.publish = publish
        server.load = lambda name, **flags: federated_data(name, data_mirror=server.url, **flags)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def mnist():
    file = io.BytesIO()
    np.savez(file, x_train=IMAGES, y_train=LABELS, x_test=IMAGES[:5], y_test=LABELS[:5])
    return {"mnist.npz": file.getvalue()}


def fashion_mnist():
    arrays = {"images-idx3": IMAGES, "labels-idx1": LABELS}
    return {
        f"{part}-{name}-ubyte.gz": gzip.compress(idx_bytes(array[:count]))
        for part, count in (("train", 20), ("t10k", 5))
        for name, array in arrays.items()
    }


def database(folder, name, features, splits=("train", "test")):
    path = write_sqlite(folder / name, {split: {split: features} for split in splits})
    return {f"{name}.lzma": lzma.compress(path.read_bytes(), lzma.FORMAT_ALONE, preset=0)}


def tar_bz2(name, text):
    packed, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(text)
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        archive.addfile(member, io.BytesIO(text.encode()))
    return {f"{name}.tar.bz2": packed.getvalue()}


@pytest.mark.parametrize("files", [mnist, fashion_mnist])
def test_a_set_is_downloaded_once(files, mirror):
    name = files.__name__
    mirror.publish(name, files())
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(mirror.load, [name] * 3))
    assert sorted(mirror.requests) == sorted(f"/{file}" for file in files())
    for data in loaded:
        assert (data.task.input_shape, data.task.num_outputs) == ((28, 28, 1), 10)
        assert sum(client.num_examples for client in data.train) == 20
        assert data.test[0].num_examples == 5


@pytest.mark.parametrize(
    ("name", "prefix", "classes"), [("emnist", "all", 62), ("emnist_digits", "digits_only", 10)]
)
def test_emnist(name, prefix, classes, mirror, tmp_path):
    splits = ("all_train", "all_test", "digits_only_train", "digits_only_test")
    features = {"pixels": np.ones((2, 784)), "label": [0, 1]}
    mirror.publish(name, database(tmp_path, "emnist_all.sqlite", features, splits))
    data = mirror.load(name)
    assert (data.train[0].id, data.test[0].id) == (f"{prefix}_train", f"{prefix}_test")
    assert (data.task.input_shape, data.task.num_outputs) == ((28, 28, 1), classes)


def test_shakespeare(mirror, tmp_path):
    mirror.publish("shakespeare", database(tmp_path, "shakespeare.sqlite", {"snippets": ["Ay."]}))
    task = mirror.load("shakespeare").task
    assert (task.kind, task.input_shape, task.num_outputs) == ("next_token", (80,), 90)


def test_cifar100(mirror, tmp_path):
    features = {"image": np.full((2, 3072), 255), "label": [0, 99], "coarse_label": [19, 0]}
    mirror.publish("cifar100", database(tmp_path, "cifar100.sqlite", features))
    task = mirror.load("cifar100", model="resnet18_gn").task
    assert (task.input_shape, task.num_outputs) == ((24, 24, 3), 100)
    task = mirror.load("cifar100", label_column="coarse_label").task
    assert (task.input_shape, task.num_outputs) == ((32, 32, 3), 20)


def test_stackoverflow_uses_the_published_counts(mirror, tmp_path):
    features = {"tokens": ["a b"], "title": ["b"], "tags": ["go"], "score": [-1]}
    files = database(tmp_path, "stackoverflow.sqlite", features, ("train", "heldout", "test"))
    files |= tar_bz2("stackoverflow.word_count", "a\t9\nthe\t10\nrare\t1\n")
    files |= tar_bz2("stackoverflow.tag_count", json.dumps({"go": 5, "c": 70}))
    mirror.publish("stackoverflow", files)
    data = mirror.load("stackoverflow", model="word_lstm", vocabulary_size=2)
    assert inference.token_names(data.assets)[1:-3] == ["the", "a"]
    assert data.validation[0].id == "heldout"
    assert mirror.load("stackoverflow", model="tag_regression").task.class_names == ("c", "go")


def test_a_wrong_hash_keeps_nothing(mirror, own_cache):
    mirror.files.update(mnist())
    with pytest.raises(FedtrainError, match=r"sha256 hash \w+, not 731c5ac6"):
        mirror.load("mnist")
    assert not list(own_cache.rglob("*.npz"))


def test_a_broken_download_is_tried_again(mirror):
    mirror.publish("mnist", mnist())
    mirror.faults = ["cut"] * 3 + ["busy", "cut"]
    with pytest.raises(FedtrainError, match=r"Cannot download .* it ended after"):
        mirror.load("mnist")
    assert mirror.load("mnist").test[0].num_examples == 5
    assert len(mirror.requests) == 6


def test_a_missing_file_says_what_to_do(mirror):
    with pytest.raises(FedtrainError, match=r"Not Found.*give its path as --data"):
        mirror.load("mnist")
    assert len(mirror.requests) == 1


def test_a_killed_download_leaves_no_half_set(mirror, own_cache):
    mirror.publish("mnist", mnist())
    mirror.faults = ["stall"]
    code = f"import fedtrain; fedtrain.federated_data('mnist', data_mirror={mirror.url!r})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=REPO) as job:
        has_stalled = mirror.stalled.wait(120)
        job.kill()
    assert has_stalled
    assert not (own_cache / "mnist").exists()
    assert mirror.load("mnist").test[0].num_examples == 5
    assert [path.parent.name for path in own_cache.rglob("*.npz")] == ["mnist"]


def test_a_terminal_shows_a_progress_bar(mirror, monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    mirror.publish("mnist", mnist())
    mirror.load("mnist")
    assert "mnist.npz: 100%" in terminal.getvalue()
