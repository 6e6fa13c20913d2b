"""Tiny ImageNet (Le and Yang, 2015). Its test labels are private, so `val` is the test set."""

import io
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from continual_jax.data import files
from continual_jax.data.split import Part, Split
from continual_jax.errors import UserError, require

URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
CHECKSUM = "md5:90528d7ca1a48142e341f4ef8d21d0de"
_ARCHIVE_ROOT = "tiny-imagenet-200"

_Entry = Path | zipfile.Path


def load(
    part: Part, data_dir: Path | None = None, on_file: Callable[[bytes], object] = len
) -> Split:
    """Loads `part`: uint8 images `[N, 64, 64, 3]`, with classes numbered by sorted WordNet id.

    The files are read from `data_dir`, or downloaded to the cache if it is None. `on_file` is
    called with the bytes of each image file.
    """
    if data_dir is None:
        path = files.download_file(URL, CHECKSUM, "tiny-imagenet")
    else:
        subdirectories = (_ARCHIVE_ROOT, "tiny-imagenet", f"tiny-imagenet/{_ARCHIVE_ROOT}")
        path = files.find_file(data_dir, ("wnids.txt", f"{_ARCHIVE_ROOT}.zip"), subdirectories)
    try:
        if path.suffix != ".zip":
            return _read_split(path.parent, part, on_file)
        with zipfile.ZipFile(path) as archive:
            return _read_split(zipfile.Path(archive, f"{_ARCHIVE_ROOT}/"), part, on_file)
    except (OSError, UnicodeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Tiny ImageNet at {path} is incomplete or damaged: {error}") from error


def _read_split(root: _Entry, part: Part, on_file: Callable[[bytes], object]) -> Split:
    """Reads `part` from `root`, the dataset's top directory on disk or in a zip archive."""
    wnids = sorted((root / "wnids.txt").read_text().split())
    label_by_wnid = {wnid: label for label, wnid in enumerate(wnids)}
    # Each split has a list of its files; walking a zip's directories would take quadratic time.
    if part == "train":
        listing = [
            (f"train/{wnid}/images/{row[0]}", wnid)
            for wnid in wnids
            for row in _read_rows(root / f"train/{wnid}/{wnid}_boxes.txt")
        ]
    else:
        rows = _read_rows(root / "val/val_annotations.txt")
        listing = [(f"val/images/{row[0]}", "".join(row[1:2])) for row in rows]
    require(listing, f"{root} lists no images")
    x = np.empty((len(listing), 64, 64, 3), np.uint8)
    for index, (name, wnid) in enumerate(listing):
        require(
            wnid in label_by_wnid, f"{name} has the class {wnid!r}, which wnids.txt does not list"
        )
        x[index] = _decode_image(root / name, on_file)
    return Split(x, np.array([label_by_wnid[wnid] for _, wnid in listing], np.int32))


def _read_rows(file: _Entry) -> list[list[str]]:
    """Returns the whitespace-separated fields of each non-blank line of `file`."""
    return [line.split() for line in file.read_text().splitlines() if line.strip()]


def _decode_image(file: _Entry, on_file: Callable[[bytes], object]) -> np.ndarray:
    """Decodes `file` to uint8 `[64, 64, 3]`, after passing its bytes to `on_file`."""
    try:
        on_file(content := file.read_bytes())
        with Image.open(io.BytesIO(content)) as image:
            require(image.size == (64, 64), f"{file} is not 64 by 64 pixels")
            return np.asarray(image.convert("RGB"))
    except OSError as error:
        raise UserError(f"the image {file} is missing or damaged") from error
