"""Our base learners on the protocol of Hsu et al. (2018), Table 2: domain-incremental MNIST.

    python experiments/hsu_baselines.py [--data-dir DIR]

Takes a few minutes. docs/results.md sets the table beside the published one.
"""

import tyro

import htcl_jax

PROTOCOL = htcl_jax.Experiment(
    data="mnist",
    # The strengths are those of the authors' scripts. Their EWC penalty has no factor of ½.
    methods=("finetune", "ewc:strength=200", "si:strength=3000", "lwf", "er:buffer=1100", "joint"),
    order=("0-1-2-3-4",),
    seeds=(0, 1, 2, 3, 4),
    hidden=(400, 400),
    validation=0,
    epochs=4,
    batch_size=128,
    optimizer="adam",
    lr=1e-3,
    weight_decay=0,
)

if __name__ == "__main__":
    results, _ = htcl_jax.run(tyro.cli(htcl_jax.Experiment, default=PROTOCOL))
    print(results.runs.groupby("method", sort=False)["accuracy"].agg(["mean", "std"]).round(2))
