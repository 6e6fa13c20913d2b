"""The networks that a hypernetwork is fitted to, and the gradient of their error."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from casper_jax.codes.coding import get_matrix_shape
from casper_jax.codes.sensitivity import Sensitivity, apply_sensitivity
from casper_jax.hypernetworks import network, sdr
from casper_jax.hypernetworks.chunks import Layout
from casper_jax.hypernetworks.network import Hypernetwork, Path, Weights
from continual_jax.type_aliases import AnyArray, PyTree

_MAX_GROUP_SIZE = 5
_MAX_STACKED_CHUNK_COUNT = 256


class Target(NamedTuple):
    """A task network that a cascade is fitted to.

    Attributes:
      path: the child index at each level, from the root down.
      arrays: the arrays to generate.
      sensitivities: the weighting of each array's error.
      fresh: True if the network is new in this addition, and False if it is replayed.
    """

    path: Path
    arrays: Weights
    sensitivities: list[Sensitivity]
    fresh: bool


class SiblingGroup(NamedTuple):
    """Task networks that have the same parent and layout.

    Attributes:
      parent: the parent's `Path`, as a tuple or an integer array.
      layout: the chunk layout of each network.
      stacked: `(sdrs, arrays, sensitivities)` on the device, with a leading axis of siblings.
    """

    parent: Any
    layout: Layout
    stacked: PyTree


def group_siblings(targets: Sequence[Target], chunk: int, fan_out: int) -> list[SiblingGroup]:
    """Stacks `targets` into groups of siblings.

    Groups are padded to a fixed size with copies of zero gain, so that each layout compiles once.
    """
    targets_by_key: dict[Any, list[Target]] = {}
    for target in sorted(map(_to_wide_matrices, targets), key=lambda target: target.path):
        layout = Layout(tuple(array.shape for array in target.arrays), chunk)
        key = (target.path[:-1], layout, jax.tree.structure(target.sensitivities))
        targets_by_key.setdefault(key, []).append(target)
    groups = []
    for (parent, layout, _), siblings in targets_by_key.items():
        group_size = (
            min(fan_out, _MAX_GROUP_SIZE) if layout.chunk_count <= _MAX_STACKED_CHUNK_COUNT else 1
        )
        rows = [(sdr.geometric_sdr(t.path[-1]), t.arrays, t.sensitivities) for t in siblings]
        zero_sensitivities = [s._replace(gain=0 * s.gain) for s in siblings[0].sensitivities]
        rows += [(*rows[0][:2], zero_sensitivities)] * (-len(rows) % group_size)
        for group_start in range(0, len(rows), group_size):
            groups.append(
                SiblingGroup(
                    parent, layout, stack_trees(rows[group_start : group_start + group_size])
                )
            )
    return groups


@jax.jit
def stack_trees(trees: list[PyTree]) -> PyTree:
    """Stacks `trees` of one structure along a new leading axis."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _to_wide_matrices(target: Target) -> Target:
    """Reshapes each array to a wide matrix, as in its chunks, to avoid a transpose in each step."""
    arrays, sensitivities = [], []
    for array, (gain, *factors) in zip(target.arrays, target.sensitivities, strict=True):
        matrix = array.reshape(get_matrix_shape(array.shape))
        is_tall = matrix.shape[0] > matrix.shape[1]
        arrays.append(matrix.T if is_tall else matrix)
        sensitivities.append(Sensitivity(gain, *(reversed(factors) if is_tall else factors)))
    return target._replace(arrays=arrays, sensitivities=sensitivities)


def compute_gradient(
    groups: Sequence[SiblingGroup], weights: Weights, step: int | jax.Array | None = None
) -> Weights:
    """Returns the gradient of the squared error of `groups` in their parent's `weights`.

    `step` is unused, and matches `soap.GradientFn`.
    """
    return functools.reduce(
        add_gradients, (_compute_group_gradient(weights, g.stacked, g.layout) for g in groups)
    )


def compute_parent_gradient(
    children: Mapping[int, Weights],
    net: Hypernetwork,
    weights: Weights,
    step: int | jax.Array | None = None,
) -> Weights:
    """Returns the gradient in `weights` of the squared error of the generated child hypernetworks.

    `children` maps each child index to its target weights, of architecture `net`. `step` is unused.
    """
    gradients = (
        _compute_child_gradient(
            weights, sdr.geometric_sdr(index), network.get_initial_weights(net), child, net
        )
        for index, child in children.items()
    )
    return functools.reduce(add_gradients, gradients)


@functools.partial(jax.jit, static_argnames="net")
def _compute_child_gradient(
    weights: Weights,
    child_sdr: AnyArray,
    child_start: Weights,
    child_target: Weights,
    net: Hypernetwork,
) -> Weights:
    """Returns the gradient in `weights` of one child's squared error against `child_target`."""

    def compute_child_error(weights: Weights) -> jax.Array:
        pairs = zip(
            network.generate_child(weights, child_sdr, child_start, net), child_target, strict=True
        )
        return jnp.stack([jnp.sum((generated - target) ** 2) for generated, target in pairs]).sum()

    return jax.grad(compute_child_error)(weights)


@jax.jit
def add_gradients(a: Weights, b: Weights) -> Weights:
    """Returns the elementwise sum of the gradients `a` and `b`."""
    return jax.tree.map(jnp.add, a, b)


def compute_squared_error(weights: Weights, stacked: PyTree, layout: Layout) -> jax.Array:
    """Returns the weighted squared error of `weights`, summed over the `stacked` siblings."""

    def compute_sibling_error(
        child_sdr: jax.Array, arrays: Weights, sensitivities: list[Sensitivity]
    ) -> Any:
        triples = zip(
            network.generate_arrays(weights, child_sdr, layout), arrays, sensitivities, strict=True
        )
        return sum(jnp.sum(apply_sensitivity(generated - a, s) ** 2) for generated, a, s in triples)

    return jax.vmap(compute_sibling_error)(*stacked).sum()


_compute_group_gradient = jax.jit(jax.grad(compute_squared_error))
