"""Balanced continual learning (Raghavan and Balaprakash, 2021)."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from continual_jax.errors import require_at_least, require_between
from continual_jax.examples import Examples, concatenate_examples, replace_padding_rows
from continual_jax.kernels.target import get_kernels
from continual_jax.learners.base import Learner
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import batch_gradient, batch_loss
from continual_jax.learners.rule import Rule, Step
from continual_jax.learners.settings import (
    ReplayLike,
    TrainingLike,
    get_constant_learning_rate,
)
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import PRNGKey


def bcl(
    network: Network,
    training: TrainingLike,
    replay: ReplayLike = 50,
    *,
    beta: float = 0.5,
    epsilon: float = 0.1,
    x_steps: int = 1,
    theta_steps: int = 1,
) -> Learner:
    """Returns a BCL learner, which minimises the loss J under adversarial input perturbations.

    With x the concatenation of the current batch and a replay batch, the loss is
    β·J(current) + J(x + Δx; θ) + J(x; θ + Δθ) − J(x; θ). No gradient flows through Δx or Δθ.

    Args:
      network: the network to train.
      training: a `Training` whose `lr` is a number.
      replay: a `Replay`, or the buffer capacity.
      beta: β, the weight of the current batch's loss.
      epsilon: the length of each ascent step, in scaled input units.
      x_steps: the number of normalised gradient ascent steps that make up Δx.
      theta_steps: the number of gradient descent steps that make up Δθ.

    >>> import continual_jax as cj
      >>> learner = cj.bcl(cj.toy_problem()[1], cj.Training(lr=0.03, momentum=0), replay=200)
    """
    require_at_least(0, beta=beta, epsilon=epsilon)
    require_between(0, 1000, x_steps=x_steps, theta_steps=theta_steps)
    scale, lr = np.array(network.inputs.scale), get_constant_learning_rate(training, "bcl")

    def perturb_inputs(weights: Weights, batch: Examples, key: PRNGKey) -> Examples:
        def take_ascent_step(_: Array, x: Array) -> Array:
            input_gradient = jax.grad(
                lambda x: batch_loss(network, weights, batch._replace(x=x), key)
            )(x)
            input_gradient *= scale * (x != 0 if network.inputs.sparse else 1)  # Masks padding.
            gradient_norm = jnp.sqrt(
                jnp.square(input_gradient).sum(tuple(range(1, x.ndim)), keepdims=True)
            )
            return x + epsilon * scale * input_gradient / jnp.maximum(gradient_norm, 1e-12)

        return batch._replace(
            x=get_kernels().repeat_steps(x_steps, x_steps, take_ascent_step, batch.x.astype(float))
        )

    def transform_gradient(gradient: optax.Updates, step: Step) -> optax.Updates:
        state, batches, key = step.state, step.batches, step.key
        weights = state.weights
        joint_batch = replace_padding_rows(concatenate_examples(*batches), batches[0])

        def take_descent_step(
            _: Array, carry: tuple[Weights, optax.Updates]
        ) -> tuple[Weights, optax.Updates]:
            updated_weights = weights._replace(
                params=optax.tree.add_scale(carry[0].params, -lr, carry[1])
            )
            return updated_weights, batch_gradient(network, updated_weights, joint_batch, key)

        _, lookahead_gradient = get_kernels().repeat_steps(
            theta_steps, theta_steps, take_descent_step, (weights, gradient)
        )
        adversarial_gradient = batch_gradient(
            network, weights, perturb_inputs(weights, joint_batch, key), key
        )
        current_gradient = batch_gradient(network, weights, batches[0], key)
        gradients = (current_gradient, adversarial_gradient, lookahead_gradient, gradient)
        return jax.tree.map(lambda c, s, a, g: beta * c + s + a - g, *gradients)

    return gradient_learner(network, Rule(draws=1, transform=transform_gradient), training, replay)
