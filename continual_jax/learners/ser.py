"""Strong experience replay (Zhuo et al., 2023)."""

from jax import Array

from continual_jax.errors import require_at_least
from continual_jax.examples import Examples
from continual_jax.learners.base import Learner, State
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import Scored, cross_entropy, logit_error
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import ReplayLike, TrainingLike
from continual_jax.network import Network


def ser(
    network: Network,
    training: TrainingLike,
    replay: ReplayLike = 50,
    *,
    alpha: float = 0.2,
    beta: float = 0.2,
) -> Learner:
    """Returns an SER learner, which trains on `ser_loss`.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, or the buffer capacity.
      alpha: the weight of the MSE to the stored logits.
      beta: the weight of the MSE to the previous model's logits on the current batch.

    >>> import optax, continual_jax as cj
      >>> learner = cj.ser(cj.toy_problem()[1], optax.sgd(0.01, 0.9), replay=50)
    """
    return gradient_learner(network, ser_loss(network, alpha, beta), training, replay)


def ser_loss(network: Network, alpha: float, beta: float) -> Rule:
    """Returns the rule for CE + CE(buffer) + `alpha`·MSE(buffer) + `beta`·MSE(current batch).

    The first MSE is to the stored logits, and the second to those of `network` at the start of the
    task. These are computed once per task, so no copy of the previous model is stored. The first
    task has only the first term.
    """
    require_at_least(0, alpha=alpha, beta=beta)

    def attach_targets(start: State, task: Examples) -> Examples:
        return task._replace(logits=network.logits_in_batches(start.weights, task.x, task.task))

    def compute_objective(start: State, current: Scored, replayed: Scored) -> Array:
        assert start.buffer is not None
        retention_loss = (
            cross_entropy(replayed) + alpha * logit_error(replayed) + beta * logit_error(current)
        )
        return cross_entropy(current) + (start.buffer.seen > 0) * retention_loss

    return Rule(compute_objective, draws=1, keeps_logits=True, prepare=attach_targets)
