"""Table 2: BCL's accuracy on each task of Split-MNIST, step by step, in two orders.

    python experiments/htcl_table2.py [--data-dir DIR] [--scale paper]

Takes two minutes. Tasks are numbered from 0, and the paper's from 1.
"""

import tyro

from papers.htcl import Study, concatenate_tables
from papers.panels import plot_panels

ORDERS = ((4, 0, 1, 2, 3), (0, 4, 1, 2, 3))

if __name__ == "__main__":
    study = tyro.cli(Study)
    steps = concatenate_tables(
        [study.run("mnist", ["bcl"], order=order) for order in ORDERS]
    ).accuracy
    table = steps.pivot_table("accuracy", ["order", "step"], "task", sort=False)
    table["mean"] = table.mean(axis=1)
    figure = plot_panels(steps, "step", {"accuracy": "accuracy on a task (%)"}, "task", "order")
    study.write_outputs("table2", table.reset_index(), figure)
