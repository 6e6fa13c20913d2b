"""Figure 3 (a): accuracy against the hypernetworks' width, on CIFAR-100.

    python experiments/casper_figure3a.py [--data-dir DIR] [--scale paper]

Takes about a minute. By default 25 tasks are added at once, which makes two levels.
"""

import tyro

from papers.casper import CasperStudy
from papers.panels import plot_panels

if __name__ == "__main__":
    study = tyro.cli(CasperStudy)
    widths = study.select_by_scale((16, 32, 64, 128), paper=(32, 64, 100, 128, 192, 256))
    options = [{"fit": fit, "width": w} for fit in ("through", "levelwise") for w in widths]
    overrides = {} if study.scale == "paper" else {"tasks": 25, "batch": 25}
    table = study.run_ablation("cifar100", options, **overrides)
    table = table[["fit", "width", "accuracy_trained", "accuracy_final", "stored_bytes"]]
    label = {"accuracy_final": "final accuracy (%)"}
    study.write_outputs("figure3a", table, plot_panels(table, "width", label, "fit"))
