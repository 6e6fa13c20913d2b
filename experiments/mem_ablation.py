"""What each part of `+htcl-mem` adds. With `--evaluate validation`, this chose its defaults.

    python experiments/mem_ablation.py [--data SOURCE] [--data-dir DIR] [--orders N]

Takes two or three minutes on one core. docs/results.md has the table.
"""

import tyro

import htcl_jax

ABLATED_OPTIONS = ("steps=0", "memory=exemplars", "drawn=1", "layers=true", "search=false")
ABLATION = htcl_jax.Experiment(
    methods=("ser", "ser+htcl-mem", *(f"ser+htcl-mem:{change}" for change in ABLATED_OPTIONS)),
    orders=2,
    keep_mb=0,
)

if __name__ == "__main__":
    htcl_jax.show(htcl_jax.run(tyro.cli(htcl_jax.Experiment, default=ABLATION))[0])
