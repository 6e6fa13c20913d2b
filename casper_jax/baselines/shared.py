"""Runs a `continual_jax` learner, such as EWC, on one network with an output layer per task."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from casper_jax.baselines.store import Baseline
from casper_jax.protocols import Context
from continual_jax.data.split import Split
from continual_jax.learners.base import State
from continual_jax.learners.table import LearnerEntry
from continual_jax.models.mlp import MLP
from continual_jax.network import Inputs, Network
from continual_jax.stream import Head, consecutive_classes, pool
from continual_jax.type_aliases import Params


def make_multi_head_baseline(
    entry: LearnerEntry, options: Mapping[str, Any], context: Context
) -> Baseline:
    """Returns the learner `entry` as a baseline, with the hidden sizes of `context`'s heads."""
    kernels = [layer["kernel"] for layer in context.starts[0]["params"].values()]
    *hidden_sizes, class_count = (kernel.shape[1] for kernel in kernels)
    # `Head` requires at least two tasks. A padding task is never trained.
    head = Head("task", consecutive_classes(max(len(context.starts), 2) * class_count, class_count))
    inputs = Inputs(kernels[0].shape[:1], "float32")
    learner = entry.build(Network(MLP(tuple(hidden_sizes), head.outputs), head, inputs), options)
    key = jax.random.key(context.seed)
    learn_task = jax.jit(learner.learn)
    output_layer_name = f"Dense_{len(hidden_sizes)}"

    def learn(state: State, task: int, x: np.ndarray, y: np.ndarray) -> State:
        examples = pool([Split(x, y)], [0], round_up=True)
        examples = examples._replace(task=jnp.full_like(examples.task, task))
        return learn_task(state, examples, jax.random.fold_in(key, task))[0]

    def get_task_params(state: State, task: int) -> Params:
        params = state.weights.params
        task_columns = slice(task * class_count, (task + 1) * class_count)
        task_layer = jax.tree.map(lambda a: a[..., task_columns], params[output_layer_name])
        return {"params": params | {output_layer_name: task_layer}}

    return Baseline(jax.jit(learner.init)(key), learn, get_task_params)
