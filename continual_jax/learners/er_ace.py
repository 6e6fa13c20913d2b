"""ER-ACE (Caccia et al., 2022, "New insights on reducing abrupt representation change")."""

import jax.numpy as jnp
from jax import Array

from continual_jax.examples import Examples
from continual_jax.learners.base import Learner, State
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import Scored, cross_entropy
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import ReplayLike, TrainingLike, as_replay
from continual_jax.network import MASKED_LOGIT, Network
from continual_jax.type_aliases import PRNGKey


def er_ace(network: Network, training: TrainingLike, replay: ReplayLike = 50) -> Learner:
    """Returns an ER-ACE learner: replay with an asymmetric cross-entropy.

    The loss is CE(current) + CE(buffer). The first softmax excludes the classes of earlier tasks
    that are not in the current batch, so new examples do not lower their logits. By default the
    buffer is filled at every step.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, or the buffer capacity.

    >>> import optax, continual_jax as cj
      >>> learner = cj.er_ace(cj.toy_problem()[1], optax.sgd(0.1), replay=20)
    """

    def compute_label_mask(examples: Examples) -> Array:
        return jnp.zeros(network.head.logits, bool).at[examples.y].max(examples.real)

    def compute_objective(start: State, current: Scored, replayed: Scored) -> Array:
        is_excluded = start.memory & ~compute_label_mask(current.examples)
        masked_batch = current._replace(logits=jnp.where(is_excluded, MASKED_LOGIT, current.logits))
        return cross_entropy(masked_batch) + cross_entropy(replayed)

    def update_memory(state: State, task: Examples, key: PRNGKey) -> Array:
        # The task scenario has one head per task, so earlier classes are not in the softmax.
        return (state.memory | compute_label_mask(task)) & (network.head.scenario != "task")

    def init_memory(_: object) -> Array:
        return jnp.zeros(network.head.logits, bool)

    rule = Rule(compute_objective, draws=1, empty_memory=init_memory, remember=update_memory)
    return gradient_learner(network, rule, training, as_replay(replay, "step"))
