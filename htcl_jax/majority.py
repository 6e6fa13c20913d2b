"""The accuracy of a constant prediction, which reports show as the trivial baseline.

The prediction is fitted on the training data and scored on the evaluation data. Tasks are
weighted equally in both, as in Eq. 11.
"""

import numpy as np
import pandas as pd

from continual_jax.stream import Stream


def majority_accuracy(tasks: pd.DataFrame, scenario: str) -> float:
    """Returns the accuracy in percent of always predicting the most frequent class.

    Only the task scenario allows one prediction per task. The others have one output for all tasks.
    In the domain scenario that output is an index within the task, unless tasks share labels.

    Args:
      tasks: a sweep's `tasks` table, with the columns `task`, `label`, `train` and `evaluation`.
      scenario: "task", "domain" or "class".
    """
    by_task = tasks.groupby("task")
    is_by_position = scenario == "domain" and tasks["label"].is_unique
    output = by_task.cumcount() if is_by_position else tasks["label"]
    train, evaluation = (
        tasks[split] / by_task[split].transform("sum") for split in ("train", "evaluation")
    )
    if scenario == "task":
        predicted_rows = train.groupby(tasks["task"]).idxmax()
    else:
        predicted_rows = output == train.groupby(output, sort=False).sum().idxmax()
    return float(100 * evaluation[predicted_rows].sum() / by_task.ngroups)


def compute_mean_predictor_accuracy(stream: Stream) -> float:
    """Returns 100(1 − MSE) of always predicting the mean target of a regression `stream`."""
    mean = np.mean([task.y.mean(dtype=float) for task in stream.train])
    return float(100 * (1 - np.mean([np.square(t.y - mean).mean() for t in stream.evaluation])))
