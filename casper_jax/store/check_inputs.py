"""Validates the inputs that a network is checked on, and selects the distinct ones."""

import jax
import numpy as np
import scipy.spatial.distance

from casper_jax import seeded
from continual_jax.errors import require
from continual_jax.type_aliases import PyTree

MAX_INPUT_COUNT = 3072
_SKETCH_WIDTH = 64
_MIN_DISTANCE = 0.01  # Relative to the RMS distance between two inputs.


def select_distinct_inputs(inputs: PyTree, label: str) -> PyTree:
    """Returns at most `MAX_INPUT_COUNT` rows of `inputs`, shuffled, without near-duplicates.

    A copy of a fitted input among the held-out ones would understate the error on new inputs.

    Args:
      inputs: an array `[N, ...]`, or a pytree of them.
      label: the network's name in error messages.
    """
    leaves, treedef = jax.tree.flatten(jax.tree.map(np.asarray, inputs))
    row_counts = {len(x) if x.ndim else 0 for x in leaves}
    require(
        len(row_counts) == 1 and min(row_counts) >= 2,
        f"{label} needs a batch of two or more inputs",
    )
    is_finite = all(np.isfinite(x).all() for x in leaves)
    require(is_finite, f"the inputs of {label} have a value that is NaN or infinite")
    index_by_bytes: dict[bytes, int] = {}
    for row_index in seeded.permutation(min(row_counts), "examples"):
        index_by_bytes.setdefault(b"".join(x[row_index].tobytes() for x in leaves), row_index)
        if len(index_by_bytes) == MAX_INPUT_COUNT:
            break
    leaves = [x[list(index_by_bytes.values())] for x in leaves]
    sketches = np.hstack([_sketch_rows(x.reshape(len(x), -1)) for x in leaves])
    threshold = _MIN_DISTANCE * np.sqrt(2 * sketches.var(axis=0).sum())
    is_near = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(sketches) <= threshold)
    is_selected = np.ones(len(sketches), bool)
    for row_index in range(len(sketches)):
        is_selected[row_index] = not (
            is_near[row_index, :row_index] & is_selected[:row_index]
        ).any()
    return jax.tree.unflatten(treedef, [x[is_selected] for x in leaves])


def _sketch_rows(x: np.ndarray) -> np.ndarray:
    """Returns a count sketch `[N, _SKETCH_WIDTH]` of the standardised columns of `x` `[N, D]`."""
    signs = np.sign(seeded.uniform(x.shape[1:], "input sketch"))
    sketch = np.zeros((len(x), _SKETCH_WIDTH))
    for block_start in range(0, x.shape[1], _SKETCH_WIDTH):
        columns = slice(block_start, block_start + _SKETCH_WIDTH)
        block = np.real(x[:, columns]).astype(float)
        block -= block[0]
        sketch[:, : block.shape[1]] += block * signs[columns] / (block.std(axis=0) + 1e-300)
    return sketch
