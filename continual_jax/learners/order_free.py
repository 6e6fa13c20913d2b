"""Common code of the order-free learners, which store summary statistics and train no network."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from continual_jax import sparse
from continual_jax.errors import require
from continual_jax.examples import Examples, slice_batch
from continual_jax.learners.base import Learner, State
from continual_jax.learners.losses import Scored, example_losses
from continual_jax.network import MASKED_LOGIT, Network, Weights
from continual_jax.stream import Head
from continual_jax.type_aliases import PRNGKey, PyTree, Scalar

MAX_SUMMARY_BYTES = 1 << 30
_BATCH_SIZE = 256


class ColumnMap(NamedTuple):
    """An affine map between two networks' feature vectors: `new = gain * old[index] + offset`.

    Each field is `[D]`. An input that the source network lacks has a `gain` of zero.
    """

    index: Array  # type: ignore[assignment]  # It shadows `tuple.index`.
    gain: Array
    offset: Array

    def select(self, values: Array) -> Array:
        """Returns the columns `index` of `values` `[..., D']`."""
        return values[..., self.index]

    def transform(self, values: Array) -> Array:
        """Maps the source network's feature vectors `[..., D']` to the target's, `[..., D]`."""
        return self.gain * self.select(values) + self.offset

    def apply_power(self, power: float) -> ColumnMap:
        """Returns the map for features with exponent `power`, uncentred unless it is 1."""
        return self if power == 1 else ColumnMap(self.index, self.gain**power, 0 * self.offset)


def make_order_free_learner(
    init_fn: Callable[[PRNGKey], PyTree],
    summarise_fn: Callable[[PyTree, Examples, PRNGKey], PyTree],
    merge_fn: Callable[[PyTree, PyTree], PyTree],
    logits_fn: Callable[[PyTree, Array, Array], Array],
    convert_fn: Callable[[PyTree, Network, ColumnMap], PyTree] | None = None,
) -> Learner:
    """Returns a learner with no weights, whose `memory` is a summary. Its training loss is zero.

    Args:
      init_fn: `key -> summary` of zero tasks.
      summarise_fn: `(summary, task, key) -> summary` of that task alone. It may read only the
        parts of `summary` that are constant after `init_fn`.
      merge_fn: `(summary, summary) -> summary` of both. It must be commutative and associative.
      logits_fn: `(summary, x, task ids) -> [N, C]`.
      convert_fn: `(summary, source network, column map) -> summary`, as for `Learner.convert`.
    """
    with_highest_precision = jax.default_matmul_precision("highest")

    def init(key: PRNGKey) -> State:
        return State(Weights({}, {}), memory=init_fn(key))

    @with_highest_precision
    def join(state: State, other: State) -> State:
        return state._replace(memory=merge_fn(state.memory, other.memory))

    @with_highest_precision
    def learn(state: State, task: Examples, key: PRNGKey) -> tuple[State, Array]:
        return join(state, state._replace(memory=summarise_fn(state.memory, task, key))), jnp.zeros(
            ()
        )

    @with_highest_precision
    def predict(state: State, x: Array, task: Array) -> Array:
        return logits_fn(jax.tree.map(jnp.asarray, state.memory), x, jnp.asarray(task))

    def loss(state: State, examples: Examples) -> Array:
        return example_losses(Scored(predict(state, examples.x, examples.task), examples))

    def convert_state(state: State, source: Network, columns: ColumnMap) -> State:
        assert convert_fn
        return state._replace(memory=convert_fn(state.memory, source, columns))

    learner = Learner(init, learn, loss, lambda state, *_: state, predict, join=join)
    return learner._replace(convert=convert_fn and convert_state)


class Slots(NamedTuple):
    """One slot for each class of each task, so that no task overwrites another's summary.

    Attributes:
      head: the tasks and the scenario.
      task: `[S]`, each slot's task.
      label: `[S]`, each slot's label.
      classes: `[S]`, each slot's class. Slots with equal labels have the same class if
        `head.one_label_set`; otherwise each slot is a separate class.
    """

    head: Head
    task: np.ndarray
    label: np.ndarray
    classes: np.ndarray

    @classmethod
    def from_head(cls, head: Head) -> Slots:
        """Returns the slots for the tasks and labels of `head`."""
        task, label = np.array([(t, y) for t, labels in enumerate(head.labels) for y in labels]).T
        return cls(head, task, label, label if head.one_label_set else np.arange(len(task)))

    def get_slot_indices(self, examples: Examples) -> Array:
        """Returns each example's slot `[N]`, or its label's first if its task lacks that label."""
        table = np.tile(get_group_indices(self.label)[:, 0], (len(self.head.classes), 1))
        table[self.task, self.label] = np.arange(len(self.task))
        return jnp.asarray(table)[examples.task, 0 if self.head.regression else examples.y]

    def sum_by_class(self, values: Array) -> Array:
        """Returns the sum of `values` `[S, ...]` over the slots of each class."""
        return jax.ops.segment_sum(values, self.classes, int(self.classes.max()) + 1)

    def compute_logits(
        self,
        scores: Array,
        is_filled: Array,
        task: Array,
        reduce_fn: Callable[..., Array] = jnp.max,
    ) -> Array:
        """Converts slot scores to logits, after subtracting each row's maximum eligible score.

        Args:
          scores: `[N, S]`.
          is_filled: `[S]`, the slots that have examples. Other slots are masked.
          task: task ids `[N]`. In the task scenario, other tasks' slots are masked.
          reduce_fn: `(scores, axis) -> scores`, which combines the slots of one label.

        Returns:
          Logits `[N, C]`.
        """
        is_eligible = (
            is_filled & (self.task == task[:, None]) if self.head.scenario == "task" else is_filled
        )
        scores = scores - jnp.where(is_eligible, scores, -jnp.inf).max(axis=1, keepdims=True)
        scores = jnp.where(is_eligible, jnp.maximum(scores, MASKED_LOGIT / 4), MASKED_LOGIT)
        return reduce_fn(
            scores.at[:, get_group_indices(self.label)].get(mode="fill", fill_value=MASKED_LOGIT),
            axis=2,
        )


def get_group_indices(groups: np.ndarray) -> np.ndarray:
    """Returns each group's indices in `groups`, `[G, max size]`, padded with `len(groups)`."""
    table = np.full((groups.max() + 1, np.bincount(groups).max()), len(groups))
    for group, row in enumerate(table):
        (indices,) = np.nonzero(groups == group)
        row[: len(indices)] = indices
    return table


def get_input_count(network: Network) -> int:
    """Returns the length D of the vectors from `to_feature_vectors`."""
    return network.inputs.sparse[-1] if network.inputs.sparse else math.prod(network.inputs.shape)


def to_feature_vectors(network: Network, x: Array, power: Scalar = 1.0) -> Array:
    """Returns the stored inputs `x` with the `network`'s scaling, flattened to `[N, D]`.

    With a `power` p other than 1, the result is sign(u) |u|ᵖ of the scaled but uncentred inputs u.
    A graph node's neighbours are summed, which gives the features Â²X of a linear GCN.
    """
    if network.inputs.sparse:
        scaled_inputs = uncentred_inputs = sparse.densify(
            *get_sparse_entries(network, x), (get_input_count(network),)
        )
    else:
        scaled_inputs = network.scaled(x)
        uncentred_inputs = jnp.asarray(x, float) / jnp.array(network.inputs.scale)
    features = jax.lax.cond(
        power == 1,
        lambda: scaled_inputs,
        lambda: jnp.sign(uncentred_inputs) * jnp.abs(uncentred_inputs) ** power,
    )
    return features.reshape(len(x), -1)


def get_sparse_entries(network: Network, x: Array) -> tuple[Array, Array]:
    """Returns the feature indices and the scaled values of the sparse inputs `x`, each `[N, K]`."""
    positions, values = sparse.unpack(jnp.asarray(x, float))
    return positions % get_input_count(network), values / network.inputs.scale[0]


def sum_batches(batch_fn: Callable[[Examples], PyTree], examples: Examples) -> PyTree:
    """Returns the sum of `batch_fn` over batches of the unmasked `examples`.

    `batch_fn` must ignore masked rows. The time is proportional to the number of unmasked rows,
    and the result is bitwise independent of the amount of padding.
    """
    order = jnp.argsort(~jnp.asarray(examples.real), stable=True)

    def compute_term(index: Array) -> PyTree:
        return batch_fn(slice_batch(examples, order, index * _BATCH_SIZE, _BATCH_SIZE))

    def add_term(index: Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, compute_term(index))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute_term, 0))
    return jax.lax.fori_loop(0, -(-examples.size // _BATCH_SIZE), add_term, zeros)


def require_classification_summary(
    learner_name: str, network: Network, byte_count: float, advice: str
) -> None:
    """Raises `UserError` if the tasks are regression, or as `require_summary_size` does."""
    require(
        not network.head.regression, f"{learner_name} needs classes, and these tasks are regression"
    )
    require_summary_size(learner_name, byte_count, advice)


def require_summary_size(learner_name: str, byte_count: float, advice: str) -> None:
    """Raises `UserError`, ending in `advice`, if `byte_count` exceeds `MAX_SUMMARY_BYTES`."""
    require(
        byte_count <= MAX_SUMMARY_BYTES,
        f"{learner_name} would keep {byte_count / 1e9:.1f} GB here: {advice}",
    )
