"""A replay buffer of fixed size, filled by reservoir sampling (Vitter, 1985)."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.errors import require, require_at_least
from continual_jax.examples import Examples, sample_row_bits
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import PRNGKey

MOST_BYTES = 4 << 30


class Buffer(NamedTuple):
    """A replay buffer with S slots.

    Attributes:
      x: inputs in their stored dtype, `[S, ...]`.
      y: labels or regression targets, `[S]`.
      task: task ids, `[S]`.
      logits: stored logits `[S, C]`, or None.
      seen: the number of examples offered so far. The first `min(seen, S)` slots are filled.
    """

    x: Array
    y: Array
    task: Array
    logits: Array | None
    seen: Array

    @property
    def examples(self) -> Examples:
        """All slots as `Examples`, with the empty ones masked."""
        is_filled = jnp.arange(len(self.y)) < self.seen
        return Examples(self.x, self.y, self.task, is_filled, self.logits)


def slot_bytes(network: Network, keep_logits: bool) -> int:
    """Returns the bytes in one slot: the input, label, task id and, if `keep_logits`, logits."""
    input_bytes = math.prod(network.inputs.shape) * jnp.result_type(network.inputs.dtype).itemsize
    return input_bytes + 8 + keep_logits * network.head.logits * jnp.result_type(float).itemsize


def empty(network: Network, slots: int, keep_logits: bool = False) -> Buffer:
    """Returns an empty buffer.

    Args:
      network: determines the shape and dtype of the inputs, and the number of logits.
      slots: the capacity, in examples.
      keep_logits: whether each example's logits are stored too.

    Raises:
      UserError: if `slots` is less than 1, or the buffer would exceed 4 GiB.
    """
    require_at_least(1, buffer=slots)
    max_slots = MOST_BYTES // slot_bytes(network, keep_logits)
    require(
        slots <= max_slots,
        f"buffer can be at most {max_slots:,} of these examples (4 GiB), not {slots}",
    )
    return Buffer(
        x=jnp.zeros((slots, *network.inputs.shape), jnp.result_type(network.inputs.dtype)),
        y=jnp.zeros(slots, jnp.float32 if network.head.regression else jnp.int32),
        task=jnp.zeros(slots, jnp.int32),
        logits=jnp.zeros((slots, network.head.logits)) if keep_logits else None,
        seen=jnp.zeros((), jnp.int32),
    )


def offer(buffer: Buffer, examples: Examples, key: PRNGKey) -> Buffer:
    """Returns `buffer` after reservoir sampling of the unmasked `examples`, in order.

    Every example offered so far has the same probability of being stored.

    >>> import continual_jax as cj
      >>> (stream, network), key = cj.toy_problem(), jax.random.key(0)
      >>> buffer = offer(empty(network, slots=10), stream.task(0).train, key)
      >>> int(buffer.seen), draw(buffer, 4, key).x.shape
      (36, (4, 4))
    """
    row_indices, slot_indices = _assign_slots(buffer, examples.real, key)
    return _write_slots(buffer, examples.take(row_indices), slot_indices, examples.size)


def offer_task(
    buffer: Buffer, task: Examples, key: PRNGKey, network: Network, weights: Weights
) -> Buffer:
    """Returns `buffer` after reservoir sampling of a completed `task`, as `offer` does.

    If the buffer stores logits, they are computed from `network` and `weights`, and only for the
    examples that are admitted.
    """
    row_indices, slot_indices = _assign_slots(buffer, task.real, key)
    admitted_examples = task.take(row_indices)
    if buffer.logits is not None:
        logits = network.logits_in_batches(weights, admitted_examples.x, admitted_examples.task)
        admitted_examples = admitted_examples._replace(logits=logits)
    return _write_slots(buffer, admitted_examples, slot_indices, task.size)


def draw(buffer: Buffer, rows: int, key: PRNGKey) -> Examples:
    """Samples a batch from `buffer` without replacement, with equal inclusion probabilities.

    Sampling is stratified: one example comes from each of `rows` equal intervals of the filled
    slots, after a random rotation, so the cost does not grow with the capacity.

    Args:
      buffer: the buffer to sample from.
      rows: the batch size.
      key: a PRNG key.

    Returns:
      `min(rows, capacity)` examples. If fewer are stored, the remaining rows are masked.
    """
    capacity = len(buffer.y)
    rows = min(rows, capacity)
    filled_count = jnp.clip(buffer.seen, 1, capacity)
    index = jnp.arange(rows)
    slot_indices = index
    if rows < capacity:
        uniform = jax.random.uniform(key, (rows + 1,), jnp.float32)
        stratum_size, remainder = jnp.divmod(jnp.maximum(filled_count, rows), rows)
        offsets = (uniform[:rows] * (stratum_size + (index < remainder))).astype(jnp.int32)
        rotation = (uniform[rows] * filled_count).astype(jnp.int32)
        slot_indices = index * stratum_size + jnp.minimum(index, remainder) + offsets + rotation
    return buffer.examples.take(slot_indices % filled_count)._replace(real=index < buffer.seen)


def _assign_slots(buffer: Buffer, real: Array, key: PRNGKey) -> tuple[Array, Array]:
    """Returns the indices of the rows that reservoir sampling admits, and their distinct slots.

    `real` `[N]` masks the offered rows. Both results are padded, with out-of-range slots.
    """
    capacity, index = len(buffer.y), jnp.arange(len(real))
    arrival_index = buffer.seen + jnp.cumsum(real, dtype=jnp.int32) - 1
    random_slot = (sample_row_bits(key, len(real)) % (arrival_index + 1).astype(jnp.uint32)).astype(
        jnp.int32
    )
    slot = jnp.where(
        real, jnp.where(arrival_index < capacity, arrival_index, random_slot), capacity
    )
    last_row_in_slot = jnp.full(capacity, -1).at[slot].max(index, mode="drop")
    is_admitted = (slot < capacity) & (last_row_in_slot[jnp.minimum(slot, capacity - 1)] == index)
    (row_indices,) = jnp.nonzero(is_admitted, size=min(capacity, len(real)))
    position = jnp.arange(len(row_indices))
    return row_indices, jnp.where(
        position < is_admitted.sum(), slot[row_indices], capacity + position
    )


def _write_slots(
    buffer: Buffer, examples: Examples, slot_indices: Array, offered_count: Array
) -> Buffer:
    """Returns `buffer` with `examples` at `slot_indices`, and `offered_count` added to `seen`."""

    def write_column(column: Array, values: Array) -> Array:
        return jnp.asarray(column).at[slot_indices].set(values, mode="drop", unique_indices=True)

    return Buffer(
        x=write_column(buffer.x, examples.x),
        y=write_column(buffer.y, examples.y),
        task=write_column(buffer.task, examples.task),
        logits=None
        if buffer.logits is None
        else write_column(buffer.logits, cast(Array, examples.logits)),
        seen=buffer.seen + offered_count,
    )
