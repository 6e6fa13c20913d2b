"""Multinomial naive Bayes, for words, categories and other sparse inputs."""

import jax.numpy as jnp
from jax import Array

from continual_jax.errors import require, require_positive
from continual_jax.learners.base import Learner
from continual_jax.learners.moments import Means
from continual_jax.learners.ncm import make_mean_learner
from continual_jax.learners.order_free import (
    Slots,
    get_input_count,
    get_sparse_entries,
    require_classification_summary,
    to_feature_vectors,
)
from continual_jax.network import Network, map_in_batches


def bayes(network: Network, *, smoothing: float = 0.1) -> Learner:
    """Returns a multinomial naive Bayes learner with a uniform class prior.

    It stores each class's sum s of its inputs, and scores x by x · log θ, where θ ∝ s + α. The
    inputs must be a table's words and categories, or sparse and non-negative.

    Args:
      network: provides the head and the input scaling. Its module is not used.
      smoothing: α, in units of an entry's root mean square.

    >>> import jax, numpy as np, continual_jax as cj
      >>> x = np.array([[[0, 1]], [[1, 1]]], "float32")  # A position and a value for each.
      >>> inputs, y = cj.Inputs((1, 2), "float32", sparse=(2,)), np.arange(2)
      >>> network = cj.Network(cj.MLP((), 2), cj.Head("class", ((0,), (1,))), inputs)
      >>> learner, key = cj.bayes(network, smoothing=0.5), jax.random.key(0)
      >>> state, _ = jax.jit(learner.learn)(learner.init(key), cj.Examples(x, y, y, y >= 0), key)
      >>> np.exp(learner.predict(state, x, y)[0]).tolist()  # The odds are 1.5 to 0.5.
      [1.0, 0.333...]
    """
    require_positive(smoothing=smoothing)
    numeric_columns = [column[0] for column in network.inputs.encoding if column[1] == "number"]
    require(
        network.inputs.sparse or network.inputs.encoding,
        "bayes needs words, categories or sparse inputs: give --text COLUMN, or try mixture",
    )
    require(
        not numeric_columns,
        f"bayes cannot use the numbers in {numeric_columns[:5]}: --ignore them, or try mixture",
    )
    slots, input_count = Slots.from_head(network.head), get_input_count(network)
    require_classification_summary(
        "bayes", network, 4 * len(slots.task) * input_count, "use fewer inputs"
    )

    def compute_logits(means: Means, x: Array, task: Array) -> Array:
        count, mean = means.pool_by_class(slots)
        smoothed_sums = count[:, None] * mean + smoothing
        log_probabilities = jnp.log(smoothed_sums / smoothed_sums.sum(axis=1, keepdims=True)).T

        def compute_scores(x: Array) -> Array:
            if not network.inputs.sparse:
                return to_feature_vectors(network, x) @ log_probabilities
            positions, values = get_sparse_entries(network, x)
            return jnp.einsum("nk,nkc->nc", values, log_probabilities[positions])

        return slots.compute_logits(
            map_in_batches(compute_scores, x)[:, slots.classes], means.count > 0, task
        )

    return make_mean_learner(network, compute_logits)
