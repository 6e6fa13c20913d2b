import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from continual_jax.data.choice import DataChoice
from continual_jax.data.inputs import describe_dataset_inputs, infer_inputs
from continual_jax.data.loading import load_dataset
from continual_jax.errors import UserError

X, Y = np.arange(24.0).reshape(12, 2), np.array([30, 4, -1] * 4)


def load_test_dataset(data, with_test=True, **flags):
    return load_dataset(DataChoice(data, **flags), with_test)


def test_non_consecutive_labels_are_renumbered_and_an_explicit_test_set_is_used(tmp_path):
    np.savez(tmp_path / "data.npz", X=X, y=Y, x_test=X[:2] + 100, y_test=Y[:2])
    dataset = load_test_dataset(tmp_path / "data.npz")
    assert dataset.names == (-1, 4, 30)
    np.testing.assert_array_equal(dataset.train.x, X)
    assert dataset.test.x.tolist() == [[100, 101], [102, 103]]
    assert dataset.test.y.tolist() == [2, 1]


def test_tuning_uses_neither_the_test_arrays_nor_the_held_out_test_split():
    assert load_test_dataset({"x": X, "y": Y, "x_test": "unusable"}, with_test=False).test is None
    tuning, testing = (
        load_test_dataset({"x": X, "y": Y}, with_test) for with_test in (False, True)
    )
    assert not set(tuning.train.x.flat) & set(testing.test.x.flat)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"y": Y[:5]}, "one entry for each of 12"),
        ({"y": np.eye(3)[Y % 3]}, r"not the shape \(12, 3\)"),
        ({"x": np.where(X == 7, np.nan, X)}, r"x\[3\]: an input is missing"),
        ({"y": np.where(X[:, 0] == 4, np.nan, Y)}, r"x\[2\]: the label is missing"),
        ({"y": np.zeros(12)}, "more than one class"),
        ({"y": np.r_[Y[:11], 5]}, r"x\[11\]: the class 5 is too small"),
        ({"x_test": X}, "y_test is missing"),
        ({"x_test": X[:1], "y_test": [8]}, r"x_test\[0\]: 8 has no training examples"),
        ({"x_test": X[:, :1], "y_test": Y}, "differ in their shape"),
        ({"x_test": X, "y_test": Y, "task": Y % 2}, "task_test is missing"),
        ({"tasks": Y}, "did you mean 'task'"),
        ({"y": Y.astype(object)}, "cannot be read"),
    ],
)
def test_invalid_arrays_are_reported(tmp_path, overrides, message):
    np.savez(tmp_path / "data.npz", **{"x": X, "y": Y} | overrides)
    with pytest.raises(UserError, match=message):
        load_test_dataset(tmp_path / "data.npz")


def write_images(root):
    """Writes mid-grey images of class `grey` and white ones of class `train`, in many formats."""
    images = {
        "grey/1.png": Image.new("L", (9, 30), 128),
        "grey/2.PNG": Image.fromarray(np.full((5, 5), 128 << 8, np.uint16)),
        "grey/more/3.jpg": Image.new("RGB", (200, 100), (128,) * 3),
        "train/1.png": Image.new("RGBA", (8, 8), (0, 0, 0, 0)),
        "train/2.gif": Image.new("RGB", (8, 8), "white").convert("P"),
        "train/3.bmp": Image.new("1", (3, 3), 1),
        "loose.png": Image.new("L", (8, 8)),
        ".cache/1.png": Image.new("L", (8, 8)),
    }
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)
    for unrelated_name in ("grey/notes.txt", "grey/._1.png", "train/Thumbs.db", "README"):
        (root / unrelated_name).write_text("not an image")


@pytest.mark.parametrize(("parts", "sizes"), [(["."], (4, 2)), (["Train", "val"], (6, 6))])
def test_images_of_mixed_sizes_and_modes_load_and_other_files_are_ignored(tmp_path, parts, sizes):
    for part in parts:
        write_images(tmp_path / part)
    dataset = load_test_dataset(tmp_path, pixels=6)
    assert dataset.names == ("grey", "train")
    for (x, y), size in zip((dataset.train, dataset.test), sizes, strict=True):
        assert x.shape == (size, 6, 6, 3)
        assert (np.array([128, 255])[y] == x.T).all()


def test_an_unreadable_image_is_reported(tmp_path):
    write_images(tmp_path)
    path = tmp_path / "grey/more/3.jpg"
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(UserError, match=r"3\.jpg cannot be read"):
        load_test_dataset(tmp_path)


@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 8, 12), (13, 6, 6), (3, 4, 4)])
def test_channels_first_inputs_are_transposed_in_training_and_inference(shape):
    x = np.random.default_rng(0).integers(0, 256, (15, *shape), np.uint8)
    dataset = load_test_dataset({"x": x[:12], "y": Y, "x_test": x[12:], "y_test": Y[:3]})
    np.testing.assert_array_equal(dataset.test.x, x[12:].transpose(0, 2, 3, 1))
    for inputs in (describe_dataset_inputs(dataset, [dataset.train]), infer_inputs(x[:12], Y)):
        np.testing.assert_array_equal(inputs.conform(x[12:]), dataset.test.x)
        with pytest.raises(UserError, match="expected inputs"):
            inputs.conform(x.reshape(15, -1))


@pytest.mark.parametrize("shape", [(16, 16, 3), (3, 16, 3), (4, 4, 8), (6, 6, 13)])
def test_channels_last_inputs_are_not_transposed(shape):
    x = np.random.default_rng(0).normal(size=(12, *shape))
    assert load_test_dataset({"x": x, "y": Y}).train.x.shape[1:] == shape


def test_test_labels_that_are_all_numbers_match_training_labels_that_are_text():
    dataset = load_test_dataset(
        {"x": X, "y": ["1", "2", "x"] * 4, "x_test": -X[1:3], "y_test": ["2", "1"]}
    )
    assert dataset.test.y.tolist() == [1, 0]


def write_noise(root, *directories, count=3):
    rng = np.random.default_rng(0)
    for directory in directories:
        (root / directory).mkdir(parents=True)
        for index in range(count + ("rain" in directory.lower())):
            pixels = rng.integers(0, 256, (4, 4), np.uint8)
            Image.fromarray(pixels).save(root / directory / f"{index}.png")


@pytest.mark.parametrize("layout", ["{split}/{label}", "{label}/{split}"])
@pytest.mark.parametrize(
    "splits",
    ["train testing", "Training Eval", "TRAIN dev", "seg_train seg_test", "trainSet val2017"],
)
def test_split_directories_are_recognised_by_common_names(tmp_path, splits, layout):
    write_noise(tmp_path, *(layout.format(split=s, label=c) for s in splits.split() for c in "ab"))
    dataset = load_test_dataset(tmp_path, pixels=4)
    assert (dataset.names, len(dataset.train.y), len(dataset.test.y)) == (("a", "b"), 8, 6)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train/a train/b exam/a", "the directory exam is no split"),
        ("learn/a learn/b test/a", "the directory learn is no split"),
        ("train/a train/b test/a testing/a", "test and testing are both"),
        ("val/a test/a", "no directory for training"),
        ("train test", "splits but no classes"),
        ("train/a train/b test", "test has no examples in a directory for each class"),
    ],
)
def test_ambiguous_split_directories_are_rejected(tmp_path, directories, message):
    write_noise(tmp_path, *directories.split())
    with pytest.raises(UserError, match=message):
        load_test_dataset(tmp_path)


def save_16_bit_png(path, pixel):
    """Writes a 2 × 2 PNG of one colour, with 16 bits a channel, which Pillow cannot write."""

    def make_chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = struct.pack(">IIBBBBB", 2, 2, 16, {2: 4, 3: 2, 4: 6}[len(pixel)], 0, 0, 0)
    rows = (b"\0" + np.array(pixel * 2, ">u2").tobytes()) * 2
    chunks = (
        make_chunk(b"IHDR", header)
        + make_chunk(b"IDAT", zlib.compress(rows))
        + make_chunk(b"IEND", b"")
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def make_grey_writer(dtype):
    return lambda path, level: Image.fromarray(np.full((2, 2), level, dtype)).save(path)


@pytest.mark.parametrize(
    ("suffix", "save", "levels"),
    [
        ("png", make_grey_writer(np.uint16), (50, 100)),
        ("tiff", make_grey_writer(">u2"), (30_000, 30_001)),
        ("pgm", make_grey_writer(np.uint16), (300, 4095)),
        ("tiff", make_grey_writer(np.int32), (-5, 70_000)),
        ("tiff", make_grey_writer(np.float32), (0.25, 0.5)),
        ("png", lambda path, level: save_16_bit_png(path, [level] * 3), (50, 1000)),
        ("png", lambda path, level: save_16_bit_png(path, [level] * 3 + [65535]), (50, 1000)),
    ],
)
def test_high_bit_depth_images_preserve_every_level(tmp_path, suffix, save, levels):
    for name, level in zip("ab", levels, strict=True):
        (tmp_path / name).mkdir()
        for index in range(3):
            save(tmp_path / name / f"{index}.{suffix}", level)
    dataset = load_test_dataset(tmp_path, pixels=4)
    x, y = describe_dataset_inputs(dataset, [dataset.train]).raw(*dataset.train)
    assert (np.array(levels)[y] == x.T).all()


def test_unsupported_high_bit_depth_images_are_rejected(tmp_path):
    write_noise(tmp_path, "a", "b")
    make_grey_writer(np.uint16)(tmp_path / "a/1.png", 200)
    with pytest.raises(UserError, match=r"1\.png has more than 8 bits a pixel, of unknown range"):
        load_test_dataset(tmp_path)
    save_16_bit_png(tmp_path / "a/1.png", [200, 65535])
    with pytest.raises(UserError, match=r"1\.png cannot be read: save its 16-bit channels"):
        load_test_dataset(tmp_path)


ORANGE = Image.new("RGB", (8, 8), (255, 102, 0))


@pytest.mark.parametrize(("mode", "kind"), [("P", "png"), ("CMYK", "jpeg"), ("RGBA", "png")])
def test_colours_are_preserved_in_any_mode_from_a_file_or_from_tfds(tmp_path, mode, kind):
    from continual_jax.data import images, tfds

    ORANGE.convert(mode).save(file := io.BytesIO(), kind)
    (tmp_path / "image").write_bytes(file.getvalue())
    decoded = tfds.tfds.features.Image().decode_example_np(file.getvalue())
    for image in (
        images.decode(tmp_path / "image", images.Framing(4)),
        tfds._resize_to_shape(decoded, (4, 4, 3), "set"),
    ):
        assert (image == (255, 102, 0)).all()


def test_exif_orientation_is_applied(tmp_path):
    from continual_jax.data import images

    pixels, exif = np.arange(16, dtype=np.uint8).reshape(4, 4), Image.Exif()
    exif[274] = 6  # The EXIF orientation for a 90° rotation.
    Image.fromarray(pixels).save(tmp_path / "photo.png", exif=exif)
    upright = images.decode(tmp_path / "photo.png", images.Framing(4))[..., 0]
    np.testing.assert_array_equal(upright, np.rot90(pixels, -1))


def test_a_directory_is_identified_by_its_files_and_not_by_its_path_or_decoder(
    tmp_path, monkeypatch
):
    from continual_jax.data import images

    def get_identity(root, pixels=4):
        return repr(load_test_dataset(root, pixels=pixels).identity)

    for name in ("here", "there"):
        write_noise(tmp_path / name, "a", "b")
    original_identity, decode = get_identity(tmp_path / "here"), images.decode
    monkeypatch.setattr(images, "decode", lambda *arguments: decode(*arguments) ^ 1)
    assert (
        original_identity == get_identity(tmp_path / "there") != get_identity(tmp_path / "there", 5)
    )
    ORANGE.save(tmp_path / "there/a/0.png")
    assert get_identity(tmp_path / "there") != original_identity
