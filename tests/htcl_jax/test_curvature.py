import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from htcl_jax.consolidation import curvature
from htcl_jax.consolidation.curvature import Curvature, Objective
from htcl_jax.consolidation.taylor import MAX_RETRIES, TaylorStep, guarded_update, newton_step

pytestmark = pytest.mark.usefixtures("float64")
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
W = RNG.normal(size=12)


def compute_losses(w, rows):
    """Returns a 3-3-1 tanh network's squared errors, which are not convex in `w`."""
    x, y = rows
    return (jnp.tanh(x @ w[:9].reshape(3, 3)) @ w[9:] - y) ** 2


ROWS = (RNG.normal(size=(20, 3)), RNG.normal(size=20))
OBJECTIVE = Objective(compute_losses, ROWS, RNG.dirichlet(np.ones(20)))


def to_dense(estimate):
    return np.diag(estimate.diagonal) + estimate.factor @ estimate.factor.T


def compute_hessian():
    return np.asarray(jax.hessian(lambda w: OBJECTIVE.importance @ compute_losses(w, ROWS))(W))


@given(st.integers(0, 1000), st.sampled_from([0, 2, 6]), st.floats(1e-2, 1e3))
def test_eq_5_is_the_minimiser_of_eq_4_found_by_a_dense_solve(seed, rank, damping):
    rng = np.random.default_rng(seed)
    gap, gradient = rng.normal(size=(2, 6))
    estimate = Curvature(rng.exponential(size=6), rng.normal(size=(6, rank)))

    def compute_eq_4(step):
        proximal_term = damping / 2 * jnp.sum((step - gap) ** 2)
        return gradient @ step + step @ to_dense(estimate) @ step / 2 + proximal_term

    zero = np.zeros(6)
    minimiser = np.linalg.solve(jax.hessian(compute_eq_4)(zero), -jax.grad(compute_eq_4)(zero))
    np.testing.assert_allclose(newton_step(gap, gradient, estimate, damping), minimiser, atol=1e-9)


def test_hutchinsons_diagonal_converges_to_that_of_the_hessian():
    expected = np.maximum(np.diag(compute_hessian()), 0)
    coarse_error, fine_error = (
        np.linalg.norm(curvature.hutchinson(OBJECTIVE, W, KEY, probes=n).diagonal - expected)
        for n in (100, 40_000)
    )
    assert fine_error < coarse_error / 5
    assert fine_error < 0.02 * np.linalg.norm(expected)


def test_fisher_squares_each_examples_gradient():
    gradients = jax.jacobian(compute_losses)(W, ROWS)
    expected = np.diag(OBJECTIVE.importance @ gradients**2)
    np.testing.assert_allclose(to_dense(curvature.fisher(OBJECTIVE, W, KEY)), expected, atol=1e-12)


@pytest.mark.parametrize(
    "estimate", [curvature.exact, functools.partial(curvature.low_rank, rank=50)]
)
def test_full_rank_estimates_are_the_hessian_without_its_negative_part(estimate):
    values, vectors = np.linalg.eigh(compute_hessian())
    assert values[0] < 0
    expected = vectors * np.maximum(values, 0) @ vectors.T
    np.testing.assert_allclose(to_dense(estimate(OBJECTIVE, W, KEY)), expected, atol=1e-8)


@pytest.mark.parametrize("rank", [4, 9])
def test_a_few_lanczos_steps_recover_a_hessian_of_rank_three(rank):
    x = ROWS[0].T[:, :12]
    objective = Objective(lambda w, x: (x @ w) ** 2 / 2, x, np.ones(3))
    estimate = curvature.low_rank(objective, W, KEY, rank=rank)
    np.testing.assert_allclose(to_dense(estimate), x.T @ x, atol=1e-8)


def update_on_parabola(stiffness, damping, clip=1e9, eta=1.0):
    """Takes a step from w = 1 towards 0.5 on J = stiffness · w² / 2, with H taken as zero."""
    objective = Objective(lambda w, _: stiffness * w**2 / 2, None, np.ones(1))
    w, settings = jnp.ones(1), TaylorStep(eta, damping, clip, catch_up=0, samples=1)
    new, retry_count = guarded_update(
        objective, w, w / 2, curvature.flat(objective, w, KEY), settings
    )
    return float(new[0]), int(retry_count)


def test_the_step_is_scaled_by_eta_and_its_gradient_is_clipped():
    # 1 + 0.9 · (10 · (−0.5) − 1) / 10
    assert update_on_parabola(4, damping=10, clip=1, eta=0.9) == (pytest.approx(0.46), 0)


def test_a_step_that_ends_worse_than_both_models_is_retried_with_more_damping():
    # λ = 1 and 10 overshoot to −49.5 and −4.5; λ = 100 gives 0.5 − 50 / 100.
    assert update_on_parabola(50, damping=1) == (pytest.approx(0), 2)
    assert update_on_parabola(1e8, damping=1)[1] == MAX_RETRIES
