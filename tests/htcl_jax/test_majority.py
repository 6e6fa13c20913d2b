import numpy as np
import pandas as pd
import pytest

from continual_jax.data.split import Split
from continual_jax.stream import Head, Stream
from htcl_jax.majority import compute_mean_predictor_accuracy, majority_accuracy


def make_task_table(labels, train=(600, 400, 1, 9), evaluation=(7, 3, 20, 80)):
    columns = {"task": [0, 0, 1, 1], "label": list(labels), "train": train}
    return pd.DataFrame(columns | {"evaluation": evaluation})


@pytest.mark.parametrize(
    ("scenario", "labels", "expected"),
    [
        ("task", "abcd", (70 + 80) / 2),  # a, then d
        ("class", "abcd", (0 + 80) / 2),  # d, since the small task counts as much as the large
        ("domain", "abcd", (30 + 80) / 2),  # each task's second class
        ("domain", "abbc", (0 + 80) / 2),  # c: with shared labels, an output is a label
        ("domain", "abba", (70 + 80) / 2),
        ("class", "abab", (30 + 80) / 2),
    ],
)
def test_the_majority_prediction_is_valid_for_the_scenario(scenario, labels, expected):
    assert majority_accuracy(make_task_table(labels), scenario) == pytest.approx(expected)


@pytest.mark.parametrize("scenario", ["task", "class", "domain"])
def test_the_majority_prediction_is_independent_of_the_evaluation_data(scenario):
    shifted = make_task_table("abab", train=(9, 1, 9, 1), evaluation=(1, 9, 1, 9))
    assert majority_accuracy(shifted, scenario) == pytest.approx(10)


def test_the_regression_baseline_predicts_the_training_mean():
    def make_splits(*targets):
        return tuple(Split(np.zeros((len(y), 1)), np.array(y)) for y in targets)

    train, evaluation = make_splits([0.0, 0, 0], [1.0]), make_splits([0.5, 1.5], [0.0])
    stream = Stream(Head("regression", ((0,), (1,))), train, (), evaluation)
    assert compute_mean_predictor_accuracy(stream) == pytest.approx(100 * (1 - (0.5 + 0.25) / 2))
