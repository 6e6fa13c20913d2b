"""Our base learners on the protocol of Buzzega et al. (2020), Table 4: class-incremental MNIST.

    python experiments/der_baselines.py [--data-dir DIR]

Takes a few minutes. docs/results.md sets the table beside the published one.
"""

import tyro

import htcl_jax

PROTOCOL = htcl_jax.Experiment(
    data="mnist",
    scenario="class",
    methods=(
        "finetune:lr=0.03",
        "er:lr=0.01,replay_batch=10,fill=step",
        "der:lr=0.03,replay_batch=10,alpha=0.2,fill=step",
        "derpp:lr=0.03,replay_batch=128,alpha=0.2,beta=1,fill=step",
        "gem:lr=0.01,margin=1",
        "agem:lr=0.1,replay_batch=128",
    ),
    order=("0-1-2-3-4",),
    seeds=(0, 1, 2, 3, 4),
    hidden=(100, 100),
    normalize="none",
    validation=0,
    epochs=1,
    batch_size=10,
    momentum=0,
    weight_decay=0,
    buffer=200,
)

if __name__ == "__main__":
    results, _ = htcl_jax.run(tyro.cli(htcl_jax.Experiment, default=PROTOCOL))
    print(results.runs.groupby("method", sort=False)["accuracy"].agg(["mean", "std"]).round(2))
