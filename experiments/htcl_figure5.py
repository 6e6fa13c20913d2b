"""Figure 5: ER's forgetting (Eq. 12) after each number of tasks, in four domains.

    python experiments/htcl_figure5.py [--data-dir DIR] [--scale paper]

Takes under a minute after Table 1's script.
For the sine waves, forgetting is in points of variance explained.
"""

import tyro

from htcl_jax.statistics import forgetting_by_step
from papers.htcl import Study, concatenate_tables
from papers.panels import plot_panels

DATA = ("cifar100", "20newsgroups", "cora", "sine")

if __name__ == "__main__":
    study = tyro.cli(Study)
    accuracy = concatenate_tables(
        [study.run(data, ["er"]) for data in study.select_by_scale(DATA)]
    ).accuracy
    table = accuracy.groupby("data", sort=False).apply(forgetting_by_step).reset_index(level=0)
    figure = plot_panels(table, "tasks", {"forgetting": "forgetting (points)"}, "data")
    study.write_outputs("figure5", table, figure)
