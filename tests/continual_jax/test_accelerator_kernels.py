"""Tests of the accelerator programs, by lowering them for CUDA on a CPU."""

import re
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import continual_jax as cj
from continual_jax.kernels import accelerator
from continual_jax.kernels.target import get_default_precision, trace_for
from continual_jax.learners.table import LEARNERS
from continual_jax.models.transformer import Transformer
from continual_jax.runs.compilation import get_compiler_options
from htcl_jax import parse_method

KEY = jax.random.key(0)
HEAD = cj.Head("domain", ((0, 1), (2, 3)))
GRADIENT_LEARNERS = [name for name, entry in LEARNERS.items() if "batch_size" in entry.options]


def lower_for_cuda(function, *arguments):
    with trace_for("gpu"):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def list_products(text):
    """Returns each matrix product's arithmetic: bf16, tf32 or f32."""

    def classify_product(line):
        if "lhs_precision_type = bf16" in line or re.search(r"xbf16>, tensor<\S*xbf16>\) ->", line):
            return "bf16"
        return "f32" if "HIGHEST" in line else "tf32"

    return [classify_product(line) for line in text.splitlines() if "stablehlo.dot_general" in line]


def lower_training(module, shape, precision):
    network = cj.Network(module, HEAD, cj.Inputs(shape, "float32"), precision)
    learner = cj.er(network, cj.Training(epochs=1, batch_size=4), 4)
    states = jax.eval_shape(jax.vmap(learner.init), jax.random.split(KEY, 3))
    train = jax.vmap(learner.learn, (0, None, None))
    return lower_for_cuda(train, states, network.blank_examples(8), KEY)


def lower_forward(module, x):
    variables = jax.eval_shape(module.init, KEY, x)
    with accelerator.override_layers("bfloat16"):
        return lower_for_cuda(module.apply, variables, x)


@pytest.mark.slow
def test_a_resnets_convolutions_are_batched_products_in_the_chosen_precision():
    module = cj.CifarResNet((64, 64), 2)
    for precision, expected in (("bfloat16", "bf16"), ("float32", "f32")):
        text = lower_training(module, (8, 8, 3), precision)
        assert "stablehlo.convolution" not in text
        # Ten convolutions have three products each, except that images need no gradient.
        assert list_products(text).count(expected) >= 29
        # In mixed precision, the narrow head's two gradients have a float32 operand.
        assert list_products(text).count("tf32") == 2 * (precision == "bfloat16")
        assert ("bf16" in text) == (precision == "bfloat16")


def test_narrow_dense_layers_stay_in_float32():
    assert set(list_products(lower_training(cj.MLP((40, 40), 2), (1,), "bfloat16"))) == {"f32"}
    assert list_products(lower_forward(cj.MLP((64, 64), 2), np.ones((2, 3), "f"))) == [
        *("f32", "bf16", "bf16")
    ]


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.MultiHeadDotProductAttention(2), (2, 5, 64)),
        (Transformer(64, 1, 2, 64, 1e-6, patch=8), (2, 16, 16, 3)),
    ],
)
def test_mixed_precision_applies_to_attention(module, shape):
    products = list_products(lower_forward(module, np.ones(shape, "f")))
    assert len(products) >= 6
    assert set(products) == {"bf16"}


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dense(64, dtype=jnp.float32),
        nn.Dense(64, precision="highest"),
        nn.Conv(64, (3,), dtype=jnp.float32),
        nn.Conv(64, (3,), precision="highest"),
        nn.MultiHeadDotProductAttention(2, dtype=jnp.float32),
    ],
)
def test_a_layers_explicit_dtype_and_precision_are_respected(layer):
    assert set(list_products(lower_forward(layer, np.ones((2, 5, 64), "f")))) == {"f32"}


def test_mixed_precision_preserves_the_dtype_of_a_recurrent_carry():
    module, x = nn.RNN(nn.SimpleCell(64)), np.ones((2, 3, 64), "f")
    assert set(list_products(lower_forward(module, x))) == {"bf16"}


@pytest.mark.slow
@settings(max_examples=12)
@given(*[st.integers(1, 3)] * 3, st.integers(0, 2), st.integers(0, 2), st.sampled_from([1, 20]))
def test_a_mixed_convolution_is_exact_on_small_integers(
    height, width, stride, top, bottom, output_count
):
    layer = nn.Conv(output_count, (height, width), stride, [(top, bottom), (bottom, top)])
    rng = np.random.default_rng(0)
    x = rng.integers(-1, 2, (2, 2, 4, 5, 2)).astype("f")
    shapes = jax.eval_shape(layer.init, KEY, x[0])
    variables = jax.tree.map(lambda a: rng.integers(-1, 2, (2, *a.shape)).astype("f"), shapes)

    def compute_output_and_vjp(variables, x):
        output, pullback = jax.vjp(layer.apply, variables, x)
        return output, pullback(jnp.sign(output))

    expected = jax.jit(jax.vmap(compute_output_and_vjp))(variables, x)
    with accelerator.override_layers("bfloat16"):
        actual = jax.jit(jax.vmap(lambda *args: compute_output_and_vjp(*args)))(variables, x)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def count_traced_control_flow(jaxpr, loop_depth=0):
    """Counts `while` and `cond` within the loops over epochs and steps."""
    return sum(
        (loop_depth >= 2 and equation.primitive.name in ("while", "cond"))
        + sum(
            count_traced_control_flow(inner, loop_depth + (equation.primitive.name == "scan"))
            for inner in jax.extend.core.jaxprs_in_params(equation.params)
        )
        for equation in jaxpr.eqns
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADIENT_LEARNERS)
def test_no_training_step_has_dynamic_control_flow(name):
    network = cj.Network(cj.MLP((4,), 2), HEAD, cj.Inputs((3,), "float32"))
    method = parse_method(name, network, {"epochs": 2, "batch_size": 4, "buffer": 4})
    with trace_for("gpu"):
        program = jax.jit(method.learner.learn).trace(
            method.state_shapes, network.blank_examples(8), KEY
        )
    assert "scan" in str(program.jaxpr)
    assert count_traced_control_flow(program.jaxpr) == 0


def test_a_gpu_program_is_either_autotuned_or_restricted_to_deterministic_kernels():
    gpu, x = SimpleNamespace(platform="gpu"), np.ones((1, 1, 3), "f")
    product, convolution = (jax.jit(f).lower(x, x) for f in (jnp.inner, convolve_natively))
    tuned, untuned = (get_compiler_options(gpu, product, autotune) for autotune in (True, False))
    assert tuned == {"xla_gpu_enable_scatter_determinism_expander": True}
    assert untuned["xla_gpu_autotune_level"] == 0
    assert untuned["xla_gpu_exclude_nondeterministic_ops"]
    assert get_compiler_options(gpu, convolution, True) == untuned
    assert not get_compiler_options(jax.devices("cpu")[0], product, False)
    # XLA refuses an option that it does not know, on any platform.
    assert product.compile(untuned)(x, x) == 3


def convolve_natively(x, kernel):
    return jax.lax.conv(x, kernel, (1,), "SAME")


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ({"platform": "gpu", "compute_capability": "7.5"}, "float32"),
        ({"platform": "gpu", "compute_capability": "8.0"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "12.0"}, "bfloat16"),
        ({"platform": "tpu"}, "bfloat16"),
    ],
)
def test_bfloat16_is_the_default_on_devices_that_have_it(device, expected, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(**device)])
    assert get_default_precision() == expected
