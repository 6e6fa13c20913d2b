"""The grid behind the heads' and linear heads' default learning rate and weight decay.

    python experiments/casper_tune_heads.py [--data SOURCE] [--data-dir DIR]

Prints validation accuracies, and never opens the test set. Takes a minute or two on one core.
"""

import dataclasses
from pathlib import Path

import numpy as np
import tyro

from casper_jax import Experiment
from casper_jax.study import heads
from casper_jax.study.tasks import load_tasks
from continual_jax.runs.terminal import print_table

LEARNING_RATES = (0.003, 0.01, 0.03, 0.1)
WEIGHT_DECAYS = (0.003, 0.03, 0.1)


def main(experiment: Experiment) -> None:
    """Prints the validation accuracy at each grid point, for MLP heads and for linear heads."""
    settings = dataclasses.replace(experiment, evaluate="validation").settings()
    tasks = load_tasks(settings, experiment)

    def format_mean_accuracy(head_settings: heads.HeadSettings) -> str:
        suite = heads.Heads(Path(), tasks, head_settings, seed=0)
        scores = [suite.score(task, head).accuracy for task, head in enumerate(suite.train())]
        return f"{np.mean(scores):.2f}"

    for hidden_sizes in (settings["hidden"], ()):
        head_settings = heads.HeadSettings(hidden_sizes, settings["head_steps"], 0, 0)
        rows = [
            [
                f"lr {lr}",
                *(
                    format_mean_accuracy(head_settings._replace(lr=lr, weight_decay=d))
                    for d in WEIGHT_DECAYS
                ),
            ]
            for lr in LEARNING_RATES
        ]
        print_table(
            [f"hidden {hidden_sizes}", *(f"decay {decay}" for decay in WEIGHT_DECAYS)], rows
        )


if __name__ == "__main__":
    main(tyro.cli(Experiment))
