"""DualNet (Pham et al., 2021)."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from continual_jax.data import augment
from continual_jax.errors import require_at_least, require_between, require_positive
from continual_jax.examples import masked_mean
from continual_jax.kernels.target import get_kernels
from continual_jax.learners.base import Learner, State
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import Scored, cross_entropy
from continual_jax.learners.rule import Rule, Step
from continual_jax.learners.settings import ReplayLike, TrainingLike
from continual_jax.models.dual import Dual
from continual_jax.network import Network, interpolate_trees
from continual_jax.type_aliases import Params, PRNGKey

_OFF_DIAGONAL_WEIGHT = 2e-3  # The authors' value.
_MASK_PROBABILITY = 0.2


def with_fast_path(network: Network) -> Network:
    """Returns `network` with its module wrapped as the slow network of a `Dual`."""
    return dataclasses.replace(network, module=Dual(network.module, network.head.outputs))


def dualnet(
    network: Network,
    training: TrainingLike,
    replay: ReplayLike = 50,
    *,
    strength: float = 1.0,
    temperature: float = 2.0,
    slow_steps: int = 2,
    slow_lr: float = 3e-4,
    lookahead: float = 0.5,
) -> Learner:
    """Returns a DualNet learner, which adds a fast path to `network`.

    The loss is CE(current) + CE(buffer) + `strength`·KL to the stored predictions. After each
    step, the slow network is trained with Barlow Twins on the replay batch, or on the current
    batch while the buffer is empty.

    Args:
      network: the slow network. Its module must accept `stages=True`.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, or the buffer capacity.
      strength: the weight of the KL term.
      temperature: the softmax temperature of the KL term.
      slow_steps: the number of Barlow Twins steps after each supervised step.
      slow_lr: the learning rate of those steps.
      lookahead: the fraction of their parameter change that is applied.

    >>> import optax, continual_jax as cj
      >>> learner = cj.dualnet(cj.toy_problem()[1], optax.sgd(0.01), lookahead=0.05)
    """
    require_at_least(0, strength=strength)
    require_between(0, 1000, slow_steps=slow_steps)
    require_positive(temperature=temperature, slow_lr=slow_lr)
    require_positive(1, lookahead=lookahead)
    network = with_fast_path(network)
    slow_network = dataclasses.replace(
        network, module=network.module.clone(projects=True), all_heads=True
    )

    def compute_objective(_: State, current: Scored, replayed: Scored) -> Array:
        assert replayed.examples.logits is not None
        student, teacher = (
            jax.nn.log_softmax(logits / temperature)
            for logits in (replayed.logits, replayed.examples.logits)
        )
        divergence = optax.losses.kl_divergence_with_log_targets(student, teacher)
        distillation_loss = masked_mean(divergence, replayed.examples.real)
        return cross_entropy(current) + cross_entropy(replayed) + strength * distillation_loss

    def train_slow_network(state: State, step: Step) -> State:
        current, replayed = (batch._replace(logits=None) for batch in step.batches)
        row_indices = jnp.arange(len(replayed.y))
        batch = jax.tree.map(
            lambda a, b: jnp.where(replayed.size > 0, a, b),
            replayed.take(row_indices % jnp.maximum(replayed.size, 1)),
            current.take(row_indices % current.size),
        ).take(jnp.tile(row_indices, 2))

        def loss_fn(params: Params, key: PRNGKey) -> Array:
            view_key, model_key = jax.random.split(key)
            views = batch._replace(x=_sample_view(network, batch.x, view_key))
            embeddings, _ = slow_network.train_logits(
                state.with_params(params).weights, views, model_key
            )
            return compute_barlow_twins_loss(*jnp.split(embeddings, 2))

        def take_descent_step(index: Array, params: Params) -> Params:
            gradient = optax.tree.mul(is_trainable, jax.grad(loss_fn)(params, keys[index]))
            return optax.tree.add_scale(params, -slow_lr, gradient)

        # A non-zero gradient with a zero update means that the optimiser freezes the array.
        is_trainable = jax.tree.map(lambda g, u: u.any() | ~g.any(), step.gradient, step.updates)
        initial_params, keys = state.weights.params, jax.random.split(step.key, max(slow_steps, 1))
        params = get_kernels().repeat_steps(
            slow_steps, slow_steps, take_descent_step, initial_params
        )
        return state.with_params(interpolate_trees(initial_params, params, lookahead))

    rule = Rule(compute_objective, draws=1, keeps_logits=True, track=train_slow_network)
    return gradient_learner(network, rule, training, replay)


def compute_barlow_twins_loss(z_a: Array, z_b: Array) -> Array:
    """Returns the weighted squared error between the identity and the cross-correlation matrix.

    `z_a` and `z_b` are the embeddings `[B, E]` of two views of one batch.
    """
    z_a, z_b = (jax.nn.standardize(z, axis=0, epsilon=1e-4) for z in (z_a, z_b))
    identity = jnp.eye(z_a.shape[1])
    errors = jnp.square(z_a.T @ z_b / len(z_a) - identity)
    return (jnp.where(identity, 1, _OFF_DIAGONAL_WEIGHT) * errors).sum()


def _sample_view(network: Network, x: Array, key: PRNGKey) -> Array:
    """Returns a random view of `x`: a crop of images, or else some features set to their mean.

    Masked sparse entries are set to zero.
    """
    if x.ndim == 4:
        return augment.crop_randomly(x, key)
    if network.inputs.sparse:
        return x.at[..., 1].multiply(~jax.random.bernoulli(key, _MASK_PROBABILITY, x.shape[:2]))
    is_masked = jax.random.bernoulli(key, _MASK_PROBABILITY, x.shape)
    return jnp.where(is_masked, jnp.array(network.inputs.shift), x)
