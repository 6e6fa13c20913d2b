"""Dark experience replay (Buzzega et al., 2020)."""

from jax import Array

from continual_jax.errors import require_at_least
from continual_jax.learners.base import Learner, State
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import Scored, cross_entropy, logit_error
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import ReplayLike, TrainingLike, as_replay
from continual_jax.network import Network


def der(
    network: Network, training: TrainingLike, replay: ReplayLike = 50, *, alpha: float = 0.2
) -> Learner:
    """Returns a DER learner, which trains on `der_loss`.

    By default examples are offered to the buffer at every step, as in the paper.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, or the buffer capacity.
      alpha: the weight of the logit-matching term.

    >>> import optax, continual_jax as cj
      >>> learner = cj.der(cj.toy_problem()[1], optax.sgd(0.03), replay=200, alpha=0.3)
    """
    return gradient_learner(network, der_loss(alpha), training, as_replay(replay, "step"))


def derpp(
    network: Network,
    training: TrainingLike,
    replay: ReplayLike = 50,
    *,
    alpha: float = 0.2,
    beta: float = 1.0,
) -> Learner:
    """Returns a DER++ learner, which trains on `derpp_loss` and fills its buffer as `der` does.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, or the buffer capacity.
      alpha: the weight of the logit-matching term.
      beta: the weight of the cross-entropy on replayed labels.

    >>> import optax, continual_jax as cj
      >>> learner = cj.derpp(cj.toy_problem()[1], optax.sgd(0.03), replay=200, beta=0.5)
    """
    return gradient_learner(network, derpp_loss(alpha, beta), training, as_replay(replay, "step"))


def der_loss(alpha: float) -> Rule:
    """Returns the rule for cross-entropy plus `alpha` times the MSE to a replay batch's logits."""
    require_at_least(0, alpha=alpha)

    def compute_objective(_: State, current: Scored, replayed: Scored) -> Array:
        return cross_entropy(current) + alpha * logit_error(replayed)

    return Rule(compute_objective, draws=1, keeps_logits=True)


def derpp_loss(alpha: float, beta: float) -> Rule:
    """Returns the rule for `der_loss` plus `beta` times a second replay batch's cross-entropy."""
    require_at_least(0, alpha=alpha, beta=beta)

    def compute_objective(
        _: State, current: Scored, logit_batch: Scored, label_batch: Scored
    ) -> Array:
        return (
            cross_entropy(current)
            + alpha * logit_error(logit_batch)
            + beta * cross_entropy(label_batch)
        )

    return Rule(compute_objective, draws=2, keeps_logits=True)
