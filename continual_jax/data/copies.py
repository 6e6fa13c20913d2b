"""Finds duplicate examples, which must not be separated by a train/test split."""

import hashlib
from collections.abc import Sequence

import numpy as np
import pandas as pd


def find_copies(x: np.ndarray | Sequence[np.ndarray], class_count: int) -> np.ndarray:
    """Returns a group id `[N]` for each input in `x` `[N, ...]`, equal for duplicate inputs.

    If repeats are expected from the distribution, as with a few low-cardinality columns, new data
    would repeat too. They are then not treated as duplicates, and every example gets a distinct id.
    `class_count` is the number of classes.

    >>> find_copies(np.array([[0.1, 7.0], [0.4, 2.0], [0.1, 7.0], [0.9, 3.0]]), 1)
    array([0, 1, 0, 2])
    """
    # Adding a float64 zero gives equal numbers equal bytes, whatever their type and sign.
    canonical_rows = (row if row.dtype == np.uint8 else row + np.float64(0) for row in x)
    hashes = [hashlib.sha256(row.tobytes()).digest() for row in canonical_rows]
    groups = pd.factorize(np.array(hashes, object))[0]
    group_sizes = np.bincount(groups)
    has_natural_repeats = len(group_sizes) < len(x) and _has_natural_repeats(
        x, group_sizes, class_count
    )
    return np.arange(len(x)) if has_natural_repeats else groups


def _has_natural_repeats(
    x: np.ndarray | Sequence[np.ndarray], group_sizes: np.ndarray, class_count: int
) -> bool:
    """Returns whether `x` has few distinct rows, or independent columns explain its repeats.

    `group_sizes` is the number of occurrences of each distinct row.
    """
    row_count = len(x)
    if len(group_sizes) < 2 * class_count or len(group_sizes) ** 2 <= row_count:
        return True
    # The mean number of other rows that equal a row: observed, and under independent columns.
    observed_matches = (group_sizes * (group_sizes - 1)).sum() / row_count
    expected_matches = row_count - 1.0
    for column in np.reshape(x, (row_count, -1)).T:
        value_counts = np.unique(column, return_counts=True)[1]
        expected_matches *= (value_counts * (value_counts - 1)).sum() / (
            row_count * (row_count - 1)
        )
        if len(value_counts) ** 2 > 4 * row_count or expected_matches < min(
            0.75 * observed_matches, 4
        ):
            return False
    return True
