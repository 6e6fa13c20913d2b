"""Confidence intervals and tests over seeds and task orders. See docs/reports.md.

The functions take the `runs` or `accuracy` table of a sweep, and return tables. `metric` names
the column of `runs` to analyse.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special

from continual_jax import metrics
from continual_jax.errors import require, require_known
from continual_jax.sampling_error import MAX_FOLD_COUNT, compute_standard_error
from htcl_jax.orders import drop_repeats, parse_order
from htcl_jax.study.scores import METRICS, UserMetric, get_metric, require_column

ONE_SEED = "not tested: one seed"
_HALF_SAMPLE_COUNT = 1000
_ROUNDING_TOLERANCE = 1e-9


class Interval(NamedTuple):
    """An estimate and its confidence bounds, which are NaN if the data is insufficient."""

    value: float
    low: float = math.nan
    high: float = math.nan


def mean_interval(
    values: np.ndarray,
    possible_orders: int,
    confidence: float = 0.95,
    first_tasks: np.ndarray | None = None,
    evaluation_error: tuple[float, float] = (0.0, math.inf),
) -> Interval:
    """Estimates the mean of `values` over all seeds and all possible orders.

    Orders are not assumed to be independent. Seeds are, and orders are sampled at random, so each
    is a source of error with a separate t quantile (Banerjee's combination).

    Args:
      values: `[seeds, orders]`, one value per run.
      possible_orders: the number of orders that exist, including those that were not run.
      confidence: the interval's coverage probability.
      first_tasks: `[orders]`, the first task of each order.
      evaluation_error: the mean's standard error from the sampling of evaluation examples, which
        all runs share, and its degrees of freedom.

    Returns:
      The mean and its bounds, which are NaN with fewer than two seeds.
    """
    (seed_count, order_count), mean = values.shape, float(values.mean())
    if seed_count < 2:
        return Interval(mean)
    tail_probability, seed_means = (1 - confidence) / 2, values.mean(axis=1, keepdims=True)
    t = _compute_t_quantile(seed_count - 1, tail_probability)
    squared_half_width = t**2 * seed_means.var(ddof=1) / seed_count

    def compute_squared_quantile(squares: np.ndarray) -> float:
        return _compute_t_quantile(_estimate_degrees_of_freedom(squares), tail_probability) ** 2

    if order_count > 1:
        # A few seeds can agree by chance, so their variance per order bounds the error below.
        centred_values, pair_count = values - seed_means, order_count * (order_count - 1)
        noise_variances = centred_values.var(axis=0, ddof=1) / seed_count / pair_count
        noise_term = compute_squared_quantile(noise_variances) * noise_variances.sum()
        squared_half_width = max(squared_half_width, noise_term)
        if (
            seed_count == 2
            and first_tasks is not None
            and (block_count := len(set(first_tasks))) > 1
        ):
            seed_differences = (centred_values[0] - centred_values[1]) / 2 / order_count
            block_squares = np.bincount(first_tasks, seed_differences) ** 2
            variance = block_squares.sum() * block_count / (block_count - 1)
            block_term = compute_squared_quantile(block_squares) * variance
            squared_half_width = max(squared_half_width, block_term)
        # No finite population correction: the few orders that were not run may be the outliers.
        if order_count < possible_orders:
            order_squares = centred_values.mean(axis=0) ** 2 / pair_count
            excess_variance = max(order_squares.sum() - noise_variances.sum(), 0)
            squared_half_width += compute_squared_quantile(order_squares) * excess_variance
    standard_error, degrees_of_freedom = evaluation_error
    t = _compute_t_quantile(degrees_of_freedom, tail_probability)
    half_width = math.sqrt(squared_half_width + (t * standard_error) ** 2)
    return Interval(mean, mean - half_width, mean + half_width)


def spread_ratio(
    values: np.ndarray,
    baseline: np.ndarray,
    possible_orders: int,
    confidence: float = 0.95,
    first_tasks: np.ndarray | None = None,
) -> Interval:
    """Estimates the ratio of two methods' standard deviations over orders (Eq. 13).

    Each standard deviation, or spread, is averaged over seeds. The interval is Fieller's: the
    ratios ρ at which one spread is not significantly different from ρ times the other. The error
    from seeds is that of `mean_interval`. The error from sampled orders is the deviation of random
    half-samples from the full sample (Hartigan, 1969), so no claim depends on a few orders.

    Args:
      values: `[seeds, orders]`, the runs of the numerator's method.
      baseline: `[seeds, orders]`, the runs of the denominator's method.
      possible_orders: the number of orders that exist, including those that were not run.
      confidence: the interval's coverage probability.
      first_tasks: `[orders]`, the first task of each order.

    Returns:
      The ratio and its bounds. The bounds are NaN with too few seeds or sampled orders, and all
      three are NaN if the spread of `baseline` is zero.
    """
    seed_count, order_count = values.shape
    method_spread, baseline_spread = (
        float(_compute_spreads(grid).mean()) for grid in (values, baseline)
    )
    if not baseline_spread:
        return Interval(math.nan)
    is_sampled = order_count < possible_orders
    if seed_count < 2 or (
        is_sampled and math.comb(order_count, order_count // 2) < 1 / (1 - confidence)
    ):
        return Interval(method_spread / baseline_spread)
    method_jackknife = _compute_jackknife_spreads(values)
    baseline_jackknife = _compute_jackknife_spreads(baseline)
    method_halves = _compute_half_sample_spreads(values)
    baseline_halves = _compute_half_sample_spreads(baseline)
    # Halves of a small sample underestimate the error, so widen their quantile as Student's t does.
    quantile_index = int(
        _HALF_SAMPLE_COUNT
        * special.ndtr(-_compute_t_quantile(order_count / 2 - 1, (1 - confidence) / 2))
    )

    def compute_exclusion_margin(fraction: float) -> float:
        """Returns a positive value if ρ = `fraction` / (1 − `fraction`) is outside the interval."""
        jackknife_differences = (1 - fraction) * method_jackknife - fraction * baseline_jackknife
        difference, _, high = mean_interval(
            jackknife_differences, order_count, confidence, first_tasks
        )
        half_sample_differences = np.sort(
            np.sign(difference) * ((1 - fraction) * method_halves - fraction * baseline_halves)
        )
        sampling_error = (
            max(abs(difference) - half_sample_differences[quantile_index], 0) if is_sampled else 0
        )
        return abs(difference) - math.hypot(high - difference, sampling_error)

    def find_bound(endpoint: float) -> float:
        """Returns the lower bound of ρ for `endpoint` 0, and the upper bound for `endpoint` 1."""
        fraction = method_spread / (method_spread + baseline_spread)
        if compute_exclusion_margin(endpoint) <= 0:
            return math.inf if endpoint else 0.0
        if (fraction - 0.5) * (endpoint - 0.5) < 0 and compute_exclusion_margin(0.5) <= 0:
            fraction = 0.5  # If there are several roots, the interval must still contain ρ = 1.
        if compute_exclusion_margin(fraction) < 0:
            fraction = optimize.brentq(compute_exclusion_margin, fraction, endpoint, xtol=1e-7)
        return fraction / (1 - fraction) if fraction < 1 else math.inf

    return Interval(method_spread / baseline_spread, find_bound(0), find_bound(1))


class Variances(NamedTuple):
    """The variance components of a metric: order main effect, seed main effect and interaction."""

    order: float
    seed: float
    interaction: float


def variance_split(runs: pd.DataFrame, metric: str = "accuracy") -> pd.DataFrame:
    """Returns each method's `Variances` of `metric`, over the orders in `runs`.

    They are NaN with fewer than two seeds or with a missing run.
    """
    rows = []
    for method, grid in _make_grids(runs, metric).items():
        is_estimable = len(grid) > 1 and not np.isnan(grid).any()
        rows.append((method, *(_decompose_variance(grid) if is_estimable else [math.nan] * 3)))
    return pd.DataFrame(rows, columns=["method", *Variances._fields])


def compare(
    runs: pd.DataFrame,
    baseline: str | None = None,
    confidence: float = 0.95,
    metric: str = "accuracy",
    possible_orders: int | None = None,
    folds: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Compares each method with a baseline, paired by seed and order.

    Args:
      runs: the sweep's `runs` table.
      baseline: the method to compare with. By default the first.
      confidence: the coverage probability of each interval.
      metric: the column of `runs` to compare.
      possible_orders: the number of orders that the study allows. By default all permutations.
      folds: the sweep's `folds` table, which pairs the evaluation examples too. Without it the two
        methods' evaluation errors are treated as independent, which widens the interval.

    Returns:
      A row for each other method, with its `difference` from the baseline and its `spread_ratio`,
      each with `_low` and `_high` bounds, and a `verdict`.
    """
    require(len(runs), "no run has finished, so there is nothing to compare")
    _require_confidence(confidence)
    grids = _make_grids(runs, metric)
    baseline = next(iter(grids)) if baseline is None else baseline
    require_known("baseline", baseline, grids)
    total_order_count = possible_orders or math.factorial(runs["order"].iloc[0].count("-") + 1)
    baseline_grid, first_tasks, rows = grids.pop(baseline), _get_first_tasks(runs), []
    for method, grid in grids.items():
        if np.isnan(grid - baseline_grid).any():
            rows.append((method, baseline, *[math.nan] * 6, "no claim: some runs diverged"))
            continue
        error = estimate_evaluation_error(runs, folds, (method, baseline), metric)
        difference = mean_interval(
            grid - baseline_grid, total_order_count, confidence, first_tasks, error
        )
        ratio = spread_ratio(grid, baseline_grid, total_order_count, confidence, first_tasks)
        verdict = _format_verdict(difference, ratio, grid.shape, metric)
        rows.append((method, baseline, *difference, *ratio, verdict))
    interval_columns = [
        f"{name}{suffix}"
        for name in ("difference", "spread_ratio")
        for suffix in ("", "_low", "_high")
    ]
    return pd.DataFrame(rows, columns=["method", "baseline", *interval_columns, "verdict"])


def estimate_evaluation_error(
    runs: pd.DataFrame, folds: pd.DataFrame | None, methods: Sequence[str], metric: str
) -> tuple[float, float]:
    """Returns `mean_interval`'s `evaluation_error` for one method, or for the difference of two.

    It is zero where `runs` has no column `METRIC_se`, as for `sweep_orders`.
    """
    if folds is not None and metric in folds and set(methods) <= set(folds["method"]):
        sums = folds.pivot(index="fold", columns="method", values=metric)[list(methods)].to_numpy()
        return compute_standard_error(sums @ [1, -1][: len(methods)]), len(sums) - 1
    if f"{metric}_se" not in runs:
        return 0.0, math.inf
    errors = runs.groupby("method")[f"{metric}_se"].mean()[list(methods)]
    return float(np.linalg.norm(errors)), MAX_FOLD_COUNT - 1


def extremes(
    runs: pd.DataFrame, confidence: float = 0.95, metric: str = "accuracy"
) -> pd.DataFrame:
    """Returns each method's best and worst order, with that order's mean `metric` over seeds.

    The order with the highest or lowest mean is named only if it differs from the median order by
    more than seed noise explains at `confidence`, corrected for the number of orders. Otherwise
    the entries are `none` and NaN. With one seed or a missing run they are `not tested` and NaN.
    """
    _require_confidence(confidence)
    order_names, rows = runs["order"].unique(), []
    for method, grid in _make_grids(runs, metric).items():
        row: list[str | float] = [method]
        for sign in (get_metric(metric).sign, -get_metric(metric).sign):
            order_index = _find_significant_maximum(
                sign * grid, _get_first_tasks(runs), (1 - confidence) / 2
            )
            placeholder = "not tested" if len(grid) < 2 or np.isnan(grid).any() else "none"
            row += (
                [placeholder, math.nan]
                if order_index is None
                else [order_names[order_index], grid[:, order_index].mean()]
            )
        rows.append(row)
    return pd.DataFrame(rows, columns=["method", "best_order", "best", "worst_order", "worst"])


def by_position(accuracy: pd.DataFrame) -> pd.DataFrame:
    """Returns each task's mean final accuracy, by method and 1-based position in the order."""
    last_steps = accuracy.groupby("order", sort=False)["step"].transform("max")
    final_rows = with_positions(accuracy[accuracy["step"] == last_steps])
    groups = final_rows.groupby(["method", "task", "position"], sort=False)
    return groups["accuracy"].mean().reset_index()


def with_positions(accuracy: pd.DataFrame) -> pd.DataFrame:
    """Returns `accuracy` with a column `position`: where the task first arrived, from 1.

    Rows whose task is not in their order are dropped.
    """
    codes, order_names = pd.factorize(accuracy["order"])
    orders = list(map(parse_order, order_names))
    positions = np.zeros(
        (len(order_names), 1 + max(accuracy["task"].max(), *map(max, orders))), int
    )
    for row, order in zip(positions, orders, strict=True):
        tasks, first_indices = np.unique(order, return_index=True)
        row[tasks] = 1 + first_indices
    table = accuracy.assign(position=positions[codes, accuracy["task"]])
    return table[table["position"] > 0]


def forgetting_by_step(accuracy: pd.DataFrame) -> pd.DataFrame:
    """Returns each method's mean forgetting (Eq. 12) after each number of `tasks`."""
    rows = []
    for (method, _, name), run in accuracy.groupby(["method", "seed", "order"], sort=False):
        matrix = run.pivot(index="step", columns="task", values="accuracy")
        order, steps = parse_order(str(name)), matrix.index.tolist()
        for step_count in range(2, len(steps) + 1):
            forgetting = metrics.forgetting(
                matrix.to_numpy()[:step_count], *drop_repeats(order, steps[:step_count])
            )
            rows.append((method, steps[step_count - 1], forgetting))
    table = pd.DataFrame(rows, columns=["method", "tasks", "forgetting"])
    return table.groupby(["method", "tasks"], sort=False).mean().reset_index()


def _make_grids(runs: pd.DataFrame, metric: str) -> dict[str, np.ndarray]:
    """Returns each method's `metric` as `[seeds, orders]`, with NaN where a run is missing."""
    require_column(metric, runs)
    axis_labels = {"index": runs["seed"].unique(), "columns": runs["order"].unique()}
    return {
        str(method): method_runs.pivot(index="seed", columns="order", values=metric)
        .reindex(**axis_labels)
        .to_numpy()
        for method, method_runs in runs.groupby("method", sort=False)
    }


def _get_first_tasks(runs: pd.DataFrame) -> np.ndarray:
    """Returns the first task of each order `[orders]`, in the column order of `_make_grids`."""
    return np.array([int(order.split("-")[0]) for order in runs["order"].unique()])


def _require_confidence(confidence: float) -> None:
    require(0 < confidence < 1, f"confidence must be between 0 and 1, not {confidence}")


def _compute_t_quantile(degrees_of_freedom: float, tail_probability: float) -> float:
    """Returns the value that Student's t exceeds with `tail_probability`."""
    return float(-special.stdtrit(max(degrees_of_freedom, 1), tail_probability))


def _estimate_degrees_of_freedom(squares: np.ndarray) -> float:
    """Returns Satterthwaite's degrees of freedom of the sum of `squares`, its effective length."""
    return float(squares.sum() ** 2 / (squares @ squares or 1))


def _find_significant_maximum(
    values: np.ndarray, first_tasks: np.ndarray, tail_probability: float
) -> int | None:
    """Returns the index of the order with the highest mean of `values` `[seeds, orders]`.

    Returns None unless that mean is significantly above the median order's.
    """
    # A grouped method maps many orders to the same run.
    distinct_values, order_indices = np.unique(values, axis=1, return_index=True)
    seed_count, order_count = distinct_values.shape
    if min(seed_count, order_count) < 2 or np.isnan(values).any():
        return None
    centred_values = distinct_values - distinct_values.mean(axis=1, keepdims=True)
    tail_probability = tail_probability / order_count
    noise_variances, order_effects = centred_values.var(axis=0, ddof=1), centred_values.mean(axis=0)
    # Noise that orders share through their first task is estimated from only a few trainings.
    _, block_indices, block_sizes = np.unique(
        first_tasks[order_indices], return_inverse=True, return_counts=True
    )
    block_means = np.array(
        [np.bincount(block_indices, seed_values) / block_sizes for seed_values in centred_values]
    )
    variance_terms = np.r_[
        block_sizes * block_means.var(axis=0),
        (centred_values - block_means[:, block_indices]).var(axis=0),
    ]
    degrees_of_freedom = (
        (seed_count - 1)
        * (1 - 1 / order_count)
        * min(
            _estimate_degrees_of_freedom(noise_variances),
            _estimate_degrees_of_freedom(variance_terms),
        )
    )
    standard_errors = np.sqrt(
        np.maximum(noise_variances, noise_variances.sum() / (order_count - 1)) / seed_count
    )
    thresholds = np.maximum(
        _compute_t_quantile(degrees_of_freedom, tail_probability) * standard_errors,
        _compute_noise_quantile(centred_values, tail_probability),
    )
    is_significant = order_effects - np.median(order_effects) > thresholds + _ROUNDING_TOLERANCE
    best_index = order_effects.argmax()
    return int(order_indices[best_index]) if is_significant[best_index] else None


def _compute_noise_quantile(values: np.ndarray, tail_probability: float) -> float:
    """Returns the value that noise in an order's mean exceeds with `tail_probability`.

    No noise distribution is assumed. The order's effect cancels in the difference of two seeds'
    `values` `[seeds, orders]`, so these differences are samples of the noise. A convolution gives
    the distribution of their mean.
    """
    differences = values - np.roll(values, 1, axis=0)
    counts, edges = np.histogram([differences, -differences], bins=201)
    probabilities = functools.reduce(np.convolve, [counts / counts.sum()] * len(values))
    support = np.linspace(edges[0], edges[-1], len(probabilities))
    return -support[np.argmax(probabilities.cumsum() > tail_probability)]


def _decompose_variance(values: np.ndarray) -> Variances:
    """Returns the variance components of `values` `[seeds, orders]`."""
    within_seed = values - values.mean(axis=1, keepdims=True)
    interaction = within_seed.var(axis=0, ddof=1).mean()
    order_variance = max(within_seed.mean(axis=0).var() - interaction / len(values), 0.0)
    return Variances(order_variance, values.mean(axis=1).var(ddof=1), interaction)


def _compute_spreads(values: np.ndarray) -> np.ndarray:
    """Returns each seed's standard deviation over orders, `[seeds, 1]`.

    Subtracting the first column makes equal values give exactly zero.
    """
    return (values - values[:, :1]).std(axis=1, keepdims=True)


def _compute_jackknife_spreads(values: np.ndarray) -> np.ndarray:
    """Returns jackknife pseudo-values `[seeds, orders]`, whose mean is each seed's spread."""
    squares = np.square(values - values.mean(axis=1, keepdims=True))
    remaining_count = values.shape[1] - 1
    leave_one_out_sums = (
        squares.sum(axis=1, keepdims=True) - squares * (remaining_count + 1) / remaining_count
    )
    leave_one_out_spreads = np.sqrt(np.maximum(leave_one_out_sums, 0) / remaining_count)
    return _compute_spreads(values) + remaining_count * (
        leave_one_out_spreads.mean(axis=1, keepdims=True) - leave_one_out_spreads
    )


def _compute_half_sample_spreads(values: np.ndarray) -> np.ndarray:
    """Returns the seeds' mean spread on each random half of the orders, `[_HALF_SAMPLE_COUNT]`."""
    shifted_values, weights = values - values[:, :1], _make_half_sample_weights(values.shape[1])
    return np.sqrt(
        np.maximum(shifted_values**2 @ weights - (shifted_values @ weights) ** 2, 0)
    ).mean(axis=0)


@functools.lru_cache(maxsize=1)
def _make_half_sample_weights(order_count: int) -> np.ndarray:
    """Returns `[order_count, _HALF_SAMPLE_COUNT]`: each column averages a fixed random half."""
    is_selected = (
        np.random.RandomState(0).random((order_count, _HALF_SAMPLE_COUNT)).argsort(axis=0)
        < order_count // 2
    )
    return is_selected / (order_count // 2)


def get_verdict_words(metric: str) -> tuple[str, ...]:
    """Returns the verdict's phrases for a method with a higher `metric`, and with a lower one."""
    is_built_in = metric in METRICS and not isinstance(metric, UserMetric)
    words = ("more accurate", "less accurate") if is_built_in else ("better", "worse")
    return words[:: get_metric(metric).sign]


def _format_verdict(
    difference: Interval, ratio: Interval, shape: tuple[int, ...], metric: str
) -> str:
    """Returns the claims that the intervals support. `shape` is `(seeds, orders)`."""
    if shape[0] < 2:
        return ONE_SEED
    higher, lower = get_verdict_words(metric)
    claims = {
        higher: difference.low > 0,
        lower: difference.high < 0,
        "depends less on order": ratio.high < 1,
        "depends more on order": ratio.low > 1,
    }
    verdict = (
        ", ".join(claim for claim, is_supported in claims.items() if is_supported)
        or "no clear difference"
    )
    return verdict + ", on this one order" * (shape[1] == 1)
