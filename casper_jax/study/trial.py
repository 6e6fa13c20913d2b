"""Stores one seed's networks with one method, and evaluates the saved store."""

import contextlib
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from casper_jax.protocols import Context, LabelledNetwork, Store, Suite
from casper_jax.store.cascade import Cascade, LossWarning
from continual_jax.runs import terminal
from continual_jax.runs.run_directory import read_json, write_json

MonitorFn = Callable[[], contextlib.AbstractContextManager[dict[str, float] | None]]
OpenStoreFn = Callable[[Context, Path | None], Store]


class Outcome(NamedTuple):
    """The result of one method with one seed.

    Attributes:
      method: the method's name.
      seed: the run's seed.
      stored_bytes: the size of the store's file.
      raw_bytes: the size of the trained networks' arrays.
      tasks: its rows of tasks.csv.
      steps: its rows of additions.csv.
      losses: for policies, the loss of score in each episode, `[tasks, episodes]`. Otherwise empty.
    """

    method: str
    seed: int
    stored_bytes: int
    raw_bytes: int
    tasks: list[dict[str, Any]]
    steps: list[dict[str, Any]]
    losses: list[np.ndarray]


def compute_output_error(before: np.ndarray, after: np.ndarray) -> float:
    """Returns the RMS change in outputs `[N, K]`, relative to the std of `before` over examples."""
    squared_error = np.square(after - before, dtype=np.float64).mean(axis=0).sum()
    return float(np.sqrt(squared_error / max(before.var(axis=0, dtype=np.float64).sum(), 1e-30)))


class Trial(NamedTuple):
    """Adds one seed's networks to a store in batches.

    Attributes:
      suite: the trained networks and their evaluation.
      batch: the number of tasks in each addition.
      watch: returns a context manager that is entered around each addition.
    """

    suite: Suite
    batch: int
    watch: MonitorFn

    def run(self, name: str, open_store: OpenStoreFn, path: Path, budget: int) -> Outcome:
        """Adds the networks that the store at `path` lacks, then reloads and evaluates that file.

        Args:
          name: the method's name.
          open_store: `(context, path) -> Store`, which creates an empty store for a path of None.
          path: the store's file. The log of additions is beside it, with the extension `.json`.
          budget: the byte budget in the store's `Context`, or 0 for none.
        """
        suite, context = self.suite, self.suite.context._replace(budget_bytes=budget)
        store = open_store(context, path if path.exists() else None)
        log_path, task_count = path.with_suffix(".json"), len(suite.trained_params)
        steps = (
            [step for step in read_json(log_path) if step["tasks"] <= len(store)] if store else []
        )
        with terminal.show_progress(
            f"{name}, seed {context.seed}", task_count - len(store)
        ) as advance:
            for start in range(len(store), task_count, self.batch):
                batch_tasks = range(start, min(start + self.batch, task_count))
                steps.append(self._add(store, {str(t): suite.get_network(t) for t in batch_tasks}))
                # Write the log first: on resuming, entries that the store lacks are dropped.
                write_json(log_path, steps)
                store.save(path)
                advance(len(batch_tasks))

        saved_store, tasks, losses = open_store(context, path), [], []
        for task, params in enumerate(suite.trained_params):
            before, after = suite.score(task, params), suite.score(task, saved_store.get(str(task)))
            scores = {"accuracy_trained": before.accuracy, "accuracy_final": after.accuracy}
            error = compute_output_error(before.outputs, after.outputs)
            tasks.append(
                {"task": task, **scores, "output_error": error} | suite.compute_task_columns(task)
            )
            if before.episodes is not None:
                losses.append(before.episodes - after.episodes)
        raw_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(suite.trained_params))
        return Outcome(name, context.seed, path.stat().st_size, raw_bytes, tasks, steps, losses)

    def _add(self, store: Store, networks: dict[str, LabelledNetwork]) -> dict[str, Any]:
        """Adds `networks` to `store`, and returns the log entry of this addition.

        The store receives only the new tasks' networks and training data.
        """
        # The summary's `beyond_tolerance` column reports the same as this warning.
        with (
            warnings.catch_warnings(action="ignore", category=LossWarning),
            self.watch() as measurements,
        ):
            start_time = time.perf_counter()
            store.add_many(networks)
            seconds = time.perf_counter() - start_time
        step = {"tasks": len(store), "seconds": seconds, **(measurements or {})}
        if isinstance(store, Cascade):
            beyond_tolerance_count = sum(
                entry.error > entry.tolerance for entry in store.state.entries.values()
            )
            step |= {
                "levels": store.levels,
                "in_root": len(store.state.root_payloads),
                "beyond": beyond_tolerance_count,
            }
        scores = [self.suite.score(task, store.get(str(task))) for task in range(len(store))]
        accuracies = [score.accuracy for score in scores]
        return step | {"stored_bytes": store.stored_bytes, "accuracies": accuracies}
