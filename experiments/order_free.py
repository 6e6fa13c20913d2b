"""The order-independent learners at their defaults, on each named dataset.

    python experiments/order_free.py [--data-dir DIR] [--only NAME ...]

All orders give the same result, so one is run. Takes about ten minutes on one core.
docs/results.md has the table.
"""

from dataclasses import replace
from pathlib import Path

import tyro

import htcl_jax
from htcl_jax import Experiment

RANPAC = "ranpac:balance=false"  # As published.
DENSE_INPUT_METHODS = ("ncm", "slda", "fecam", RANPAC, "mixture")
STUDIES = {
    "mnist": Experiment("mnist", methods=DENSE_INPUT_METHODS),
    "mnist-class": Experiment("mnist", scenario="class", methods=DENSE_INPUT_METHODS),
    "cifar100": Experiment("cifar100", methods=DENSE_INPUT_METHODS),
    "cifar100-class": Experiment("cifar100", scenario="class", methods=DENSE_INPUT_METHODS),
    "digits": Experiment("digits", methods=DENSE_INPUT_METHODS),
    "cora": Experiment("cora", methods=("ncm", "slda", RANPAC, "mixture", "bayes")),
    "20newsgroups": Experiment("20newsgroups", methods=("ncm", RANPAC, "bayes")),
    "sine": Experiment("sine", methods=("ridge", "ranpac")),
}
TINY_STUDY = Experiment(methods=("finetune", "ncm"), tasks=2, hidden=(4,), epochs=1)


def main(
    data_dir: Path | None = None, only: tuple[str, ...] = tuple(STUDIES), tiny: bool = False
) -> None:
    """Runs the studies named in `only`. `tiny` runs a smoke test instead."""
    for name in ("tiny",) if tiny else only:
        study = TINY_STUDY if tiny else STUDIES[name]
        study = replace(study, orders=1, keep_mb=0, only=True, out=Path(f"runs/order-free-{name}"))
        if study.data not in ("digits", "sine"):
            study = replace(study, data_dir=data_dir)
        print(name)
        htcl_jax.show(htcl_jax.run(study)[0])


if __name__ == "__main__":
    tyro.cli(main)
