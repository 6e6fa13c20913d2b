import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from htcl_jax import statistics
from tests.htcl_jax import simulated_sweeps

ORDERS = list(itertools.permutations(range(5)))
# Row o says which prefixes order o has. Orders that share a prefix share its effect.
PREFIXES = pd.get_dummies(pd.Series([[o[:n] for n in range(6)] for o in ORDERS]).explode())
PREFIXES = PREFIXES.groupby(level=0).sum().to_numpy(float)


@functools.cache
def sample_fixed_effects(effect_seed):
    return np.random.default_rng(effect_seed).normal(size=(2, PREFIXES.shape[1])) @ PREFIXES.T


def simulate_methods(rng, seed_count, effect_seed):
    """Returns two methods' scores `[seeds, 120]`, with fixed and per-seed prefix effects."""
    fixed_effects = sample_fixed_effects(effect_seed)
    common, *method_noise = rng.normal(size=(3, seed_count, PREFIXES.shape[1])) @ PREFIXES.T
    return 90 + 0.5 * fixed_effects[0] + 0.3 * (common + method_noise[0]), 85 + fixed_effects[
        1
    ] + 0.5 * (common + method_noise[1])


def estimate_coverage(seed_count, order_count, trial_count=200, effect_seed=1):
    """Returns the coverage of the mean, ratio and naive (independent runs) intervals."""
    rng = np.random.default_rng(0)
    a, b = simulate_methods(rng, 10_000, effect_seed)
    difference, ratio = (a - b).mean(), a.std(axis=1).mean() / b.std(axis=1).mean()
    is_covered = []
    for _ in range(trial_count):
        a, b = np.array(simulate_methods(rng, seed_count, effect_seed))[
            ..., rng.choice(120, order_count, replace=False)
        ]
        _, *mean = statistics.mean_interval(a - b, 120)
        _, *spread = statistics.spread_ratio(a, b, 120)
        naive = stats.t.interval(0.95, a.size - 1, (a - b).mean(), stats.sem((a - b).ravel()))
        pairs = ((difference, mean), (ratio, spread), (difference, naive))
        is_covered.append([low <= truth <= high for truth, (low, high) in pairs])
    return np.mean(is_covered, axis=0)


@pytest.mark.parametrize(("seed_count", "order_count"), [(2, 120), (3, 120), (20, 15)])
def test_intervals_cover_at_their_stated_rate_although_orders_share_prefixes(
    seed_count, order_count
):
    difference, ratio, naive = estimate_coverage(seed_count, order_count)
    assert min(difference, ratio) >= 0.92  # Two standard errors below 95%.
    assert naive < 0.85


@pytest.mark.parametrize(
    ("shape", "source", "design"),
    [
        ("rare collapse", "order", (3, 5, 30)),
        ("rare collapse", "order", (3, 5, 100)),
        ("rare collapse", "run", (2, 5, 120)),
        ("skewed", "first pair", (3, 5, 12)),
        ("heavy-tailed", "order", (5, 5, 20)),
        ("two-peaked", "order", (3, 5, 6)),
        ("two-peaked", "run", (3, 5, 30)),
        ("two-peaked", "first task with a seed", (2, 5, 120)),
    ],
)
def test_the_false_positive_rate_is_low_for_equal_methods_and_orders(shape, source, design):
    *methods, order = simulated_sweeps.estimate_claim_rates((shape, source, False), design, 150)
    assert max(methods) <= 0.07
    assert order <= 0.07 or source in ("order", "first pair")  # There, orders do differ.


@pytest.mark.parametrize(("shape", "min_power"), [("normal", 0.9), ("skewed", 0.4)])
def test_a_spread_ratio_of_a_third_is_detected_with_three_seeds_and_thirty_orders(shape, min_power):
    assert (
        simulated_sweeps.estimate_claim_rates((shape, "order", False), (3, 5, 30), 60, 1 / 3)[1]
        >= min_power
    )


def test_a_spread_caused_by_one_sampled_order_is_not_significant():
    steady, collapsing = np.random.default_rng(0).normal(90, 0.1, (2, 5, 30))
    collapsing[:, 7] -= 40
    value, low, high = statistics.spread_ratio(steady, collapsing, 120)
    assert low < value < 0.02 and high > 1
    assert statistics.spread_ratio(steady, collapsing, 30).high < 0.02


def test_five_sampled_orders_give_the_ratio_no_interval():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 5))
    assert np.isnan(statistics.spread_ratio(a, 100 * b, 120)[1:]).all()


def make_runs_table(**grids):
    names = ["0-1-2", "0-2-1", "1-0-2", "1-2-0", "2-0-1", "2-1-0"]
    rows = [
        (method, seed, names[order], value)
        for method, grid in grids.items()
        for (seed, order), value in np.ndenumerate(np.array(grid, float))
    ]
    return pd.DataFrame(rows, columns=["method", "seed", "order", "accuracy"]).dropna()


def test_the_variance_split_recovers_effects_of_known_size():
    rng, order = np.random.default_rng(0), np.array([2, 2, 2, -2, -2, -2])
    interaction = rng.normal(size=(3000, 6))
    interaction -= interaction.mean(axis=1, keepdims=True)
    runs = make_runs_table(a=80 + order + 3 * rng.normal(size=(3000, 1)) + interaction)
    split = statistics.variance_split(runs).iloc[0, 1:].tolist()
    assert split == pytest.approx([4, 9, 5 / 6], rel=0.08)


def test_with_all_orders_the_interval_is_students_t_over_seeds():
    base = np.arange(18).reshape(3, 6) % 5
    runs = make_runs_table(base=base, better=base / 2 + np.array([[10], [11], [12]]))
    (row,) = statistics.compare(runs).itertuples()
    expected = stats.ttest_1samp(
        [10 - 10 / 12, 11 - 11 / 12, 12 - 12 / 12], 0
    ).confidence_interval()
    assert (row.difference_low, row.difference_high) == pytest.approx(expected)
    assert row.spread_ratio == pytest.approx(0.5)
    assert row.verdict == "more accurate, depends less on order"


def test_one_seed_or_a_diverged_run_is_not_tested():
    runs = make_runs_table(base=[[1, 2, 3]], better=[[51, 52, 53]], broken=[[60, np.nan, 60]])
    better, broken = statistics.compare(runs).itertuples()
    assert (better.difference, better.verdict) == (50, "not tested: one seed")
    assert np.isnan([better.difference_low, broken.difference]).all()
    assert "diverged" in broken.verdict
    assert statistics.variance_split(runs)["order"].isna().all()


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    arrays(
        float,
        st.tuples(st.just(2), st.integers(1, 4), st.integers(1, 9)),
        elements=st.sampled_from([0, 50, 50.1, 100 / 3, 100]),
    ),
    st.booleans(),
)
def test_swapping_two_methods_inverts_the_ratio_even_with_ties(pair, is_sampled):
    possible_order_count = 120 if is_sampled else pair.shape[-1]
    value, low, high = statistics.spread_ratio(*pair, possible_order_count)
    assert not (low > value + 1e-6 or high < value - 1e-6)
    swapped = statistics.spread_ratio(*pair[::-1], possible_order_count)
    assert not value > 0 or (low > 1.001, high < 1 / 1.001) == (
        swapped.high < 1 / 1.001,
        swapped.low > 1.001,
    )


def compute_extremes(accuracies):
    names = ["-".join(map(str, order)) for order in ORDERS]
    rows = [("a", seed, names[o], value) for (seed, o), value in np.ndenumerate(accuracies)]
    runs = pd.DataFrame(rows, columns=["method", "seed", "order", "accuracy"])
    return statistics.extremes(runs).iloc[0]


@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize("collapsed_count", [1, 4, 24])
def test_collapsed_orders_give_a_worst_order_and_no_best(seed_count, collapsed_count):
    accuracies = np.random.default_rng(0).normal(90, 1, (seed_count, 120))
    accuracies[:, :collapsed_count] -= 20
    accuracies[:, 0] -= 5
    row = compute_extremes(accuracies)
    assert (row["best_order"], row["worst_order"]) == ("none", "0-1-2-3-4")
    assert row["worst"] == pytest.approx(accuracies[:, 0].mean()) and np.isnan(row["best"])
    assert compute_extremes(-accuracies)["best_order"] == "0-1-2-3-4"


def test_no_extreme_order_is_reported_for_noise_one_seed_an_outlier_or_divergence():
    noise = np.random.default_rng(0).normal(90, 1, (3, 120))
    bad_run, diverged = noise.copy(), noise + 30 * (np.arange(120) == 5)
    bad_run[0, 9], diverged[1, 9] = 10, np.nan
    for accuracies in (noise, bad_run, diverged, diverged[:1], np.full((3, 120), 90.1)):
        expected = "not tested" if len(accuracies) < 2 or np.isnan(accuracies).any() else "none"
        assert (
            compute_extremes(accuracies)[["best_order", "worst_order"]].tolist() == [expected] * 2
        )


def test_positions_count_from_one_and_use_the_final_step():
    rows = [("1-2-0", 3, 0, 70), ("1-2-0", 3, 1, 10), ("2-1-0", 3, 0, 90), ("2-1-0", 2, 0, 0)]
    accuracy = pd.DataFrame(rows, columns=["order", "step", "task", "accuracy"]).assign(method="a")
    assert statistics.by_position(accuracy).values.tolist() == [["a", 0, 3, 80], ["a", 1, 1, 10]]


def test_an_order_is_not_reported_worst_if_another_has_a_lower_mean():
    accuracies = 50 + 0.01 * np.random.default_rng(0).normal(size=(5, 6))
    accuracies[:, 1] -= 20
    assert compute_extremes(accuracies)["worst"] == pytest.approx(30, abs=0.1)
    accuracies[:, 2] -= [105, 0, 0, 0, 0]
    assert compute_extremes(accuracies)["worst_order"] == "none"
