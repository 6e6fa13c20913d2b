"""iCaRL (Rebuffi et al., 2017). A class is a label within a task, so a shared head works too."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import Array

from continual_jax.errors import require
from continual_jax.examples import Examples, concatenate_examples, masked_mean
from continual_jax.learners import buffer as buffers
from continual_jax.learners.base import Learner, State
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import Scored
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import TrainingLike
from continual_jax.network import MASKED_LOGIT, Network, Weights
from continual_jax.type_aliases import PRNGKey


def icarl(network: Network, training: TrainingLike, *, buffer: int = 50) -> Learner:
    """Returns an iCaRL learner: sigmoid losses, herded exemplars and nearest-mean classification.

    It trains on the union of the task and the exemplars. For each output that an earlier task used,
    the target is the previous model's probability, except that the current task's examples take
    their labels on the outputs that it uses too. `state.memory` is the mask of outputs used so far.

    Args:
      network: the network to train. Its module must end in a dense layer.
      training: a `Training`, or an Optax optimiser.
      buffer: the total number of exemplars, which must be at least the number of classes.

    >>> import optax, continual_jax as cj
      >>> learner = cj.icarl(cj.toy_problem()[1], optax.sgd(0.01), buffer=60)
    """
    logit_count, class_count = network.head.logits, sum(map(len, network.head.classes))
    require(
        buffer >= class_count,
        f"icarl predicts only classes that have an exemplar, so for {class_count} classes "
        f"its buffer must be at least {class_count}, not {buffer}",
    )

    def compute_label_mask(task: Examples) -> Array:
        return jnp.zeros(logit_count, bool).at[task.y].max(task.real)

    def attach_targets(start: State, task: Examples) -> Examples:
        assert start.buffer is not None
        union = concatenate_examples(start.buffer.examples, task)
        is_exemplar = jnp.arange(len(union.y))[:, None] < buffer
        is_distilled = start.memory & (is_exemplar | ~compute_label_mask(task))
        previous_probabilities = jax.nn.sigmoid(
            network.logits_in_batches(start.weights, union.x, union.task)
        )
        return union._replace(
            logits=jnp.where(
                is_distilled, previous_probabilities, jax.nn.one_hot(union.y, logit_count)
            )
        )

    def compute_objective(_: State, batch: Scored) -> Array:
        losses = optax.sigmoid_binary_cross_entropy(batch.logits, batch.examples.logits)
        return masked_mean(losses.sum(axis=1), batch.examples.real)

    def init(key: PRNGKey) -> State:
        return State(
            network.init(key), buffers.empty(network, buffer), jnp.zeros(logit_count, bool)
        )

    def add_exemplars(state: State, task: Examples) -> State:
        assert state.buffer is not None
        features = _compute_unit_features(network, state.weights, task.x)
        ranks = compute_herding_ranks(
            features, task, logit_count, -(-buffer // min(map(len, network.head.labels)))
        )
        new_buffer = _update_exemplars(state.buffer, task, ranks)
        return State(state.weights, new_buffer, state.memory | compute_label_mask(task))

    def learn(start: State, task: Examples, key: PRNGKey) -> tuple[State, Array]:
        state, loss = base_learner.learn(start, task, key)
        return add_exemplars(state, task), loss

    def end(state: State, task: Examples, key: PRNGKey) -> State:
        return add_exemplars(state, task)

    def loss(state: State, examples: Examples) -> Array:
        outputs = network.logits(state.weights, examples.x, examples.task)
        return optax.sigmoid_binary_cross_entropy(
            outputs, jax.nn.one_hot(examples.y, logit_count)
        ).sum(1)

    base_learner = gradient_learner(
        network, Rule(compute_objective, prepare=attach_targets), training
    )
    predict = functools.partial(score_nearest_mean, network)
    return base_learner._replace(init=init, learn=learn, loss=loss, predict=predict, end=end)


def score_nearest_mean(network: Network, state: State, x: Array, task: Array) -> Array:
    """Returns `[N, C]`: for each label, the maximum cosine similarity of `x` to its class means.

    The means are recomputed from the exemplars on each call, so they stay valid after a merge of
    weights. In the task scenario, only the classes of each row's `task` are compared.
    """
    assert state.buffer is not None
    exemplars, head = state.buffer.examples, network.head
    shape = (len(head.classes), head.logits)
    features = _compute_unit_features(network, state.weights, exemplars.x) * exemplars.real[:, None]
    sums = jnp.zeros((*shape, features.shape[1])).at[exemplars.task, exemplars.y].add(features)
    has_exemplar = jnp.zeros(shape, bool).at[exemplars.task, exemplars.y].max(exemplars.real)
    cosines = jnp.einsum(
        "nf,tcf->ntc", _compute_unit_features(network, state.weights, x), _normalise_vectors(sums)
    )
    if head.scenario == "task":
        has_exemplar = has_exemplar & jax.nn.one_hot(task, shape[0], dtype=bool)[..., None]
    return jnp.where(has_exemplar, cosines, MASKED_LOGIT).max(axis=1)


def compute_herding_ranks(
    features: Array, examples: Examples, label_count: int, exemplar_count: int
) -> Array:
    """Returns each example's herding rank `[N]`, or infinity if it is not selected.

    For each label, `exemplar_count` examples are selected greedily, so that the mean of their
    unit-norm `features` `[N, F]` is closest to the label's mean.
    """
    y, index = jnp.asarray(examples.y), jnp.arange(len(features))
    label_sizes = jax.ops.segment_sum(examples.real.astype(float), y, label_count)
    means = jax.ops.segment_sum(features * examples.real[:, None], y, label_count)
    means /= jnp.maximum(label_sizes, 1)[:, None]

    def select_exemplars(rank: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        ranks, residuals = carry
        is_candidate = examples.real & jnp.isinf(ranks)
        similarity = jnp.where(is_candidate, (features * residuals[y]).sum(axis=1), -jnp.inf)
        # Ties are common. The tolerance resolves them by index instead of by rounding error.
        is_best = is_candidate & (
            similarity >= jax.ops.segment_max(similarity, y, label_count)[y] - 1e-6
        )
        selected_indices = jax.ops.segment_min(
            jnp.where(is_best, index, len(index)), y, label_count
        )
        selected_features = features.at[selected_indices].get(mode="fill", fill_value=0)
        return ranks.at[selected_indices].set(
            rank.astype(ranks.dtype), mode="drop"
        ), residuals + means - selected_features

    return jax.lax.fori_loop(
        0, exemplar_count, select_exemplars, (jnp.full(len(index), jnp.inf), means)
    )[0]


def _update_exemplars(buffer: buffers.Buffer, task: Examples, ranks: Array) -> buffers.Buffer:
    """Returns a buffer of the lowest-ranked examples of `buffer` and `task`, which has `ranks`.

    Slots are sorted by rank within a class, so the capacity is divided equally among classes.
    """
    exemplars = buffer.examples
    class_order = jnp.lexsort((exemplars.y, exemplars.task, ~exemplars.real))
    index = jnp.arange(len(exemplars.y))
    (y, tasks) = (exemplars.y[class_order], exemplars.task[class_order])
    is_class_start = (y != jnp.roll(y, 1)) | (tasks != jnp.roll(tasks, 1))
    rank_in_class = (index - jax.lax.cummax(index * is_class_start))[jnp.argsort(class_order)]
    ranks = jnp.concatenate([jnp.where(exemplars.real, rank_in_class, jnp.inf), ranks])
    selected_indices = jnp.argsort(ranks, stable=True)[: len(index)]
    filled_count = jnp.isfinite(ranks[selected_indices]).sum(dtype=jnp.int32)
    x, y, tasks, *_ = concatenate_examples(exemplars, task).take(
        jnp.where(index < filled_count, selected_indices, selected_indices[0])
    )
    return buffers.Buffer(x, y, tasks, None, filled_count)


def _compute_unit_features(network: Network, weights: Weights, x: Array) -> Array:
    return _normalise_vectors(network.features_in_batches(weights, x))


def _normalise_vectors(vectors: Array) -> Array:
    return vectors / jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
