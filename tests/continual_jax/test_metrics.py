import doctest
import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax import metrics

# Rows are steps of the order 2, 0, 1; columns are task ids.
ACCURACY = [[50, 40, 90], [96, 55, 94], [80, 99, 70]]


def test_mean_accuracy_is_the_last_rows_mean():
    assert metrics.mean_accuracy(ACCURACY) == pytest.approx(83)


def test_forgetting_uses_each_earlier_tasks_peak_and_excludes_the_last_task():
    # Task 2 peaks at 94 and ends at 70; task 0 peaks at 96 and ends at 80.
    assert metrics.forgetting(ACCURACY, (2, 0, 1), (1, 2, 3)) == pytest.approx((24 + 16) / 2)


def test_forgetting_at_groups_counts_only_tasks_before_the_last_group():
    accuracy = [[90, 80, 50, 50], [70, 84, 99, 99]]
    assert metrics.forgetting(accuracy, (1, 0, 3, 2), (2, 4)) == pytest.approx((20 - 4) / 2)


def test_a_single_evaluation_has_no_forgetting():
    assert math.isnan(metrics.forgetting([[90, 80]], (0, 1), (2,)))


def test_order_std_divides_by_the_number_of_orders():
    assert metrics.order_std([2, 4, 4, 4, 5, 5, 7, 9]) == pytest.approx(2)


def test_transfer_matches_precomputed_values():
    accuracy = [[40, 50, 90], [80, 60, 70], [75, 95, 50]]
    # Backward: (50 - 90 + 75 - 80) / 2. Forward: (40 - 10 + 60 - 20) / 2.
    assert metrics.transfer(accuracy, [10, 20, 30], (2, 0, 1), (1, 2, 3)) == (-22.5, 35)
    # With the first two as one group: (50 - 70 + 75 - 80) / 2, and 60 - 20.
    assert metrics.transfer(accuracy[1:], [10, 20, 30], (2, 0, 1), (2, 3)) == (-12.5, 40)


def test_transfer_of_an_unfinished_run_counts_only_the_trained_tasks():
    assert metrics.transfer(ACCURACY[:2], [10, 20, 30], (2, 0, 1), (1, 2)) == (94 - 90, 50 - 10)


def test_every_argument_can_be_traced_and_batched():
    def compute_metrics(accuracy, untrained, order, steps):
        return (
            metrics.mean_accuracy(accuracy),
            metrics.order_std(accuracy[-1]),
            metrics.forgetting(accuracy, order, steps),
            *metrics.transfer(accuracy, untrained, order, steps),
        )

    rng = np.random.default_rng(0)
    accuracy, untrained = rng.uniform(0, 100, (2, 3, 4)), rng.uniform(0, 100, (2, 4))
    runs = (
        accuracy,
        untrained,
        np.array([[2, 0, 3, 1], [0, 1, 2, 3]]),
        np.array([[1, 3, 4], [1, 2, 4]]),
    )
    expected = [compute_metrics(*run) for run in zip(*runs, strict=True)]
    np.testing.assert_allclose(
        np.transpose(jax.jit(jax.vmap(compute_metrics))(*runs)), expected, atol=1e-4
    )
    assert jax.jit(metrics.forgetting)(ACCURACY, (2, 0, 1), (1, 2, 3)) == 20


def test_the_doctests_pass():
    assert tuple(doctest.testmod(metrics)) == (0, 5)


@given(st.permutations(range(5)), st.sets(st.integers(1, 4)), st.integers(0, 99))
def test_learning_accuracy_is_each_tasks_accuracy_at_the_end_of_its_group(order, group_ends, seed):
    steps = [*sorted(group_ends), 5]
    accuracy = np.random.default_rng(seed).uniform(0, 100, (len(steps), 5))
    expected = [
        accuracy[min(row for row, step in enumerate(steps) if step > position), task]
        for position, task in enumerate(order)
    ]
    assert metrics.learning_accuracy(accuracy, order, steps) == pytest.approx(np.mean(expected))
