"""Accuracy against carried bytes on Split-MNIST, for each kind of method.

    python experiments/choosing.py [--data-dir DIR]

Takes about five minutes on one core. docs/results.md has the plot.
"""

import tyro

import htcl_jax
from htcl_jax.reports.plots import plot_bytes

CURVES = {
    "mixture": [f"mixture:budget={budget}" for budget in (20_000, 70_000, 300_000)],
    "SER + htcl-mem": [f"ser+htcl-mem:budget={budget}" for budget in (70_000, 300_000)],
    "SER, with raw images": ["ser", "ser:lr=0.003+same-bytes:budget=300000"],
    **{name: [name] for name in ("ranpac", "fecam", "slda", "ncm")},
}
SWEEP = htcl_jax.Experiment(
    "mnist", methods=tuple(m for methods in CURVES.values() for m in methods), orders=2, keep_mb=0
)

if __name__ == "__main__":
    results, directory = htcl_jax.run(tyro.cli(htcl_jax.Experiment, default=SWEEP))
    htcl_jax.show(results)
    figure = plot_bytes(results.summary, CURVES)
    figure.axes[0].set(xlim=(10, 30_000), xscale="log")
    figure.axes[0].legend(loc="lower right", frameon=False, fontsize="small")
    figure.savefig(directory / "bytes.png", dpi=110)
    print(f"bytes.png is in {directory}")
