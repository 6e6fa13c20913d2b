"""The paper's experiments at each scale, with every learner tuned on validation data first."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from continual_jax.runs.compilation import keep_compilations
from continual_jax.runs.options import add_default_options, split_options
from htcl_jax.study.experiment import Experiment
from htcl_jax.study.results import Results
from htcl_jax.study.running import run
from papers import tuning
from papers.script import Script

_SETTINGS_BY_SCALE: dict[str, dict[str, dict[str, Any]]] = {
    "default": {
        "mnist": {"hidden": (100, 100), "epochs": 2},
        "cifar100": {"hidden": (128,), "epochs": 1, "orders": 30, "lr": 3e-3},
        "20newsgroups": {"epochs": 2, "orders": 30, "lr": 3e-3},
        "cora": {"seeds": (0, 1, 2, 3, 4)},
        "sine": {},
    },
    "paper": {
        "mnist": {},
        "cifar100": {"model": "resnet18", "orders": 200},
        "20newsgroups": {},
        "cora": {"seeds": (0, 1, 2, 3, 4)},
        "sine": {"orders": 50},
    },
}
_TINY_SETTINGS = {"data": "digits", "tasks": 4, "hidden": (4,), "epochs": 1, "orders": 2}
_WRAPPER_OPTIONS = {
    "tiny": {
        "htcl": {"curvature": "none", "catch_up": "0"},
        "htcl-mem": {"steps": "0"},
    },
    "default": {},
    "paper": {},
}
_PROTOCOL_LEARNERS = {"der": "der:fill=task"}  # Every learner's buffer is filled after each task.
_INITIAL_STRENGTHS = {"ewc": 10.0, "sr": 1e-3}


class Tables(NamedTuple):
    """A sweep's tables, with the column `data`. `summary` also has each method's `settings`."""

    summary: pd.DataFrame
    accuracy: pd.DataFrame

    @property
    def final_accuracy(self) -> pd.DataFrame:
        """Each task's accuracy at the end of each run."""
        last_step = self.accuracy.groupby("data")["step"].transform("max")
        return self.accuracy[self.accuracy["step"] == last_step]

    @property
    def by_task(self) -> pd.DataFrame:
        """Each task's mean final `accuracy` and its `order_std`, averaged over seeds."""
        by_seed = self.final_accuracy.groupby(["data", "method", "task", "seed"], sort=False)[
            "accuracy"
        ]
        seed_statistics = pd.DataFrame(
            {"accuracy": by_seed.mean(), "order_std": by_seed.std(ddof=0)}
        )
        return seed_statistics.groupby(["data", "method", "task"], sort=False).mean().reset_index()


def concatenate_tables(parts: Sequence[Tables]) -> Tables:
    """Returns the rows of all `parts`, concatenated table by table."""
    return Tables(*(pd.concat(tables, ignore_index=True) for tables in zip(*parts, strict=True)))


@dataclasses.dataclass(frozen=True)
class Study(Script):
    """Reproduces part of the HTCL paper. Rerunning a script resumes it; scripts share results."""

    def run(self, data: str, methods: Sequence[str], **changes: Any) -> Tables:
        """Tunes the learners of `methods` on the dataset `data`, and runs the methods.

        `changes` override the orders or seeds of Table 1, except at the tiny scale.
        """
        keep_compilations()
        parts = {method_name: method_name.partition("+") for method_name in methods}
        tuned_learners = self._tune_learners(
            data, [split_options(part[0])[0] for part in parts.values()]
        )
        names_by_full_name = {}
        for method_name, (learner, separator, wrapper) in parts.items():
            options = _WRAPPER_OPTIONS[self.scale].get(split_options(wrapper)[0], {})
            best_options = split_options(tuned_learners[split_options(learner)[0]])[1]
            names_by_full_name[
                add_default_options(learner, best_options)
                + separator
                + add_default_options(wrapper, options)
            ] = method_name
        results = self._run_sweep(
            data, tuple(names_by_full_name), **({} if self.scale == "tiny" else changes)
        )
        summary = results.summary.assign(settings=results.summary["method"])
        tables = (summary, results.accuracy)
        return Tables(
            *(t.assign(data=data, method=t["method"].map(names_by_full_name)) for t in tables)
        )

    def _make_experiment(self, data: str, **changes: Any) -> Experiment:
        """Returns the experiment for the dataset `data` at this scale, with `changes` applied."""
        fields: dict[str, Any] = {
            "data": data,
            "data_dir": None if data == "sine" else self.data_dir,
        }
        fields = (
            _TINY_SETTINGS
            if self.scale == "tiny"
            else fields | _SETTINGS_BY_SCALE[self.scale][data]
        )
        name = str(fields["data"]) + "-tuning" * ("evaluate" in changes)
        # A model with no checkpoint can still be restored by recomputing it.
        keep_mb = None if self.scale == "paper" else 0
        return Experiment(
            **fields | changes, keep_mb=keep_mb, only=True, out=self.output_directory / name
        )

    def _run_sweep(self, data: str, methods: Sequence[str], **changes: Any) -> Results:
        """Runs `methods` on the dataset `data`, with `changes` applied to the experiment."""
        return run(self._make_experiment(data, methods=tuple(methods), **changes))[0]

    def _tune_learners(self, data: str, learners: Sequence[str]) -> dict[str, str]:
        """Returns each learner's name with its best options, tuned without a wrapper.

        The paper scale uses Table 4's learning rate instead of tuning it.
        """
        method_names = {name: _PROTOCOL_LEARNERS.get(name, name) for name in learners}
        search_axes: dict[str, dict[str, tuning.SearchAxis]] = {
            method_name: {} for method_name in method_names.values()
        }
        for name, learner_axes in search_axes.items():
            if self.scale == "default":
                learner_axes["lr"] = (
                    tuning.LEARNING_RATE_GRID,
                    self._make_experiment(data).settings()["lr"],
                )
            if name in _INITIAL_STRENGTHS:
                learner_axes["strength"] = (tuning.POWERS_OF_TEN, _INITIAL_STRENGTHS[name])

        def score_methods(methods: Sequence[str]) -> dict[str, float]:
            results = self._run_sweep(data, methods, evaluate="validation", orders=3, seeds=(100,))
            return dict(results.summary[["method", "accuracy"]].to_numpy())

        tuned_names = tuning.run_coordinate_search(
            search_axes, score_methods, max_moves=0 if self.scale == "tiny" else 2
        )
        return {name: tuned_names[method_name] for name, method_name in method_names.items()}
