"""Pseudorandom values that the store's format specifies, so that they are derived, not stored.

JAX and NumPy may change their streams between releases. SHAKE-128 (FIPS 202) cannot change.
"""

import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.type_aliases import Params


def generate_words(count: int, *label: str | int) -> np.ndarray:
    """Returns `count` little-endian uint32 words of the SHAKE-128 of `label`, joined by `/`."""
    stream = hashlib.shake_128("/".join(map(str, label)).encode()).digest(4 * count)
    return np.frombuffer(stream, "<u4")


def uniform(shape: tuple[int, ...], *label: str | int) -> np.ndarray:
    """Returns float32 values in [-1, 1), seeded by `label` and identical on every machine."""
    high_bits = (generate_words(math.prod(shape), *label) >> 8).astype(np.float32)
    return (high_bits / np.float32(2**23) - np.float32(1)).reshape(shape)


def weights(shape: tuple[int, ...], *label: str | int, gain: float = 1.0) -> np.ndarray:
    """Returns initial weights seeded by `label`: variance `gain / fan-in`, or zeros for a bias."""
    if len(shape) < 2 or not math.prod(shape):
        return np.zeros(shape, np.float32)
    return uniform(shape, *label) * np.float32(math.sqrt(3 * gain / math.prod(shape[:-1])))


def permutation(count: int, *label: str | int) -> np.ndarray:
    """Returns a permutation of `range(count)`, seeded by `label`."""
    return np.argsort(generate_words(count, *label), kind="stable")


def generate_start(shape: tuple[int, ...], seed: int, leaf_index: int) -> np.ndarray:
    """Returns the seeded initial weights of leaf `leaf_index`, which take no bytes in a store."""
    return weights(shape, "start", seed, leaf_index)


def initialise_tree(tree: Params, seed: int) -> Params:
    """Returns `tree` with each kernel replaced by its `generate_start`.

    Other leaves are unchanged, except that a `jax.ShapeDtypeStruct` of a bias becomes zeros.
    """
    leaves, treedef = jax.tree.flatten(tree)
    for leaf_index, leaf in enumerate(leaves):
        is_kernel = len(getattr(leaf, "shape", ())) > 1 and jnp.issubdtype(leaf.dtype, jnp.floating)
        if is_kernel or isinstance(leaf, jax.ShapeDtypeStruct):
            leaves[leaf_index] = jnp.asarray(
                generate_start(leaf.shape, seed, leaf_index), leaf.dtype
            )
    return jax.tree.unflatten(treedef, leaves)
