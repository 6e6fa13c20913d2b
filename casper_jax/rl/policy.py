"""A policy: an observation normaliser and a small network, in one pytree."""

from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from casper_jax import seeded
from continual_jax.type_aliases import AnyArray, Params, PyTree

HIDDEN_SIZES = (64, 64)
_OBSERVATION_CLIP = 5.0

Policy = dict[str, PyTree]  # `params` of `Layers`, and the `normaliser`'s `mean` and `log_scale`.


class Layers(nn.Module):
    """Two layers of 64 tanh units, and a linear output."""

    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in HIDDEN_SIZES:
            x = jnp.tanh(nn.Dense(width)(x))
        return nn.Dense(self.outputs)(x)


def normalise_observations(policy: Policy, observations: AnyArray) -> Array:
    """Returns `observations` `[..., O]` standardised by the policy's normaliser, clipped to ±5."""
    mean, log_scale = policy["normaliser"]["mean"], policy["normaliser"]["log_scale"]
    return jnp.clip(
        (observations - mean) * jnp.exp(-log_scale), -_OBSERVATION_CLIP, _OBSERVATION_CLIP
    )


def apply_layers(params: Params, x: Array) -> Array:
    """Applies `Layers` to `x`, with the output size inferred from `params`."""
    output_size = len(params[f"Dense_{len(HIDDEN_SIZES)}"]["bias"])
    return cast(Array, Layers(output_size).apply({"params": params}, x))


def compute_actions(policy: Policy, observations: AnyArray) -> Array:
    """Returns the unclipped actions `[..., A]` for `observations` `[..., O]`."""
    return apply_layers(policy["params"], normalise_observations(policy, observations))


def init_policy(observation_size: int, action_size: int, seed: int) -> Policy:
    """Returns a policy whose actions are near zero.

    It derives from a cascade's initialisation for `seed`, which needs no storage.
    """
    x = np.zeros(observation_size, np.float32)
    shapes = jax.eval_shape(Layers(action_size).init, jax.random.key(0), x)
    policy = seeded.initialise_tree(shapes | {"normaliser": {"mean": x, "log_scale": x}}, seed)
    policy["params"][f"Dense_{len(HIDDEN_SIZES)}"]["kernel"] *= 0.01
    return policy
