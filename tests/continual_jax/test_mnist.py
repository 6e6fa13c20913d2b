import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest

from continual_jax.data import digits, mnist
from continual_jax.errors import UserError

IMAGES = np.arange(3 * 28 * 28).astype(np.uint8).reshape(3, 28, 28)
FILES = {
    "train-images-idx3-ubyte": struct.pack(">4I", 0x803, 3, 28, 28) + IMAGES.tobytes(),
    "train-labels-idx1-ubyte": struct.pack(">2I", 0x801, 3) + bytes([7, 0, 9]),
}


def write_mnist(directory, suffix=".gz"):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (directory / f"{name}{suffix}").write_bytes(gzip.compress(content) if suffix else content)


@pytest.mark.parametrize("subdirectory", ["", "mnist", "MNIST/raw"])
@pytest.mark.parametrize("suffix", [".gz", ""])
def test_raw_and_gzipped_files_load_from_the_standard_subdirectories(
    tmp_path, subdirectory, suffix
):
    write_mnist(tmp_path / subdirectory, suffix)
    x, y = mnist.load("train", tmp_path)
    np.testing.assert_array_equal(x[..., 0], IMAGES)
    assert y.tolist() == [7, 0, 9]


@pytest.mark.parametrize("suffix", [".gz", ""])
@pytest.mark.parametrize("length", [0, 5, 100])
def test_a_truncated_file_is_reported(tmp_path, suffix, length):
    write_mnist(tmp_path, suffix)
    path = tmp_path / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=f"{path.name} is truncated"):
        mnist.load("train", tmp_path)


def test_a_missing_file_is_reported(tmp_path):
    write_mnist(tmp_path)
    with pytest.raises(UserError, match=r"t10k-images-idx3-ubyte\.gz is missing"):
        mnist.load("test", tmp_path)


def test_downloads_are_verified_and_cached(tmp_path, monkeypatch):
    server_directory = tmp_path / "served"
    write_mnist(server_directory)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=server_directory)
    monkeypatch.setenv("CONTINUAL_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(mnist, "URL", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(UserError, match="checksum is wrong"):
            mnist.load("train")
        for path in server_directory.iterdir():
            checksum = f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"
            monkeypatch.setitem(mnist.CHECKSUMS, path.stem, checksum)
        assert mnist.load("train").y.tolist() == [7, 0, 9]
        server.shutdown()
    assert mnist.load("train").y.tolist() == [7, 0, 9]
    with pytest.raises(UserError, match=r"could not download.*--data-dir"):
        mnist.load("test")


def test_real_mnist_has_its_published_sizes_and_mean(data_dir):
    train, test = (mnist.load(part, data_dir("mnist")) for part in ("train", "test"))
    assert (train.x.shape, test.x.shape) == ((60_000, 28, 28, 1), (10_000, 28, 28, 1))
    assert train.x.mean() / 255 == pytest.approx(0.1307, abs=1e-4)


def test_the_digits_split_is_disjoint():
    train, test = ({x.tobytes() for x in digits.load(part).x} for part in ("train", "test"))
    assert len(train) + len(test) == len(train | test) == 1797
