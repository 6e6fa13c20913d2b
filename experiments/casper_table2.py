"""Table 2: the time that it takes to add every task to a cascade, compilation included.

    python experiments/casper_table2.py [--data-dir DIR] [--scale paper]

After Figure 2's scripts it takes a minute, and alone about half an hour. Training the task
networks is not counted.
"""

import pandas as pd
import tyro

from papers.casper import CasperStudy
from papers.panels import plot_panels

if __name__ == "__main__":
    study = tyro.cli(CasperStudy)
    runs = [
        study.run(data, ["casper"])
        for data in study.select_by_scale(("cifar100", "tiny-imagenet", "brax"))
    ]
    table = pd.concat(run.summary for run in runs).assign(minutes=lambda t: t["seconds"] / 60)
    additions = pd.concat(run.additions for run in runs)
    figure = plot_panels(additions, "tasks", {"seconds": "seconds for an addition"}, "data")
    study.write_outputs("table2", table[["data", "tasks", "levels", "minutes"]], figure)
