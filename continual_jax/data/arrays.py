"""Loads user-supplied arrays from a mapping or an .npz file."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from continual_jax.data.inputs import has_channels_first
from continual_jax.data.labelled import Rows, to_dataset
from continual_jax.data.split import Dataset
from continual_jax.errors import UserError, require, require_known

_ARRAY_NAMES = ("x", "y", "task", "x_test", "y_test", "task_test")


def load_file(path: Path, with_test: bool) -> Dataset:
    """Loads a dataset from the .npz file at `path`, whose arrays are named as for `load`."""
    require(zipfile.is_zipfile(path), f"{path} is not an .npz archive, or is truncated")
    with np.load(path) as arrays:
        return load(arrays, with_test, f"{path}: ")


def load(arrays: Mapping[str, Any], with_test: bool, error_prefix: str = "") -> Dataset:
    """Builds a dataset from named arrays.

    Args:
      arrays: `x` and `y`, and optionally `task`, `x_test`, `y_test` and `task_test`. Names are
        case-insensitive, and a `_train` suffix is ignored. Without test arrays, a test set is split
        from the training data.
      with_test: whether to read the test arrays.
      error_prefix: prepended to error messages, to identify the file.
    """
    require(
        hasattr(arrays, "keys"),
        "data must be a name, a path, a DataFrame, or a dict with the keys x and y",
    )
    key_by_name = {str(key).lower().removesuffix("_train"): key for key in arrays}
    require(len(key_by_name) == len(list(arrays)), f"{error_prefix}two arrays have the same name")
    for name in key_by_name:
        require_known("array", name, _ARRAY_NAMES)
    has_test = any(name.endswith("_test") for name in key_by_name)

    def read_array(name: str) -> np.ndarray:
        require(name in key_by_name, f"{error_prefix}the array {name} is missing")
        try:
            return np.asarray(arrays[key_by_name[name]])
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            hint = "; save text with .astype(str)" * ("allow_pickle" in str(error))
            raise UserError(
                f"{error_prefix}the array {name} cannot be read ({error}){hint}"
            ) from error

    def read_split(suffix: str) -> Rows:
        has_tasks = "task" in key_by_name or "task_test" in key_by_name
        names = ("y", "task") if has_tasks else ("y",)
        return make_labelled_rows(
            read_array(f"x{suffix}"),
            {n + suffix: read_array(n + suffix) for n in names},
            error_prefix,
            suffix,
        )

    train, test = read_split(""), read_split("_test") if has_test and with_test else None
    if is_channels_first := has_channels_first(train.x.shape[1:]):
        train, test = _move_channels_last(train), test and _move_channels_last(test)
    return to_dataset(train, test, not has_test)._replace(channels_first=is_channels_first)


def _move_channels_last(rows: Rows) -> Rows:
    """Transposes the inputs of `rows` from `[N, C, H, W]` to `[N, H, W, C]`."""
    return rows._replace(x=np.ascontiguousarray(np.moveaxis(rows.x, 1, -1)))


def make_labelled_rows(
    x: np.ndarray, columns: dict[str, np.ndarray], error_prefix: str, suffix: str
) -> Rows:
    """Returns `Rows` of inputs `x` and `columns` (labels, then any tasks), checking their shapes.

    `error_prefix` and the array names' `suffix`, such as "_test", are used in error messages.
    """
    require(
        x.ndim >= 2 and x.size and x.dtype.kind in "biuf",
        f"{error_prefix}x{suffix} must hold numbers, [examples, ...], "
        f"not {x.dtype} of shape {x.shape}",
    )
    for name, column in columns.items():
        require(
            column.shape in ((len(x),), (len(x), 1)),
            f"{error_prefix}{name} must have one entry for each of {len(x)} examples, "
            f"not the shape {column.shape}",
        )
    y, task = [*(column.ravel() for column in columns.values()), None][:2]
    return Rows(x, y, task, lambda row: f"{error_prefix}x{suffix}[{row}]")
