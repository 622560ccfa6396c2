"""Downloads that break off, from servers on loopback with and without TLS."""

import contextlib
import hashlib
import http.server
import os
import ssl
import subprocess
import threading

import numpy as np
import pytest

from fedtrain.core.errors import StorageError
from fedtrain.data import download, named
from tests.support import run_cli

CONTENT, OTHER = (np.random.default_rng(seed).bytes(10_000) for seed in range(2))
DIGEST = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


class Handler(http.server.BaseHTTPRequestHandler):
    """Sends 1,000 bytes for each of the server's `faults`, and then all that is asked for."""

    def do_GET(self):
        server = self.server
        if server.status:
            self.send_error(server.status)
            return
        tag = f'"{hashlib.sha256(server.content).hexdigest()}"'
        asked = int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(asked)
        start = asked if server.takes_ranges and self.headers.get("If-Range", tag) == tag else 0
        if start >= len(server.content):
            self.send_error(416)
            return
        rest, size = server.content[start:], len(server.content)
        fault = server.faults.pop(0) if server.faults else None
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(rest) + (fault == "after the end")))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        if server.has_tags:
            self.send_header("ETag", tag)
        self.end_headers()
        self.wfile.write(rest if fault in (None, "after the end") else rest[:1000])
        if fault == "replaced":
            server.content = OTHER
        if fault == "bad record":
            os.write(self.connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def serving(tls=None):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(content=CONTENT, faults=[], starts=[], status=None)
        server.takes_ranges = server.has_tags = True
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def direct_and_quick(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "_RETRY_DELAYS_SECS", (0, 0))


@pytest.fixture
def server():
    with serving() as server:
        yield server


def fetched(server, folder, digest=DIGEST):
    download.download(f"{server.url}/a", folder / "a", digest, is_mirror=True)
    return (folder / "a").read_bytes()


@pytest.mark.parametrize(("has_tags", "digest"), [(True, None), (False, DIGEST)])
def test_each_attempt_goes_on_from_the_last(has_tags, digest, server, tmp_path):
    server.has_tags, server.faults = has_tags, ["cut"] * 6
    assert fetched(server, tmp_path, digest) == CONTENT
    assert server.starts == [0, 1000, 2000, 3000, 4000, 5000, 6000]


def test_a_server_without_ranges_starts_again(server, tmp_path):
    server.takes_ranges, server.faults = False, ["cut"] * 2
    assert fetched(server, tmp_path) == CONTENT


def test_a_refused_range_starts_again(server, tmp_path):
    server.faults = ["after the end"]
    assert fetched(server, tmp_path) == CONTENT
    assert server.starts == [0, 10_000, 0]


@pytest.mark.parametrize("has_tags", [True, False])
def test_two_versions_are_never_joined(has_tags, server, tmp_path):
    server.has_tags, server.faults = has_tags, ["replaced"]
    assert fetched(server, tmp_path, digest=None) == OTHER


def test_a_mirror_on_a_disk(tmp_path):
    (tmp_path / "source").write_bytes(CONTENT)
    download.download((tmp_path / "source").as_uri(), tmp_path / "a", DIGEST, is_mirror=True)
    assert (tmp_path / "a").read_bytes() == CONTENT


def test_tls_errors(tmp_path, monkeypatch, warnings_logged):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    with serving(tls) as server:
        with pytest.raises(StorageError, match=r"Cannot download .*CERTIFICATE_VERIFY_FAILED"):
            fetched(server, tmp_path)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        server.faults = ["bad record"]
        assert fetched(server, tmp_path) == CONTENT
    assert server.starts == [0, 1000]
    assert "BAD_RECORD_MAC" in warnings_logged()


@pytest.mark.parametrize(
    ("mirror", "answer", "status", "message"),
    [
        ("{url}", 503, 1, "Service Unavailable. Check the network"),
        ("{url}", None, 1, "hash"),
        ("{url}", 404, 2, "Not Found. Correct --data_mirror"),
        ("file://{folder}", None, 2, "No such file"),
        ("http://127.0.0.1:port", None, 2, "Correct --data_mirror"),
    ],
)
def test_only_a_wrong_flag_exits_with_2(mirror, answer, status, message, server, tmp_path):
    server.status = answer
    flag = "--data_mirror=" + mirror.format(url=server.url, folder=tmp_path)
    outcome = run_cli("train", "--data=mnist", flag, f"--root_output_dir={tmp_path}", status=status)
    assert message in outcome.stderr
    assert "space" not in outcome.stderr


def test_a_file_missing_at_its_publisher_is_no_mistake(server, tmp_path):
    server.status = 404
    with pytest.raises(StorageError, match="Not Found"):
        download.download(f"{server.url}/a", tmp_path / "a", None, is_mirror=False)


def test_a_download_without_a_hash_that_does_not_unpack(server, tmp_path, monkeypatch, own_cache):
    monkeypatch.setitem(named.SETS, "cifar100", named.NamedSet("a", server.url, {"a.db.xz": None}))
    outcome = run_cli("train", "--data=cifar100", f"--root_output_dir={tmp_path}", status=1)
    assert "cannot be unpacked" in outcome.stderr
    assert os.listdir(own_cache) == [".a.lock"]
