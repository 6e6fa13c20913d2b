"""A run directory's manifest and lock, and atomic file writes."""

import contextlib
import hashlib
import json
import logging
import os
import platform
import stat
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from continual_jax.errors import UserError, require
from continual_jax.runs.locks import hold_lock

FORMAT_VERSION = 2
MANIFEST_FILE = "run.json"
MODEL_INDEX_FILE = "models.json"
TUNING, SEARCH = "tuning", "search"  # Names of subdirectories, and kinds of their manifests.
_LEGACY_FROZEN_MODEL = "frozen-resnet18"
_LOCK_FILE = ".lock"
_TEMPORARY_SUFFIX = ".partial"
_RECORDED_LIBRARIES = (
    "continual-jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
)


def compute_digest(*parts: Any) -> str:
    """Returns 20 hex digits of the SHA-256 of `parts`: NumPy arrays or JSON-serialisable values."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            hasher.update(f"{part.dtype}{part.shape}".encode())
            hasher.update(np.ascontiguousarray(part).data)
        else:
            hasher.update(json.dumps(part, sort_keys=True).encode() + b"\n")
    return hasher.hexdigest()[:20]


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, and atomically renames it to `path` on success.

    If `path` exists, the new file has mode 0600 until it is complete, and then gets the
    permissions of the file that it replaces.
    """
    temporary_path = path.with_name(path.name + _TEMPORARY_SUFFIX)
    try:
        temporary_path.unlink(missing_ok=True)
        if previous_stat := path.exists() and path.stat():
            temporary_path.touch(0o600)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if previous_stat:
            _copy_permissions(previous_stat, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        if error.errno:  # The error of a failed write has no file name.
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(source_stat: os.stat_result, path: Path) -> None:
    """Gives `path` the mode in `source_stat` and, where permitted, the group."""
    mode = stat.S_IMODE(source_stat.st_mode)
    if path.stat().st_gid != source_stat.st_gid:
        try:
            os.chown(path, -1, source_stat.st_gid)
        except PermissionError:  # The new group gets no more access than other users had.
            mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    path.chmod(mode)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    """Writes `value` to `path` as JSON, atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    """Returns the JSON value in `path`. Raises `UserError` if the file is missing or invalid."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error


def read_manifest(directory: Path, kind: str) -> dict[str, Any]:
    """Returns the manifest of the run in `directory`, with legacy model names migrated.

    Args:
      directory: a run directory.
      kind: the command that must have written it, such as `htcl` or `casper`.

    Raises:
      UserError: if there is no manifest, or it is of another kind or a newer format.
    """
    require(
        (directory / MANIFEST_FILE).exists(),
        f"{directory} is not a run directory: it has no {MANIFEST_FILE}",
    )
    manifest = read_json(directory / MANIFEST_FILE)
    require(
        isinstance(manifest, dict) and manifest.get("kind") == kind,
        f"{directory} is another kind of run directory than {kind}",
    )
    require(
        manifest["format"] <= FORMAT_VERSION,
        f"{directory} has format {manifest['format']}, "
        f"newer than this release's {FORMAT_VERSION}: upgrade",
    )
    if kind == "htcl" and manifest["settings"].get("model") == _LEGACY_FROZEN_MODEL:
        manifest["settings"]["backbone"] = "timm/resnet18.a1_in1k"
    return manifest | {"settings": migrate_frozen_model(manifest["settings"])}


def migrate_frozen_model(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns `settings` with the model `frozen-resnet18` renamed to `mlp`.

    That is format 1's name for an MLP on the features of a frozen ResNet-18.
    """
    return (
        settings | {"model": "mlp"} if settings.get("model") == _LEGACY_FROZEN_MODEL else settings
    )


def require_run_directory(directory: Path) -> None:
    """Raises `UserError` unless `directory` is absent, is empty, or contains a run.

    Hidden files, logs, and the outputs of tuning and of an order search are ignored.
    """
    require(not directory.is_file(), f"{directory} is a file, not a directory")
    names = {path.name for path in directory.glob("*")} - {
        _LOCK_FILE,
        MANIFEST_FILE + _TEMPORARY_SUFFIX,
        TUNING,
        SEARCH,
        f"{SEARCH}.csv",
    }
    require(
        MANIFEST_FILE in names
        or all(name.startswith(".") or name.endswith(".log") for name in names),
        f"{directory} holds other files and is not a run directory: choose another --out",
    )


@contextlib.contextmanager
def open_run(
    directory: Path, kind: str, settings: Mapping[str, Any], methods: Mapping[str, Any]
) -> Iterator[None]:
    """Starts or resumes a run in `directory`, and locks it for the duration of the context.

    Args:
      directory: a new or empty directory, or one that contains an earlier run.
      kind: the command, such as `htcl` or `casper`.
      settings: everything that the results depend on, including a hash of the data. They must
        equal the settings in an existing manifest.
      methods: maps each method string to its resolved options and the hash of its `code`. A
        method that has changed is recomputed, and its earlier version stays in the manifest.

    Raises:
      UserError: if `directory` is locked, contains other files, or has different settings.
    """
    require_run_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory / _LOCK_FILE, 0, f"another process is running in {directory}"):
        manifest = build_manifest(directory, kind, settings, methods)
        if (directory / MANIFEST_FILE).exists():
            _archive_stale_tables(
                directory, read_manifest(directory, kind)["methods"], manifest["methods"]
            )
        write_json(directory / MANIFEST_FILE, manifest, indent=2)
        yield


def build_manifest(
    directory: Path, kind: str, settings: Mapping[str, Any], methods: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the manifest that `open_run` would write for the same arguments.

    Raises:
      UserError: naming the first of `settings` that differs from the existing manifest's.
    """
    settings, methods = json.loads(json.dumps([settings, methods]))
    if (directory / MANIFEST_FILE).exists():
        manifest = read_manifest(directory, kind)
    else:
        manifest = {
            "format": FORMAT_VERSION,
            "kind": kind,
            "settings": {},
            "methods": {},
            "versions": [],
        }
    stored_settings = manifest["settings"] or settings
    # Format 1 computed its hashes differently, and omitted settings that had their default value.
    if manifest["format"] == 1:
        stored_settings = settings | {
            k: v for k, v in stored_settings.items() if k not in ("data_hash", "model_code")
        }
    manifest |= {"format": FORMAT_VERSION, "settings": stored_settings}
    manifest["methods"] = merge_versions(manifest["methods"], methods)
    comparisons = [
        (name, stored_settings.get(name), settings.get(name)) for name in settings | stored_settings
    ]
    # Check `data_hash` last: a changed setting often changes it too, and gives a clearer error.
    for name, stored_value, new_value in sorted(
        comparisons, key=lambda comparison: comparison[0] == "data_hash"
    ):
        require(
            stored_value == new_value,
            f"{directory} holds a run with {name} = {stored_value}, not {new_value}: "
            "use that setting, or another --out",
        )
    library_versions = {"python": platform.python_version()}
    library_versions |= {name: metadata.version(name) for name in _RECORDED_LIBRARIES}
    if library_versions not in manifest["versions"]:
        manifest["versions"].append(library_versions)
    return manifest


def merge_versions(
    stored_entries: Mapping[str, Any],
    new_entries: Mapping[str, Any],
    get_version: Callable[[Any], str] = compute_digest,
) -> dict[str, Any]:
    """Returns `stored_entries` updated with `new_entries`, preserving superseded versions.

    Args:
      stored_entries: the existing entries, by name.
      new_entries: the current entries, by name. A stored entry with the same name and another
        version is renamed to `NAME@VERSION`. A stored entry of the same version is reused.
      get_version: returns an entry's hash, whose first 8 characters are its `VERSION`.
    """
    entries = dict(stored_entries)
    for name, entry in new_entries.items():
        if name in stored_entries:
            entries[f"{name}@{get_version(stored_entries[name])[:8]}"] = stored_entries[name]
        entries[name] = entries.pop(f"{name}@{get_version(entry)[:8]}", entry)
    return entries


def _archive_stale_tables(
    directory: Path, old_methods: Mapping[str, Any], new_methods: Mapping[str, Any]
) -> None:
    """Moves the CSV tables to `earlier/N` if a method differs between the two manifests' entries.

    Logs which methods will be recomputed, and which of their options changed.
    """
    changed_names = [
        name
        for name in old_methods
        if new_methods.get(name, old_methods[name]) != old_methods[name]
    ]
    if not changed_names:
        return
    archive_directory = directory / "earlier" / str(len(list(directory.glob("earlier/*"))) + 1)
    archive_directory.mkdir(parents=True)
    for table_path in set(directory.glob("*.csv")) - {directory / f"{SEARCH}.csv"}:
        table_path.replace(archive_directory / table_path.name)
    if recomputed_names := [
        name for name in changed_names if new_methods[name] not in old_methods.values()
    ]:
        entry_pairs = [(old_methods[name], new_methods[name]) for name in recomputed_names]
        changed_keys = {
            key
            for old_entry, new_entry in entry_pairs
            for key in old_entry | new_entry
            if old_entry.get(key) != new_entry.get(key)
        }
        logging.getLogger(__name__).warning(
            "note: computing %s again, since this has changed: %s. The earlier tables are in %s, "
            "and the earlier results keep the names %s",
            *(", ".join(recomputed_names), ", ".join(sorted(changed_keys)), archive_directory),
            ", ".join(
                f"{name}@{compute_digest(old_methods[name])[:8]}" for name in recomputed_names
            ),
        )
