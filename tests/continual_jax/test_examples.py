import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax.examples import Examples, compute_if, select_rows_lazily
from continual_jax.learners.losses import Scored, example_losses

X = np.arange(12.0).reshape(3, 2, 2)
EXAMPLES = Examples(X, np.array([0, 1, 5]), np.zeros(3, int), np.ones(3, bool))


@pytest.mark.parametrize("rows", [1, slice(2), np.array([[2, 0]]), np.array([True, False, True])])
def test_take_matches_numpy_indexing(rows):
    subset = EXAMPLES.take(rows)
    assert (subset.x.tolist(), subset.y.tolist()) == (X[rows].tolist(), EXAMPLES.y[rows].tolist())


@given(*[st.lists(st.integers(0, 3), min_size=4, max_size=4).map(np.array)] * 2)
def test_a_selection_returns_the_indexed_rows_and_zeros_out_of_range(index, rows):
    expected = np.concatenate([X, np.zeros((1, 2, 2))])[index]
    with select_rows_lazily(EXAMPLES, index) as selection:
        assert selection.x.tolist() == expected.tolist()
        assert selection.take(rows).x.tolist() == expected[rows].tolist()
        assert selection.take(rows).real.tolist() == (index[rows] < 3).tolist()
        assert (
            selection._replace(x=-selection.x).take(rows).x.tolist() == (-expected[rows]).tolist()
        )


def test_conditional_work_is_skipped_if_no_lane_needs_it_and_selected_per_lane():
    calls = []

    @jax.jit
    @jax.vmap
    def double_if_needed(is_needed, x):
        return compute_if(is_needed, lambda: jax.debug.callback(calls.append, x) or 2 * x, x)

    assert double_if_needed(np.array([False, False]), np.array([1, 2])).tolist() == [1, 2]
    assert not calls
    assert double_if_needed(np.array([False, True]), np.array([1, 2])).tolist() == [1, 4]
    assert calls


def test_a_label_that_has_no_logit_gives_no_finite_loss():
    losses = example_losses(Scored(jnp.zeros((3, 2)), EXAMPLES))
    np.testing.assert_allclose(losses, [np.log(2), np.log(2), np.nan], rtol=1e-6)
