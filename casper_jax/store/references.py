"""Starts stored by reference: the store has their location and hash, but not their weights."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from casper_jax.store.tree_spec import LeafSpec
from continual_jax.backbones.files import ModelFiles
from continual_jax.errors import UserError, require
from continual_jax.runs import array_files

# The backbone's tensors have one of these prefixes only in a model that has a head.
_BACKBONE_PREFIX = re.compile(r"^(bert|distilbert|vit|dinov2|resnet)\.")


class Reference(NamedTuple):
    """The location of a start: an absolute path, or a name on Hugging Face with its commit."""

    source: str


def read_start(source: str | Path) -> tuple[Reference, dict[str, np.ndarray]]:
    """Returns a pinned reference to `source`, and its weights keyed by `normalise_path`."""
    from casper_jax.store import weight_files

    if Path(source).exists() and not weight_files.is_model_directory(Path(source)):
        leaves = jax.tree.leaves_with_path(weight_files.read_weights(Path(source))[0])
        arrays = {jax.tree_util.keystr(k, simple=True, separator="/"): v for k, v in leaves}
        pinned_source = str(Path(source).absolute())
    else:
        files = ModelFiles(str(source))
        shards = map(array_files.read_arrays, files.list_weight_files())
        arrays = {k: v for shard in shards for k, v in shard.items()}
        pinned_source = files.pinned_name
    return Reference(pinned_source), {normalise_path(path): array for path, array in arrays.items()}


def normalise_path(path: str) -> str:
    """Returns the name that a tensor has in every checkpoint of its architecture.

    >>> normalise_path("bert.embeddings.LayerNorm.gamma")
    'embeddings.LayerNorm.weight'
    """
    path = _BACKBONE_PREFIX.sub("", path)
    return path.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )


def match_start(
    leaves: Sequence[LeafSpec], arrays: Mapping[str, np.ndarray]
) -> dict[int, np.ndarray]:
    """Returns the `arrays` that have the path and shape of one of `leaves`, by its index."""
    candidates = {index: arrays.get(normalise_path(leaf.path)) for index, leaf in enumerate(leaves)}
    return {
        index: array
        for index, array in candidates.items()
        if isinstance(array, np.ndarray) and array.shape == leaves[index].shape
    }


def digest_start(matched_start: Mapping[int, np.ndarray]) -> str:
    """Returns the hash of the result of `match_start`, which is the start's key in the store."""
    sha = hashlib.sha256()
    for index, array in matched_start.items():
        sha.update(f"{index} {array.dtype.name}".encode())
        sha.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return sha.hexdigest()[:32]


def load_start(source: str | Path, key: str, leaves: Sequence[LeafSpec]) -> dict[int, np.ndarray]:
    """Returns `match_start` of the weights at `source`, which must have the hash `key`."""
    remedy = "give a copy of it as --start, or as start= to Cascade.load"
    try:
        matched_start = match_start(leaves, read_start(source)[1])
    except UserError as error:
        raise UserError(f"the start {source} cannot be read ({error}): {remedy}") from error
    message = f"{source} does not have the weights that this network was stored against"
    require(digest_start(matched_start) == key, f"{message}: {remedy}")
    return matched_start


def subtract_bits(array: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Returns the differences of the two arrays' bit patterns, zigzag coded, in `array`'s dtype.

    Nearby floats have nearby bit patterns, so the upper bytes of the result are mostly zero.
    """
    signed_dtype, unsigned_dtype = f"i{array.itemsize}", f"u{array.itemsize}"
    difference = np.subtract(array.view(signed_dtype), start.astype(array.dtype).view(signed_dtype))
    zigzag = (difference << 1) ^ (difference >> (8 * array.itemsize - 1))
    return np.asarray(zigzag).view(unsigned_dtype).view(array.dtype)


def add_bits(encoded_difference: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Inverts `subtract_bits`, returning the array from `encoded_difference` and `start`."""
    zigzag = encoded_difference.view(unsigned_dtype := f"u{encoded_difference.itemsize}")
    difference = (zigzag >> 1) ^ np.negative(zigzag & 1)
    return np.asarray(
        np.add(difference, start.astype(encoded_difference.dtype).view(unsigned_dtype))
    ).view(encoded_difference.dtype)
