"""SER alone, with L2 and with L3, on all 120 orders of Split-MNIST at the settings of Table 4.

    python experiments/split_mnist.py [--data-dir DIR]

Takes 10 to 20 minutes on two cores, and resumes if it is stopped. docs/results.md has the table.
"""

import tyro

import htcl_jax

TABLE_1 = htcl_jax.Experiment(
    data="mnist", methods=("ser", "ser+htcl", "ser+htcl:levels=3"), orders="all"
)

if __name__ == "__main__":
    results, directory = htcl_jax.run(tyro.cli(htcl_jax.Experiment, default=TABLE_1))
    htcl_jax.show(results)
    print(f"Saved in {directory}")
