"""Builds a run's tables from the outcomes of its trials."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from casper_jax.study.trial import Outcome
from continual_jax.data.labels import Label


class StorageResults(NamedTuple):
    """A run's tables. Each is also a CSV file of the same name in the run directory.

    docs/casper.md describes the columns.
    """

    summary: pd.DataFrame
    accuracy: pd.DataFrame
    additions: pd.DataFrame
    tasks: pd.DataFrame


def tabulate_outcomes(outcomes: Sequence[Outcome], task_names: Sequence[Label]) -> StorageResults:
    """Returns the tables of `outcomes`, of which there is one for each method and seed.

    In the summary, accuracies and seconds are means over seeds. Drops, errors and bytes are the
    worst.
    """
    by_method: dict[str, list[Outcome]] = {}
    accuracy, additions, tasks = [], [], []
    for outcome in outcomes:
        by_method.setdefault(outcome.method, []).append(outcome)
        run_columns = {"method": outcome.method, "seed": outcome.seed}
        for step in outcome.steps:
            scores = step["accuracies"]
            step_columns = run_columns | {"order": 0, "step": step["tasks"]}
            accuracy += [
                step_columns | {"task": task, "accuracy": a} for task, a in enumerate(scores)
            ]
            row = run_columns | {key: value for key, value in step.items() if key != "accuracies"}
            trained_accuracy = np.mean(
                [task["accuracy_trained"] for task in outcome.tasks[: len(scores)]]
            )
            additions.append(
                row | {"accuracy_trained": trained_accuracy, "accuracy": np.mean(scores)}
            )
        tasks += [
            run_columns | row | {"task_name": task_names[row["task"]]} for row in outcome.tasks
        ]
    summary = [
        _summarise_method(method, method_outcomes) for method, method_outcomes in by_method.items()
    ]
    return StorageResults(*map(pd.DataFrame, (summary, accuracy, additions, tasks)))


def _summarise_method(method: str, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Returns the summary row of `method`, from its outcome for each seed."""
    tasks = pd.DataFrame([task for outcome in outcomes for task in outcome.tasks])
    trained_accuracy = tasks["accuracy_trained"].to_numpy()
    final_accuracy = tasks["accuracy_final"].to_numpy()
    last_steps = pd.DataFrame(
        [s.steps[-1] for s in outcomes], columns=["levels", "in_root", "beyond"]
    )
    row = {
        "method": method,
        "accuracy_trained": trained_accuracy.mean(),
        "accuracy_final": final_accuracy.mean(),
        "worst_drop": max((trained_accuracy - final_accuracy).max(), 0.0),
        "tasks": len(outcomes[0].tasks),
        "stored_bytes": max(s.stored_bytes for s in outcomes),
        "raw_bytes": outcomes[0].raw_bytes,
        "kept": 100 * final_accuracy.mean() / trained_accuracy.mean(),
        "worst_output_error": tasks["output_error"].to_numpy().max(),
        "levels": last_steps["levels"].max(),
        "in_root": last_steps["in_root"].min(),
        "beyond_tolerance": last_steps["beyond"].max(),
        "seeds": len(outcomes),
        "seconds": np.mean([sum(step["seconds"] for step in s.steps) for s in outcomes]),
    }
    if "majority_accuracy" in tasks:
        return row | {"majority_accuracy": tasks["majority_accuracy"].mean()}
    return row | estimate_mean_loss(
        np.array([losses for outcome in outcomes for losses in outcome.losses])
    )


def estimate_mean_loss(losses: np.ndarray) -> dict[str, float]:
    """Returns the mean of `losses` `[policies, episodes]`, with a 95% interval over episodes.

    Episodes are paired. The interval is conditional on these trained policies: it excludes the
    variance between training seeds.
    """
    from scipy import stats  # Slow to import, and only policies need it.

    standard_error = np.sqrt(losses.var(axis=1, ddof=1).mean() / losses.size)
    loss, margin = losses.mean(), stats.t.ppf(0.975, losses.shape[1] - 1) * standard_error
    return {"loss": loss, "loss_low": loss - margin, "loss_high": loss + margin}
