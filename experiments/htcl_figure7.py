"""Figure 7: ER, DER and SER at several buffer sizes, alone and with HTCL.

    python experiments/htcl_figure7.py [--data-dir DIR] [--scale paper]

Takes seven minutes on one core after Table 1's script.
"""

import tyro

from papers.htcl import Study, concatenate_tables
from papers.panels import plot_panels

if __name__ == "__main__":
    study = tyro.cli(Study)
    buffers = {
        "mnist": study.select_by_scale((50, 500), paper=(30, 50, 100, 200, 500)),
        "cifar100": study.select_by_scale((50, 500, 1000), paper=(50, 200, 1000)),
    }
    overrides = {} if study.scale == "paper" else {"orders": 4}
    results = []
    for data in study.select_by_scale(list(buffers)):
        methods = [
            f"{learner}:buffer={buffer}{wrapper}"
            for learner in study.select_by_scale(("ser", "der", "er"))
            for buffer in buffers[data]
            for wrapper in ("", "+htcl", "+htcl-mem")
        ]
        results.append(study.run(data, methods, **overrides))
    table = concatenate_tables(results).summary
    table["buffer"] = table["method"].str.extract(r"buffer=(\d+)").astype(int)
    table["method"] = table["method"].str.replace(r":buffer=\d+", "", regex=True)
    table = table[["data", "method", "buffer", "accuracy", "order_std"]]
    figure = plot_panels(table, "buffer", {"accuracy": "final accuracy (%)"}, "method", "data")
    study.write_outputs("figure7", table, figure)
