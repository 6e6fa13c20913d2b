"""Figure 3: SER on Split-MNIST with two to five levels: accuracy, spread, forgetting and time.

    python experiments/htcl_figure3.py [--data-dir DIR] [--scale paper]

Takes five minutes on one core.
"""

import tyro

from papers.htcl import Study
from papers.panels import plot_panels

MEASURES = {
    "accuracy": "final accuracy (%)",
    "order_std": "std over orders",
    "forgetting_at_groups": "forgetting at group ends",
    "seconds_per_order": "seconds an order, work shared",
}

if __name__ == "__main__":
    study = tyro.cli(Study)
    levels = [f"ser+htcl:levels={count}" for count in study.select_by_scale((2, 3, 4, 5))]
    tables = study.run("mnist", ["ser", *levels, "ser+htcl-mem"])
    table = tables.summary.assign(seconds_per_order=lambda t: t["seconds"] / t["orders"])
    table = table[["method", *MEASURES]]
    study.write_outputs("figure3", table, plot_panels(table, "method", MEASURES, kind="dot"))
    spread = {"order_std": "a task's std over orders"}
    figure = plot_panels(tables.by_task, "task", spread, "method", kind="dot")
    study.write_outputs("figure3b", tables.by_task, figure)
