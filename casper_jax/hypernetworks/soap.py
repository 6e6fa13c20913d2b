"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariances.

It suits fitting a cascade, which is an ill-conditioned regression on small matrices.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  Loads JAX's LAPACK, so that threadpoolctl can limit it.
import threadpoolctl

from continual_jax.kernels.target import is_cpu_target
from continual_jax.type_aliases import PyTree

_B1, _B2, _COVARIANCE_DECAY = 0.9, 0.98, 0.8
_MAX_ROTATED_DIMENSION = 256  # A longer axis is not rotated, since `eigh` would be too slow.
_REFRESH_INTERVAL = 10
_WARMUP_STEPS = 10

Arrays = list[jax.Array]
GradientFn = Callable[[Arrays, Any], Arrays]  # `(arrays, step) -> gradients`.
_AxisMatrices = tuple[jax.Array | None, ...]


class _SoapState(NamedTuple):
    """The optimiser state of one array.

    Attributes:
      mu: the first moment of the rotated gradient.
      nu: its second moment.
      covariances: the gradient covariance of each axis, or None if that axis is not rotated.
      bases: the eigenvectors of each covariance, or None likewise.
    """

    mu: jax.Array
    nu: jax.Array
    covariances: _AxisMatrices
    bases: _AxisMatrices


def minimise(gradient_fn: GradientFn, arrays: Arrays, steps: int, lr: float) -> Arrays:
    """Runs SOAP with a linear warmup and a linear decay to zero, and returns the final arrays.

    On a CPU, each array is updated by a separate call, so that all levels reuse a few compilations.

    Args:
      gradient_fn: maps `(arrays, step)` to gradients. It must be a `jax.tree_util.Partial` on an
        accelerator, where all steps are one program.
      arrays: the initial values.
      steps: the number of optimiser steps.
      lr: the peak learning rate.
    """
    if not is_cpu_target():
        return _minimise_jitted(gradient_fn, arrays, steps, lr)
    step_fn = functools.partial(_run_step, gradient_fn, steps, lr)
    # BLAS threads gain nothing on matrices this small, and spin on the cores that XLA needs.
    with threadpoolctl.threadpool_limits(1, "blas"):
        carry = step_fn(0, (arrays, [_init_state(array.shape) for array in arrays]))
        if isinstance(carry[0][0], jax.core.Tracer):
            return jax.lax.fori_loop(1, steps, step_fn, carry)[0]
        for step in range(1, steps):
            carry = step_fn(step, carry)
        return jax.block_until_ready(carry[0])


@functools.partial(jax.jit, static_argnames="steps")
def _minimise_jitted(gradient_fn: GradientFn, arrays: Arrays, steps: int, lr: float) -> Arrays:
    """Runs all the steps of `minimise` as one compiled program."""
    step_fn = functools.partial(_run_step, gradient_fn, steps, lr)
    with jax.default_matmul_precision("float32"):
        return jax.lax.fori_loop(
            0, steps, step_fn, (arrays, [_init_state(a.shape) for a in arrays])
        )[0]


def _run_step(
    gradient_fn: GradientFn, steps: int, lr: float, step: int | jax.Array, carry: PyTree
) -> PyTree:
    """Returns `carry`, a pair of arrays and their states, after optimiser step `step`."""
    gradients, states = gradient_fn(carry[0], step), carry[1]
    is_refresh_step = (step % _REFRESH_INTERVAL == 0) | (step == 1) | (step == 2) | (step == 4)
    cond_fn = jax.lax.cond if isinstance(step, jax.Array) else lambda c, f, g: f() if c else g()
    states = cond_fn(
        is_refresh_step,
        lambda: list(map(_update_eigenbases, gradients, states, strict=True)),
        lambda: states,
    )
    per_array_args = zip(carry[0], gradients, states, strict=True)
    return tuple(
        map(
            list,
            zip(*(_update_array(*args, step, steps, lr) for args in per_array_args), strict=True),
        )
    )


def _init_state(shape: tuple[int, ...]) -> _SoapState:
    """Returns zero moments and identity bases for an array of `shape`."""
    is_rotated = [len(shape) == 2 and n <= _MAX_ROTATED_DIMENSION for n in shape]
    bases = tuple(
        np.eye(n, dtype="f4") if r else None for n, r in zip(shape, is_rotated, strict=True)
    )
    zeros = np.zeros(shape, np.float32)
    return jax.device_put(_SoapState(zeros, zeros, jax.tree.map(np.zeros_like, bases), bases))  # type: ignore[arg-type]


@jax.jit
def _update_array(
    array: jax.Array, gradient: jax.Array, state: _SoapState, step: int, steps: int, lr: float
) -> tuple[jax.Array, _SoapState]:
    """Applies one Adam update in the eigenbases, and returns the new array and state."""
    step_count = step + 1.0
    scheduled_lr = lr * jnp.minimum((step + 1) / _WARMUP_STEPS, 1) * (1 - step / steps)
    rotated_gradient = _rotate(gradient, state.bases)
    mu = _B1 * state.mu + (1 - _B1) * rotated_gradient
    nu = _B2 * state.nu + (1 - _B2) * rotated_gradient**2
    direction = mu / (1 - _B1**step_count) / (jnp.sqrt(nu / (1 - _B2**step_count)) + 1e-12)
    array = array - scheduled_lr * _rotate(direction, state.bases, inverse=True)
    return array, state._replace(mu=mu, nu=nu)


@jax.jit
def _update_eigenbases(gradient: jax.Array, state: _SoapState) -> _SoapState:
    """Updates the covariances with `gradient`, and transforms the moments to the new eigenbases."""
    covariances, bases, nu = [], [], state.nu
    for axis, (covariance, old_basis) in enumerate(
        zip(state.covariances, state.bases, strict=True)
    ):
        new_basis = None
        if covariance is not None and old_basis is not None:
            gram_matrix = gradient.T @ gradient if axis else gradient @ gradient.T
            covariance = _COVARIANCE_DECAY * covariance + gram_matrix
            # The ridge keeps LAPACK from failing on a covariance that is almost all zeros.
            ridge = 1e-7 * jnp.eye(len(old_basis), dtype=old_basis.dtype)
            new_basis = jnp.linalg.eigh(covariance / (jnp.trace(covariance) + 1e-30) + ridge)[1]
            overlap = (old_basis.T @ new_basis) ** 2
            nu = nu @ overlap if axis else overlap.T @ nu
        covariances.append(covariance)
        bases.append(new_basis)
    mu = _rotate(_rotate(state.mu, state.bases, inverse=True), tuple(bases))
    return _SoapState(mu, nu, tuple(covariances), tuple(bases))


def _rotate(x: jax.Array, bases: _AxisMatrices, inverse: bool = False) -> jax.Array:
    """Rotates `x` into the eigenbases `bases`, or out of them if `inverse`."""
    for axis, basis in enumerate(bases):
        if basis is not None:
            basis = basis.T if inverse else basis
            x = x @ basis if axis else basis.T @ x
    return x
