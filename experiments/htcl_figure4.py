"""Figure 4: DER on the ten tasks of Split CIFAR-100: each task's accuracy and spread.

    python experiments/htcl_figure4.py [--data-dir DIR] [--scale paper]

Takes seconds after Table 1's script, whose work it reuses.
"""

import tyro

from papers.htcl import Study
from papers.panels import plot_panels

METHODS = ("der", "der+htcl:levels=3", "der+htcl", "der+htcl-mem")
MEASURES = {"accuracy": "a task's final accuracy (%)", "order_std": "its std over orders"}

if __name__ == "__main__":
    study = tyro.cli(Study)
    table = study.run("cifar100", study.select_by_scale(METHODS)).by_task
    study.write_outputs(
        "figure4", table, plot_panels(table, "task", MEASURES, "method", kind="dot")
    )
