"""Joint training on all tasks: the upper-bound baseline, with the catch-up's regularisers."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.errors import is_zero, require, require_at_least, require_between
from continual_jax.examples import masked_mean
from continual_jax.learners.base import Learner, State
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import Scored, cross_entropy
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import TrainingLike
from continual_jax.network import MASKED_LOGIT, Network


def joint(
    network: Network, training: TrainingLike, *, smoothing: float = 0.0, noise: float = 0.0
) -> Learner:
    """Returns a learner that minimises cross-entropy, with label smoothing and input noise.

    With neither, it equals `finetune`. A sweep passes it all tasks pooled as one.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      smoothing: the label-smoothing weight, from 0 to 1.
      noise: the scale of Gaussian input noise, in units of each input's standard deviation.
    """
    require_between(0, 1, smoothing=smoothing)
    require_at_least(0, noise=noise)
    require(
        is_zero(smoothing) or not network.head.regression,
        f"smoothing is for classes, but smoothing={smoothing} was set on regression tasks",
    )
    is_dense = not network.inputs.sparse and network.inputs.dtype != "int32"
    require(
        is_zero(noise) or is_dense, f"noise is not for sparse inputs or tokens: got noise={noise}"
    )

    def compute_objective(start: State, batch: Scored) -> Array:
        if is_zero(smoothing):
            return cross_entropy(batch)
        uniform_losses = -jnp.mean(
            jax.nn.log_softmax(batch.logits), 1, where=batch.logits > MASKED_LOGIT / 2
        )
        uniform_loss = masked_mean(uniform_losses, batch.examples.real)
        return (1 - smoothing) * cross_entropy(batch) + smoothing * uniform_loss

    return gradient_learner(
        dataclasses.replace(network, noise=noise), Rule(compute_objective), training
    )
