"""Generated tables whose columns are of the kinds that users have."""

import numpy as np
import pandas as pd

# Each maps a generator and the labels `[N]` to one column, which may depend on the label.
COLUMN_KINDS = {
    "normal": lambda r, y: r.normal(size=len(y)) + r.normal(size=4)[y],
    "rare flag": lambda r, y: (r.random(len(y)) < 0.02).astype(int),
    "informative flag": lambda r, y: (r.random(len(y)) < r.beta(0.7, 1.5, 4)[y]).astype(int),
    "count": lambda r, y: r.poisson(np.exp(r.normal(0, 0.6, 4))[y]),
    "skewed": lambda r, y: np.exp(1.5 * r.normal(size=len(y)) + r.normal(size=4)[y]),
    "category": lambda r, y: [f"level {k}" for k in r.zipf(1.5, len(y)) % 12],
    "class category": lambda r, y: [f"kind {k}" for k in y + r.integers(0, 3, len(y))],
}


def make_table(kinds, sizes, seed, separation=2.5):
    """Returns four classes of `sizes` rows, with four normal columns and one of each of `kinds`."""
    rng, y = np.random.default_rng(seed), np.repeat(np.arange(4), sizes)
    x = separation * np.eye(4)[y] + rng.normal(size=(len(y), 4))
    table = pd.DataFrame(x, columns=list("abcd"))
    columns = {f"x{index}": COLUMN_KINDS[kind](rng, y) for index, kind in enumerate(kinds)}
    return table.assign(**columns, label=y)


def make_format_2_table():
    """Returns the table of the fixture format-2.zip, which release 0.3 read in another way."""
    rng, y = np.random.RandomState(0), np.repeat(np.arange(4), [40, 12, 40, 12])
    columns = {
        "mass": (y + rng.normal(size=len(y))).round(3),
        "genotype": rng.choice(["AA", "Aa", "bb"], len(y)),
        "note": rng.choice(["दिन मेल", "दान माल", "red"], len(y)),
        "patient_id": np.arange(len(y)) // 2,
    }
    return pd.DataFrame(columns).assign(label=y)
