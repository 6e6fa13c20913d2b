"""Estimators of the Hessian H in Eq. 5, with one signature.

Each takes an `Objective`, flat weights `[D]` and a key. Negative curvature is set to zero, so
that H + λI is positive definite for any λ > 0, as Theorem A.1 requires.
"""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.learners.importance import sum_squared_gradients
from continual_jax.type_aliases import PRNGKey, PyTree, Scalar

MOST_EXACT_WEIGHTS = 5_000


class Objective(NamedTuple):
    """The weighted loss J(w) = Σᵢ `importance[i]` · `losses(w, examples)[i]`."""

    losses: Callable[[Array, PyTree], Array]
    examples: PyTree
    importance: Array

    def __call__(self, w: Array) -> Array:
        return self.importance @ self.losses(w, self.examples)


class Curvature(NamedTuple):
    """H = diag(`diagonal`) + `factor` `factor`ᵀ, with shapes `[D]` and `[D, R]`."""

    diagonal: Array
    factor: Array

    def solve(self, damping: Scalar, b: Array) -> Array:
        """Returns (H + λI)⁻¹ b for λ = `damping` and `b` `[D]` or `[D, M]` (Woodbury)."""
        inverse_diagonal = 1 / (self.diagonal + damping)
        diagonal_solution = (inverse_diagonal * b.T).T
        if not self.factor.size:
            return diagonal_solution
        scaled_factor = inverse_diagonal[:, None] * self.factor
        capacitance = jnp.eye(self.factor.shape[1]) + self.factor.T @ scaled_factor
        return diagonal_solution - scaled_factor @ jnp.linalg.solve(
            capacitance, self.factor.T @ diagonal_solution
        )


def flat(objective: Objective, w: Array, key: PRNGKey) -> Curvature:
    """Returns H = 0, which makes Eq. 5 an interpolation plus a gradient step."""
    return _make_diagonal_curvature(jnp.zeros_like(w))


def hutchinson(objective: Objective, w: Array, key: PRNGKey, *, probes: int) -> Curvature:
    """Estimates the diagonal of H as the mean of z ⊙ Hz over random sign vectors z.

    Args:
      objective: the loss whose Hessian is estimated.
      w: the flat weights `[D]` at which it is evaluated.
      key: the key for the sign vectors.
      probes: the number of sign vectors, each of which costs one Hessian-vector product.

    Returns:
      A diagonal `Curvature`.

    Examples:
      >>> objective = Objective(lambda w, _: jnp.array([1.0, 3.0]) * w**2, None, jnp.ones(2))
      >>> hutchinson(objective, jnp.zeros(2), jax.random.key(0), probes=1).diagonal.tolist()
      [2.0, 6.0]
    """
    hessian_vector_product = _make_hessian_vector_product(objective, w)

    def add_probe(total: Array, key: PRNGKey) -> tuple[Array, None]:
        z = jax.random.rademacher(key, w.shape, w.dtype)
        return total + z * hessian_vector_product(z), None

    total, _ = jax.lax.scan(add_probe, jnp.zeros_like(w), jax.random.split(key, probes))
    return _make_diagonal_curvature(total / probes)


def fisher(objective: Objective, w: Array, key: PRNGKey) -> Curvature:
    """Returns the empirical Fisher diagonal: the weighted sum of squared per-example gradients."""
    losses, examples, importance = objective
    return _make_diagonal_curvature(sum_squared_gradients(losses, w, examples, importance))


def low_rank(objective: Objective, w: Array, key: PRNGKey, *, rank: int) -> Curvature:
    """Projects H onto a Krylov subspace, which approximates its extreme eigenvectors.

    Args:
      objective: the loss whose Hessian is estimated.
      w: the flat weights `[D]` at which it is evaluated.
      key: the key for the initial Lanczos vector.
      rank: the number of Lanczos steps, which is limited to D.

    Returns:
      A `Curvature` with a zero diagonal and a factor `[D, min(rank, D)]`.
    """
    hessian_vector_product, rank = _make_hessian_vector_product(objective, w), min(rank, len(w))

    def run_lanczos_step(
        carry: tuple[Array, Array], step: Array
    ) -> tuple[tuple[Array, Array], Array]:
        basis, v = carry
        initial_norm = jnp.linalg.norm(v)
        # One Gram-Schmidt pass loses orthogonality as the eigenvectors converge, so run two.
        for _ in range(2):
            v -= (basis @ v) @ basis
        residual_norm = jnp.linalg.norm(v)
        v = jnp.where(
            residual_norm > 10 * jnp.finfo(w.dtype).eps * initial_norm, v / residual_norm, 0
        )
        basis, hessian_v = basis.at[step].set(v), hessian_vector_product(v)
        return (basis, hessian_v), basis @ hessian_v

    initial_carry = (jnp.zeros((rank, len(w)), w.dtype), jax.random.normal(key, w.shape, w.dtype))
    (basis, _), lower_triangle = jax.lax.scan(run_lanczos_step, initial_carry, jnp.arange(rank))
    projected_hessian = lower_triangle + jnp.tril(lower_triangle, -1).T
    return Curvature(jnp.zeros_like(w), basis.T @ _compute_psd_factor(projected_hessian))


def exact(objective: Objective, w: Array, key: PRNGKey) -> Curvature:
    """Returns the full Hessian at `w` `[D]`, in Θ(D²) memory and Θ(D³) time."""
    hessian = jax.lax.map(
        _make_hessian_vector_product(objective, w), jnp.eye(len(w)), batch_size=64
    )
    return Curvature(jnp.zeros_like(w), _compute_psd_factor(hessian))


def _make_hessian_vector_product(objective: Objective, w: Array) -> Callable[[Array], Array]:
    chex.assert_rank(w, 1)
    return jax.linearize(jax.grad(objective.__call__), w)[1]


def _make_diagonal_curvature(values: Array) -> Curvature:
    return Curvature(jnp.maximum(values, 0), jnp.zeros((len(values), 0), values.dtype))


def _compute_psd_factor(matrix: Array) -> Array:
    """Returns F such that F Fᵀ is the symmetric `matrix` with negative eigenvalues set to zero."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix)
    return eigenvectors * jnp.sqrt(jnp.maximum(eigenvalues, 0))
