"""torchvision's real download code, pointed at a loopback server."""

import gzip
import hashlib
import io
import pickle
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.io import savemat
from torchvision import datasets

from fal_flower.data.readers.built_in import read_built_in
from fal_flower.support.errors import InputError
from tests.fal_flower.data.test_readers import idx

X = np.random.default_rng(0).integers(256, size=(4, 3, 32, 32), dtype=np.uint8)
Y = np.uint8([0, 1, 2, 3])


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = SimpleNamespace(files={}, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            content = state.files.get(self.path[1:])
            self.send_response(200 if content else 404)
            self.end_headers()
            self.wfile.write(content or b"")

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        state.url = f"http://127.0.0.1:{http.server_port}/"
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield state
        http.shutdown()


def serve_idx(kind, server, patch):
    for name, _ in kind.resources:
        server.files[name] = gzip.compress(idx(X[:, 0] if "images" in name else Y))
    patch(kind, "mirrors", [server.url])
    patch(kind, "resources", [(name, md5(content)) for name, content in server.files.items()])


def serve_svhn(kind, server, patch):
    file = io.BytesIO()
    savemat(file, {"X": X.transpose(2, 3, 1, 0), "y": np.where(Y, Y, 10)[:, None]})
    server.files["a.mat"] = file.getvalue()
    entry = [server.url + "a.mat", "a.mat", md5(file.getvalue())]
    patch(kind, "split_list", {"train": entry, "test": entry})


def serve_cifar(kind, server, patch):
    batch = pickle.dumps({"data": X.reshape(4, -1), "labels": Y.tolist(), "names": []})
    file, member = io.BytesIO(), tarfile.TarInfo(f"{kind.base_folder}/batch")
    member.size = len(batch)
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(batch))
    server.files["a.tar.gz"] = file.getvalue()
    patch(kind, "url", server.url + "a.tar.gz")
    patch(kind, "tgz_md5", md5(file.getvalue()))
    patch(kind, "train_list", [["batch", md5(batch)]])
    patch(kind, "test_list", [["batch", md5(batch)]])
    patch(kind, "meta", {"filename": "batch", "key": "names", "md5": md5(batch)})


@pytest.mark.parametrize(
    ("name", "kind", "serve", "channels"),
    [
        ("mnist", datasets.MNIST, serve_idx, 1),
        ("fashion-mnist", datasets.FashionMNIST, serve_idx, 1),
        ("svhn", datasets.SVHN, serve_svhn, 3),
        ("cifar10", datasets.CIFAR10, serve_cifar, 3),
        ("cifar100", datasets.CIFAR100, serve_cifar, 3),
    ],
)
def test_data_is_downloaded_once(server, monkeypatch, name, kind, serve, channels):
    serve(kind, server, monkeypatch.setattr)
    with ThreadPoolExecutor(3) as workers:
        results = list(workers.map(read_built_in, [name] * 3))
    for train, test, _ in results:
        np.testing.assert_array_equal(train.inputs, X[:, :channels])
        assert test.labels.tolist() == list("0123")
    assert len(server.requests) <= 2 * len(server.files)  # torchvision looks for redirects first


def test_a_failed_download_says_what_to_do(server, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "mirrors", [server.url])
    with pytest.raises(InputError, match=r"(?s)cannot download mnist.*Put the official files"):
        read_built_in("mnist")


def test_a_silent_server_times_out(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("fal_flower.data.readers.built_in._TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(datasets.CIFAR10, "url", f"http://127.0.0.1:{silent.getsockname()[1]}/")
        with pytest.raises(InputError, match="timed out"):
            read_built_in("cifar10")
