"""Gradient episodic memory (Lopez-Paz and Ranzato, 2017), and A-GEM (Chaudhry et al., 2019)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from continual_jax.errors import require_at_least
from continual_jax.examples import Examples, subsample_examples
from continual_jax.kernels.target import get_kernels
from continual_jax.learners import buffer as buffers
from continual_jax.learners.base import Learner
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import batch_gradient
from continual_jax.learners.rule import Rule, Step
from continual_jax.learners.settings import ReplayLike, TrainingLike, as_replay, as_training
from continual_jax.learners.task_gradients import GradientOperator, make_gradient_operator
from continual_jax.network import Network

RIDGE = 1e-3  # The authors' value. It makes the dual problem's solution unique.
_MAX_PIVOTS_PER_TASK = 3


def gem(
    network: Network, training: TrainingLike, replay: ReplayLike = 50, *, margin: float = 0.5
) -> Learner:
    """Returns a GEM learner, which trains on cross-entropy with `gem_projection`.

    The authors use SGD without momentum, since momentum can violate the projected constraints.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, or the buffer capacity. The replay batch, by default the whole buffer,
        is divided equally among all tasks.
      margin: the lower bound on the dual variables.

    >>> import optax, continual_jax as cj
      >>> learner = cj.gem(cj.toy_problem()[1], optax.sgd(0.01), replay=200, margin=1)
    """
    replay = as_replay(replay)
    examples_per_task = -(-(replay.replay_batch or replay.buffer) // len(network.head.classes))
    rule = gem_projection(network, min(examples_per_task, replay.buffer), margin)
    return gradient_learner(network, rule, training, replay)


def agem(network: Network, training: TrainingLike, replay: ReplayLike = 50) -> Learner:
    """Returns an A-GEM learner, which trains on cross-entropy with `agem_projection`.

    The authors use SGD without momentum, as for GEM.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, or the buffer capacity.

    >>> import optax, continual_jax as cj
      >>> learner = cj.agem(cj.toy_problem()[1], optax.sgd(0.1), replay=200)
    """
    replay_batch_size = as_replay(replay).replay_batch or as_training(training).batch_size
    return gradient_learner(network, agem_projection(network, replay_batch_size), training, replay)


def gem_projection(network: Network, rows: int, margin: float) -> Rule:
    """Returns the rule that projects the gradient to satisfy GEM's constraints.

    Each earlier task's gradient must have a non-negative inner product with the result.

    Args:
      network: the network being trained.
      rows: the number of stored examples from which each earlier task's gradient is computed.
      margin: the lower bound on the dual variables.
    """
    require_at_least(0, margin=margin)
    task_count = len(network.head.classes)

    def transform_gradient(gradient: optax.Updates, step: Step) -> optax.Updates:
        start, weights, key = step.start, step.state.weights, step.key
        assert start.buffer is not None
        stored_examples = start.buffer.examples

        def sample_task_batch(task: Array) -> tuple[Examples, Array]:
            task_examples = stored_examples._replace(
                real=stored_examples.real & (stored_examples.task == task)
            )
            draw_key, model_key = jax.random.split(jax.random.fold_in(key, task))
            return subsample_examples(task_examples, rows, draw_key), model_key

        def compute_projection() -> optax.Updates:
            batches, keys = jax.vmap(sample_task_batch)(jnp.arange(task_count))
            return project_gradient(
                gradient, make_gradient_operator(network, weights, batches, keys), margin
            )

        return get_kernels().compute_if(stored_examples.size > 0, compute_projection, gradient)

    return Rule(transform=transform_gradient)


def agem_projection(network: Network, rows: int) -> Rule:
    """Returns the rule that removes the gradient's component opposite to a reference gradient.

    Args:
      network: the network being trained.
      rows: the number of stored examples from which the reference gradient is computed.
    """

    def transform_gradient(gradient: optax.Updates, step: Step) -> optax.Updates:
        start, weights, key = step.start, step.state.weights, step.key
        assert start.buffer is not None
        draw_key, model_key = jax.random.split(key)
        batch = buffers.draw(start.buffer, rows, draw_key)
        reference_gradient = batch_gradient(network, weights, batch, model_key)
        violation = jnp.minimum(optax.tree.vdot(gradient, reference_gradient), 0)
        squared_norm = optax.tree.norm(reference_gradient, squared=True)
        return optax.tree.add_scale(
            gradient, -violation / jnp.where(squared_norm > 0, squared_norm, 1), reference_gradient
        )

    return Rule(transform=transform_gradient)


def project_gradient(
    gradient: optax.Updates, task_gradients: GradientOperator, margin: float
) -> optax.Updates:
    """Returns g + Gᵀv, where v ≥ `margin` minimises ‖g + Gᵀv‖² + `RIDGE`‖v‖².

    g is `gradient` and G is `task_gradients`. If Gg ≥ 0, g is returned unchanged.
    """
    with jax.default_matmul_precision("highest"):
        inner_products = task_gradients.matvec(gradient)

        def compute_projection() -> optax.Updates:
            gram = task_gradients.compute_gram() + RIDGE * jnp.eye(len(inner_products))
            v = margin + solve_nonnegative(gram, inner_products + margin * gram.sum(axis=1))
            return optax.tree.add(gradient, task_gradients.rmatvec(v))

        return get_kernels().compute_if((inner_products < 0).any(), compute_projection, gradient)


def solve_nonnegative(matrix: Array, linear: Array) -> Array:
    """Returns the u ≥ 0 `[T]` that minimises ½ uᵀ `matrix` u + `linear`ᵀ u.

    `matrix` `[T, T]` must be positive definite. At the solution, u and the gradient w are both
    non-negative, and one of each pair uᵢ, wᵢ is zero. Principal pivoting starts from u = 0, and
    exchanges the pair whose non-zero member is most negative until none is. That takes about as
    many pivots as u has positive entries, however badly `matrix` is conditioned.
    """
    size = len(linear)
    rows, columns = jnp.arange(size)[:, None], jnp.arange(size + 1)

    def apply_pivot(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        tableau, is_free = carry
        diagonal = tableau.sum(axis=1, where=rows == columns)
        index = jnp.argmin(tableau[:, -1] * jax.lax.rsqrt(jnp.abs(diagonal)))
        column = tableau.sum(axis=1, where=columns == index, keepdims=True)
        row = jnp.where(columns == index, 1, -tableau[index]) / diagonal[index]
        updated_rows = jnp.where(columns == index, 0, tableau) + column * row
        return jnp.where(rows == index, row, updated_rows), is_free ^ (rows[:, 0] == index)

    tableau, is_free = get_kernels().repeat_while(
        lambda carry: (carry[0][:, -1] < 0).any(),
        _MAX_PIVOTS_PER_TASK * size,
        apply_pivot,
        (jnp.column_stack([matrix, linear]), jnp.zeros(size, bool)),
    )
    return jnp.where(is_free, jnp.maximum(tableau[:, -1], 0), 0)
