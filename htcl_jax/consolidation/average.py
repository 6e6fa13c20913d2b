"""Federated averaging (McMahan et al., 2017), with each group as a client."""

import jax.numpy as jnp

from continual_jax.learners.base import State
from continual_jax.network import interpolate_trees
from continual_jax.type_aliases import PRNGKey
from htcl_jax.consolidation.base import Consolidator, Group, Info, Level


def running_mean() -> Consolidator:
    """Returns a consolidator that averages the groups' models, weighted by example count."""

    def start(below: State) -> Level:
        return Level(below, {"examples": jnp.zeros((), jnp.int32)})

    def merge(level: Level, below: State, group: Group, key: PRNGKey) -> tuple[Level, Info]:
        example_count = level.summary["examples"] + group.train.size
        fraction = group.train.size.astype(float) / example_count
        weights = interpolate_trees(level.state.weights, below.weights, fraction)
        return Level(below._replace(weights=weights), {"examples": example_count}), {}

    return Consolidator(merge, start=start)
