import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from continual_jax.data import cifar100, tiny_imagenet
from continual_jax.errors import UserError

# Two records: coarse label, fine label, then the red, green and blue planes.
RECORDS = b"".join(
    bytes([coarse, fine]) + bytes([10]) * 1024 + bytes([20]) * 1024 + bytes(range(256)) * 4
    for coarse, fine in ((3, 42), (19, 99))
)


def write_cifar(directory):
    (directory / "cifar-100-binary").mkdir(parents=True)
    (directory / "cifar-100-binary/train.bin").write_bytes(RECORDS)
    return directory / "cifar-100-binary"


def write_tiny_imagenet(directory):
    root = directory / "tiny-imagenet-200"
    shades = {"train/n2/images/a.JPEG": 200, "train/n1/images/b.JPEG": 50, "val/images/v.JPEG": 90}
    for name, shade in shades.items():
        (root / name).parent.mkdir(parents=True)
        Image.new("L", (64, 64), shade).save(root / name)
    (root / "wnids.txt").write_text("n2\nn1\n")
    (root / "train/n2/n2_boxes.txt").write_text("a.JPEG\t0\t0\t63\t63\n")
    (root / "train/n1/n1_boxes.txt").write_text("b.JPEG\t0\t0\t63\t63\n")
    (root / "val/val_annotations.txt").write_text("v.JPEG\tn2\t0\t0\t63\t63\n")
    return root


def make_archive(root, output_directory):
    kind = "gztar" if root.name.startswith("cifar") else "zip"
    return Path(shutil.make_archive(output_directory / root.name, kind, root.parent, root.name))


def make_data_directories(tmp_path, write_dataset):
    root = write_dataset(tmp_path / "unpacked")
    return root, root.parent, make_archive(root, tmp_path / "packed").parent


def test_cifar_planes_load_as_channels_from_an_archive_or_directory(tmp_path):
    for directory in make_data_directories(tmp_path, write_cifar):
        x, y = cifar100.load("train", directory)
        assert y.tolist() == [42, 99]
        assert x[1, 1, 2].tolist() == [10, 20, 34]


def test_tiny_imagenet_is_labelled_by_sorted_id_and_grey_becomes_rgb(tmp_path):
    for directory in make_data_directories(tmp_path, write_tiny_imagenet):
        train, test = (tiny_imagenet.load(part, directory) for part in ("train", "test"))
        assert (train.y.tolist(), test.y.tolist()) == ([0, 1], [1])
        assert train.x[:, 5, 5].tolist() == [[50] * 3, [200] * 3]


@pytest.mark.parametrize(
    ("source", "write_dataset", "relative_path", "message"),
    [
        (cifar100, write_cifar, "train.bin", r"train\.bin is truncated"),
        (
            tiny_imagenet,
            write_tiny_imagenet,
            "train/n1/images/b.JPEG",
            r"b\.JPEG is missing or damaged",
        ),
    ],
)
def test_a_truncated_file_or_archive_is_reported(
    tmp_path, source, write_dataset, relative_path, message
):
    root = write_dataset(tmp_path / "unpacked")
    archive = make_archive(root, tmp_path / "packed")
    for path in (root / relative_path, archive):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=message):
        source.load("train", root)
    with pytest.raises(UserError, match=f"{archive.name} is .* damaged"):
        source.load("train", archive.parent)


@pytest.mark.parametrize(
    ("source", "write_dataset"), [(cifar100, write_cifar), (tiny_imagenet, write_tiny_imagenet)]
)
def test_downloads_are_verified_and_cached(tmp_path, monkeypatch, source, write_dataset):
    archive = make_archive(write_dataset(tmp_path / "unpacked"), tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=archive.parent)
    monkeypatch.setenv("CONTINUAL_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(source, "URL", f"http://127.0.0.1:{server.server_port}/{archive.name}")
        with pytest.raises(UserError, match="checksum is wrong"):
            source.load("train")
        checksum = hashlib.md5(archive.read_bytes()).hexdigest()
        monkeypatch.setattr(source, "CHECKSUM", f"md5:{checksum}")
        source.load("train")
        server.shutdown()
    assert len(source.load("train").y) == 2


@pytest.mark.slow
def test_real_cifar_has_its_published_sizes_and_channel_means(data_dir):
    x, y = cifar100.load("train", data_dir("cifar-100"))
    assert np.bincount(y).tolist() == [500] * 100
    np.testing.assert_allclose(x[::5].mean(axis=(0, 1, 2)) / 255, [0.507, 0.487, 0.441], atol=0.005)


@pytest.mark.slow
def test_real_tiny_imagenet_has_fifty_test_images_of_each_class(data_dir):
    x, y = tiny_imagenet.load("test", data_dir("tiny-imagenet"))
    assert x.shape == (10_000, 64, 64, 3)
    assert np.bincount(y).tolist() == [50] * 200
