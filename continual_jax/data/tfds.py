"""Loads `tfds:NAME`: any image-classification dataset of TensorFlow Datasets."""

import importlib.util
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from continual_jax.data import files, images
from continual_jax.data.labelled import Rows, to_dataset
from continual_jax.data.split import Dataset
from continual_jax.errors import UserError, require

_INSTALL_HINT = 'needs TensorFlow: pip install "continual-jax[tensorflow]"'
_TEST_SPLITS = ("test", "validation", "val")
_original_decode = tfds.features.Image.decode_example_np


def _decode_in_colour(feature: Any, encoded: bytes) -> np.ndarray:
    """Decodes `encoded` with the channel count that `feature` declares, as TensorFlow does.

    Without TensorFlow, TFDS returns palette indices and CMYK values as if they were RGB or grey.
    """
    mode = {1: "L", 3: "RGB", 4: "RGBA"}.get(feature.shape[-1])
    with Image.open(io.BytesIO(encoded)) as image:
        if mode and image.mode in ("1", "P", "PA", "LA", "CMYK"):
            return np.atleast_3d(np.asarray(image.convert(mode)))
    return np.asarray(_original_decode(feature, encoded))


tfds.features.Image.decode_example_np = _decode_in_colour


def load(name: str, data_dir: Path | None, pixels: int | None, with_test: bool) -> Dataset:
    """Loads the TFDS dataset `name`.

    Args:
      name: the dataset's name in TFDS.
      data_dir: a directory in which it is already prepared, which is never written. If None, the
        dataset is prepared in the cache.
      pixels: the side length to resize images to. If None, they are resized to 32 only if their
        sizes vary.
      with_test: whether to read a test or validation split.
    """
    try:
        builder = tfds.builder(name, data_dir=data_dir or files.get_cache_directory() / "tfds")
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise UserError(f"TensorFlow Datasets has no dataset {name!r}") from error
    keys, features = list(builder.info.supervised_keys or ()), builder.info.features
    feature_types = [
        type(features[key]) for key in keys if isinstance(key, str) and key in features
    ]
    require(
        feature_types == [tfds.features.Image, tfds.features.ClassLabel],
        f"tfds:{name} is not an image-classification set: it has no pair of an image and a class",
    )
    if not builder.is_prepared():
        require(data_dir is None, f"{name} is not prepared in {data_dir}: run `tfds build` there")
        _download_and_prepare(builder, name)
    splits = builder.info.splits
    require("train" in splits, f"tfds:{name} has no split named train, only {', '.join(splits)}")
    pixel_dtype = np.dtype(features[keys[0]].np_dtype)
    require(pixel_dtype == np.uint8, f"tfds:{name} has pixels of {pixel_dtype}, and not bytes")
    *sides, channels = features[keys[0]].shape
    if pixels is not None or None in sides:
        sides = [images.DEFAULT_SIDE if pixels is None else pixels] * 2
    shape = (*sides, 1 if channels == 1 else 3)

    def read_split(split: str) -> Rows:
        x = images.allocate(splits[split].num_examples, shape)
        y = np.empty(len(x), np.int64)
        for row, example in enumerate(_iterate_examples(builder, split, name)):
            x[row], y[row] = _resize_to_shape(example[keys[0]], shape, name), example[keys[1]]
        return Rows(x, y, None, lambda row: f"tfds:{name}, {split} example {row}")

    test_splits = [split for split in _TEST_SPLITS if split in splits]
    # Some sets keep their test labels private, and mark them −1.
    test = next(
        (rows for rows in map(read_split, test_splits * with_test) if rows.y.min() >= 0), None
    )
    require(test or not test_splits or not with_test, f"tfds:{name} has no labels to test on")
    dataset = to_dataset(read_split("train"), test, split_test=not test_splits, benchmark=True)
    # Identify the data by its version and sizes, since JPEG decoders differ in rounding.
    sizes = {split: int(splits[split].num_bytes) for split in splits}
    return dataset._replace(source=(builder.info.full_name, sizes, shape))


def _has_array_record() -> bool:
    return importlib.util.find_spec("array_record") is not None


def _download_and_prepare(builder: Any, name: str) -> None:
    """Downloads and prepares `builder`'s dataset, as ArrayRecord if available or else TFRecord."""
    require(importlib.util.find_spec("tensorflow"), f"preparing tfds:{name} {_INSTALL_HINT}")
    try:
        builder.download_and_prepare(
            file_format="array_record" if _has_array_record() else "tfrecord"
        )
    # Each dataset runs its own code, which may raise anything.
    except Exception as error:
        raise UserError(
            f"could not download and prepare tfds:{name} ({type(error).__name__}): "
            f"run `tfds build {name} --data_dir DIR` elsewhere, and pass DIR as --data-dir"
        ) from error


def _iterate_examples(builder: Any, split: str, name: str) -> Iterable[Any]:
    """Returns the examples of `split` as dicts of NumPy arrays, without shuffling."""
    require(
        builder.info.file_format.value != "array_record" or _has_array_record(),
        f"tfds:{name} is prepared as ArrayRecord, which TFDS installs on Linux alone: "
        f"run `tfds build {name} --file_format tfrecord`",
    )
    if builder.info.file_format.value != "tfrecord":
        return builder.as_data_source(split)
    require(
        importlib.util.find_spec("tensorflow"), f"reading tfds:{name} as TFRecord {_INSTALL_HINT}"
    )
    return builder.as_dataset(split, shuffle_files=False).as_numpy_iterator()


def _resize_to_shape(image: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Returns `image` resized to `shape`. `name` is the dataset's, for the error message."""
    if image.shape == shape:
        return image
    image = image.reshape(*image.shape[:2], -1)
    require(image.shape[2] <= 4, f"tfds:{name} has images of {image.shape[2]} channels")
    pil_image = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    return images.resize_image(pil_image, shape)
