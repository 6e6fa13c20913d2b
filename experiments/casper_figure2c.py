"""Figure 2 (c): ten Brax policies in one cascade, compared with other storage methods.

    python experiments/casper_figure2c.py [--scale paper]

Takes about 35 minutes on one core. It runs what `casper run --data brax` does.
"""

import tyro

import casper_jax
from papers.casper import CasperStudy
from papers.panels import plot_panels

METHODS = casper_jax.Experiment(data="brax").chosen_methods
COLUMNS = ["method", "loss", "loss_low", "loss_high", "worst_drop", "stored_bytes", "in_root"]

if __name__ == "__main__":
    study = tyro.cli(CasperStudy)
    results = study.run("brax", study.select_by_scale(METHODS))
    casper_jax.show(results)
    label = {"accuracy": "mean normalised return so far (%)"}
    figure = plot_panels(results.additions, "tasks", label, "method")
    study.write_outputs("figure2c", results.summary[COLUMNS], figure)
