"""User-defined tasks, stacked so that tasks with equal shapes use one compiled program."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.errors import require
from continual_jax.runs.run_directory import compute_digest
from continual_jax.type_aliases import AnyArray, PyTree


class TaskSet(NamedTuple):
    """Tasks that are pytrees of arrays, stacked by shape.

    Attributes:
      stacks: for each distinct shape of task, a pytree with a leading task axis.
      locations: for each task id, the index of its stack and its row in that stack.
    """

    stacks: list[PyTree]
    locations: list[tuple[int, int]]

    @property
    def concatenated_indices(self) -> np.ndarray:
        """For each task id, its row in the concatenation of the stacks."""
        return np.argsort(sorted(range(len(self.locations)), key=self.locations.__getitem__))

    def get_abstract_tasks(self) -> list[PyTree]:
        """Returns the shapes and dtypes of one task of each stack."""
        return jax.eval_shape(lambda stacks: jax.tree.map(lambda a: a[0], stacks), self.stacks)


def make_task_set(name: str, tasks: PyTree) -> TaskSet:
    """Validates `tasks` and stacks them by shape.

    Args:
      name: the name of the user's argument, for error messages.
      tasks: a list with one pytree per task, or one pytree with a leading task axis.

    Raises:
      UserError: if the leading axes differ, if list entries differ in structure or rank, or if an
        array is not numeric.
    """
    if not isinstance(tasks, list):
        stack = jax.tree.map(_convert_leaf, tasks)
        lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(stack)}
        require(
            len(lengths) == 1 and () not in lengths,
            f"every array of {name} needs the same leading task axis, and their shapes are "
            f"{[leaf.shape for leaf in jax.tree.leaves(stack)][:6]}: or give a list of tasks",
        )
        return TaskSet([stack], [(0, row) for row in range(lengths.pop()[0])])
    tasks = [jax.tree.map(_convert_leaf, task) for task in tasks]
    ranks = [jax.tree.map(np.ndim, task) for task in tasks]
    rows_by_shape = collections.defaultdict(list)
    locations = []
    for index, task in enumerate(tasks):
        require(
            jax.tree.leaves(task) and ranks[index] == ranks[0],
            f"{name} is a list, so each entry is one task, but entry {index} has no arrays or "
            "differs from entry 0 in structure or rank: give stacked arrays as a tuple or dict",
        )
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(task))
        rows_by_shape[shapes].append(task)
        locations.append((list(rows_by_shape).index(shapes), len(rows_by_shape[shapes]) - 1))
    stacks = [jax.tree.map(_stack_leaves, *rows) for rows in rows_by_shape.values()]
    return TaskSet(stacks, locations)


def digest_tree(tree: PyTree) -> str:
    """Returns a hash of the paths and values of a pytree's arrays."""
    parts = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        parts += [f"{jax.tree_util.keystr(path)} {array.dtype} {array.shape}"]
        parts += [compute_digest(array.ravel().view(np.uint8))]
    return compute_digest(parts)


def is_key(leaf: Any) -> bool:
    """Returns whether `leaf` is an array of typed PRNG keys."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _convert_leaf(leaf: Any) -> AnyArray:
    """Returns `leaf` as a numeric NumPy array. Typed PRNG keys are returned unchanged."""
    if is_key(leaf):
        return leaf
    array = np.asarray(leaf)
    require(array.dtype.kind not in "OSUMm", f"a task must hold numbers, not {array.dtype} values")
    return array


def _stack_leaves(*leaves: AnyArray) -> AnyArray:
    return (jnp if is_key(leaves[0]) else np).stack(leaves)
