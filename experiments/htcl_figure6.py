"""Figure 6: how far each task's final result moves with the order, for four learners and domains.

    python experiments/htcl_figure6.py [--data-dir DIR] [--scale paper]

Takes nine minutes on one core. For the sine waves, accuracy is variance explained.
"""

import tyro

from papers.htcl import Study, concatenate_tables
from papers.panels import plot_panels

DATA = ("mnist", "20newsgroups", "sine", "cora")
LEARNERS = ("er", "ewc", "mer", "bcl")

if __name__ == "__main__":
    study = tyro.cli(Study)
    (order_count,) = study.select_by_scale([12], paper=[50])
    tables = concatenate_tables(
        [
            study.run(
                data,
                study.select_by_scale(LEARNERS),
                orders="all" if data == "cora" else order_count,
                seeds=(0,),
            )
            for data in study.select_by_scale(DATA)
        ]
    )
    by_task = tables.final_accuracy.groupby(["data", "method", "task"], sort=False)["accuracy"]
    table = by_task.agg(["min", "median", "max"]).reset_index()
    label = {"accuracy": "final accuracy (%)"}
    study.write_outputs(
        "figure6", table, plot_panels(tables.final_accuracy, "task", label, "method", "data", "box")
    )
