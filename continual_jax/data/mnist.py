"""MNIST (LeCun, Cortes and Burges), from its four IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from continual_jax.data import files
from continual_jax.data.split import Part, Split
from continual_jax.errors import UserError, require

URL = "https://storage.googleapis.com/cvdf-datasets/mnist"
CHECKSUMS = {
    "train-images-idx3-ubyte": "md5:f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "md5:d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "md5:9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "md5:ec29112dd5afa0611ce80d1b7f02629c",
}


def load(part: Part, data_dir: Path | None = None) -> Split:
    """Loads `part`: uint8 images `[N, 28, 28, 1]` and their labels.

    The files are read from `data_dir`, or downloaded to the cache if it is None.
    """
    prefix = "train" if part == "train" else "t10k"
    images_path = _locate_file(f"{prefix}-images-idx3-ubyte", data_dir)
    labels_path = _locate_file(f"{prefix}-labels-idx1-ubyte", data_dir)
    x, y = _read_idx(images_path, rank=3), _read_idx(labels_path, rank=1)
    require(
        len(x) == len(y),
        f"{images_path} has {len(x)} images, but {labels_path} has {len(y)} labels",
    )
    require(np.all(y < 10), f"{labels_path} has labels above 9, so it is not MNIST")
    return Split(x[..., None], y.astype(np.int32))


def _locate_file(name: str, data_dir: Path | None) -> Path:
    """Returns the path of the IDX file `name` in `data_dir`, or downloads it if that is None."""
    if data_dir is None:
        required_files = [f"{file}.gz" for file in CHECKSUMS]
        return files.download_file(
            f"{URL}/{name}.gz", CHECKSUMS[name], "mnist", required_files=required_files
        )
    # Some archivers unpack the files under the dotted name that their gzip header records.
    names = (f"{name}.gz", name, name.replace("-idx", ".idx"))
    return files.find_file(data_dir, names, ("mnist", "MNIST", "MNIST/raw"))


def _read_idx(path: Path, rank: int) -> np.ndarray:
    """Reads a uint8 array with `rank` axes from an IDX file, which may be gzipped."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{rank + 1}I", content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error
    require(magic == 0x800 + rank, f"{path} is not an IDX file of {rank}-dimensional bytes")
    values = np.frombuffer(content, np.uint8, offset=4 * (rank + 1))
    require(
        len(values) == math.prod(shape),
        f"{path} is truncated or damaged: it has {len(values)} of {math.prod(shape)} values",
    )
    return values.reshape(shape)
