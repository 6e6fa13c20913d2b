"""scikit-learn's bundled handwritten digits (Alpaydin and Kaynak, UCI, 1998)."""

from pathlib import Path

import numpy as np

from continual_jax.data.split import Part, Split, hold_out
from continual_jax.errors import require


def load(part: Part, data_dir: Path | None = None) -> Split:
    """Loads `part`: images `[N, 8, 8, 1]` with values from 0 to 16, and their labels.

    A fixed fifth of each class is the test set. `data_dir` must be None.
    """
    from sklearn.datasets import load_digits

    require(data_dir is None, "the digits are bundled and use no --data-dir: is --data missing?")
    x, y = load_digits(return_X_y=True)
    train, test = hold_out(Split(x.reshape(-1, 8, 8, 1).astype(np.uint8), y.astype(np.int32)), 0.2)
    return train if part == "train" else test
