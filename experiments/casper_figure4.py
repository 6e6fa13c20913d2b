"""Figure 4: accuracy against the fraction of earlier networks that each addition replays.

    python experiments/casper_figure4.py [--data-dir DIR] [--scale paper]

Takes about two minutes. By default 20 tasks are added, five at a time.
"""

import pandas as pd
import tyro

from papers.casper import CasperStudy
from papers.panels import plot_panels

if __name__ == "__main__":
    study = tyro.cli(CasperStudy)
    fractions = study.select_by_scale(
        (0.2, 0.6, 0.8, 1.0), paper=[tenths / 10 for tenths in range(11)]
    )
    fan_outs = study.select_by_scale((5, 20), paper=(5, 10, 25))
    options = [{"fan_out": n, "replay": fraction} for n in fan_outs for fraction in fractions]
    overrides = {} if study.scale == "paper" else {"tasks": 20}
    datasets = study.select_by_scale(("cifar100", "tiny-imagenet"))
    table = pd.concat(study.run_ablation(data, options, **overrides) for data in datasets)
    table = table[["data", "fan_out", "replay", "accuracy_trained", "accuracy_final"]]
    plot_table = table.assign(fan_out="fan-out " + table["fan_out"].astype(str))
    label = {"accuracy_final": "final accuracy (%)"}
    study.write_outputs(
        "figure4", table, plot_panels(plot_table, "replay", label, "fan_out", "data")
    )
