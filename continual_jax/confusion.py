"""Sparse confusion matrices, and classification metrics computed from them or from scores.

Labels are indices into `Head.label_set`. Every metric is in percent, and equals scikit-learn's on
the pooled examples.
"""

import base64
import zlib
from typing import NamedTuple

import numpy as np
from scipy import special


class Confusion(NamedTuple):
    """The non-zero cells of per-task confusion matrices, of which there is at most one per example.

    Attributes:
      task: the task id of each cell, `[cells]`.
      label: the true label, `[cells]`.
      predicted: the predicted label, `[cells]`.
      examples: the number of examples in each cell, `[cells]`.

    Examples:
      >>> counts = count_confusion(task=[0, 0, 0, 0], label=[0, 0, 0, 1], predicted=[0, 0, 0, 0])
      >>> counts.examples.tolist(), counts.compute_metrics()["balanced_accuracy"]
      ([3, 1], 50.0)
    """

    task: np.ndarray
    label: np.ndarray
    predicted: np.ndarray
    examples: np.ndarray

    def compute_class_metrics(self) -> dict[str, np.ndarray]:
        """Returns the `recall`, `precision` and `f1` of each `label` that occurs or is predicted.

        Recall is NaN for a label with no examples. Precision is zero for one never predicted.
        """
        labels, index = np.unique([self.label, self.predicted], return_inverse=True)
        label_index, predicted_index = index.reshape(2, -1)
        true_positives = np.bincount(
            label_index, self.examples * (label_index == predicted_index), len(labels)
        )
        support, predicted_counts = (
            np.bincount(i, self.examples, len(labels)) for i in (label_index, predicted_index)
        )
        return {
            "label": labels,
            "recall": 100 * true_positives / np.where(support, support, np.nan),
            "precision": 100 * true_positives / np.maximum(predicted_counts, 1),
            "f1": 200 * true_positives / (support + predicted_counts),
        }

    def compute_metrics(self) -> dict[str, float]:
        """Returns the accuracy over all examples, the mean recall and the mean F1 over classes."""
        class_metrics = self.compute_class_metrics()
        correct_count = self.examples[self.label == self.predicted].sum()
        return {
            "pooled_accuracy": float(100 * correct_count / self.examples.sum()),
            "balanced_accuracy": float(np.nanmean(class_metrics["recall"])),
            "macro_f1": float(class_metrics["f1"].mean()),
        }

    def pack(self) -> str:
        """Serialises to base64 of zlib of `[4, cells]` little-endian int32, rows delta-encoded."""
        differences = np.diff(np.array(self), prepend=0).astype("<i4")
        return base64.b64encode(zlib.compress(differences.tobytes())).decode()

    @classmethod
    def unpack(cls, text: str) -> Confusion:
        """Deserialises `text`, a result of `pack`."""
        differences = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i4")
        return cls(*differences.reshape(4, -1).cumsum(axis=1))


def count_confusion(
    task: np.ndarray, label: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None = None
) -> Confusion:
    """Returns the confusion counts of `N` predictions.

    Args:
      task: task ids, `[N]`.
      label: true labels, `[N]`.
      predicted: predicted labels, `[N]`.
      weights: the number of examples that each row represents, `[N]`. Defaults to one.
    """
    columns = np.array([task, label, predicted], np.int64)
    shape = tuple(columns.max(axis=1) + 1)
    cells, index = np.unique(np.ravel_multi_index(tuple(columns), shape), return_inverse=True)
    task, label, predicted = np.unravel_index(cells, shape)
    return Confusion(task, label, predicted, np.bincount(index, weights).astype(np.int64))


def compute_class_aucs(scores: np.ndarray, y: np.ndarray) -> list[float]:
    """Returns the one-vs-rest ROC AUC of each class, ranking by the softmax of `scores` `[N, C]`.

    There is one entry per class in the labels `y` `[N]`, or none if `y` has only one class.

    >>> compute_class_aucs(np.array([[2.0, 0], [0, 1], [0, 2], [0, 0.5]]), np.array([0, 0, 1, 1]))
    [75.0, 75.0]
    """
    classes = np.unique(y)
    if len(classes) < 2:
        return []
    # Log odds have the same order as probabilities, but do not round to ties near probability 1.
    scores, argmax_index = scores.astype(np.float64), (np.arange(len(y)), scores.argmax(axis=1))
    max_scores, log_odds = scores[argmax_index], special.log_softmax(scores, axis=1)
    log_odds[argmax_index], scores[argmax_index] = -np.inf, -np.inf
    log_odds -= np.log1p(-np.exp(log_odds))
    log_odds[argmax_index] = max_scores - special.logsumexp(scores, axis=1)
    aucs = []
    for c in classes:
        positives, negatives = log_odds[y == c, c], np.sort(log_odds[y != c, c])
        lower_rank = np.searchsorted(negatives, positives, "left")
        upper_rank = np.searchsorted(negatives, positives, "right")
        aucs.append(float(50 * (lower_rank + upper_rank).mean() / len(negatives)))
    return aucs
