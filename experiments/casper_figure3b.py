"""Figure 3 (b): whether the arrangement of hidden nodes helps, on CIFAR-100, over three seeds.

    python experiments/casper_figure3b.py [--data-dir DIR] [--scale paper]

Takes about two minutes. By default 25 tasks are added at once, which makes two levels.
"""

import tyro

from papers.casper import CasperStudy
from papers.panels import plot_panels

if __name__ == "__main__":
    study = tyro.cli(CasperStudy)
    arrangements = study.select_by_scale(("sdr", "complementary", "random", "none"))
    options = [
        {"fit": fit, "arrangement": name}
        for fit in ("through", "levelwise")
        for name in arrangements
    ]
    overrides = {} if study.scale == "paper" else {"tasks": 25, "batch": 25}
    table = study.run_ablation(
        "cifar100", options, seeds=study.select_by_scale((0, 1, 2)), **overrides
    )
    table = table[["fit", "arrangement", "accuracy_trained", "accuracy_final", "std"]]
    labels = {"accuracy_final": "final accuracy (%)", "std": "its std over seeds"}
    study.write_outputs(
        "figure3b", table, plot_panels(table, "arrangement", labels, "fit", kind="dot")
    )
