"""Sequential fine-tuning: the lower-bound baseline."""

from continual_jax.learners.base import Learner
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import TrainingLike
from continual_jax.network import Network


def finetune(network: Network, training: TrainingLike) -> Learner:
    """Returns a learner that minimises the current batch's cross-entropy, with no other term.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.

    >>> import optax, continual_jax as cj
      >>> learner = cj.finetune(cj.toy_problem()[1], optax.adam(0.01))
    """
    return gradient_learner(network, Rule(), training)
