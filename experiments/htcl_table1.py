"""Table 1: seven learners on four datasets, alone, with L2, with L3 and with `+htcl-mem`.

    python experiments/htcl_table1.py [--data-dir DIR] [--scale paper]

Takes about two hours on one core. docs/results.md sets the table beside the paper's.
"""

import tyro

from papers.htcl import Study, concatenate_tables
from papers.panels import plot_panels

DATA = ("mnist", "cora", "20newsgroups", "cifar100")
LEARNERS = ("ser", "der", "er", "icarl", "dualnet", "sr", "ewc")
WRAPPERS = ("", "+htcl", "+htcl:levels=3", "+htcl-mem")
MEASURES = {"accuracy": "final accuracy (%)", "order_std": "std over orders"}
EXTRA_COLUMNS = ["forgetting", "forgetting_at_groups", "carried_bytes", "diverged", "settings"]

if __name__ == "__main__":
    study = tyro.cli(Study)
    methods = [
        learner + wrapper for learner in study.select_by_scale(LEARNERS) for wrapper in WRAPPERS
    ]
    table = concatenate_tables(
        [study.run(data, methods) for data in study.select_by_scale(DATA)]
    ).summary
    table[["learner", "wrapper"]] = table["method"].str.partition("+")[[0, 2]].replace("", "alone")
    figure = plot_panels(table, "learner", MEASURES, "wrapper", "data", "dot")
    study.write_outputs("table1", table[["data", "method", *MEASURES, *EXTRA_COLUMNS]], figure)
