"""Fixed-shape batches of labelled examples, with a mask for padding rows."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from continual_jax.type_aliases import PRNGKey, PyTree

KEY_PURPOSES = ("init", "train", "merge", "finish")

# The active `select_rows_lazily` context: (selected inputs, source inputs, indices into source).
_SELECTION = contextvars.ContextVar[tuple[Any, Any, Any]]("selection", default=(None, None, None))


class Examples(NamedTuple):
    """A batch of `N` rows, of which those with `real` set are examples and the rest are padding.

    Attributes:
      x: inputs in their storage dtype, `[N, ...]`.
      y: integer labels, or float targets for regression, `[N]`.
      task: task ids, `[N]`.
      real: boolean mask, `[N]`; False marks padding.
      logits: optional distillation targets, `[N, C]`.
    """

    x: Array
    y: Array
    task: Array
    real: Array
    logits: Array | None = None

    @property
    def size(self) -> Array:
        """The number of non-padding rows."""
        return self.real.sum(dtype=jnp.int32)

    def take(self, rows: Array) -> Examples:
        """Returns the examples at the indices `rows`."""
        return jax.tree.map(lambda column: gather_rows(column, rows), self)


def gather_rows(column: Array, indices: Array) -> Array:
    """Returns `column[indices]`, read from the source array if `column` is a lazy selection."""
    selection, source, source_indices = _SELECTION.get()
    if column is selection:
        return _gather_rows_or_zeros(source, source_indices[indices])
    flat_rows = _flatten_rows(column)[indices]
    return flat_rows.reshape(flat_rows.shape[:-1] + column.shape[1:])


@contextlib.contextmanager
def select_rows_lazily(examples: Examples, indices: Array) -> Iterator[Examples]:
    """Yields the rows of `examples` at `indices`; an out-of-range index gives a zero padding row.

    Within this context, `gather_rows` reads batches of the selection's inputs directly from
    `examples.x`. XLA then never materialises the selection, so vmap lanes share one copy of the
    data. It is still materialised if a learner uses all of it at once, or passes it to a nested
    `jit`.
    """
    selection = jax.tree.map(lambda column: _gather_rows_or_zeros(column, indices), examples)
    token = _SELECTION.set((selection.x, examples.x, indices))
    try:
        yield selection
    finally:
        _SELECTION.reset(token)


def _gather_rows_or_zeros(column: Array, indices: Array) -> Array:
    """Returns `column[indices]`, with zeros for out-of-range indices."""
    flat_rows = jnp.take(_flatten_rows(column), indices, 0, mode="fill", fill_value=0)
    return flat_rows.reshape(flat_rows.shape[:-1] + column.shape[1:])


def _flatten_rows(column: Array) -> Array:
    """Reshapes to `[N, D]`, whose rows XLA copies several times faster than a short last axis."""
    return jnp.asarray(column).reshape(len(column), math.prod(column.shape[1:]))


class Task(NamedTuple):
    """The training and validation examples of one task. The task id is in their `task` field."""

    train: Examples
    validation: Examples


def task_key(key: PRNGKey, purpose: str | int | Array, tasks: Iterable[ArrayLike] = ()) -> PRNGKey:
    """Derives the PRNG key for one operation on `tasks`.

    The key depends on the task ids and not on their positions in the stream, so task orders with
    equal histories have equal states.

    Args:
      key: the run's PRNG key.
      purpose: "init", "train", "merge" or "finish", or its index in that list.
      tasks: the task ids to fold in, in sequence. An id of −1 is padding, and is skipped.

    Returns:
      A PRNG key.
    """
    purpose_index = KEY_PURPOSES.index(purpose) if isinstance(purpose, str) else purpose
    # A scan, because each unrolled `fold_in` takes about 0.1 s to compile on a CPU.
    return jax.lax.scan(
        _fold_in_unless_padding, key, jnp.array([purpose_index, *tasks], jnp.int32)
    )[0]


def _fold_in_unless_padding(key: PRNGKey, data: Array) -> tuple[Array, None]:
    """Scan step that folds `data` into `key`, unless `data` is negative."""
    return jnp.where(data < 0, key, jax.random.fold_in(key, data)), None


def stack_examples(parts: Sequence[Examples]) -> Examples:
    """Stacks `parts` to `[len(parts), N, ...]`, padding each to the maximum length N."""
    max_row_count = max(len(part.y) for part in parts)

    def pad_column(column: Array) -> Array:
        return jnp.pad(column, [(0, max_row_count - len(column))] + [(0, 0)] * (column.ndim - 1))

    return jax.tree.map(lambda *columns: jnp.stack(list(map(pad_column, columns))), *parts)


def unstack_examples(stacked: Examples) -> Examples:
    """Merges the two leading axes of `stacked`, and moves padding rows to the end, stably."""
    rows = jax.tree.map(lambda a: a.reshape(a.shape[0] * a.shape[1], *a.shape[2:]), stacked)
    return rows.take(jnp.argsort(~rows.real, stable=True))


def concatenate_examples(*parts: Examples) -> Examples:
    """Concatenates the rows of `parts`, dropping their `logits`."""
    parts_without_logits = [part._replace(logits=None) for part in parts]

    def concatenate_columns(*columns: Array) -> Array:
        rows = jnp.concatenate(list(map(_flatten_rows, columns)))
        return rows.reshape(len(rows), *columns[0].shape[1:])

    return jax.tree.map(concatenate_columns, *parts_without_logits)


def replace_padding_rows(examples: Examples, first_part: Examples) -> Examples:
    """Replaces the padding rows of `examples` with masked copies of its first real rows.

    This keeps padding values out of batch statistics. `examples` must start with the real rows of
    `first_part`, which are the ones copied.
    """
    index = jnp.arange(len(examples.y))
    filled_examples = examples.take(jnp.where(examples.real, index, index % first_part.size))
    return filled_examples._replace(real=examples.real)


def sample_row_bits(key: PRNGKey, row_count: int) -> Array:
    """Returns uint32 random bits `[row_count]`. Each row's value is independent of `row_count`."""
    with jax.threefry_partitionable(True):
        return jax.random.bits(key, (row_count,), jnp.uint32)


def shuffle_indices(real: Array, key: PRNGKey) -> Array:
    """Returns a permutation of row indices: those where `real` is set, shuffled, then the rest.

    The order of the real rows does not depend on the amount of trailing padding.
    """
    sort_keys = jnp.where(real, sample_row_bits(key, len(real)) >> 1, jnp.uint32(1 << 31))
    return jnp.argsort(sort_keys, stable=True)


def slice_batch(examples: Examples, order: Array, start: Array | int, batch_size: int) -> Examples:
    """Returns `batch_size` examples, starting at offset `start` of the permutation `order`.

    Past the last real row, indices wrap around and the repeated rows are masked, so that padding
    values never reach the model or its batch statistics.
    """
    positions, example_count = start + jnp.arange(batch_size), examples.size
    return examples.take(order[positions % jnp.maximum(example_count, 1)])._replace(
        real=positions < example_count
    )


def subsample_examples(examples: Examples, sample_count: int, key: PRNGKey) -> Examples:
    """Samples `sample_count` rows without replacement, padded with masked repeats if needed."""
    return slice_batch(examples, shuffle_indices(examples.real, key), 0, sample_count)


def masked_mean(values: Array, real: Array) -> Array:
    """Returns the mean of `values[real]`, or zero if the mask `real` is all False."""
    return jnp.where(real, values, 0).sum() / jnp.maximum(real.sum(), 1).astype(values.dtype)


def compute_if(condition: ArrayLike, compute_fn: Callable[[], PyTree], default: PyTree) -> PyTree:
    """Returns `compute_fn()` if `condition` is true, and otherwise `default`.

    Use it instead of `lax.cond` when `compute_fn` closes over the dataset. Under `vmap`, `lax.cond`
    would copy the closed-over arrays for each lane, and run the branch even if no lane takes it.
    A `while_loop` of at most one iteration does neither.
    """
    initial_carry: PyTree = (condition, default)
    return jax.lax.while_loop(
        lambda carry: carry[0], lambda _: (False, compute_fn()), initial_carry
    )[1]
