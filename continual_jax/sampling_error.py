"""Standard errors of metrics due to the sampling of the evaluation set.

Each metric is linearised into a sum over examples, and the terms are summed within folds. Folds are
independent, so their sums give the metric's standard error. All methods use the same folds, so the
differences between two methods' sums give the standard error of the paired difference.
"""

import numpy as np
import pandas as pd

MAX_FOLD_COUNT = 32


def assign_folds(example_count: int, groups: np.ndarray | None) -> np.ndarray:
    """Returns a deterministic fold index for each example, `[example_count]`.

    Examples with the same id in `groups` `[example_count]` get the same fold.
    """
    groups = np.arange(example_count) if groups is None else pd.factorize(groups)[0]
    return np.random.RandomState(0).permutation(groups.max() + 1)[groups] % MAX_FOLD_COUNT


def linearise_classification(
    task: np.ndarray, label: np.ndarray, predicted: np.ndarray, is_correct: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns each example's term `[N]` of each metric, in percent. The terms sum to zero.

    Args:
      task: task ids, `[N]`.
      label: true labels, `[N]`.
      predicted: predicted labels, `[N]`.
      is_correct: whether each example counts as correct in the per-task `accuracy`, `[N]`.

    >>> y = np.array([0, 0, 1, 1])
    >>> linearise_classification(0 * y, y, 0 * y, y == 0)["accuracy"].tolist()
    [12.5, 12.5, -12.5, -12.5]
    """
    correct_percent = 100.0 * (label == predicted)
    classes, indices = np.unique([label, predicted], return_inverse=True)
    label_index, predicted_index = indices.reshape(2, -1)
    class_totals = np.bincount(indices.ravel())
    f1 = 2 * np.bincount(label_index, correct_percent, len(classes)) / class_totals
    f1_terms = (2 * correct_percent - f1[label_index]) / class_totals[label_index] - f1[
        predicted_index
    ] / class_totals[predicted_index]
    return {
        "accuracy": _linearise_mean(100.0 * is_correct, task),
        "pooled_accuracy": _linearise_mean(correct_percent, 0 * task),
        "balanced_accuracy": _linearise_mean(correct_percent, label),
        "macro_f1": f1_terms / len(classes),
    }


def linearise_regression(
    task: np.ndarray, target: np.ndarray, predicted: np.ndarray, target_scale: float
) -> dict[str, np.ndarray]:
    """Returns each example's term `[N]` of each regression metric.

    `target` and `predicted` `[N]` are in units of `target_scale`; `mse` is in the original units.
    """
    squared_errors = np.square(predicted - target)
    squared_deviations = np.square(target - target.mean())
    mse, variance = squared_errors.mean(), squared_deviations.mean() or 1
    return {
        "accuracy": _linearise_mean(-100 * squared_errors, task),
        "r2": _linearise_mean(mse / variance * squared_deviations - squared_errors, 0 * task)
        / variance,
        "mse": _linearise_mean(squared_errors, 0 * task) * target_scale**2,
    }


def compute_standard_error(fold_sums: np.ndarray) -> float:
    """Returns a metric's standard error from `fold_sums` `[folds]`, its terms summed per fold."""
    fold_count = len(fold_sums)
    return (
        float(np.sqrt(np.square(fold_sums).sum() * fold_count / (fold_count - 1)))
        if fold_count > 1
        else np.inf
    )


def _linearise_mean(values: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Returns the terms `[N]` of the unweighted mean, over `strata`, of the means of `values`."""
    _, index, stratum_sizes = np.unique(strata, return_inverse=True, return_counts=True)
    return (
        (values - (np.bincount(index, values) / stratum_sizes)[index])
        / stratum_sizes[index]
        / len(stratum_sizes)
    )
