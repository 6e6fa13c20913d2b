"""Finds a dataset's files in a user's directory, or downloads them to the cache."""

import os
import tarfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from continual_jax.errors import UserError, require


def get_cache_directory() -> Path:
    """Returns the cache for downloads and features: `$CONTINUAL_JAX_CACHE`, or the OS default."""
    import pooch

    return Path(os.environ.get("CONTINUAL_JAX_CACHE") or pooch.os_cache("continual-jax"))


def find_file(data_dir: Path, names: Sequence[str], subdirectories: Sequence[str]) -> Path:
    """Returns the first of `names` that exists in `data_dir`, or else in its `subdirectories`."""
    require(data_dir.is_dir(), f"the data directory {data_dir} does not exist")
    for directory in (data_dir, *(data_dir / subdirectory for subdirectory in subdirectories)):
        for name in names:
            if (directory / name).exists():
                return directory / name
    raise UserError(
        f"{names[0]} is missing: put it in {data_dir} or {data_dir / subdirectories[0]}"
    )


def download_file(
    url: str, checksum: str, subdirectory: str, name: str = "", required_files: Iterable[str] = ()
) -> Path:
    """Returns the path of the cached copy of `url`, downloading it if necessary.

    Args:
      url: the file's URL.
      checksum: the expected hash, as `md5:...` or `sha256:...`.
      subdirectory: the dataset's directory within the cache.
      name: the file name. Defaults to the last component of `url`.
      required_files: the names of all the dataset's files, for the error message.

    Raises:
      UserError: if the download fails or does not match `checksum`.
    """
    import pooch

    name = name or url.rpartition("/")[2]
    try:
        return Path(
            pooch.retrieve(url, checksum, fname=name, path=get_cache_directory() / subdirectory)
        )
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
        raise UserError(
            f"could not download {url} ({cause}): "
            f"put {', '.join(required_files) or name} in a directory and pass it as --data-dir"
        ) from error


def read_archive(path: Path, pattern: str) -> dict[str, bytes]:
    """Returns the contents, by path, of the tar members that match the glob `pattern`.

    The pattern is matched from the right, and the archive is read in one pass.
    """
    try:
        with tarfile.open(path) as archive:
            return {
                member.name: file.read()
                for member in archive
                if member.isfile() and PurePosixPath(member.name).match(pattern)
                if (file := archive.extractfile(member))
            }
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(f"{path} is truncated or damaged ({type(error).__name__})") from error


def read_member(path: Path, name: str) -> bytes:
    """Returns the content of the file `name` in the tar archive at `path`."""
    contents_by_path = read_archive(path, name)
    require(contents_by_path, f"{path} has no {name}")
    return next(iter(contents_by_path.values()))
