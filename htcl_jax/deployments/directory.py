"""Writes and reads a deployment's directory, and migrates those of earlier formats."""

import shutil
from pathlib import Path
from typing import Any

from continual_jax.errors import require
from continual_jax.learners.table import LEARNERS
from continual_jax.runs import checkpoints
from continual_jax.runs.options import add_default_options
from continual_jax.runs.run_directory import (
    compute_digest,
    open_run,
    read_json,
    read_manifest,
    write_json,
)
from htcl_jax.consolidation.migration import migrate_method
from htcl_jax.deployments.trainer import Snapshot
from htcl_jax.methods.parsing import get_learner_name, split_method

_KIND = "deployment"
_PROGRESS_FILE = "progress.json"


def write_deployment(directory: Path, settings: dict[str, Any], snapshot: Snapshot) -> None:
    """Atomically replaces an earlier snapshot of the same deployment in `directory`.

    Raises:
      UserError: if the saved `order` or `history` is not a prefix of that in `snapshot.metadata`.
    """
    with open_run(directory, _KIND, settings, {}):
        path, checkpoint_number = directory / _PROGRESS_FILE, 1
        if path.exists():
            saved = read_json(path)
            order, history = saved["order"], _read_history(directory, saved)
            require(
                order == snapshot.metadata["order"][: len(order)],
                f"{directory} holds tasks that this deployment has not learned",
            )
            require(
                history == snapshot.metadata["history"][: len(history)],
                f"{directory} holds another deployment, of other data: choose another directory",
            )
            checkpoint_number += saved["checkpoint"]
        checkpoint_path = directory / "checkpoints" / str(checkpoint_number)
        checkpoints.save_checkpoint(checkpoint_path, snapshot.arrays)
        write_json(path, snapshot.metadata | {"checkpoint": checkpoint_number})
        for stale_path in set(directory.glob("checkpoints/*")) - {checkpoint_path}:
            shutil.rmtree(stale_path)


def read_deployment(directory: Path) -> tuple[dict[str, Any], Snapshot]:
    """Returns the settings and the snapshot in `directory`, with metadata in the current format."""
    settings = read_manifest(directory, _KIND)["settings"]
    metadata = read_json(directory / _PROGRESS_FILE)
    arrays = _read_arrays(directory, metadata)
    if "method" not in metadata:  # Format 1.
        metadata["method"] = migrate_method(settings["method"], arrays.get("w1", {}))
    if "history" not in metadata:  # Formats 1 and 2.
        metadata["method"] = _add_former_defaults(metadata["method"])
        metadata["history"] = _read_history(directory, metadata)
    return settings, Snapshot({"given": list(settings)} | metadata, arrays)


def _read_arrays(directory: Path, metadata: dict[str, Any]) -> dict[str, Any]:
    return checkpoints.load_checkpoint(
        directory / "checkpoints" / str(metadata["checkpoint"]), "use a backup"
    )


def _read_history(directory: Path, metadata: dict[str, Any]) -> list[str]:
    """Returns the saved hashes. Formats 1 and 2 have none, so their checkpoint is hashed."""
    if "history" in metadata:
        return metadata["history"]
    return [compute_digest(*checkpoints.flatten_tree(_read_arrays(directory, metadata)).values())]


def _add_former_defaults(text: str) -> str:
    """Returns the method `text`, with the options that a deployment of format 2 implied."""
    learner, *wrappers = split_method(text)
    entry = LEARNERS.get(get_learner_name(text))
    return "+".join(
        [add_default_options(learner, entry.legacy_defaults if entry else {}), *wrappers]
    )
