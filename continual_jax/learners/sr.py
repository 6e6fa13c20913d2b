"""Spectral regularisation (Lewandowski et al., 2024), which keeps a network trainable."""

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax import Array

from continual_jax.errors import require_at_least
from continual_jax.learners.base import Learner, State
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.rule import Rule, Step
from continual_jax.learners.settings import TrainingLike
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import Params

SingularVectors = dict[str, Array]


def sr(network: Network, training: TrainingLike, *, strength: float = 1e-3) -> Learner:
    """Returns a learner that trains on cross-entropy plus `spectral_penalty`.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      strength: λ, the weight of the penalty.

    >>> import optax, continual_jax as cj
      >>> learner = cj.sr(cj.toy_problem()[1], optax.adam(0.001), strength=0.01)
    """
    return gradient_learner(network, spectral_penalty(strength), training)


def spectral_penalty(strength: float) -> Rule:
    """Returns the rule that adds `strength` · ((σ₁² − 1)² + ‖b‖⁴) for each layer.

    σ₁ is the kernel's largest singular value, and b the bias. The memory is each kernel's leading
    right singular vector, updated by one power iteration per step. It does not prevent forgetting.
    """
    require_at_least(0, strength=strength)

    def init_memory(weights: Weights) -> SingularVectors:
        return {
            n: jnp.ones(k.shape[1]) / k.shape[1] ** 0.5
            for n, k in _get_kernel_matrices(weights.params)
        }

    def run_power_iteration(state: State) -> SingularVectors:
        products = {
            n: (k @ state.memory[n]) @ k for n, k in _get_kernel_matrices(state.weights.params)
        }
        # A zero product cannot be normalised, so the previous vector is retained.
        return {
            n: jnp.where(v.any(), v / jnp.linalg.norm(v), state.memory[n])
            for n, v in products.items()
        }

    def transform_gradient(gradient: optax.Updates, step: Step) -> optax.Updates:
        penalty_gradient = jax.grad(compute_spectral_penalty)(
            step.state.weights.params, run_power_iteration(step.state)
        )
        # An array that the model freezes has no gradient, and must not get one here.
        return jax.tree.map(lambda g, p: g + strength * g.any() * p, gradient, penalty_gradient)

    def update_vectors(state: State, step: Step) -> State:
        return state._replace(memory=run_power_iteration(step.state))

    return Rule(transform=transform_gradient, empty_memory=init_memory, track=update_vectors)


def compute_spectral_penalty(params: Params, vectors: SingularVectors) -> Array:
    """Returns Σ (σ₁² − 1)² + ‖b‖⁴, where σ₁ is the norm of a kernel times its `vectors` entry."""
    kernel_terms = [
        (jnp.square(k @ vectors[n]).sum() - 1) ** 2 for n, k in _get_kernel_matrices(params)
    ]
    flat_params = traverse_util.flatten_dict(params)
    bias_terms = [jnp.square(b).sum() ** 2 for path, b in flat_params.items() if path[-1] == "bias"]
    return jnp.array(kernel_terms + bias_terms).sum()


def _get_kernel_matrices(params: Params) -> list[tuple[str, Array]]:
    """Returns the path of each array of rank 2 or more, and that array as `[-1, outputs]`."""
    flat_params = traverse_util.flatten_dict(params, sep=".")
    return [(name, k.reshape(-1, k.shape[-1])) for name, k in flat_params.items() if k.ndim > 1]
