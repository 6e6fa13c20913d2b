"""Algorithm 1 of the HTCL paper: train every ordering of a group, select the best, consolidate it.

`update` is one pass through lines 3 to 22, and a `Deployment` calls it. A sweep schedules the same
functions individually, so that orders with a common prefix share their computation.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.examples import Task, stack_examples, task_key, unstack_examples
from continual_jax.learners.base import Learner, State
from continual_jax.type_aliases import PRNGKey
from htcl_jax.consolidation.base import Consolidator, Info, Level, consolidate
from htcl_jax.selection import score_ordering, update_best

_consolidate = jax.jit(consolidate, static_argnums=(0, 1))


class Hierarchy(NamedTuple):
    """The state of Algorithm 1.

    Attributes:
      local: the best model of the latest group.
      levels: w₁, w₂ and so on. Empty before the first group.
      deployed: the model that predicts.
      past: the number of tasks learned.
    """

    local: State
    levels: tuple[Level, ...]
    deployed: State
    past: Array


@functools.partial(jax.jit, static_argnums=0)
def train_ordering(
    learner: Learner, state: State, tasks: Task, ordering: Array, key: PRNGKey
) -> tuple[State, Array]:
    """Trains the tasks of a group in one ordering (line 5).

    Args:
      learner: trains each task.
      state: the learner's initial state.
      tasks: the group's k tasks, stacked along a leading axis.
      ordering: `[k]`, indices into `tasks`.
      key: the run's key, into which each task's id is folded.

    Returns:
      The final state, and each training's loss `[k]`.
    """

    def learn_task(state: State, task_index: Array) -> tuple[State, Array]:
        task = tasks.train.take(task_index)
        return learner.learn(state, task, task_key(key, "train", task.task[:1]))

    return jax.lax.scan(learn_task, state, ordering)


@functools.partial(jax.jit, static_argnums=(0, 4))
def best_ordering(
    learner: Learner, before: State, tasks: Task, key: PRNGKey, lanes: int = 0
) -> tuple[State, Info]:
    """Trains all k! orderings of a group and selects the best (lines 4 to 9).

    Args:
      learner: trains each task.
      before: the state from which every ordering starts.
      tasks: the group's k tasks, stacked along a leading axis.
      key: the run's key, into which each task's id is folded.
      lanes: the `vmap` width is the greatest common divisor of `lanes` and k!, so 0 means k!.

    Returns:
      The best ordering's state, and a dict of the `orderings` `[k!, k]` as task ids, their
      `scores` `[k!]` and their `losses` `[k!, k]`.
    """
    task_ids, validation = tasks.train.task[:, 0], unstack_examples(tasks.validation)
    orderings = jnp.argsort(task_ids)[jnp.array(list(itertools.permutations(range(len(task_ids)))))]

    def evaluate_ordering(ordering: Array) -> tuple[State, Array, Array]:
        state, losses = train_ordering(learner, before, tasks, ordering, key)
        return state, score_ordering(learner, state, validation, jnp.sort(task_ids), before), losses

    def evaluate_batch(best: Level, orderings: Array) -> tuple[Level, Info]:
        states, scores, losses = jax.vmap(evaluate_ordering)(orderings)
        batch_best = jax.tree.map(lambda leaf: leaf[scores.argmax()], states)
        best, _ = update_best(best, batch_best, scores.max())
        return best, {"orderings": task_ids[orderings], "scores": scores, "losses": losses}

    ordering_batches = orderings.reshape(-1, math.gcd(len(orderings), lanes), len(task_ids))
    best, info = jax.lax.scan(evaluate_batch, Level(before, -jnp.inf), ordering_batches)
    return best.state, jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), info)


def update_levels(
    consolidators: Sequence[Consolidator],
    levels: Sequence[Any],
    local: Any,
    apply: Callable[..., Any],
) -> tuple[list[Any], list[Any]]:
    """Merges `local` up the hierarchy and applies the catch-up (lines 10 to 22, with Eq. 7).

    The catch-up is only for the model that is deployed. The next group starts from the merged
    levels. This function only passes levels to `apply`, so they may be of any type.

    Args:
      consolidators: one per level.
      levels: the current levels. Empty before the first group.
      local: the group's best model.
      apply: `(step, level_index, below, level) -> level`, which runs the step "start", "merge" or
        "finish" of that level's consolidator. "start" gets no `level`.

    Returns:
      Two lists that start with `local`: the levels after the merge, and after the catch-up.
    """
    merged_levels, finished_levels = [local], [local]
    for level_index, consolidator in enumerate(consolidators):
        level = (
            levels[level_index] if levels else apply("start", level_index, merged_levels[-1])
        )  # Line 11.
        if levels or consolidator.merges_first:
            level = apply("merge", level_index, merged_levels[-1], level)  # Lines 13 to 15.
        merged_levels.append(level)
        if consolidator.finish:
            level = apply("finish", level_index, finished_levels[-1], level)  # Lines 18 to 22.
        finished_levels.append(level)
    return merged_levels, finished_levels


def update(
    learner: Learner,
    consolidators: Sequence[Consolidator],
    state: Hierarchy,
    group: Sequence[Task],
    key: PRNGKey,
    search: bool = True,
    lanes: int = 0,
) -> tuple[Hierarchy, Info]:
    """Learns one group of tasks and consolidates it (lines 3 to 22).

    Args:
      learner: trains each task.
      consolidators: one per level.
      state: the hierarchy before the group.
      group: the k tasks to learn.
      key: the run's key, into which task ids are folded.
      search: whether to train every ordering, instead of only the order of `group`.
      lanes: as for `best_ordering`.

    Returns:
      The new hierarchy, and a dict of the trained `orderings`, their `losses` and, after a search,
      their `scores`.
    """
    tasks, k = Task(*map(stack_examples, zip(*group, strict=True))), len(group)
    initial_state = state.levels[0].state if state.levels else state.local  # Line 3.
    if search and k > 1:
        local, info = best_ordering(learner, initial_state, tasks, key, lanes)
    else:
        local, losses = train_ordering(learner, initial_state, tasks, jnp.arange(k), key)
        info = {"orderings": tasks.train.task[None, :, 0], "losses": losses[None]}
    sorted_train = tasks.train.take(jnp.argsort(tasks.train.task[:, 0]))
    group_args = (
        initial_state,
        unstack_examples(sorted_train),
        sorted_train.task[:, 0],
        state.past,
        key,
    )

    def apply(step: str, level_index: int, below: Level, level: Level | None = None) -> Level:
        consolidator = consolidators[level_index]
        return _consolidate(
            consolidator,
            consolidator.program(step),
            step == "finish",
            below.state,
            level,
            *group_args,
        )[0]

    merged_levels, finished_levels = update_levels(consolidators, state.levels, Level(local), apply)
    return Hierarchy(
        local, tuple(merged_levels[1:]), finished_levels[-1].state, state.past + k
    ), info
