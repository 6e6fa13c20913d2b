"""Ridge regression on the inputs, or on random features as in RanPAC (McDonnell et al., 2023)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from continual_jax.errors import require_at_least, require_positive
from continual_jax.examples import Examples
from continual_jax.learners import order_free
from continual_jax.learners.base import Learner
from continual_jax.learners.moments import Moments, compute_cholesky
from continual_jax.learners.order_free import (
    Slots,
    get_sparse_entries,
    require_summary_size,
    to_feature_vectors,
)
from continual_jax.network import Network, map_in_batches
from continual_jax.type_aliases import PRNGKey

_PENALTY_GRID = (1e-3, 1e-2, 0.1, 1.0, 10.0)  # Multiples of the features' mean squared norm.
_LEVELS_PER_DEVIATION = 32  # Quantisation levels of the int8 projection matrix.


class Regression(NamedTuple):
    """A fitted ridge regression, with the sufficient statistics to refit it.

    Attributes:
      projection: RanPAC's int8 matrix `[D + 1, M]`, in steps of 1/32, or None for `ridge`. The
        last row is the bias.
      moments: the moments of the M features, followed for regression by the target.
      weights: `[M, K]`, with a column for each class, or one for the target.
      bias: `[K]`.
      penalty: the λ with which `weights` were fitted.
    """

    projection: Array | None
    moments: Moments
    weights: Array
    bias: Array
    penalty: Array


def ranpac(
    network: Network, *, width: int = 2000, penalty: float | None = None, balance: bool = True
) -> Learner:
    """Returns a learner that fits ridge regression to h = relu(Wᵀ[x, 1]), for a fixed Gaussian W.

    With G = Σ h hᵀ and C = Σ h yᵀ for one-hot labels or real targets y, the scores are
    hᵀ (G + λI)⁻¹ C. The paper's adaptation of a backbone on the first task depends on the task
    order, so it is omitted.

    Args:
      network: provides the head and the input scaling. Its module is not used.
      width: the number M of features. The state takes about 4 M² bytes. The paper's is 10,000.
      penalty: λ. By default, the one of five log-spaced values with the highest marginal
        likelihood on all the training data so far.
      balance: whether every class has the same total weight, whatever its example count.

    >>> import jax, continual_jax as cj
      >>> stream, network = cj.toy_problem("class")
      >>> learner, key = cj.ranpac(network, width=50), jax.random.key(0)
      >>> state, _ = jax.jit(learner.learn)(learner.init(key), stream.task(0).train, key)
      >>> state.memory.weights.shape
      (50, 6)
    """
    require_at_least(1, width=width)
    input_count = order_free.get_input_count(network)
    require_summary_size("ranpac", width * (4 * width + input_count), "give it a smaller width")

    def sample_projection(key: PRNGKey) -> Array:
        normal = jax.random.normal(key, (input_count + 1, width), jnp.float32)
        return jnp.clip(jnp.round(_LEVELS_PER_DEVIATION * normal), -127, 127).astype(jnp.int8)

    def make_feature_fn(projection: Array) -> Callable[[Array], Array]:
        matrix = projection.astype(float) / _LEVELS_PER_DEVIATION

        def project_inputs(x: Array) -> Array:
            if not network.inputs.sparse:
                return to_feature_vectors(network, x) @ matrix[:-1]
            return jax.lax.map(lambda row: row[1] @ matrix[row[0]], get_sparse_entries(network, x))

        return lambda x: jax.nn.relu(project_inputs(x) + matrix[-1])

    return _make_ridge_learner(
        network, width, sample_projection, make_feature_fn, penalty, balance, is_linear=False
    )


def ridge(network: Network, *, penalty: float | None = None, balance: bool = True) -> Learner:
    """Returns a linear least-squares learner with the penalty λ‖W‖² and an unpenalised intercept.

    The targets are real values or one-hot labels.

    Args:
      network: provides the head and the input scaling. Its module is not used.
      penalty: λ. By default, the one of five log-spaced values with the highest marginal
        likelihood on all the training data so far.
      balance: whether every class has the same total weight, whatever its example count.

    >>> import jax, continual_jax as cj
      >>> stream, network = cj.toy_problem("class")
      >>> learner, key = cj.ridge(network), jax.random.key(0)
      >>> state, _ = jax.jit(learner.learn)(learner.init(key), stream.task(0).train, key)
      >>> cj.evaluate(learner, state, stream).tolist()
      [100.0, 0.0, 0.0]
    """
    input_count = order_free.get_input_count(network)
    require_summary_size("ridge", 4 * input_count**2, "try ranpac")
    return _make_ridge_learner(
        network,
        input_count,
        lambda _: None,
        lambda _: lambda x: to_feature_vectors(network, x),
        penalty,
        balance,
        is_linear=True,
    )


def _make_ridge_learner(
    network: Network,
    feature_count: int,
    sample_projection: Callable[[PRNGKey], Array | None],
    make_feature_fn: Callable[[Any], Callable[[Array], Array]],
    penalty: float | None,
    balance: bool,
    is_linear: bool,
) -> Learner:
    """Returns the learner of `ridge` or `ranpac`.

    Args:
      network: provides the head.
      feature_count: M.
      sample_projection: `key -> projection`, which is None for `ridge`.
      make_feature_fn: `projection -> (x -> features [B, M])`.
      penalty: λ, or None to select it by marginal likelihood.
      balance: whether every class has the same total weight.
      is_linear: whether the features are the inputs. Only then is an intercept fitted.
    """
    require_positive(penalty=penalty)
    slots, is_regression = Slots.from_head(network.head), network.head.regression
    output_count = 1 if is_regression else int(slots.classes.max()) + 1

    def init_summary(key: PRNGKey) -> Regression:
        zero_solution = (
            jnp.zeros((feature_count, output_count)),
            jnp.zeros(output_count),
            jnp.zeros(()),
        )
        return Regression(
            sample_projection(key),
            Moments.empty(slots, feature_count + is_regression),
            *zero_solution,
        )

    def summarise_task(summary: Regression, task: Examples, key: PRNGKey) -> Regression:
        feature_fn = make_feature_fn(summary.projection)
        moments = Moments.from_examples(
            slots,
            task,
            lambda b: jnp.c_[feature_fn(b.x), b.y] if is_regression else feature_fn(b.x),
        )
        return summary._replace(moments=moments)

    def merge_summaries(summary: Regression, other: Regression) -> Regression:
        return fit_weights(summary._replace(moments=summary.moments.merge(other.moments)))

    def fit_weights(summary: Regression) -> Regression:
        moments = summary.moments
        example_count = jnp.maximum(moments.means.count.sum(), 1)
        if is_regression:
            centre = is_linear * moments.means.overall_mean
            gram = moments.compute_scatter_about(centre)
            cross_moment = gram[:-1, -1:]
            target_sum_of_squares = gram[-1, -1]
            target_mean = centre[-1:]
        else:
            count, mean = moments.means.pool_by_class(slots)
            if (
                balance
            ):  # Gives every class the same count, and leaves the pooled scatter unchanged.
                count = (count > 0) * example_count / jnp.maximum((count > 0).sum(), 1)
            target_mean = is_linear * count / example_count
            centre = target_mean @ mean
            cross_moment = (count[:, None] * (mean - centre)).T
            target_sum_of_squares = example_count - count @ target_mean
            gram = moments.compute_scatter_about(mean[slots.classes]) + cross_moment @ (
                mean - centre
            )
        weights, selected_penalty = _solve_ridge(
            gram[:feature_count, :feature_count],
            cross_moment,
            target_sum_of_squares,
            example_count,
            penalty,
        )
        bias = target_mean - centre[:feature_count] @ weights
        return Regression(summary.projection, moments, weights, bias, selected_penalty)

    def compute_logits(summary: Regression, x: Array, task: Array) -> Array:
        feature_fn = make_feature_fn(summary.projection)
        scores = map_in_batches(lambda x: feature_fn(x) @ summary.weights, x) + summary.bias
        if is_regression:
            return scores
        return slots.compute_logits(scores[:, slots.classes], summary.moments.means.count > 0, task)

    def convert_summary(
        summary: Regression, source: Network, columns: order_free.ColumnMap
    ) -> Regression:
        return fit_weights(summary._replace(moments=summary.moments.convert(columns)))

    convert_fn = convert_summary if is_linear and not is_regression else None
    return order_free.make_order_free_learner(
        init_summary, summarise_task, merge_summaries, compute_logits, convert_fn
    )


def _solve_ridge(
    gram: Array,
    cross_moment: Array,
    target_sum_of_squares: Array,
    example_count: Array,
    penalty: float | None,
) -> tuple[Array, Array]:
    """Returns (G + λI)⁻¹ C and λ, where G is `gram` `[M, M]` and C is `cross_moment` `[M, K]`.

    If `penalty` is None, λ maximises the marginal likelihood (MacKay, 1992) over `_PENALTY_GRID`.
    That needs only G, C, `target_sum_of_squares` = Σ ‖y‖² and `example_count`.
    """

    def solve_with_penalty(penalty: Array) -> tuple[Array, Array]:
        factor = compute_cholesky(gram + penalty * jnp.eye(len(gram)))
        weights = cho_solve((factor, True), cross_moment)
        residual = jnp.maximum(
            target_sum_of_squares - (cross_moment * weights).sum(),
            1e-6 * target_sum_of_squares + 1e-30,
        )
        log_determinant = jnp.log(jnp.square(jnp.diagonal(factor)) / penalty).sum()
        return weights, example_count * jnp.log(residual) + log_determinant

    mean_squared_norm = jnp.trace(gram) / example_count
    grid = jnp.array(_PENALTY_GRID) * jnp.where(mean_squared_norm > 0, mean_squared_norm, 1)
    penalties = grid if penalty is None else jnp.array([penalty], float)
    weights, costs = jax.lax.map(solve_with_penalty, penalties)
    best_index = jnp.nan_to_num(costs, nan=jnp.inf).argmin()
    return weights[best_index], penalties[best_index]
