"""The consolidator interface: pure functions that update one level of the hierarchy."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.examples import KEY_PURPOSES, Examples, concatenate_examples, task_key
from continual_jax.learners.base import State
from continual_jax.type_aliases import Params, PRNGKey, PyTree

Info = dict[str, Array]
type SampleFn = Callable[[Array, int, PRNGKey], PyTree]
"""`(slot_indices, samples_per_slot, key) -> inputs`, or `(inputs, targets)` for regression."""


class Level(NamedTuple):
    """One level of the hierarchy.

    Attributes:
      state: the level's model, as a learner state.
      summary: the consolidator's additional state, such as its class memory.
    """

    state: State
    summary: PyTree = None


class Group(NamedTuple):
    """The data that a consolidator receives about the group of tasks that was just learned.

    Attributes:
      train: the group's training examples.
      tasks: the group's task ids `[k]`, padded with −1 if the group is smaller.
      buffer: the learner's replay buffer before this group, or None if it has no buffer.
      past: the number of tasks learned before this group.
      trained: one boolean per parameter array, true if learning the group changed it. It is false
        for arrays that the model or the optimiser freezes, which a consolidator must not change.
    """

    train: Examples
    tasks: Array
    buffer: Examples | None
    past: Array
    trained: PyTree = None

    @property
    def size(self) -> Array:
        """The number of tasks in the group, excluding padding."""
        return jnp.sum(self.tasks >= 0)

    @property
    def share(self) -> Array:
        """This group's weight in Eq. 1's cumulative loss, in which each task counts once."""
        return self.size / (self.size + self.past.astype(float))

    def with_buffer(self, examples: Examples) -> Examples:
        """Returns `examples` concatenated with the replay buffer, if there is one."""
        return concatenate_examples(examples, *([self.buffer] if self.buffer else []))

    def unless_frozen(self, new: Params, old: Params) -> Params:
        """Returns the parameters `new`, with each frozen array taken from `old`."""
        return new if self.trained is None else jax.tree.map(jnp.where, self.trained, new, old)


class ClassMemory(NamedTuple):
    """Pure functions that summarise each class of each task in one slot, and sample from it.

    Attributes:
      empty: `() -> summary` with every slot empty.
      remember: `(summary, examples, key) -> summary`, which fills the slots of `examples`.
      sampler: `(summary, key) -> sample`. `sample(slot_indices [M], samples_per_slot, key)` returns
        `M · samples_per_slot` inputs in stored units, grouped by slot. For regression it returns
        `(inputs, targets)`.
      blur: removes from real inputs the detail that sampled inputs lack, so that a model cannot
        distinguish the two.
    """

    empty: Callable[[], PyTree]
    remember: Callable[[PyTree, Examples, PRNGKey], PyTree]
    sampler: Callable[[PyTree, PRNGKey], SampleFn]
    blur: Callable[[Array], Array] = lambda x: x


_StepFn = Callable[[Level, State, Group, PRNGKey], tuple[Level, Info]]


class Consolidator(NamedTuple):
    """Pure functions that create and update one level of the hierarchy.

    `below` is the group's best model for the first level, and the next lower level for the others.

    Attributes:
      merge: `(level, below, group, key) -> (level, info)`, called after each group.
      finish: like `merge`, but returns a copy for deployment, from which training does not
        continue. If both are `jax.tree_util.Partial`s of one function, they are compiled once.
      start: `below -> level`, which creates the level from the first group's model.
      merges_first: whether the first group is merged too. Algorithm 1 only copies it (line 11).
    """

    merge: _StepFn
    finish: _StepFn | None = None
    start: Callable[[State], Level] = Level
    merges_first: bool = True

    def program(self, step: str) -> str:
        """Returns "merge" if `step` is "finish" and shares its compiled program, else `step`."""
        tree_structures = {jax.tree.structure(self.merge), jax.tree.structure(self.finish)}
        has_same_function = (
            isinstance(self.merge, jax.tree_util.Partial) and len(tree_structures) == 1
        )
        return "merge" if step == "finish" and has_same_function else step


def consolidate(
    consolidator: Consolidator,
    program: str,
    is_finish: Array,
    below: State,
    level: Level,
    initial_state: State,
    train: Examples,
    tasks: Array,
    past_task_count: Array,
    key: PRNGKey,
) -> tuple[Level, Info]:
    """Runs one start, merge or finish step of `consolidator`.

    Args:
      consolidator: the level's functions.
      program: `consolidator.program(step)` for the step to run. Static under `jit`.
      is_finish: whether the step is a finish, which may run the program "merge".
      below: the model to merge into `level`.
      level: the level to update. Ignored, and may be None, if `program` is "start".
      initial_state: the state from which the group was learned.
      train: the group's training examples.
      tasks: the group's task ids `[k]`, padded with −1.
      past_task_count: the number of tasks learned before the group.
      key: the run's key, into which the step's purpose and `tasks` are folded.

    Returns:
      The updated level, and the step's diagnostics.
    """
    if program == "start":
        return consolidator.start(below), {}
    step_fn = getattr(consolidator, program)
    if consolidator.program("finish") == "merge":
        step_fn = jax.tree.map(
            functools.partial(jnp.where, is_finish), consolidator.finish, step_fn
        )
    is_trained = jax.tree.map(
        lambda a, b: (a != b).any(), initial_state.weights.params, below.weights.params
    )
    group = Group(
        train,
        tasks,
        initial_state.buffer and initial_state.buffer.examples,
        past_task_count,
        is_trained,
    )
    purpose = jnp.where(is_finish, KEY_PURPOSES.index("finish"), KEY_PURPOSES.index("merge"))
    return step_fn(level, below, group, task_key(key, purpose, tasks))
