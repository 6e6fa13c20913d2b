"""`+htcl-mem` at its defaults on every named dataset, beside a tuned buffer of the same bytes.

    python experiments/mem_results.py [--data-dir DIR] [--only NAME ...]

Takes about half an hour on one core, and resumes if it is stopped. docs/results.md has the table.
"""

from dataclasses import replace
from pathlib import Path

import tyro

import htcl_jax
from htcl_jax import Experiment

METHODS, BUFFER_METHODS = ("ser+htcl-mem", "joint"), ("ser+same-bytes", "er+same-bytes")
SEEDS = (0, 1, 2)
PIXEL_STUDY = Experiment(
    "cifar100",
    scenario="class",
    classes_per_task=4,
    tasks=5,
    model="convnet",
    hidden=(32, 64, 128),
    methods=("er:buffer=10+htcl-mem:budget=310000", "joint:schedule=cosine,epochs=20"),
)
# Each study, and the replay baselines whose learning rate is tuned for it.
STUDIES = {
    "mnist": (Experiment("mnist", methods=METHODS, orders=4, seeds=SEEDS), BUFFER_METHODS[:1]),
    "mnist-class": (
        Experiment("mnist", scenario="class", methods=METHODS, orders=4, seeds=SEEDS),
        BUFFER_METHODS[:1],
    ),
    "cifar100": (Experiment("cifar100", methods=METHODS, orders=3, seeds=SEEDS), BUFFER_METHODS),
    "cifar100-pixels": (replace(PIXEL_STUDY, orders=2, seeds=SEEDS), ("er:buffer=100",)),
    "digits": (Experiment(methods=METHODS, orders=8, seeds=SEEDS), BUFFER_METHODS),
    "sine": (Experiment("sine", methods=METHODS, orders=4, seeds=SEEDS), BUFFER_METHODS),
    "cora": (Experiment("cora", methods=METHODS, seeds=SEEDS, orders=2), BUFFER_METHODS),
    "20newsgroups": (Experiment("20newsgroups", methods=METHODS, orders=2), BUFFER_METHODS),
    "tiny-imagenet": (Experiment("tiny-imagenet", methods=METHODS, orders=1), BUFFER_METHODS),
    "permuted-mnist": (
        Experiment("permuted-mnist", methods=METHODS, orders=1, tasks=3),
        BUFFER_METHODS[:1],
    ),
    "rotated-mnist": (
        Experiment("rotated-mnist", methods=METHODS, orders=1, tasks=3),
        BUFFER_METHODS[:1],
    ),
}
TINY_STUDY = Experiment(methods=("ncm",), tasks=2, hidden=(4,), epochs=1), ("finetune",)


def main(
    data_dir: Path | None = None, only: tuple[str, ...] = tuple(STUDIES), tiny: bool = False
) -> None:
    """Runs the studies named in `only`. `tiny` runs a smoke test instead."""
    for name in ("tiny",) if tiny else only:
        study, buffer_methods = TINY_STUDY if tiny else STUDIES[name]
        study = replace(study, keep_mb=0, out=Path(f"runs/mem-{name}"))
        if study.data not in ("digits", "sine"):
            study = replace(study, data_dir=data_dir)
        htcl_jax.run(study)
        learning_rates = [
            float(f"{factor * study.defaults()['lr']:.2g}") for factor in (0.1, 0.3, 1, 3)
        ]
        print(name)
        htcl_jax.show(
            htcl_jax.tune(replace(study, methods=buffer_methods), {"lr": learning_rates}).results
        )


if __name__ == "__main__":
    tyro.cli(main)
