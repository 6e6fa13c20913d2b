"""HTCL around any learner, as `init`, `update` and `predict` for a custom training loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from continual_jax.examples import Task, task_key
from continual_jax.learners.base import Learner
from continual_jax.network import Network
from continual_jax.type_aliases import PRNGKey
from htcl_jax import algorithm
from htcl_jax.algorithm import Hierarchy
from htcl_jax.consolidation.base import Consolidator, Info
from htcl_jax.consolidation.rehearsal import Rehearsal
from htcl_jax.consolidation.remembered import Memory, remembered
from htcl_jax.consolidation.taylor import TaylorStep, make_level_settings, taylor


class Algorithm(NamedTuple):
    """Pure functions over a `Hierarchy`, which work under `jit` and `vmap`.

    Attributes:
      init: `key -> state`.
      update: `(state, group, key) -> (state, info)`, where `group` is a list of `Task`s. The key
        passed to `init` can be reused in every call, since task ids are folded into it. `info`
        has the trained `orderings` `[k!, k]`, their `losses` `[k!, k]` and, after a search, their
        `scores` `[k!]`.
      predict: `(state, x, task ids) -> [N, C]` logits. Only the task scenario needs the ids.
    """

    init: Callable[[PRNGKey], Hierarchy]
    update: Callable[[Hierarchy, Sequence[Task], PRNGKey], tuple[Hierarchy, Info]]
    predict: Callable[..., Array]


def hierarchical(
    learner: Learner,
    consolidators: Sequence[Consolidator] = (),
    search: bool = True,
    lanes: int = 0,
) -> Algorithm:
    """Returns Algorithm 1 around `learner`.

    Args:
      learner: trains each task.
      consolidators: one for each of the levels w₁, w₂ and so on. If empty, the model of each
        group's best ordering is deployed without consolidation.
      search: whether to train every ordering of a group, instead of only the arrival order.
      lanes: the maximum number of orderings in one `vmap`. By default all k!.
    """

    def init(key: PRNGKey) -> Hierarchy:
        state = learner.init(task_key(key, "init"))
        return Hierarchy(state, (), state, jnp.zeros((), jnp.int32))

    def predict(state: Hierarchy, x: Array, task: ArrayLike = 0) -> Array:
        return learner.predict(state.deployed, x, jnp.broadcast_to(task, len(x)))

    update = functools.partial(algorithm.update, learner, consolidators, search=search, lanes=lanes)
    return Algorithm(init, update, predict)


def htcl(
    learner: Learner, levels: int = 2, search: bool = True, lanes: int = 0, **options: Any
) -> Algorithm:
    """Returns HTCL as published.

    Args:
      learner: trains each task. It must have a replay buffer.
      levels: the number of levels, including the local model.
      search: whether to train every ordering of a group, instead of only the arrival order.
      lanes: the maximum number of orderings in one `vmap`. By default all k!.
      **options: fields of `TaylorStep`, such as `damping`.

    Examples:
      >>> import jax, optax, continual_jax as cj
      >>> (stream, network), key = cj.toy_problem(), jax.random.key(0)
      >>> method = htcl(cj.er(network, optax.sgd(0.1)), catch_up=0)
      >>> state, info = method.update(method.init(key), [stream.task(1), stream.task(0)], key)
      >>> info["orderings"].tolist()
      [[0, 1], [1, 0]]
    """
    settings_by_level = make_level_settings(TaylorStep(**options), levels)
    return hierarchical(
        learner, [taylor(learner, settings) for settings in settings_by_level], search, lanes
    )


def htcl_mem(
    learner: Learner,
    network: Network,
    memory: Memory = Memory(),
    rehearsal: Rehearsal = Rehearsal(),
    search: bool = True,
    lanes: int = 0,
) -> Algorithm:
    """Returns `+htcl-mem`: HTCL whose catch-up rehearses samples from a class memory.

    Args:
      learner: trains each task.
      network: the network that `learner` trains.
      memory: the settings of the class memory and of the merge.
      rehearsal: the settings of the catch-up.
      search: whether to train every ordering of a group, instead of only the arrival order.
      lanes: the maximum number of orderings in one `vmap`. By default all k!.
    """
    return hierarchical(learner, [remembered(learner, network, memory, rehearsal)], search, lanes)
