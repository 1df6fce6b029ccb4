"""Every source is a server on the loopback interface."""

import hashlib
import os
import shutil
import ssl
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from data_samples import digits, names_of, pictures, write_cifar, write_idx

from cnn_raw.data import load_dataset
from cnn_raw.data.readers import named as download
from cnn_raw.data.readers.named import NAMED
from cnn_raw.errors import UserError

ARCHIVE = "cifar-10-python.tar.gz"
FAULTS = {
    "403": "HTTP 403",
    "404": "HTTP 404",
    "503": "HTTP 503",
    "html": "wrong checksum",
    "stall": "timed out",
    "pause": "timed out",
    "half": "broke off",
}


class Handler(BaseHTTPRequestHandler):
    """/good/FILE serves the file; any other first step names a fault."""

    def do_GET(self):
        _, fault, name = self.path.split("/")
        self.server.asked.append(fault)
        if fault.isdigit():
            self.send_error(int(fault))
            return
        if fault != "stall":
            content = b"<html>Sign in</html>" if fault == "html" else self.server.files[name]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault in ("half", "pause") else content)
        if fault in ("stall", "pause"):
            self.server.waiting.set()
            self.server.finished.wait()

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Points every named data set at this server, which has a tiny CIFAR-10 and Fashion-MNIST."""
    write_cifar(tmp_path / "cifar" / "cifar-10-batches-py", *pictures())
    archive = Path(shutil.make_archive(str(tmp_path / "cifar-10-python"), "gztar", tmp_path / "cifar"))
    paths = [archive, *write_idx(tmp_path / "idx", *digits(120)).iterdir()]
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.asked = {path.name: path.read_bytes() for path in paths}, []
    server.waiting, server.finished = threading.Event(), threading.Event()

    def offer(*faults, scheme="http"):
        sources = tuple(f"{scheme}://127.0.0.1:{server.server_port}/{fault}/" for fault in faults)
        for name, named in list(NAMED.items()):
            sums = {file: hashlib.sha256(server.files.get(file, b"")).hexdigest() for file in named.downloads}
            monkeypatch.setitem(NAMED, name, replace(named, sources=sources, downloads=sums))
        if {"stall", "pause"} & set(faults):
            monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)

    server.offer = offer
    offer("good")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.finished.set()
    server.shutdown()
    server.server_close()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_download_happens_once(server, home):
    dataset = load_dataset("cifar10")
    assert (len(dataset.train), dataset.mirror_safe) == (10, True)
    (home / ARCHIVE).unlink()
    assert load_dataset("cifar10").fingerprint() == dataset.fingerprint()
    assert server.asked == ["good"]


def test_fashion_classes_have_names(server):
    assert names_of(load_dataset("fashion_mnist"))[:3] == ["Sneaker", "Pullover", "Trouser"]  # 7, 2, 1


def test_each_failing_source_gives_way_to_the_next(server):
    server.offer(*FAULTS, "good", "good")
    assert len(load_dataset("cifar10").train) == 10
    assert server.asked[: len(FAULTS) + 1] == [*FAULTS, "good"]


def test_when_all_fail_each_cause_is_listed_and_nothing_is_kept(server, home):
    server.offer(*FAULTS)
    with pytest.raises(UserError) as failure:
        load_dataset("cifar10")
    for fault, cause in FAULTS.items():
        assert f"/{fault}/{ARCHIVE} ({cause})" in str(failure.value)
    assert f"Put a copy of {ARCHIVE} in {home}, or use --data digits" in str(failure.value)
    assert files_in(home) == []


def test_a_manual_copy_needs_no_network(server, home):
    (home / ARCHIVE).write_bytes(server.files[ARCHIVE])
    assert len(load_dataset("cifar10").train) == 10
    assert server.asked == []


def test_half_an_archive_is_fetched_again(server, home):
    (home / ARCHIVE).write_bytes(server.files[ARCHIVE][:5000])
    assert len(load_dataset("cifar10").train) == 10
    assert server.asked == ["good"]


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 99)], ids=["lost", "cut"])
@pytest.mark.parametrize(
    ("name", "file"),
    [("cifar10", "cifar-10-batches-py/data_batch_5"), ("mnist", "mnist/t10k-images-idx3-ubyte.gz")],
)
def test_half_a_data_set_is_completed(home, name, file, damage):
    whole = load_dataset(name).fingerprint()
    damage(home / file)
    assert load_dataset(name).fingerprint() == whole


def test_a_kill_during_the_download(server):
    server.offer("pause")
    script = f"from cnn_raw.data.readers.named import *; NAMED['cifar10'] = {NAMED['cifar10']!r}\n"
    script += "from cnn_raw.data import load_dataset; load_dataset('cifar10')"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as child:
        reached = server.waiting.wait(120)
        child.kill()
    assert reached
    server.offer("good", "good")
    assert len(load_dataset("cifar10").train) == 10


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_a_bad_certificate_is_refused(server, home, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    server.offer("good", scheme="https")
    with pytest.raises(UserError, match="certificate could not be verified"):
        load_dataset("cifar10")
    assert (server.asked, files_in(home)) == ([], [])
