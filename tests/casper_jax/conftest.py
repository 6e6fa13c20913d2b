import jax
import numpy as np
import pytest

from casper_jax import Cascade

# Tests share these settings and one layout, and so their compilations.
SMALL = {"fan_out": 2, "width": 32, "chunk": 32, "steps": 120, "tolerance": 0.05}


class Family:
    """Makes 32-6-2 networks that differ from the seeded start by a low-rank, fine-tuning update."""

    def __init__(self):
        zeros = {
            "Dense_0": {"kernel": np.zeros((32, 6), "f4"), "bias": np.zeros(6, "f4")},
            "Dense_1": {"kernel": np.zeros((6, 2), "f4")},
        }
        self.start = jax.device_get(Cascade().initial(zeros))

    def make_cascade(self, **settings):
        return Cascade(**SMALL | settings)

    def make_fine_tuned(self, seed):
        rng = np.random.default_rng(seed)
        params = jax.tree.map(lambda x: x + 0.02 * rng.normal(size=x.shape[-1]), self.start)
        params["Dense_0"]["kernel"] += 0.1 * np.outer(rng.normal(size=32), np.linspace(-1, 1, 6))
        return jax.tree.map(np.float32, params)

    def make_independent(self, seed):
        rng = np.random.default_rng(seed)
        return jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f4"), self.start)

    @staticmethod
    def apply(params, x):
        hidden = jax.nn.relu(x @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"])
        return hidden @ params["Dense_1"]["kernel"]

    @staticmethod
    def compute_weight_error(actual, original):
        """Returns the maximum relative L2 error over the arrays of `actual` and `original`."""
        errors = jax.tree.map(
            lambda a, b: np.linalg.norm(np.float64(a) - b) / np.linalg.norm(np.float64(b)),
            actual,
            original,
        )
        return max(jax.tree.leaves(errors))


@pytest.fixture(scope="session")
def family():
    return Family()
