import flax.linen as nn
import jax
import numpy as np
import pytest

from continual_jax.kernels import accelerator, cpu
from tests.toys import assert_trees_close

pytestmark = pytest.mark.usefixtures("optimised")
PARTITIONED = nn.with_partitioning(nn.initializers.normal(), ("model", None))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv(3, (3, 3), strides=2), (2, 7, 6, 2)),
        (nn.Conv(3, (2, 3), strides=(1, 2), padding="VALID", use_bias=False), (2, 5, 6, 2)),
        (nn.Conv(3, (3, 3), padding=[(0, 2), 1]), (2, 4, 4, 1)),
        (nn.Conv(2, (4,), padding=1), (2, 6, 3)),
        (nn.Conv(2, (3, 3), kernel_dilation=2), (1, 6, 6, 2)),
        (nn.Conv(4, (3, 3), feature_group_count=2), (1, 4, 4, 2)),
        (nn.Conv(2, (3,), padding="CIRCULAR"), (1, 5, 2)),
        (nn.Conv(2, (3, 3)), (4, 16, 16, 2)),
        (nn.Conv(2, (3, 2), strides=(1, 2), padding=[(2, 0), (0, 1)]), (2, 5, 6, 3)),
        (nn.Conv(2, (2, 2, 3), padding="VALID"), (2, 3, 4, 4, 2)),
        (nn.Conv(2, (3, 3), kernel_init=PARTITIONED), (2, 4, 4, 2)),
        (nn.Dense(2, kernel_init=PARTITIONED), (3, 5)),
        (nn.Dense(2), (3, 5, 20)),
        (nn.Dense(2, dot_general=lambda *a, **k: 2 * jax.lax.dot_general(*a, **k)), (3, 5)),
    ],
)
def test_a_layer_computed_by_matmul_matches_flax_values_and_gradients(layer, shape, float64):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), shapes)

    def make_value_and_grad():
        return jax.jit(jax.value_and_grad(lambda v, x: (layer.apply(v, x) ** 3).sum(), (0, 1)))

    expected = make_value_and_grad()(variables, x)
    for kernels in (cpu, accelerator):
        with kernels.override_layers("float32"):
            assert_trees_close(make_value_and_grad()(variables, x), expected)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "compiled"])
def test_a_bfloat16_convolution_is_exact_on_small_integers_in_each_lane(transform):
    layer, rng = nn.Conv(16, (2, 2)), np.random.default_rng(0)
    x, weight = (rng.integers(-2, 3, (2, 16, 8, 8, c)).astype("f") for c in (4, 16))
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x[0])
    variables = jax.tree.map(lambda leaf: rng.integers(-2, 3, leaf.shape).astype("f"), shapes)

    def compute_value_and_grad():
        value_and_grad = jax.value_and_grad(lambda v, x, w: (w * layer.apply(v, x)).sum(), (0, 1))
        return transform(jax.vmap(value_and_grad, (None, 0, 0)))(variables, x, weight)

    expected = compute_value_and_grad()
    with cpu.override_layers("bfloat16"):
        jax.tree.map(np.testing.assert_array_equal, compute_value_and_grad(), expected)
