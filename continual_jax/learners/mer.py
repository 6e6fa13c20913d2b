"""Meta-experience replay (Riemer et al., 2019, Algorithm 6)."""

import jax
import optax

from continual_jax.errors import require_between, require_positive
from continual_jax.learners.base import Learner
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import batch_gradient
from continual_jax.learners.rule import Rule, Step
from continual_jax.learners.settings import (
    ReplayLike,
    TrainingLike,
    get_constant_learning_rate,
)
from continual_jax.network import Network


def mer(
    network: Network,
    training: TrainingLike,
    replay: ReplayLike = 50,
    *,
    draws: int = 2,
    gamma: float = 0.5,
) -> Learner:
    """Returns an MER learner, which applies Reptile updates over replay and current batches.

    The inner loop takes SGD steps on `draws` replay batches and then on the current batch. The sum
    of their gradients, times `gamma`, is passed to the optimiser. The authors' algorithm is the
    case `batch_size=1,momentum=0,weight_decay=0,fill=step`.

    Args:
      network: the network to train.
      training: a `Training` whose `lr` is a number.
      replay: a `Replay`, or the buffer capacity.
      draws: the number of replay batches in each inner loop.
      gamma: the fraction of the inner loop's parameter change that is applied.

    >>> import continual_jax as cj
      >>> learner = cj.mer(cj.toy_problem()[1], cj.Training(lr=0.03, momentum=0), replay=200)
    """
    require_between(1, 100, draws=draws)
    require_positive(1, gamma=gamma)
    lr = get_constant_learning_rate(training, "mer")

    def transform_gradient(_: optax.Updates, step: Step) -> optax.Updates:
        state, key, (current, *replayed) = step.state, step.key, step.batches
        gradient_sum = optax.tree.zeros_like(state.weights.params)
        for batch, step_key in zip(
            [*replayed, current], jax.random.split(key, draws + 1), strict=True
        ):
            inner_state = state.with_params(
                optax.tree.add_scale(state.weights.params, -lr, gradient_sum)
            )
            gradient_sum = optax.tree.add(
                gradient_sum, batch_gradient(network, inner_state.weights, batch, step_key)
            )
        return optax.tree.scale(gamma, gradient_sum)

    return gradient_learner(
        network, Rule(draws=draws, transform=transform_gradient), training, replay
    )
