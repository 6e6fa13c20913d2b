"""The matrix G `[T, D]` of per-task gradients that GEM needs, as a linear operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from continual_jax.examples import Examples
from continual_jax.kernels.target import get_kernels
from continual_jax.learners.losses import Scored, batch_gradient, cross_entropy
from continual_jax.models.mlp import MLP
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import PRNGKey

_ENTRY_COST = 75  # The cost of writing and reading one entry of G, in multiplications.


class GradientOperator(NamedTuple):
    """The matrix G `[T, D]`, represented by its products.

    Attributes:
      matvec: `g -> G g`, `[T]`, for a pytree g with the parameters' structure.
      compute_gram: `() -> G Gᵀ`, `[T, T]`.
      rmatvec: `v -> Gᵀ v`, a pytree with the parameters' structure.
    """

    matvec: Callable[[optax.Updates], Array]
    compute_gram: Callable[[], Array]
    rmatvec: Callable[[Array], optax.Updates]


def make_gradient_operator(
    network: Network, weights: Weights, batches: Examples, keys: Array
) -> GradientOperator:
    """Returns the G whose row t is the gradient of `batch_loss` on batch t, with `keys[t]`.

    `batches` is `[T, R, ...]`, and a fully masked batch gives a zero row. The factored form is used
    for an `MLP` if its estimated cost is lower.
    """
    if type(network.module) is MLP and not (network.frozen or network.inputs.sparse):
        task_count, batch_size = batches.y.shape
        shapes = [layer["kernel"].shape for layer in weights.params.values()]
        multiplication_count = sum(
            task_count * batch_size**2 * (i + o) + batch_size * i * o for i, o in shapes
        )
        if multiplication_count < _ENTRY_COST * sum(i * o for i, o in shapes):
            return make_factored_operator(network, weights, batches, keys[0])
    zeros, unravel = ravel_pytree(optax.tree.zeros_like(weights.params))

    def compute_row(batch_and_key: tuple[Examples, Array]) -> Array:
        return get_kernels().compute_if(
            batch_and_key[0].size > 0,
            lambda: ravel_pytree(batch_gradient(network, weights, *batch_and_key))[0],
            zeros,
        )

    return make_dense_operator(jax.lax.map(compute_row, (batches, keys)), unravel)


def make_dense_operator(
    matrix: Array, unravel: Callable[[Array], optax.Updates]
) -> GradientOperator:
    """Returns the operator of an explicit `matrix` `[T, D]`. `unravel` maps `[D]` to a pytree."""
    return GradientOperator(
        lambda g: matrix @ ravel_pytree(g)[0],
        lambda: get_kernels().compute_gram(matrix),
        lambda v: unravel(v @ matrix),
    )


def make_factored_operator(
    network: Network, weights: Weights, batches: Examples, key: PRNGKey
) -> GradientOperator:
    """Returns the G of an `MLP` on `batches` `[T, R, ...]`, without materialising it.

    A dense layer's gradient is a sum over examples of the outer product of its input a with the
    gradient δ at its output. Two such terms have the inner product (a·a′ + 1)(δ·δ′), where the 1
    is the bias's contribution.
    """
    task_count, batch_size = batches.y.shape
    flat_batch = jax.tree.map(
        lambda column: column.reshape(task_count * batch_size, *column.shape[2:]), batches
    )

    def loss_fn(offsets: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
        inputs = {}

        def add_offset(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            if not (type(context.module) is nn.Dense and context.method_name == "__call__"):
                return call(*args, **kwargs)
            (name,) = context.module.path
            inputs[name] = args[0]
            return call(*args, **kwargs) + offsets[name]

        with nn.intercept_methods(add_offset):
            logits = network.train_logits(weights, flat_batch, key)[0].reshape(
                task_count, batch_size, -1
            )
        return jax.vmap(cross_entropy)(Scored(logits, batches)).sum(), inputs

    biases = {name: layer["bias"] for name, layer in weights.params.items()}
    zeros = jax.tree.map(lambda b: jnp.zeros((task_count * batch_size, len(b)), b.dtype), biases)
    deltas, inputs = jax.grad(loss_fn, has_aux=True)(zeros)
    layers = {name: (inputs[name], deltas[name]) for name in biases}

    def multiply_vector(g: optax.Updates) -> Array:
        terms = [((a @ g[n]["kernel"] + g[n]["bias"]) * d).sum(1) for n, (a, d) in layers.items()]
        return jnp.array(terms).reshape(-1, task_count, batch_size).sum((0, 2))

    def compute_gram() -> Array:
        terms = [(a @ a.T + 1) * (d @ d.T) for a, d in layers.values()]
        return (
            jnp.array(terms)
            .sum(0)
            .reshape(task_count, batch_size, task_count, batch_size)
            .sum((1, 3))
        )

    def multiply_transpose(v: Array) -> optax.Updates:
        example_weights = jnp.repeat(v, batch_size)
        return {
            name: {"kernel": a.T @ (example_weights[:, None] * d), "bias": example_weights @ d}
            for name, (a, d) in layers.items()
        }

    return GradientOperator(multiply_vector, compute_gram, multiply_transpose)
