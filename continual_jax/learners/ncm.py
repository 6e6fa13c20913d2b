"""The nearest class mean (Mensink et al., 2013)."""

from collections.abc import Callable

from jax import Array

from continual_jax.learners.base import Learner
from continual_jax.learners.moments import Means
from continual_jax.learners.order_free import (
    Slots,
    get_input_count,
    make_order_free_learner,
    require_classification_summary,
    to_feature_vectors,
)
from continual_jax.network import Network, map_in_batches


def ncm(network: Network) -> Learner:
    """Returns a learner that stores each class's mean input μ, and scores x by −‖x − μ‖² / 2.

    Its result does not depend on the task order.

    Args:
      network: provides the head and the input scaling. Its module is not used.

    >>> import jax, continual_jax as cj
      >>> stream, network = cj.toy_problem("class")
      >>> learner, key = cj.ncm(network), jax.random.key(0)
      >>> state, _ = jax.jit(learner.learn)(learner.init(key), stream.task(1).train, key)
      >>> state.memory.count.tolist()
      [0, 0, 18, 18, 0, 0]
    """
    slots, input_count = Slots.from_head(network.head), get_input_count(network)
    require_classification_summary(
        "ncm", network, 4 * len(slots.task) * input_count, "use fewer inputs"
    )

    def compute_logits(means: Means, x: Array, task: Array) -> Array:
        return compute_nearest_mean_logits(
            slots, means, lambda m: m, lambda x: to_feature_vectors(network, x), x, task
        )

    return make_mean_learner(network, compute_logits)


def make_mean_learner(
    network: Network, logits_fn: Callable[[Means, Array, Array], Array]
) -> Learner:
    """Returns a learner that stores each slot's mean input.

    It predicts with `logits_fn(means, x, task ids) -> [N, C]`.
    """
    slots = Slots.from_head(network.head)
    return make_order_free_learner(
        lambda _: Means.empty(slots, get_input_count(network)),
        lambda _, task, key: Means.from_examples(
            slots, task, lambda batch: to_feature_vectors(network, batch.x)
        ),
        Means.merge,
        logits_fn,
        lambda means, _, columns: means.convert(columns),
    )


def compute_nearest_mean_logits(
    slots: Slots,
    means: Means,
    precision_fn: Callable[[Array], Array],
    feature_fn: Callable[[Array], Array],
    x: Array,
    task: Array,
) -> Array:
    """Returns logits `[N, C]` from the scores −(h − μ)ᵀ Λ (h − μ) / 2 of each class mean μ.

    Args:
      slots: the slots of `means`.
      means: each slot's mean feature vector.
      precision_fn: multiplies a matrix `[D, K]` by Λ on the left.
      feature_fn: maps a batch of `x` to its features h, `[B, D]`.
      x: stored inputs, `[N, ...]`.
      task: task ids, `[N]`.
    """
    centre = means.overall_mean  # Centring avoids catastrophic cancellation in the terms below.
    centred_means = (means.pool_by_class(slots).mean - centre).T
    weights = precision_fn(centred_means)
    scores = map_in_batches(lambda x: (feature_fn(x) - centre) @ weights, x)
    scores -= (centred_means * weights).sum(axis=0) / 2
    return slots.compute_logits(scores[:, slots.classes], means.count > 0, task)
