"""Decodes a store's records into arrays."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import numpy as np

from casper_jax import seeded
from casper_jax.algorithm import regenerate
from casper_jax.codes import coding, residuals
from casper_jax.codes.coding import CodedArrays, Shape
from casper_jax.hypernetworks import network, rearrange
from casper_jax.hypernetworks.network import Root
from casper_jax.store import references
from casper_jax.store.records import SEEDED_START, Record, RootPayload, StoreState
from casper_jax.store.references import Reference
from casper_jax.store.tree_spec import TreeSpec, apply_leaf_constraints, combine_tree
from continual_jax.type_aliases import Params, PyTree

Arrays = list[np.ndarray]


class Reader:
    """Regenerates the networks of one `state`, decoding its root only once.

    `start`, unless None, overrides the path or hub name of a start stored by reference.
    """

    def __init__(self, state: StoreState, start: str | Path | None = None) -> None:
        self.state, self.start = state, start

    def rebuild_tree(self, name: str, like: PyTree = None) -> Params:
        """Returns the pytree of the network `name`, with the containers of `like` if not None."""
        entry = self.state.entries[name]
        if not isinstance(reference := self.state.starts.get(entry.start), Reference):
            return combine_tree(entry.tree_spec, self.decode_arrays(name), like)
        assert isinstance(entry.payload, CodedArrays)
        leaves = entry.tree_spec.leaves
        matched_start = references.load_start(self.start or reference.source, entry.start, leaves)
        exact_values = {
            i: references.add_bits(leaves[i].decompress_values(), matched_start[i])
            for i in entry.relative
        }
        differences = residuals.decode(
            entry.payload,
            entry.tree_spec.shapes,
            entry.tree_spec.nonzero_masks,
            decode_bases(self.state, entry),
        )
        arrays = add_differences(
            entry, select_lossy_starts(entry.tree_spec, matched_start), differences
        )
        return combine_tree(entry.tree_spec, arrays, like, exact_values)

    @functools.cached_property
    def root(self) -> Root:
        """The root, whose weights are None if the store has none."""
        net, coded_root, weights = self.state.net, self.state.root, None
        if coded_root is not None:
            pairs = zip(network.get_initial_weights(net), coding.decode(coded_root), strict=True)
            weights = jax.device_put(
                [np.asarray(start) + difference for start, difference in pairs]
            )
        return Root(net, self.state.settings.fan_out, weights)

    def decode_arrays(self, name: str) -> Arrays:
        """Returns the lossy arrays of the network `name`, from its residual or from the root."""
        entry = self.state.entries[name]
        if not isinstance(payload := entry.payload, RootPayload):
            return decode_residual(self.state, entry, payload)
        generated_arrays = jax.device_get(
            regenerate(self.root, payload.slot, entry.tree_spec.shapes)
        )
        triples = zip(
            generated_arrays, payload.scales, decode_orders(entry.tree_spec, payload), strict=True
        )
        differences = [
            scale * rearrange.permute_array(array, *jax.tree.map(np.argsort, axis_orders))
            for array, scale, axis_orders in triples
        ]
        return add_differences(entry, compute_scaled_starts(self.state, entry), differences)


def decode_residual(state: StoreState, entry: Record, residual: CodedArrays) -> Arrays:
    """Returns the lossy arrays of `entry`: its scaled start plus the decoded `residual`."""
    if entry.dithered:
        pairs = zip(
            coding.decode(residual), generate_dither(residual.shapes, residual.steps), strict=True
        )
        return add_differences(
            entry,
            compute_scaled_starts(state, entry),
            [quantised - offset for quantised, offset in pairs],
        )
    layout = entry.tree_spec.shapes, entry.tree_spec.nonzero_masks, decode_bases(state, entry)
    return add_differences(
        entry, compute_scaled_starts(state, entry), residuals.decode(residual, *layout)
    )


def decode_bases(state: StoreState, entry: Record) -> list[np.ndarray | None]:
    """Returns each lossy array's basis, or None if it has none or has zeros to preserve."""
    leaves = entry.tree_spec.lossy_leaves.values()
    if not entry.basis:
        return [None] * len(leaves)
    pairs = zip(coding.decode(state.bases[entry.basis]), leaves, strict=True)
    return [None if leaf.zeros or not len(array) else array.astype(float) for array, leaf in pairs]


def generate_dither(shapes: Iterable[Shape], steps: Iterable[float]) -> Arrays:
    """Returns the offsets that format 1 added to a residual before rounding it."""
    return [
        seeded.uniform(shape, "dither", index) * np.float32(step / 2)
        for index, (shape, step) in enumerate(zip(shapes, steps, strict=True))
    ]


def get_hidden_layers(tree_spec: TreeSpec) -> list[rearrange.HiddenLayer]:
    """Returns the hidden layers of `tree_spec` whose nodes can be rearranged."""
    return rearrange.find_hidden_layers(
        [leaf.path for leaf in tree_spec.lossy_leaves.values()], tree_spec.shapes
    )


def decode_orders(tree_spec: TreeSpec, payload: RootPayload) -> rearrange.Orders:
    """Returns the axis permutations with which the root generates each array."""
    node_orders = [order.astype(int) for order in coding.decode(payload.orders)]
    return rearrange.to_array_orders(
        get_hidden_layers(tree_spec) if node_orders else [], node_orders, len(payload.scales)
    )


def get_start_arrays(state: StoreState, tree_spec: TreeSpec, start_key: str) -> Arrays:
    """Returns the seeded or embedded start `start_key`, for each lossy leaf of `tree_spec`."""
    if start_key != SEEDED_START:
        coded_start = state.starts[start_key]
        assert isinstance(coded_start, CodedArrays)
        return coding.decode(coded_start)
    seed = state.settings.seed
    return [
        seeded.generate_start(leaf.shape, seed, index)
        for index, leaf in tree_spec.lossy_leaves.items()
    ]


def select_lossy_starts(tree_spec: TreeSpec, matched_start: Mapping[int, np.ndarray]) -> Arrays:
    """Returns the start of each lossy leaf from `match_start`, or zeros if it has none."""
    return [
        np.asarray(matched_start[index], np.float32)
        if index in matched_start
        else np.zeros(leaf.shape, "f")
        for index, leaf in tree_spec.lossy_leaves.items()
    ]


def compute_scaled_starts(state: StoreState, entry: Record) -> Arrays:
    """Returns the start of `entry` times `entry.shrinks`, to which its differences are added."""
    starts = get_start_arrays(state, entry.tree_spec, entry.start)
    return [scale * start for scale, start in zip(entry.shrinks, starts, strict=True)]


def add_differences(
    entry: Record, scaled_starts: Arrays, differences: Iterable[np.ndarray]
) -> Arrays:
    """Returns `scaled_starts` plus `differences`, projected onto the constraints of the leaves."""
    pairs = zip(scaled_starts, differences, strict=True)
    return apply_leaf_constraints(entry.tree_spec, [a + b.reshape(a.shape) for a, b in pairs])
