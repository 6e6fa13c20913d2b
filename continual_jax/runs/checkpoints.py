"""Orbax checkpoints of named arrays, which can be restored without a template."""

import errno
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from continual_jax.errors import UserError, require
from continual_jax.type_aliases import PyTree

Arrays = dict[str, np.ndarray]

_CHECKPOINT_OVERHEAD_BYTES = 1 << 20


def flatten_tree(tree: PyTree) -> Arrays:
    """Returns the leaves of `tree` as NumPy arrays, keyed by paths like `params/Dense_0/kernel`."""
    return {
        _format_key_path(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)
    }


def unflatten_tree(template: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Returns a pytree with the structure of `template` and the leaves in `arrays`.

    This is the inverse of `flatten_tree`. Arrays with no elements may be missing from `arrays`,
    since Orbax cannot save them.
    """

    def get_leaf(path: jax.tree_util.KeyPath, leaf: Any) -> np.ndarray:
        is_empty = 0 in getattr(leaf, "shape", ())
        return np.zeros(leaf.shape, leaf.dtype) if is_empty else arrays[_format_key_path(path)]

    return jax.tree.map_with_path(get_leaf, template)


def save_checkpoint(path: Path, tree: Mapping[str, PyTree]) -> None:
    """Writes `tree` as an Orbax checkpoint. `path` is created only once the write is complete.

    Args:
      path: the checkpoint's directory. An existing one is replaced.
      tree: nested dicts of non-empty arrays.

    Raises:
      UserError: if this is not JAX process 0.
      OSError: if the disk or the quota is full.
    """
    require(
        jax.process_index() == 0,
        f"only process 0 can save a checkpoint, and this is JAX process {jax.process_index()}",
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    # Check the free space first, since Orbax logs many tracebacks before it fails on a full disk.
    required_bytes = _CHECKPOINT_OVERHEAD_BYTES + sum(
        getattr(leaf, "nbytes", 8) for leaf in jax.tree.leaves(tree)
    )
    if shutil.disk_usage(path.parent).free < required_bytes:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
    try:
        with _create_checkpointer() as checkpointer:
            checkpointer.save(path.absolute(), tree, force=True)
    # TensorStore reports a full quota as a ValueError, with the errno in its message.
    except ValueError as error:
        if errno_match := re.search(r"os_error_code='(\d+)'", str(error)):
            raise OSError(
                int(errno_match[1]), os.strerror(int(errno_match[1])), str(path)
            ) from error
        raise


def load_checkpoint(
    path: Path, remedy: str = "delete it, and it will be computed again"
) -> dict[str, PyTree]:
    """Returns the nested dicts of NumPy arrays that `save_checkpoint` wrote to `path`.

    Raises:
      UserError: if the checkpoint is missing or damaged. The message ends with `remedy`.
    """
    try:
        with _create_checkpointer() as checkpointer:
            return checkpointer.restore(path.absolute())
    # Orbax and TensorStore raise many exception types for corrupt data, even `Exception` itself.
    except Exception as error:
        raise UserError(
            f"the checkpoint {path} is missing or damaged ({type(error).__name__}): {remedy}"
        ) from error


def _create_checkpointer() -> Any:
    """Returns a checkpointer that involves only this process.

    By default Orbax waits for every process of `jax.distributed`.
    """
    import orbax.checkpoint as ocp

    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes={process_index}
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _format_key_path(path: jax.tree_util.KeyPath) -> str:
    """Returns a pytree key path as a slash-separated string."""
    return jax.tree_util.keystr(path, simple=True, separator="/")
