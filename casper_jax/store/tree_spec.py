"""Partitions a pytree into float arrays for lossy coding, and a lossless spec of the rest."""

import collections
import dataclasses
import fnmatch
import functools
import json
import math
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.core import FrozenDict
from numpy.typing import ArrayLike

from casper_jax.codes import coding
from casper_jax.codes.coding import Shape
from continual_jax.errors import UserError, require
from continual_jax.type_aliases import AnyArray, PyTree

MAX_WEIGHT_COUNT = 500_000_000
_FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
# Outside this range, squares overflow or vanish in float32.
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-12, 1e12
_MAPPING_TYPES = {"dict": dict, "FrozenDict": FrozenDict, "OrderedDict": collections.OrderedDict}
_SEQUENCE_TYPES = {"list": list, "tuple": tuple}


class LeafSpec(NamedTuple):
    """The metadata of one leaf, and the properties that every code must preserve.

    Attributes:
      path: the keys from the root of the pytree, joined by `/`.
      kind: `jax`, `numpy`, `scalar` (NumPy's), `python`, or `key:` and a PRNG's name.
      dtype: the name of the dtype.
      shape: the shape of the stored data.
      exact: the compressed values if the leaf is lossless, and otherwise None.
      zeros: a compressed bit mask of the zeros to preserve, or None.
      floor: for a leaf with no negative value, such as a variance, the base-2 exponent of a lower
        bound on its positive values.
    """

    path: str
    kind: str
    dtype: str
    shape: Shape
    exact: bytes | None
    zeros: bytes | None = None
    floor: int | None = None

    @property
    def value_shape(self) -> Shape:
        """The shape that the caller sees: a random key's data has one more axis than the key."""
        return self.shape[:-1] if self.kind.startswith("key:") else self.shape

    def decompress_values(self) -> np.ndarray:
        """Returns the decompressed values of `exact`."""
        assert self.exact is not None
        values = coding.decompress_array(self.exact, jnp.dtype(self.dtype), math.prod(self.shape))
        return values.reshape(self.shape)

    def get_nonzero_mask(self) -> np.ndarray | None:
        """Returns a boolean mask of the nonzero values, or None if `zeros` is None."""
        if self.zeros is None:
            return None
        bits = np.frombuffer(coding.decompress(self.zeros), np.uint8)
        return np.unpackbits(bits, count=math.prod(self.shape)).reshape(self.shape) == 0


@dataclasses.dataclass(frozen=True)
class TreeSpec:
    """A pytree without the values of its lossy arrays. `nodes` describes its containers in JSON."""

    nodes: str
    leaves: tuple[LeafSpec, ...]
    # Not saved: it can hold classes and functions.
    treedef: Any = dataclasses.field(default=None, compare=False)

    @property
    def lossy_leaves(self) -> dict[int, LeafSpec]:
        """The leaves that are coded lossily, by their index in `leaves`."""
        return {index: leaf for index, leaf in enumerate(self.leaves) if leaf.exact is None}

    @functools.cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of the lossy leaves."""
        return tuple(leaf.shape for leaf in self.lossy_leaves.values())

    @property
    def nonzero_masks(self) -> list[np.ndarray | None]:
        """The nonzero mask of each lossy leaf, or None for a leaf with no zeros to preserve."""
        return [leaf.get_nonzero_mask() for leaf in self.lossy_leaves.values()]

    @property
    def size(self) -> int:
        """The total number of values in all leaves."""
        return sum(math.prod(leaf.shape) for leaf in self.leaves)

    @property
    def raw_bytes(self) -> int:
        """The size in bytes of all leaves in their original dtypes."""
        return sum(math.prod(leaf.shape) * jnp.dtype(leaf.dtype).itemsize for leaf in self.leaves)


def partition_tree(
    tree: PyTree, label: str, exact_patterns: Collection[str] = (), min_sparsity: float = 0
) -> tuple[TreeSpec, list[np.ndarray]]:
    """Returns the spec of `tree` and its lossy leaves in float32.

    Args:
      tree: a pytree of arrays and numbers.
      label: its name in error messages.
      exact_patterns: glob patterns of the paths of leaves to store losslessly.
      min_sparsity: the fraction of zeros from which a lossy leaf's zeros are preserved.

    Raises:
      UserError: if `tree` is empty or too large, or a leaf is not numeric and finite.
    """
    leaves_with_paths, treedef = jax.tree.flatten_with_path(tree)
    require(leaves_with_paths, f"{label} has no arrays")
    weight_count = sum(np.size(value) for _, value in leaves_with_paths if hasattr(value, "shape"))
    require(
        weight_count <= MAX_WEIGHT_COUNT,
        f"{label} has {weight_count:,} weights; the limit is {MAX_WEIGHT_COUNT:,}",
    )
    leaves, arrays = [], []
    for key_path, value in leaves_with_paths:
        path = jax.tree_util.keystr(key_path, simple=True, separator="/")
        kind, array = _classify_leaf(value, f"{label}, at {path!r},")
        leaf = LeafSpec(path, kind, array.dtype.name, array.shape, None)
        if (
            kind in ("jax", "numpy")
            and array.dtype.name in _FLOAT_DTYPES
            and not any(fnmatch.fnmatchcase(path, pattern) for pattern in exact_patterns)
            and _MIN_MAGNITUDE < float(np.abs(array).max(initial=0)) < _MAX_MAGNITUDE
        ):
            arrays.append(array := array.astype(np.float32, copy=False))
            if not array.all() and np.mean(array == 0) >= min_sparsity:
                leaf = leaf._replace(zeros=coding.compress(np.packbits(array == 0)))
            if array.min() >= 0:
                leaf = leaf._replace(floor=math.floor(math.log2(array[array > 0].min())))
        else:
            leaf = leaf._replace(exact=coding.compress(array))
        leaves.append(leaf)
    return TreeSpec(json.dumps(_serialise_treedef(treedef)), tuple(leaves), treedef), arrays


def make_leaves_exact(tree_spec: TreeSpec, values: Mapping[int, ArrayLike]) -> TreeSpec:
    """Returns `tree_spec` with the leaves in `values`, by index, stored losslessly."""
    leaves = list(tree_spec.leaves)
    for index, value in values.items():
        leaves[index] = LeafSpec(
            *leaves[index][:4], coding.compress(np.asarray(value, leaves[index].dtype))
        )
    return dataclasses.replace(tree_spec, leaves=tuple(leaves))


def _classify_leaf(value: Any, label: str) -> tuple[str, np.ndarray]:
    """Returns the `LeafSpec.kind` of `value`, and its data as a native-endian NumPy array."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return f"key:{jax.random.key_impl(value)}", np.asarray(jax.random.key_data(value))
    types_by_kind = {
        "jax": jax.Array,
        "numpy": np.ndarray,
        "scalar": np.generic,
        "python": int | float,
    }
    kind = next((name for name, types in types_by_kind.items() if isinstance(value, types)), "")
    array = np.asarray(value if kind else None)
    is_numeric = array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)
    require(
        is_numeric, f"{label} holds a {type(value).__name__} that is not a number or numeric array"
    )
    require(np.isfinite(array).all(), f"{label} has a weight that is NaN or infinite")
    return kind, array.astype(array.dtype.newbyteorder("="), copy=False)


def apply_leaf_constraints(tree_spec: TreeSpec, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Applies each leaf's floor, zero mask and dtype precision to `arrays`, as `get` does.

    The results are float32.
    """
    results = []
    for array, leaf in zip(arrays, tree_spec.lossy_leaves.values(), strict=True):
        dtype = jnp.dtype(leaf.dtype)
        if leaf.floor is not None:
            array = np.maximum(array, 2.0**leaf.floor)
        if (mask := leaf.get_nonzero_mask()) is not None:
            array = np.where(mask, array, 0)
        if dtype.itemsize < 4:
            max_value = float(jnp.finfo(dtype).max)
            array = np.clip(array, -max_value, max_value).astype(dtype)
        results.append(np.asarray(array, np.float32))
    return results


def combine_tree(
    tree_spec: TreeSpec,
    arrays: Sequence[AnyArray],
    like: PyTree = None,
    exact_values: Mapping[int, np.ndarray] | None = None,
) -> PyTree:
    """Inverts `partition_tree`.

    Args:
      tree_spec: the spec of the pytree.
      arrays: the values of its lossy leaves.
      like: a pytree whose containers the result uses, or None for the original containers.
      exact_values: values that override lossless leaves of `tree_spec`, by index.
    """
    values_by_index = {
        **dict(zip(tree_spec.lossy_leaves, arrays, strict=True)),
        **(exact_values or {}),
    }
    values = [
        _restore_leaf(leaf, values_by_index.get(index))
        for index, leaf in enumerate(tree_spec.leaves)
    ]
    if like is not None:
        indices = match_leaves(tree_spec, like, "like")
        return jax.tree.unflatten(jax.tree.structure(like), [values[index] for index in indices])
    if tree_spec.treedef is not None:
        return jax.tree.unflatten(tree_spec.treedef, values)
    return _build_tree(json.loads(tree_spec.nodes), iter(values))


def match_leaves(tree_spec: TreeSpec, tree: PyTree, label: str) -> list[int]:
    """Returns the index in `tree_spec.leaves` of each leaf of `tree`, matched by path.

    The orders can differ: Orbax turns integer keys into strings, which sort differently. Leaves
    whose paths are equal as text match in order.

    Raises:
      UserError: if the paths or shapes differ. `label` is the name of `tree` in the message.
    """
    leaves_with_paths, leaf_count = jax.tree.leaves_with_path(tree), len(tree_spec.leaves)
    unmatched_indices = collections.defaultdict(list)
    for index, leaf in enumerate(tree_spec.leaves):
        unmatched_indices[leaf.path].append(index)
    indices = []
    for key_path, value in leaves_with_paths:
        path = jax.tree_util.keystr(key_path, simple=True, separator="/")
        require(unmatched_indices[path], f"{label} has {path!r}, which the network does not have")
        indices.append(unmatched_indices[path].pop(0))
        shape, expected_shape = np.shape(value), tree_spec.leaves[indices[-1]].value_shape
        require(
            shape == expected_shape, f"{label} has shape {shape} at {path!r}, not {expected_shape}"
        )
    require(
        len(leaves_with_paths) == leaf_count,
        f"{label} has {len(leaves_with_paths)} arrays, but the network has {leaf_count}",
    )
    return indices


def stack_leaves(path: jax.tree_util.KeyPath, *leaves: ArrayLike) -> AnyArray:
    """Stacks the `leaves` at `path` of several networks along a new first axis, in their dtype."""
    arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for x in leaves]
    dtypes = sorted({str(array.dtype) for array in arrays})
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    require(len(dtypes) == 1, f"the networks have the dtypes {', '.join(dtypes)} at {name!r}")
    is_on_device = isinstance(arrays[0], jax.Array)
    return jnp.stack(arrays) if is_on_device else put_on_device(np.stack(arrays))


def put_on_device(array: np.ndarray) -> AnyArray:
    """Returns `array` as a JAX array, or unchanged if JAX would narrow its 64-bit dtype."""
    is_supported = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if is_supported else array


def _restore_leaf(leaf: LeafSpec, array: Any) -> Any:
    """Returns `array`, or the exact values if it is None, in the original type of `leaf`."""
    array = leaf.decompress_values() if array is None else np.asarray(array, jnp.dtype(leaf.dtype))
    if leaf.kind.startswith("key:"):
        return jax.random.wrap_key_data(array, impl=leaf.kind.removeprefix("key:"))
    if leaf.kind == "jax":
        return put_on_device(array)
    return array if leaf.kind == "numpy" else array[()] if leaf.kind == "scalar" else array.item()


def _serialise_treedef(treedef: Any) -> Any:
    """Returns None for a leaf, and otherwise `[container, details, children]`, for JSON."""
    if treedef.node_data() is None:
        return None
    node_type, keys = treedef.node_data()
    children = [_serialise_treedef(child) for child in treedef.children()]
    if node_type in _MAPPING_TYPES.values() and all(type(key) in (str, int) for key in keys):
        return [node_type.__name__, list(keys), children]
    if node_type in (*_SEQUENCE_TYPES.values(), type(None)):
        return [node_type.__name__, None, children]
    return [
        "class",
        [node_type.__module__, node_type.__name__, getattr(node_type, "_fields", None)],
        children,
    ]


def _build_tree(node: Any, values: Iterator[Any]) -> PyTree:
    """Rebuilds the pytree of `node`, from `_serialise_treedef`, with leaves taken from `values`."""
    if node is None:
        return next(values)
    container, details, child_nodes = node
    children = [_build_tree(child, values) for child in child_nodes]
    if container in _MAPPING_TYPES:
        return _MAPPING_TYPES[container](zip(details, children, strict=True))
    if container in _SEQUENCE_TYPES:
        return _SEQUENCE_TYPES[container](children)
    if container == "NoneType":
        return None
    # A file must not run code: nothing is imported, and only a named tuple is constructed.
    module, name, fields = details
    node_type: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_named_tuple = (
        isinstance(node_type, type) and issubclass(node_type, tuple) and fields is not None
    )
    if is_named_tuple and getattr(node_type, "_fields", None) == tuple(fields):
        return tuple.__new__(node_type, children)
    raise UserError(
        f"this network holds a {module}.{name}, which a file cannot rebuild: "
        "pass a pytree of the same structure as like="
    )
