"""Algorithms 1 and 2 of Pandit and Kudithipudi (2024), as pure functions.

A task network is a list of arrays, and its task id is a slot in the tree. Both functions work
under `jit` and `vmap`, with the weights and the learning rate traced.

>>> import jax.numpy as jnp
>>> root = Root(Hypernetwork(level=1, width=16, chunk=32, seed=0), fan_out=2)
>>> root = learn(root, {0: [jnp.full((4, 8), 0.1)], 1: [jnp.full((4, 8), -0.1)]}, steps=100)
>>> [round(float(regenerate(root, slot, [(4, 8)])[0].mean()), 2) for slot in (0, 1)]
[0.1, -0.1]
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jax.tree_util import Partial

from casper_jax.codes.coding import Shape
from casper_jax.codes.sensitivity import Sensitivity
from casper_jax.hypernetworks import network, soap, targets
from casper_jax.hypernetworks.network import Hypernetwork, Path, Root, Weights
from casper_jax.hypernetworks.targets import Target
from continual_jax.type_aliases import AnyArray

Fit = Callable[[Root, Hypernetwork, Sequence[Target], int, float], Weights]


def regenerate(root: Root, slot: int | AnyArray, shapes: Sequence[Shape]) -> Weights:
    """Regenerates one task network by descending from the root (Algorithm 2).

    Args:
      root: the cascade.
      slot: the task id, which may be traced.
      shapes: the shapes of the task network's arrays.

    Returns:
      One array for each of `shapes`.
    """
    *parent_path, child_index = network.get_slot_path(slot, root.net.level, root.fan_out)
    return network.generate_task(
        network.generate_descendant(root, tuple(parent_path)), child_index, shapes, root.net.chunk
    )


def fit_levelwise(
    old: Root, top: Hypernetwork, buffer: Sequence[Target], steps: int, lr: float
) -> Weights:
    """Fits each ancestor of a new task to its children, bottom up (Algorithm 1, lines 17 to 34).

    Args:
      old: the cascade before the addition, which supplies the initial and the replayed weights.
      top: the architecture of the new root.
      buffer: the new and the replayed task networks.
      steps: the number of optimiser steps for each hypernetwork.
      lr: the peak learning rate.

    Returns:
      The weights of the new root.
    """
    new_level_count = top.level - old.net.level  # The old root is child 0 of each new level.

    def fit_node(path: Path, node: Hypernetwork, node_targets: Sequence[Target]) -> Weights:
        is_replayed = len(path) >= new_level_count and not all(
            target.fresh for target in node_targets
        )
        weights = (
            network.generate_descendant(old, path[new_level_count:])
            if is_replayed
            else network.get_initial_weights(node)
        )
        if not any(target.fresh for target in node_targets):
            return weights
        if node.level == 1:
            siblings = targets.group_siblings(node_targets, node.chunk, old.fan_out)
            gradient_fn = Partial(targets.compute_gradient, siblings)
        else:
            children = {
                i: fit_node(
                    (*path, i), node.child, [t for t in node_targets if t.path[len(path)] == i]
                )
                for i in sorted({target.path[len(path)] for target in node_targets})
            }
            gradient_fn = Partial(targets.compute_parent_gradient, children, node.child)
        return soap.minimise(gradient_fn, weights, steps, lr)

    return fit_node((), top, buffer)


def learn(
    root: Root,
    arriving: Mapping[int, Weights],
    earlier: Mapping[int, Sequence[Shape]] | None = None,
    sensitivities: Mapping[int, list[Sensitivity]] | None = None,
    steps: int = 400,
    lr: float = 0.008,
    fit: Fit = fit_levelwise,
) -> Root:
    """Adds the `arriving` task networks to a cascade while replaying the `earlier` (Algorithm 1).

    Args:
      root: the current cascade. It gains levels if a slot exceeds its capacity.
      arriving: the trained task networks (lines 10 to 16), by slot.
      earlier: the shapes of the networks to replay, by slot. `root` regenerates their weights.
      sensitivities: by slot, the weighting of each array's error. Uniform by default.
      steps: the number of optimiser steps for each hypernetwork that is fitted.
      lr: the peak learning rate.
      fit: `fit_levelwise`, as in the paper, or `end_to_end.fit`, whose errors do not compound from
        level to level.

    Returns:
      A new root that generates both sets of networks.
    """
    replayed_networks = {
        slot: regenerate(root, slot, shapes) for slot, shapes in (earlier or {}).items()
    }
    level_count = max(root.net.level, network.count_levels(max(arriving) + 1, root.fan_out))
    root_architecture = dataclasses.replace(root.net, level=level_count)
    buffer = [
        Target(
            network.get_slot_path(slot, level_count, root.fan_out),
            arrays,
            (sensitivities or {}).get(slot) or [Sensitivity(1.0)] * len(arrays),
            fresh=slot in arriving,
        )
        for slot, arrays in (replayed_networks | dict(arriving)).items()
    ]
    return Root(root_architecture, root.fan_out, fit(root, root_architecture, buffer, steps, lr))
