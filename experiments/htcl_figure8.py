"""Figure 8: HTCL beside FedAvg and FedProx on Split-MNIST, around SER and DER.

    python experiments/htcl_figure8.py [--data-dir DIR] [--scale paper]

Takes two minutes on one core after Table 1's script.
"""

import tyro

from papers.htcl import Study
from papers.panels import plot_panels

WRAPPERS = ("", "+fedavg", "+fedprox", "+htcl", "+htcl-mem")
MEASURES = {"accuracy": "a task's final accuracy (%)", "order_std": "its std over orders"}

if __name__ == "__main__":
    study = tyro.cli(Study)
    methods = [
        learner + wrapper
        for learner in study.select_by_scale(("ser", "der"))
        for wrapper in WRAPPERS
    ]
    tables = study.run("mnist", methods, orders=study.select_by_scale([20], paper=[120])[0])
    worst_task_accuracy = tables.by_task.groupby("method")["accuracy"].min().rename("worst_task")
    table = tables.summary[["method", "accuracy", "order_std"]].join(
        worst_task_accuracy, on="method"
    )
    study.write_outputs(
        "figure8", table, plot_panels(tables.by_task, "task", MEASURES, "method", kind="dot")
    )
