import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn import metrics

from continual_jax.confusion import Confusion, compute_class_aucs, count_confusion
from continual_jax.data.split import Split
from continual_jax.learners.evaluation import EvaluationSet
from continual_jax.stream import Head, Stream, consecutive_classes


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(*[st.integers(0, 5)] * 3), min_size=1, max_size=40))
def test_metrics_of_packed_counts_match_scikit_learn(rows):
    task, y, predicted = np.transpose(rows)
    counts = Confusion.unpack(count_confusion(task, y, predicted).pack())
    assert counts.compute_metrics() == pytest.approx(
        {
            "pooled_accuracy": 100 * metrics.accuracy_score(y, predicted),
            "balanced_accuracy": 100 * metrics.balanced_accuracy_score(y, predicted),
            "macro_f1": 100 * metrics.f1_score(y, predicted, average="macro"),
        }
    )
    recall = metrics.recall_score(y, predicted, average=None, zero_division=np.nan)
    np.testing.assert_allclose(counts.compute_class_metrics()["recall"], 100 * recall)


@pytest.mark.parametrize("class_count", [2, 5])
def test_class_aucs_match_scikit_learn_with_ties(class_count):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20, class_count))[rng.integers(20, size=200)]
    y = rng.integers(class_count, size=200)
    expected = metrics.roc_auc_score(np.eye(class_count)[y], softmax(scores, axis=1), average=None)
    np.testing.assert_allclose(compute_class_aucs(scores, y), 100 * expected)


def test_large_logits_preserve_their_ranks_in_the_auc():
    scores = np.array([[0.0, 900], [0, 800], [0, 700], [0, 600]])
    assert compute_class_aucs(scores, np.array([1, 1, 0, 0])) == [100, 100]


def test_a_thousand_classes_in_500_tasks_take_a_few_bytes_for_each_example():
    head = Head("class", consecutive_classes(1000, 2))
    splits = tuple(Split(np.zeros((4, 1)), np.repeat(task, 2)) for task in head.labels)
    scores = np.random.default_rng(0).random((2000, 1000), np.float32)
    evaluation_set = EvaluationSet(Stream(head, (), (), splits))
    counts = evaluation_set.count_predictions(scores, None, evaluation_set.class_indices)
    summary = evaluation_set.summarize_counts(np.asarray(counts), np.arange(500) < 499)
    assert Confusion.unpack(summary["confusion"]).examples.sum() == 1996
    assert len(summary["confusion"]) < 5 * 2000
