"""CIFAR-100 (Krizhevsky, 2009), from its binary version. The Python version is a pickle."""

from pathlib import Path

import numpy as np

from continual_jax.data import files
from continual_jax.data.split import Part, Split
from continual_jax.errors import require

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz"
CHECKSUM = "md5:03b5dce01913d631647c71ecec9e9cb8"
_ARCHIVE_ROOT = "cifar-100-binary"
_RECORD_BYTES = 2 + 3 * 32 * 32


def load(part: Part, data_dir: Path | None = None) -> Split:
    """Loads `part`: uint8 images `[N, 32, 32, 3]` and their fine labels.

    The files are read from `data_dir`, or downloaded to the cache if it is None.
    """
    if data_dir is None:
        path = files.download_file(URL, CHECKSUM, "cifar100")
    else:
        subdirectories = (_ARCHIVE_ROOT, "cifar100", "cifar-100", f"cifar100/{_ARCHIVE_ROOT}")
        path = files.find_file(data_dir, (f"{part}.bin", f"{_ARCHIVE_ROOT}.tar.gz"), subdirectories)
    member = f"{_ARCHIVE_ROOT}/{part}.bin"
    content = path.read_bytes() if path.suffix == ".bin" else files.read_member(path, member)
    require(
        content and len(content) % _RECORD_BYTES == 0,
        f"{path} is truncated or is not CIFAR-100, whose records have {_RECORD_BYTES} bytes",
    )
    records = np.frombuffer(content, np.uint8).reshape(-1, _RECORD_BYTES)
    require(
        np.all(records[:, :2] < (20, 100)), f"{path} has labels out of range: it is not CIFAR-100"
    )
    images = records[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return Split(np.ascontiguousarray(images), records[:, 1].astype(np.int32))
