"""One subdirectory per method, which contains only the files of the method's current version."""

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from continual_jax.runs.run_directory import compute_digest, read_json, write_json

_VERSION_FILE = "version.json"


def get_method_directory(parent: Path, name: str) -> Path:
    """Returns the subdirectory of `parent` for `name`, which is `METHOD` or `METHOD@VERSION`.

    A method name that is unsafe in a path is sanitised, and gets a hash as a suffix.
    """
    name, separator, version = name.partition("@")
    safe_name = re.sub(r"[^a-z0-9-]+", "_", name)[:60]
    hash_suffix = "" if safe_name == name else f"-{compute_digest(name)[:6]}"
    return parent / f"{safe_name}{hash_suffix}{separator}{version}"


def find_version_directory(parent: Path, name: str, methods: Mapping[str, Any]) -> Path | None:
    """Returns the directory with the files of the version `methods[name]`, or None.

    Args:
      parent: contains the methods' subdirectories.
      name: the method string.
      methods: the `methods` entry of the run's manifest.
    """
    expected_version = compute_digest(methods[name])[:8]
    active_directory = get_method_directory(parent, name)
    archive_directory = get_method_directory(parent, f"{name}@{expected_version}")
    if _read_version(active_directory) == expected_version:
        return active_directory
    return archive_directory if archive_directory.exists() else None


def activate_method_version(parent: Path, name: str, methods: Mapping[str, Any]) -> Path:
    """Returns the subdirectory of the method `name`, prepared for the version `methods[name]`.

    Another version's files are first moved to `METHOD@VERSION`, and are moved back if the method
    is reverted. No file is lost if the process is killed at any point. The arguments are those of
    `find_version_directory`.
    """
    active_directory = get_method_directory(parent, name)
    version_directory = find_version_directory(parent, name, methods)
    if version_directory != active_directory and any(
        not path.name.startswith(_VERSION_FILE) for path in active_directory.glob("*")
    ):
        # Format 1 recorded no `code` hash, and wrote no version file.
        legacy_names = (
            key for key in methods if key.startswith(f"{name}@") and "code" not in methods[key]
        )
        archive_name = f"{name}@{_read_version(active_directory)}"
        active_directory.replace(
            get_method_directory(
                parent,
                archive_name
                if _read_version(active_directory)
                else next(legacy_names, archive_name),
            )
        )
    if version_directory and version_directory != active_directory:
        shutil.rmtree(active_directory, ignore_errors=True)
        version_directory.replace(active_directory)
    active_directory.mkdir(parents=True, exist_ok=True)
    write_json(active_directory / _VERSION_FILE, compute_digest(methods[name])[:8])
    return active_directory


def _read_version(directory: Path) -> str | None:
    """Returns the version hash recorded in `directory`, or None if it has no version file."""
    return read_json(directory / _VERSION_FILE) if (directory / _VERSION_FILE).exists() else None
