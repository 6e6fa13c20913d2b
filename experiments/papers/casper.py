"""The Casper paper's experiments at each scale, for the scripts in experiments/."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from casper_jax.study.experiment import BRAX, StorageExperiment
from casper_jax.study.results import StorageResults
from casper_jax.study.running import run
from continual_jax.runs.compilation import keep_compilations
from continual_jax.runs.options import add_default_options, split_options
from continual_jax.runs.run_directory import compute_digest
from papers import tuning
from papers.script import Script

_TINY_SETTINGS = {
    "data": "digits",
    "tasks": 4,
    "fan_out": 2,
    "batch": 4,
    "hidden": (4,),
    "head_steps": 5,
}
# Keyed by (scale, whether the task networks are policies).
_SETTINGS_BY_SCALE: dict[tuple[str, bool], dict[str, Any]] = {
    ("tiny", False): _TINY_SETTINGS,
    ("tiny", True): {"tasks": 2, "rounds": 1, "episodes": 4},
    ("paper", False): {"seeds": (0, 1, 2), "pixels": 224},
    ("paper", True): {"seeds": (0, 1, 2), "episodes": 1024, "rounds": 100},
}
_TINY_CASCADE_OPTIONS = {"steps": "1", "width": "8", "chunk": "64"}
_TUNING_TASK_COUNT = 20
_LR_AXIS: tuning.SearchAxis = (tuning.LEARNING_RATE_GRID, 1e-3)
_SEARCH_AXES: dict[str, dict[str, tuning.SearchAxis]] = {
    "hnet": {
        "lr": _LR_AXIS,
        "beta": (tuning.POWERS_OF_TEN, 1.0),
        "weight_decay": (tuning.POWERS_OF_TEN, 0.01),
    },
    "partial": {
        "weight_decay": (tuning.POWERS_OF_TEN, 1e-3),
        "lr": _LR_AXIS,
        "beta": (tuning.POWERS_OF_TEN, 1.0),
    },
    "ewc": {"strength": (tuning.POWERS_OF_TEN, 10.0), "lr": (tuning.LEARNING_RATE_GRID, 3e-3)},
    "gem": {"lr": (tuning.LEARNING_RATE_GRID, 3e-3)},
}


@dataclasses.dataclass(frozen=True)
class CasperStudy(Script):
    """Reproduces part of the Casper paper. Rerunning a script resumes it; scripts share results."""

    def run(self, data: str, methods: Sequence[str], **changes: Any) -> StorageResults:
        """Runs `methods` on the dataset `data`, with `changes` applied to its default settings."""
        keep_compilations()
        scale_settings = _SETTINGS_BY_SCALE.get((self.scale, data == BRAX), {})
        settings: dict[str, Any] = {"data": data} | changes | scale_settings
        seeds = settings.pop("seeds", (0,))
        output_directory = (
            self.output_directory / f"{settings['data']}-{compute_digest(settings)[:6]}"
        )
        data_dir = None if settings["data"] in (BRAX, "digits") else self.data_dir
        names_by_full_name = {
            self._apply_scale(method_name): method_name for method_name in methods
        }
        experiment = StorageExperiment(
            **settings,
            data_dir=data_dir,
            methods=tuple(names_by_full_name),
            seeds=seeds,
            out=output_directory,
        )
        return StorageResults(
            *(
                t.assign(data=data, method=t["method"].map(names_by_full_name))
                for t in run(experiment)[0]
            )
        )

    def run_ablation(
        self, data: str, options: Sequence[Mapping[str, Any]], **changes: Any
    ) -> pd.DataFrame:
        """Returns a summary row for a cascade with each mapping in `options`.

        Residuals are disabled, so that they do not hide the error of the root network. Below the
        paper scale, the cascade is narrower and is fitted for fewer steps.
        """
        base_options = {"residuals": "false"} | (
            {} if self.scale == "paper" else {"width": 64, "steps": 100}
        )
        method_names = [
            add_default_options("casper", {**base_options, **variant}) for variant in options
        ]
        results = self.run(data, method_names, **changes)
        by_seed = results.tasks.groupby(["method", "seed"])["accuracy_final"].mean()
        summary = results.summary.join(by_seed.groupby("method").std().rename("std"), on="method")
        return summary.assign(**{key: [variant[key] for variant in options] for key in options[0]})

    def tune_baselines(self, data: str, baselines: Sequence[str], budget: int) -> list[str]:
        """Returns the name of each of `baselines` with its best options on validation data.

        The hypernetwork baselines are limited to `budget` bytes.
        """
        budget_options = {"budget": str(budget)}
        method_names = {
            n: add_default_options(n, budget_options if n in ("hnet", "partial") else {})
            for n in baselines
        }
        task_limit = {} if self.scale == "paper" else {"tasks": _TUNING_TASK_COUNT}

        def score_methods(methods: Sequence[str]) -> dict[str, float]:
            summary = self.run(data, methods, evaluate="validation", **task_limit).summary
            return dict(zip(summary["method"], summary["accuracy_final"], strict=True))

        search_axes = {
            method_name: _SEARCH_AXES[name] for name, method_name in method_names.items()
        }
        return list(
            tuning.run_coordinate_search(
                search_axes, score_methods, max_moves=0 if self.scale == "tiny" else 2
            ).values()
        )

    def _apply_scale(self, method_name: str) -> str:
        """Returns `method_name`, with `_TINY_CASCADE_OPTIONS` for a cascade at the tiny scale."""
        name, options = split_options(method_name)
        is_tiny_cascade = self.scale == "tiny" and name in ("casper", "flat")
        return (
            add_default_options(name, options | _TINY_CASCADE_OPTIONS)
            if is_tiny_cascade
            else method_name
        )
