"""Accuracy, confusion counts and AUC of a learner on a stream's evaluation data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from continual_jax import sampling_error
from continual_jax.confusion import compute_class_aucs, count_confusion
from continual_jax.examples import Examples
from continual_jax.learners.base import Learner, State
from continual_jax.learners.losses import Scored, example_losses
from continual_jax.stream import Stream, pool


def score_examples(learner: Learner, state: State, examples: Examples) -> Array:
    """Returns `[N]` scores: 1 if correct and 0 if not, or for regression 1 − squared error.

    The score is NaN where a logit is not finite, which an argmax would hide.
    """
    logits = learner.predict(state, examples.x, examples.task)
    if jnp.issubdtype(examples.y.dtype, jnp.floating):
        scores = 1 - example_losses(Scored(logits, examples))
    else:
        scores = (logits.argmax(axis=-1) == examples.y).astype(float)
    return jnp.where(jnp.isfinite(logits).all(axis=-1), scores, jnp.nan)


class EvaluationSet:
    """Reduces a model's scores on all of a stream's evaluation examples, pooled in task order.

    Attributes:
      class_indices: `[N]`, the index of each example's (task, label) pair.
    """

    def __init__(self, stream: Stream) -> None:
        self._head, self._sizes = stream.head, np.array([len(s.y) for s in stream.evaluation])
        self._labels = np.concatenate([split.y for split in stream.evaluation])
        tasks = np.repeat(np.arange(stream.tasks), self._sizes)
        self._tasks = tasks
        self._folds = sampling_error.assign_folds(len(tasks), stream.evaluation_groups)
        labels = np.zeros_like(tasks) if self._head.regression else self._labels
        self._classes, indices = np.unique([tasks, labels], axis=1, return_inverse=True)
        self.class_indices = indices.ravel().astype(np.int32)

    def count_predictions(self, scores: Array, examples: Examples, class_indices: Array) -> Array:
        """Returns how often each class gets each output `[classes, C]`, from `scores` `[N, C]`.

        For regression it returns each task's sum of squared errors. It works under `jit`.
        """
        class_count = self._classes.shape[1]
        if self._head.regression:
            is_in_task = class_indices == jnp.arange(class_count)[:, None]
            return jnp.where(is_in_task, example_losses(Scored(scores, examples)), 0).sum(axis=1)
        counts = jnp.zeros((class_count, scores.shape[1]), jnp.int32)
        return counts.at[class_indices, scores.argmax(axis=1)].add(1)

    def summarize_counts(self, counts: np.ndarray, is_learned: np.ndarray) -> dict[str, Any]:
        """Returns JSON values for the result of `count_predictions`.

        `correct` is the sum of `score_examples` for each task. `confusion` is the packed
        `Confusion` of the tasks in the mask `is_learned`, if there are any.
        """
        if self._head.regression:
            return {"correct": (self._sizes - counts.astype(float)).tolist()}
        classes, outputs = np.nonzero(counts)
        (tasks, labels), example_counts = self._classes[:, classes], counts[classes, outputs]
        correct_counts = np.bincount(tasks, example_counts * (labels == outputs), len(self._sizes))
        summary: dict[str, Any] = {"correct": correct_counts.tolist()}
        if (row_mask := is_learned[tasks]).any():
            true_labels, predicted_labels = (
                self._head.label_index(tasks[row_mask], column[row_mask])
                for column in (labels, outputs)
            )
            confusion = count_confusion(
                tasks[row_mask], true_labels, predicted_labels, example_counts[row_mask]
            )
            summary["confusion"] = confusion.pack()
        return summary

    def sum_folds(self, scores: np.ndarray) -> dict[str, list[float]]:
        """Returns each metric's sum of terms in each fold, from `scores` `[N, C]`."""
        head, tasks, labels = self._head, self._tasks, self._labels
        if head.regression:
            terms = sampling_error.linearise_regression(tasks, labels, scores[:, 0], head.target[1])
        else:
            outputs = scores.argmax(axis=1)
            true_labels, predicted_labels = (
                head.label_index(tasks, column) for column in (labels, outputs)
            )
            terms = sampling_error.linearise_classification(
                tasks, true_labels, predicted_labels, labels == outputs
            )
        sums = {name: np.bincount(self._folds, values) for name, values in terms.items()}
        return {name: [float(f"{x:.4g}") for x in values] for name, values in sums.items()}

    def compute_aucs(self, scores: np.ndarray) -> list[float]:
        """Returns the area under each class's ROC curve, from `scores` `[N, C]`."""
        # If the outputs mean different labels in each task, one-vs-rest is computed per task.
        split_indices: Any = [] if self._head.one_label_set else np.cumsum(self._sizes[:-1])
        parts = zip(
            np.split(scores, split_indices), np.split(self._labels, split_indices), strict=True
        )
        return [area for part in parts for area in compute_class_aucs(*part)]


def evaluate(learner: Learner, state: State, stream: Stream) -> Array:
    """Returns the accuracy of `learner` at `state` on each task of `stream`, in percent, `[tasks]`.

    It uses the evaluation splits. For regression, the score is 100 · (1 − mean squared error).

    >>> import optax, continual_jax as cj
      >>> stream, network = cj.toy_problem()
      >>> learner, key = cj.finetune(network, optax.adam(0.1)), jax.random.key(0)
      >>> state, _ = jax.jit(learner.learn)(learner.init(key), stream.task(0).train, key)
      >>> float(cj.evaluate(learner, state, stream)[0])
      100.0
    """
    examples = pool(stream.evaluation, range(stream.tasks))
    example_counts = jnp.array([len(split.y) for split in stream.evaluation])
    scores = score_examples(learner, state, examples)
    return 100 * jax.ops.segment_sum(scores, examples.task, stream.tasks) / example_counts
