"""Figure 2 (a, b): Casper beside HNet, partial hypernetworks, EWC and GEM, as tasks accumulate.

    python experiments/casper_figure2.py [--data-dir DIR] [--scale paper]

Takes about twenty minutes, mostly to tune the baselines. Both hypernetworks get as
many bytes as the cascade. docs/results.md has the table.
"""

import pandas as pd
import tyro

from papers.casper import CasperStudy
from papers.panels import plot_panels

COLUMNS = ["data", "method", "accuracy_trained", "accuracy_final", "stored_bytes", "seconds"]

if __name__ == "__main__":
    study, runs = tyro.cli(CasperStudy), []
    for data in study.select_by_scale(("tiny-imagenet", "cifar100")):
        budget = study.run(data, ["casper"]).summary["stored_bytes"].max()
        baselines = study.tune_baselines(
            data, study.select_by_scale(("hnet", "partial", "ewc", "gem")), budget
        )
        runs.append(study.run(data, ["casper", *baselines]))
    additions = pd.concat(run.additions for run in runs)
    is_last = additions["tasks"] == additions.groupby("data")["tasks"].transform("max")
    seconds = additions[is_last].groupby(["data", "method"])["seconds"].mean()
    table = pd.concat(run.summary for run in runs)[COLUMNS]
    table = table.join(seconds.rename("last_addition_seconds"), on=["data", "method"])
    additions["method"] = additions["method"].str.partition(":")[0]
    label = {"accuracy": "mean accuracy so far (%)"}
    study.write_outputs("figure2", table, plot_panels(additions, "tasks", label, "method", "data"))
