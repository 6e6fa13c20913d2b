"""Fits a root end to end, by backpropagating the task networks' error through its descendants.

On a CPU, Python traverses the tree and calls a few jitted functions of fixed shape, so a new task
needs no compilation, and only one path's activations are live at a time. On an accelerator, the
whole fit is one program, in which each group of siblings descends from the root in one vmap lane.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from casper_jax.hypernetworks import network, sdr, soap, targets
from casper_jax.hypernetworks.network import (
    Hypernetwork,
    Root,
    Weights,
    generate_child,
    get_initial_weights,
)
from casper_jax.hypernetworks.targets import SiblingGroup, Target
from continual_jax.kernels.target import is_cpu_target
from continual_jax.type_aliases import AnyArray, PyTree

_NEW_ROOT_STEP_FACTOR = 3  # A new root has no warm start, so it takes more steps.

type _Pullback = Callable[[Weights], tuple[Weights]]


def fit(
    old: Root,
    net: Hypernetwork,
    task_targets: Sequence[Target],
    steps: int,
    lr: float,
    subtrees: int = 10,
) -> Weights:
    """Returns the weights of a root that generates `task_targets`.

    Args:
      old: the previous root, which is the warm start if its architecture is `net`.
      net: the architecture of the new root.
      task_targets: the new and the replayed task networks.
      steps: the number of optimiser steps, multiplied by `_NEW_ROOT_STEP_FACTOR` for a new root.
      lr: the peak learning rate.
      subtrees: the maximum number of sibling groups in a step. Steps cycle through the groups, so
        that the work of each is bounded.
    """
    groups = targets.group_siblings(task_targets, net.chunk, old.fan_out)
    groups_per_step = min(subtrees, len(groups))

    def compute_sequential_gradient(weights: Weights, step: int) -> Weights:
        group_indices = sorted(
            (step * groups_per_step + offset) % len(groups) for offset in range(groups_per_step)
        )
        return _backpropagate_groups(weights, net, [groups[index] for index in group_indices])

    gradient_fn = (
        compute_sequential_gradient
        if is_cpu_target()
        else _make_batched_gradient_fn(net, groups, subtrees)
    )
    if old.weights is not None and old.net == net:
        return soap.minimise(gradient_fn, old.weights, steps, lr)
    return soap.minimise(gradient_fn, get_initial_weights(net), _NEW_ROOT_STEP_FACTOR * steps, lr)


def _make_batched_gradient_fn(
    net: Hypernetwork, groups: Sequence[SiblingGroup], subtrees: int
) -> soap.GradientFn:
    """Returns a gradient function that vmaps over up to `subtrees` groups of each layout.

    Each stack of groups is padded to a power of two, so that few additions need a compilation.
    """
    groups_by_structure = collections.defaultdict(list)
    for group in groups:
        groups_by_structure[jax.tree.structure(group)].append(
            group._replace(parent=np.array(group.parent, "i4"))
        )
    stacks = []
    for matching_groups in groups_by_structure.values():
        padded_size = 1 << (len(matching_groups) - 1).bit_length()
        stacked_groups = targets.stack_trees(
            matching_groups + matching_groups[:1] * (padded_size - len(matching_groups))
        )
        stacks.append((stacked_groups, len(matching_groups), np.arange(min(subtrees, padded_size))))
    return jax.tree_util.Partial(_compute_batched_gradient, net, stacks)


def _compute_batched_gradient(
    net: Hypernetwork, stacks: PyTree, weights: Weights, step: int | jax.Array
) -> Weights:
    """Returns the gradient in the root's `weights` of the error of the groups of this `step`."""

    def compute_group_error(weights: Weights, group: SiblingGroup) -> jax.Array:
        parent_weights = network.generate_descendant(Root(net, 0, weights), tuple(group.parent))
        return targets.compute_squared_error(parent_weights, group.stacked, group.layout)

    def compute_stack_error(
        weights: Weights, stack: SiblingGroup, group_count: int | jax.Array, lane_indices: AnyArray
    ) -> jax.Array:
        group_indices = (step * len(lane_indices) + lane_indices) % group_count
        errors = jax.vmap(compute_group_error, (None, 0))(
            weights, jax.tree.map(lambda a: a[group_indices], stack)
        )
        return jnp.where(lane_indices < group_count, errors, 0).sum()

    return jax.grad(lambda w: sum(compute_stack_error(w, *stack) for stack in stacks))(weights)


def _backpropagate_groups(
    weights: Weights, net: Hypernetwork, groups: Sequence[SiblingGroup]
) -> Weights:
    """Returns the gradient of the error of `groups` in the `weights` of their ancestor `net`."""
    if net.level == 1:
        return targets.compute_gradient(groups, weights)
    total_gradient = None
    for index, child_groups in itertools.groupby(
        groups, key=lambda group: group.parent[1 - net.level]
    ):
        child, pullback = _run_forward(
            weights, sdr.geometric_sdr(index), get_initial_weights(net.child), net.child
        )
        total_gradient = _run_backward(
            pullback, _backpropagate_groups(child, net.child, list(child_groups)), total_gradient
        )
    assert total_gradient is not None
    return total_gradient


@functools.partial(jax.jit, static_argnames="child")
def _run_forward(
    weights: Weights, child_sdr: jax.Array, child_start: Weights, child: Hypernetwork
) -> tuple[Weights, _Pullback]:
    """Returns the weights of the child `child_sdr`, and their pullback to `weights`."""
    return jax.vjp(lambda w: generate_child(w, child_sdr, child_start, child), weights)


@jax.jit
def _run_backward(
    pullback: _Pullback, gradient: Weights, total_gradient: Weights | None
) -> Weights:
    """Pulls a child's `gradient` back to its parent, and adds any `total_gradient`."""
    (parent_gradient,) = pullback(gradient)
    return (
        parent_gradient
        if total_gradient is None
        else targets.add_gradients(total_gradient, parent_gradient)
    )
