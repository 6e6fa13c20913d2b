"""Loads user-supplied images or texts from a tree with one directory per class."""

import hashlib
import logging
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from continual_jax.data import images
from continual_jax.data.delimited import read_text
from continual_jax.data.labelled import Rows, split_rows, to_dataset
from continual_jax.data.labels import sort_labels
from continual_jax.data.split import Dataset
from continual_jax.errors import require

_TEXT_SUFFIX = re.compile(r"(\.(txt|text|md|eml))?", re.IGNORECASE)
IMAGE_SUFFIX = re.compile(r"\.(avif|bmp|gif|heic|jfif|jpe?g|p[bgp]m|png|tiff?|webp)", re.IGNORECASE)
# Directory name patterns. The first split after "train" that is present is the test set.
_SPLIT_PATTERNS = {
    "train": "train|training|trn",
    "test": "test|testing|tests|tst",
    "eval": "eval|evaluation|hold.?out|held.?out",
    "val": "val|valid|validate|validation",
    "dev": "dev|development",
}
_EXPECTED_LAYOUT = "train/CLASS/ beside test/CLASS/, or a directory for each class"

_THUMBNAIL_SIDE = 32  # Images that are equal when resized to this side length are duplicates.

# The components of each file's path, relative to the root.
Listing = list[tuple[str, ...]]


def has_images(root: Path) -> bool:
    """Returns whether any subdirectory of `root` contains an image."""
    return bool(_list_files(root, IMAGE_SUFFIX))


def load(root: Path, pixels: int, with_test: bool) -> Dataset:
    """Loads `root/CLASS/…`, or `root/train/CLASS/…` and `root/test/CLASS/…`, as RGB images.

    Images are resized to `pixels` by `pixels`. A test directory is read only if `with_test` is set.
    If there is none, a test set is split from the training data.
    """
    (train_files, *test_listings), class_depth = _list_split_files(root, IMAGE_SUFFIX, "images")
    parts = [
        _read_images(root, paths, class_depth, pixels)
        for paths in (train_files, *test_listings[:with_test])
    ]
    rows, hashes = zip(*parts, strict=True)
    dataset = to_dataset(rows[0], rows[1] if len(rows) > 1 else None, split_test=not test_listings)
    if dataset.train.x.dtype != np.uint8:  # Few cameras use the full 16-bit range.
        dataset = dataset._replace(brightest=float(dataset.train.x.max()) or 1)
    # Identify the data by file hashes, since JPEG decoders differ in rounding.
    return dataset._replace(source=(*hashes, pixels))


def load_items(root: Path, is_text: bool, encoding: str | None, with_test: bool) -> Dataset:
    """Loads the same layouts as `load` into `Dataset.items`, with item indices as the inputs.

    The items are texts decoded with `encoding` if `is_text` is set, and otherwise image paths.
    """
    (train_files, *test_listings), class_depth = _list_split_files(
        root, *((_TEXT_SUFFIX, "images or texts") if is_text else (IMAGE_SUFFIX, "images"))
    )
    items, rows, files_hash, max_by_high_depth_item = list[Any](), [], hashlib.sha256(), {}
    for listing in (train_files, *test_listings[:with_test]):
        paths = [root.joinpath(*parts) for parts in listing]
        start_index = len(items)
        content_hashes = []
        for path in paths:
            if is_text:
                items.append(read_text(path, encoding).replace("\r\n", "\n").strip())
                content = file_bytes = items[-1].encode()
            else:
                image = images.decode(path, images.Framing(_THUMBNAIL_SIDE))
                file_bytes = path.read_bytes()
                if image.dtype != np.uint8:
                    max_by_high_depth_item[len(items)] = float(image.max())
                items.append(path)
                content = image.tobytes()
            files_hash.update(hashlib.sha256(file_bytes).digest())
            content_hashes.append(np.frombuffer(hashlib.sha256(content).digest(), np.uint8))
        item_indices = np.arange(start_index, len(items))[:, None]
        labels = [p[class_depth] for p in listing]
        rows.append(
            Rows(
                item_indices, labels, None, list(map(str, paths)).__getitem__, None, content_hashes
            )
        )
    dataset, _ = split_rows(
        rows[0], rows[1] if len(rows) > 1 else None, split_test=not test_listings
    )
    if len(max_by_high_depth_item) == len(items):
        max_value = max(max_by_high_depth_item[item] for item in dataset.train.x[:, 0])
        dataset = dataset._replace(brightest=max_value or 1)
    elif max_by_high_depth_item:
        _require_16_bits(max_by_high_depth_item, items)
        dataset = dataset._replace(brightest=65535)
    return dataset._replace(items=items, source=(files_hash.hexdigest(),))


def _list_split_files(root: Path, suffix: re.Pattern[str], kind: str) -> tuple[list[Listing], int]:
    """Returns `_group_by_split` of the files matching `suffix`. `kind` names them in the error."""
    listing = _list_files(root, suffix)
    require(listing, f"{root} has no {kind} in a directory for each class")
    return _group_by_split(root, listing)


def _list_files(root: Path, suffix: re.Pattern[str]) -> Listing:
    """Lists the files matching `suffix` in subdirectories of `root`, in natural sort order."""
    parts_by_path = {}
    for directory, subdirectories, file_names in os.walk(root, followlinks=True):
        current_directory = Path(directory)
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX"))
            and not current_directory.resolve().is_relative_to(
                (current_directory / name).resolve()
            )  # A symlink cycle.
        ]
        for name in file_names:
            if (
                current_directory != root
                and suffix.fullmatch(Path(name).suffix)
                and not name.startswith(".")
            ):
                parts = (*current_directory.relative_to(root).parts, name)
                parts_by_path[unicodedata.normalize("NFC", "/".join(parts))] = parts
    return [parts_by_path[str(key)] for key in sort_labels(parts_by_path)]


def _parse_split_name(directory_name: str) -> str | None:
    """Returns the split denoted by a name such as `Testing`, `seg_train` or `val2017`, or None."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", directory_name).casefold()
    pattern = r"(.*[^a-z])?({})([^a-z]?(set|data|dataset|images|imgs|split))?[^a-z]*"
    return next(
        (s for s, names in _SPLIT_PATTERNS.items() if re.fullmatch(pattern.format(names), name)),
        None,
    )


def _group_by_split(root: Path, listing: Listing) -> tuple[list[Listing], int]:
    """Returns the training and any test listing, and the index of the class name in each path."""
    top_level_names = {path[0] for path in listing}
    # A class may also be named "train", but then its images are not in subdirectories.
    if any(_parse_split_name(name) for name in {path[0] for path in listing if len(path) > 2}):
        split_depth = 0
    elif all(len(path) > 2 for path in listing) and "train" in map(
        _parse_split_name, {p[1] for p in listing}
    ):
        split_depth = 1
    else:
        require(
            not all(map(_parse_split_name, top_level_names)),
            f"{root} has splits but no classes: give {_EXPECTED_LAYOUT}",
        )
        return [listing], 0
    directory_by_split: dict[str, str] = {}
    for name in sorted({path[split_depth] for path in listing}):
        split = _parse_split_name(name)
        require(
            split,
            f"{root}: the directory {name} is no split that is known: give {_EXPECTED_LAYOUT}",
        )
        existing_name = directory_by_split.setdefault(str(split), name)
        require(
            existing_name == name,
            f"{root}: {existing_name} and {name} are both a {split} split: keep one",
        )
    require(
        "train" in directory_by_split,
        f"{root} has no directory for training: give {_EXPECTED_LAYOUT}",
    )
    names = [directory_by_split[split] for split in _SPLIT_PATTERNS if split in directory_by_split]
    for name in names[2:]:
        logging.getLogger(__name__).warning("note: %s is not used", root / name)
    splits = [[p for p in listing if p[split_depth] == name and len(p) > 2] for name in names[:2]]
    for name, paths in zip(names, splits, strict=False):
        require(paths, f"{root / name} has no examples in a directory for each class")
    return splits, 1 - split_depth


def _read_images(root: Path, listing: Listing, class_depth: int, pixels: int) -> tuple[Rows, str]:
    """Returns the images in `listing`, resized to `pixels` a side, and a hash of their files."""
    paths, shape = [root.joinpath(*parts) for parts in listing], (pixels, pixels, 3)
    x, max_by_high_depth_row, files_hash = images.allocate(len(paths), shape), {}, hashlib.sha256()
    for row, path in enumerate(paths):
        image = images.decode(path, images.Framing(pixels))
        files_hash.update(hashlib.sha256(path.read_bytes()).digest())
        if image.dtype != np.uint8:
            max_by_high_depth_row[row] = image.max()
            if x.dtype == np.uint8:
                x, previous_rows = images.allocate(len(paths), shape, np.float32), x[:row]
                x[:row] = previous_rows
        x[row] = image
    if 0 < len(max_by_high_depth_row) < len(paths):
        _require_16_bits(max_by_high_depth_row, paths)
        x[list(max_by_high_depth_row)] /= 256
        x = x.astype(np.uint8)
    labels = [parts[class_depth] for parts in listing]
    return Rows(x, labels, None, lambda row: str(paths[row])), files_hash.hexdigest()


def _require_16_bits(max_by_index: dict[int, float], paths: list[Path]) -> None:
    """Raises `UserError` unless high-bit-depth images use the 16-bit range.

    Otherwise they cannot be scaled to match 8-bit images in the same dataset. `max_by_index` maps
    each one's index in `paths` to its maximum pixel value.
    """
    require(
        4096 <= max(max_by_index.values()) < 65536,
        f"{paths[min(max_by_index)]} has more than 8 bits a pixel, of unknown range, "
        "and other images have 8: save them all with the same bit depth",
    )
