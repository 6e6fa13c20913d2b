"""Figure 3 (c): how error grows with the levels, for both ways of fitting, on CIFAR-100.

    python experiments/casper_figure3c.py [--data-dir DIR] [--scale paper]

Takes about a minute. The same 16 tasks are stored at each fan-out, so only the depth differs.
"""

import tyro

from papers.casper import CasperStudy
from papers.panels import plot_panels

LABELS = {"accuracy_final": "final accuracy (%)", "worst_output_error": "worst output error"}

if __name__ == "__main__":
    study = tyro.cli(CasperStudy)
    fan_outs = study.select_by_scale((2, 3, 4, 16))
    options = [{"fit": fit, "fan_out": n} for fit in ("through", "levelwise") for n in fan_outs]
    table = study.run_ablation("cifar100", options, tasks=16, batch=16)
    table = table[["fit", "levels", "accuracy_trained", *LABELS]]
    study.write_outputs("figure3c", table, plot_panels(table, "levels", LABELS, "fit"))
