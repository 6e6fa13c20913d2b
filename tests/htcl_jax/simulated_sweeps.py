"""Sweeps with known effects. `python -m tests.htcl_jax.simulated_sweeps` prints error rates.

Every prefix of an order has normal noise for each seed. An effect of one of `SHAPES` is added, from
one of `EFFECT_SOURCES`. Two methods have either the same effect or independent ones.
"""

import functools
import itertools
import math

import numpy as np
import pandas as pd

from htcl_jax import statistics

SHAPES = {
    "normal": lambda rng, size: 3 * rng.normal(size=size),
    "skewed": lambda rng, size: -2 * rng.lognormal(size=size),
    "heavy-tailed": lambda rng, size: 2 * rng.standard_t(2.5, size),
    "two-peaked": lambda rng, size: -10.0 * (rng.random(size) < 0.3),
    "rare collapse": lambda rng, size: -20.0 * (rng.random(size) < 1 / 30),
}
# How many first tasks determine the effect, and whether it is the same with every seed.
EFFECT_SOURCES = {
    "order": (None, True),
    "first pair": (2, True),
    "run": (None, False),
    "first task with a seed": (1, False),
}
DESIGNS = [
    (2, 5, 30),
    (2, 5, 120),
    (3, 3, 6),
    (3, 5, 6),
    (3, 5, 12),
    (3, 5, 30),
    (3, 5, 120),
    (5, 5, 6),
    (5, 5, 20),
]


@functools.cache
def list_all_orders(task_count):
    return np.array(list(itertools.permutations(range(task_count))))


def sample_prefix_effects(draw, rng, seed_count, orders, length):
    """Returns effects `[seeds, orders]`, equal for orders with the same first `length` tasks."""
    task_count = orders.shape[1]
    length = length or task_count - 1
    return draw(rng, (seed_count, task_count**length))[
        :, orders[:, :length] @ task_count ** np.arange(length)
    ]


def simulate_equal_methods(rng, shape, source, is_shared, seed_count, task_count, order_count):
    """Returns accuracies `[2, seeds, orders]` of equal mean and spread, and the orders."""
    (length, is_seed_independent) = EFFECT_SOURCES[source]
    orders = rng.permutation(list_all_orders(task_count))[:order_count]
    # Renaming the tasks moves lasting effects to other orders, and keeps their mean and spread.
    paired_orders = np.r_[orders, orders if is_shared else rng.permutation(task_count)[orders]]
    if is_seed_independent or is_shared:
        effects = sample_prefix_effects(
            SHAPES[shape], rng, 1 if is_seed_independent else seed_count, paired_orders, length
        )
        effects = np.array(np.split(effects, 2, axis=1))
    else:
        effects = sample_prefix_effects(SHAPES[shape], rng, 2 * seed_count, orders, length).reshape(
            2, seed_count, -1
        )
    noise = sum(
        sample_prefix_effects(SHAPES["normal"], rng, 2 * seed_count, orders, n)
        for n in range(1, task_count)
    )
    scale = 10 ** rng.uniform(-1, 0) / 3 / math.sqrt(task_count - 1)
    return 90 + effects + scale * noise.reshape(2, seed_count, -1), orders


def estimate_claim_rates(kind, design, trial_count, scale=1.0):
    """Returns how often the tests report a mean difference, a spread ratio and an extreme order.

    The first method's accuracies are multiplied by `scale` before the spreads are compared.
    """
    rng, claims = np.random.default_rng(0), []
    for _ in range(trial_count):
        (a, b), orders = simulate_equal_methods(rng, *kind, *design)
        sample = math.factorial(design[1]), 0.95, orders[:, 0]
        mean = statistics.mean_interval(a - b, *sample)
        ratio = statistics.spread_ratio(scale * a, b, *sample)
        has_extreme_order = any(
            statistics._find_significant_maximum(x, orders[:, 0], 0.025) is not None
            for x in (a, -a)
        )
        claims.append(
            (mean.low > 0 or mean.high < 0, ratio.low > 1 or ratio.high < 1, has_extreme_order)
        )
    return np.mean(claims, axis=0)


def estimate_miss_rate(shape, order_count, trial_count):
    """Returns the percentage of ratio intervals that miss, for normal against `shape` effects."""
    rng, miss_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        effects = np.array([SHAPES[name](rng, (1, 120)) for name in ("normal", shape)])
        a, b = effects + rng.normal(0, 0.5, (2, 100, 120))
        _, low, high = statistics.spread_ratio(a[:3, :order_count], b[:3, :order_count], 120)
        miss_count += not low <= a.std(axis=1).mean() / b.std(axis=1).mean() <= high
    return 100 * miss_count / trial_count


def tabulate_rates(design, trial_count):
    """Returns percentages: false positives (mean and maximum over kinds of effect), then power."""
    kinds = list(itertools.product(SHAPES, EFFECT_SOURCES, (False, True)))
    false_rates = 100 * np.array(
        [estimate_claim_rates(kind, design, trial_count) for kind in kinds]
    )
    chance_rates = false_rates[[not EFFECT_SOURCES[source][1] for _, source, _ in kinds], 2]
    columns = {"difference": false_rates[:, 0], "ratio": false_rates[:, 1], "order": chance_rates}
    return {name: f"{rate.mean():.1f} ({rate.max():.1f})" for name, rate in columns.items()} | {
        f"a third, {shape}": round(
            100 * estimate_claim_rates((shape, "order", False), design, trial_count, 1 / 3)[1]
        )
        for shape in ("normal", "skewed")
    }


if __name__ == "__main__":
    print(pd.DataFrame({design: tabulate_rates(design, 500) for design in DESIGNS}).T.to_string())
    print(
        pd.DataFrame(
            {n: {s: estimate_miss_rate(s, n, 500) for s in SHAPES} for n in (30, 100, 120)}
        )
    )
