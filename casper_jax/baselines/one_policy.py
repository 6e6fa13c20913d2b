"""One policy, fine-tuned on each control task in turn."""

import jax
import numpy as np

from casper_jax.baselines.store import Baseline
from casper_jax.protocols import Context
from continual_jax.type_aliases import AnyArray, Params, PyTree


def make_one_policy_baseline(context: Context) -> Baseline:
    """Returns a baseline with one policy network, sized for the largest environment.

    A smaller environment uses the leading inputs and outputs. Each task has a separate observation
    normaliser.
    """
    initial_policies, train_policy = context.starts, context.train_policy
    assert train_policy is not None
    largest_policy = max(initial_policies, key=lambda policy: len(policy["normaliser"]["mean"]))

    def get_policy(state: PyTree, task: int) -> Params:
        params = jax.tree.map(
            lambda a, b: a[_get_leading_slices(b)],
            state["params"],
            initial_policies[task]["params"],
        )
        return {"params": params, "normaliser": state["normalisers"][task]}

    def learn(state: PyTree, task: int, inputs: object, labels: object) -> PyTree:
        policy, state = train_policy(task, get_policy(state, task)), jax.tree.map(np.array, state)
        array_pairs = zip(*map(jax.tree.leaves, (state["params"], policy["params"])), strict=True)
        for shared_array, task_array in array_pairs:
            shared_array[_get_leading_slices(task_array)] = task_array
        state["normalisers"][task] = policy["normaliser"]
        return state

    initial_state = {
        "params": largest_policy["params"],
        "normalisers": [policy["normaliser"] for policy in initial_policies],
    }
    return Baseline(initial_state, learn, get_policy)


def _get_leading_slices(array: AnyArray) -> tuple[slice, ...]:
    """Returns the index of the leading block that has the shape of `array`."""
    return tuple(map(slice, array.shape))
