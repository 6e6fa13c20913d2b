"""Estimates the output error that an error in a network's weights causes.

For each array, the Gauss-Newton matrix of the outputs is approximated by the Kronecker product of
an input factor and an output factor. A `SecondMoment` is one factor in full, used to code an array
immediately. A `Sensitivity` approximates both in about two kilobytes, which a cascade stores for
later fits. `apply_sensitivity` multiplies a difference by its square root, so that the norm of the
result estimates the relative output error.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from casper_jax import seeded
from casper_jax.codes.coding import Shape, get_matrix_shape
from continual_jax.compression import truncated_svd
from continual_jax.type_aliases import AnyArray, PyTree

_MIN_RELATIVE_VARIANCE = 0.05  # The minimum variance of an input or unit, relative to the mean.
_RANK, _SMALL_FACTOR_RANK, _MAX_SMALL_DIMENSION = 4, 8, 64
_DAMPING = 0.5  # The fraction of the diagonal added when sample count equals dimension.


class SecondMoment(NamedTuple):
    """The matrix `rows`ᵀ`rows` + diag(`diagonal`), with `rows` `[N, n]`."""

    rows: np.ndarray
    diagonal: np.ndarray

    def to_dense(self, block: slice = slice(None)) -> np.ndarray:
        """Returns the diagonal block at the indices `block` in float64, by default all of it."""
        rows = self.rows[:, block].astype(np.float64)
        return rows.T @ rows + np.diag(self.diagonal[block])

    def multiply_by_sqrt(self, x: np.ndarray) -> np.ndarray:
        """Returns R `x` `[N + n, m]` for `x` `[n, m]`, where RᵀR is the matrix."""
        return np.concatenate([self.rows @ x, np.sqrt(self.diagonal)[:, None].astype(x.dtype) * x])

    def multiply(self, x: np.ndarray) -> np.ndarray:
        """Returns the product of the matrix and `x` `[n, m]`."""
        return self.rows.T @ (self.rows @ x) + self.diagonal[:, None].astype(x.dtype) * x

    def trace(self) -> float:
        """Returns the trace of the matrix."""
        return float(np.square(self.rows, dtype=np.float64).sum() + self.diagonal.sum())


class KroneckerFactor(NamedTuple):
    """The matrix `(I + V diag(boosts) Vᵀ) diag(scales)`, with `V = directions` `[n, rank]`."""

    scales: Any
    directions: Any
    boosts: Any


class Sensitivity(NamedTuple):
    """The weighting of one array's error.

    Attributes:
      gain: a scalar multiplier.
      inputs: the factor applied to the rows of the array's matrix, or None for the identity.
      outputs: the factor applied to its columns, or None for the identity.
    """

    gain: Any
    inputs: KroneckerFactor | None = None
    outputs: KroneckerFactor | None = None


def apply_sensitivity(difference: AnyArray, sensitivity: Sensitivity) -> AnyArray:
    """Returns `difference` as a weighted matrix whose norm is its contribution to the error."""
    x = difference.reshape(get_matrix_shape(difference.shape)) * sensitivity.gain
    if sensitivity.inputs is not None:
        scales, directions, boosts = sensitivity.inputs
        x = x * scales[:, None]
        x = x + (directions * boosts) @ (directions.T @ x)
    if sensitivity.outputs is not None:
        scales, directions, boosts = sensitivity.outputs
        x = x * scales
        x = x + (x @ directions) @ (directions * boosts).T
    return x


def compute_rms_gain(shape: Shape, sensitivity: Sensitivity) -> float:
    """Returns the RMS error per weight from independent unit noise in an array of `shape`."""
    rms_gain = float(sensitivity.gain)
    for factor, size in zip(sensitivity[1:], get_matrix_shape(shape), strict=True):
        if factor is not None:
            scales, directions, boosts = factor
            energies = 1 + np.square(directions) @ (2 * boosts + boosts**2)
            rms_gain *= math.sqrt(np.square(scales) @ energies / size)
    return rms_gain


def sample_gradients(
    output_fn: Callable[[Sequence[jax.Array], PyTree], jax.Array],
    arrays: Sequence[AnyArray],
    inputs: PyTree,
    cotangents: jax.Array,
) -> list[tuple[jax.Array, jax.Array]]:
    """Computes a rank-one factorisation of each example's gradient in each array.

    Args:
      output_fn: maps `(arrays, inputs)` to the flattened outputs.
      arrays: the arrays to differentiate with respect to.
      inputs: a pytree of `N` examples.
      cotangents: random weights of each example's outputs, with a leading axis of `N`.

    Returns:
      For each array, left vectors `[N, fan_in]` and right vectors `[N, fan_out]`. Each vector has
      the gradient's norm, and for a dense layer the two determine the gradient exactly.
    """

    def compute_example_factors(
        example: PyTree, cotangents: jax.Array
    ) -> list[tuple[jax.Array, jax.Array]]:
        batch = jax.tree.map(lambda x: x[None], example)
        gradients = jax.grad(lambda arrays: jnp.vdot(output_fn(arrays, batch), cotangents))(arrays)
        return [
            _factorise_gradient(g.reshape(get_matrix_shape(g.shape)).astype(jnp.float32))
            for g in gradients
        ]

    return jax.vmap(compute_example_factors)(inputs, cotangents)


def _factorise_gradient(gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns approximate leading singular vectors of `gradient`, each scaled to its norm."""
    left = gradient @ seeded.uniform(gradient.shape[1:], "probe")
    left = left / (jnp.linalg.norm(left) + 1e-30)
    right = left @ gradient
    norm = jnp.linalg.norm(gradient)
    return left * norm, right / (jnp.linalg.norm(right) + 1e-30) * norm


def estimate_moments(left: np.ndarray, right: np.ndarray) -> list[SecondMoment]:
    """Returns the damped input and output factors from one array's `sample_gradients`."""
    sample_count, norm = len(left), math.sqrt(np.square(left, dtype=np.float64).sum())
    return [
        make_damped_moment(left / np.float32(norm)),
        make_damped_moment(right / np.float32(math.sqrt(sample_count))),
    ]


def make_damped_moment(rows: np.ndarray) -> SecondMoment:
    """Returns the second moment of `rows` `[N, n]`, with diagonal damping that grows with n / N."""
    variances = np.square(rows, dtype=np.float64).sum(axis=0)
    damping = _DAMPING * max(rows.shape[1] / len(rows), 0.01)
    return SecondMoment(rows, damping * (variances + variances.mean()))


def to_moments(shape: Shape, sensitivity: Sensitivity) -> list[SecondMoment]:
    """Returns the input and output factors of `sensitivity`, for an array of `shape`."""
    moments, gains = [], (float(sensitivity.gain), 1.0)
    for factor, size, gain in zip(sensitivity[1:], get_matrix_shape(shape), gains, strict=True):
        scales, directions, boosts = factor or (np.ones(size), np.zeros((size, 0)), np.zeros(0))
        scales = gain * scales.astype(np.float64)
        rows = (directions * np.sqrt(boosts * (2 + boosts))).T * scales
        moments.append(SecondMoment(rows, scales**2))
    return moments


def estimate_sensitivity(left: np.ndarray, right: np.ndarray) -> Sensitivity:
    """Returns an array's sensitivity from its `sample_gradients`."""
    (input_factor, input_scale) = _estimate_factor(left)
    (output_factor, output_scale) = _estimate_factor(right)
    trace = np.mean(np.sum(np.square(left, dtype=np.float64), axis=1))
    return Sensitivity(
        np.float32(np.sqrt(input_scale * output_scale / trace)), input_factor, output_factor
    )


def _estimate_factor(samples: np.ndarray) -> tuple[KroneckerFactor, float]:
    """Returns a factor S and a scalar c such that c SᵀS approximates the second moment.

    `samples` is `[N, n]`.
    """
    sample_count, dimension = samples.shape
    variances = np.mean(np.square(samples, dtype=np.float64), axis=0)
    variances += _MIN_RELATIVE_VARIANCE * variances.mean()
    scales = np.sqrt(variances / variances.max()).astype(np.float32)
    x = (samples / np.sqrt(variances * sample_count)).astype(np.float32)
    rank = min(dimension // 2, _RANK if dimension > _MAX_SMALL_DIMENSION else _SMALL_FACTOR_RANK)
    components = truncated_svd(
        x, rank, seeded.uniform((dimension, min(rank + 4, dimension)), "subspace")
    )
    eigenvalues = np.square(components).sum(axis=0)
    residual_variance = max(
        (dimension - eigenvalues.sum()) / (dimension - rank), _MIN_RELATIVE_VARIANCE
    )
    boosts = np.sqrt(np.maximum(eigenvalues / residual_variance, 1)) - 1
    factor = KroneckerFactor(
        scales, components / np.sqrt(eigenvalues + 1e-30), boosts.astype(np.float32)
    )
    return factor, float(residual_variance * variances.max())
