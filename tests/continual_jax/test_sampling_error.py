"""Standard errors from folds, against each metric's standard deviation over new samples."""

import numpy as np
import pytest
from sklearn import metrics

from continual_jax import sampling_error

EXAMPLE_COUNT = 600


def draw_classification(rng):
    label = rng.choice(4, EXAMPLE_COUNT, p=[0.5, 0.1, 0.3, 0.1])
    predicted = np.where(rng.random(EXAMPLE_COUNT) < 0.7, label, rng.integers(0, 4, EXAMPLE_COUNT))
    task, is_correct = label // 2, label == predicted
    values = {
        "accuracy": 50 * (is_correct[task == 0].mean() + is_correct[task == 1].mean()),
        "pooled_accuracy": 100 * is_correct.mean(),
        "balanced_accuracy": 100 * metrics.balanced_accuracy_score(label, predicted),
        "macro_f1": 100 * metrics.f1_score(label, predicted, average="macro"),
    }
    return values, sampling_error.linearise_classification(task, label, predicted, is_correct)


def draw_regression(rng):
    target = rng.normal(size=EXAMPLE_COUNT)
    predicted = target / 2 + rng.laplace(0, 0.3, EXAMPLE_COUNT)
    error = metrics.mean_squared_error(target, predicted)
    values = {"accuracy": 100 * (1 - error), "r2": metrics.r2_score(target, predicted)}
    terms = sampling_error.linearise_regression(np.arange(EXAMPLE_COUNT) % 2, target, predicted, 3)
    return values | {"mse": 9 * error}, terms


@pytest.mark.parametrize("draw", [draw_classification, draw_regression])
def test_the_standard_error_matches_the_deviation_over_new_samples(draw):
    rng, folds = np.random.default_rng(0), sampling_error.assign_folds(EXAMPLE_COUNT, None)
    draws = [draw(rng) for _ in range(200)]
    for name in draws[0][0]:
        errors = [
            sampling_error.compute_standard_error(np.bincount(folds, t[name])) for _, t in draws
        ]
        assert np.mean(errors) == pytest.approx(np.std([v[name] for v, _ in draws]), rel=0.15)
