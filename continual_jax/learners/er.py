"""Experience replay (Chaudhry et al., 2019, "On tiny episodic memories in continual learning")."""

from continual_jax.learners.base import Learner
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import ReplayLike, TrainingLike
from continual_jax.network import Network


def er(network: Network, training: TrainingLike, replay: ReplayLike = 50) -> Learner:
    """Returns a learner that minimises the mean cross-entropy over the current and replay batches.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, or the buffer capacity.

    >>> import optax, continual_jax as cj
      >>> learner = cj.er(cj.toy_problem()[1], optax.sgd(0.01, 0.9), replay=200)
    """
    return gradient_learner(network, Rule(draws=1), training, replay)
