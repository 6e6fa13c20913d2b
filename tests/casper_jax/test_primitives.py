import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from casper_jax import seeded
from casper_jax.codes import coding, sensitivity, sketches
from casper_jax.hypernetworks import network, rearrange, sdr, soap
from casper_jax.hypernetworks.chunks import Layout
from casper_jax.hypernetworks.network import Hypernetwork
from casper_jax.store import measures
from continual_jax.models.mlp import MLP

SHAPES = st.lists(st.lists(st.integers(1, 9), max_size=3).map(tuple), min_size=1, max_size=5)


def test_seeded_values_are_the_published_shake_128_stream():
    # FIPS 202's example for the empty message begins 7f 9c 2b a4 e8 8f 82 7d.
    assert seeded.generate_words(2).tolist() == [0xA42B9C7F, 0x7D828FE8]
    assert seeded.uniform((1,)).item() == 0xA42B9C / 2**23 - 1


def test_every_id_has_a_distinct_sparse_sdr():
    codes = np.array([sdr.geometric_sdr(identifier) for identifier in range(sdr.ID_COUNT)])
    assert len({code.tobytes() for code in codes}) == sdr.ID_COUNT
    assert codes.sum(axis=1).min() >= 1
    assert codes.mean() < 0.25
    with pytest.raises(ValueError, match="an id must be"):
        sdr.geometric_sdr(sdr.ID_COUNT)


@pytest.mark.parametrize(("level", "layer_count"), [(1, 4), (2, 6), (3, 8)])
def test_a_hypernetwork_has_the_hidden_layers_of_eq_1(level, layer_count):
    biases = Hypernetwork(level, 100, 512, 0).shapes[1::2]
    assert biases == ((100,),) * layer_count + ((512,),)


def test_slots_fill_the_tree_from_the_left():
    assert network.get_slot_path(38, level_count=3, fan_out=5) == (1, 2, 3)
    assert [network.count_levels(n, 5) for n in (1, 5, 6, 25, 26, 500)] == [1, 1, 2, 2, 3, 4]


@given(SHAPES, st.integers(1, 40))
def test_every_weight_has_a_distinct_index_in_the_chunks(shapes, chunk):
    layout = Layout(tuple(shapes), chunk)
    arrays = layout.unpack(np.arange(len(layout.get_array_indices()) * chunk).reshape(-1, chunk))
    assert [array.shape for array in arrays] == shapes
    assert len({index for array in arrays for index in array.flat}) == sum(map(math.prod, shapes))


@given(SHAPES, st.floats(1e-7, 10))
def test_coding_rounds_to_within_half_a_step(shapes, step):
    arrays = [seeded.uniform(shape, index) for index, shape in enumerate(shapes)]
    decoded = coding.decode(coding.encode(arrays, [step] * len(arrays)))
    for actual, array in zip(decoded, arrays, strict=True):
        np.testing.assert_allclose(actual, array, rtol=2e-7, atol=step / 2)


def test_eq_5_weights_each_input_by_its_position():
    kernel = np.array([[1.0, 0.0], [2.0, 0.0], [3.0, -1.0]])
    np.testing.assert_allclose(rearrange.average_weighted_sum(kernel), [14 / 3, -1])


def test_complementary_siblings_sort_their_nodes_in_opposite_directions():
    kernel = np.array([[0.3, -1.0, 2.0, 0.0]])
    assert rearrange.compute_node_order(kernel, "complementary", 0, 2).tolist() == [1, 3, 0, 2]
    assert rearrange.compute_node_order(kernel, "complementary", 1, 2).tolist() == [2, 0, 3, 1]


@pytest.mark.parametrize("variant", ["random", "complementary", "sdr"])
@given(st.integers(0, 10**6))
def test_rearrangement_moves_nodes_and_leaves_outputs_unchanged(variant, task):
    model, x = MLP((16, 12), 3), seeded.uniform((7, 5), "x")
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map_with_path(lambda p, s: seeded.uniform(s.shape, str(p), task), shapes)
    rearranged = rearrange.rearrange_nodes(params, variant, task)
    for layer in ("Dense_0", "Dense_1"):
        assert not np.array_equal(
            rearranged["params"][layer]["bias"], params["params"][layer]["bias"]
        )
    np.testing.assert_allclose(model.apply(rearranged, x), model.apply(params, x), atol=1e-5)


def test_a_sketch_estimates_the_error_to_its_stated_precision():
    unit = [sensitivity.Sensitivity(np.float32(1))]
    error = seeded.uniform((100, 50), "error") + 1  # Not centred, which an unsigned sum would miss.
    ratios = [np.linalg.norm(sketches.compute_sketch([error], unit, seed)) for seed in range(200)]
    ratios = np.array(ratios) / np.linalg.norm(error)
    assert ratios.mean() == pytest.approx(1, abs=0.02)
    assert ratios.std() == pytest.approx(1 / math.sqrt(2 * sketches.BUCKET_COUNT), rel=0.2)


def test_sensitivities_predict_the_output_error_along_strong_and_weak_directions():
    rng = np.random.default_rng(0)
    strong, kernel = rng.normal(size=80), rng.normal(size=(80, 3))
    x = rng.normal(size=(512, 80)) + 3 * rng.normal(size=(512, 1)) * strong
    outputs = measures.ApplyOutputCheck(lambda w, x: x @ w, x, kernel, "outputs", "kernel")
    measured = [
        sensitivity.estimate_sensitivity(*pair) for pair in outputs.sample_gradients({0: kernel})
    ]
    stored = sketches.decode_sensitivities(sketches.encode_sensitivities(measured))
    noise = rng.normal(size=(80, 3))
    weak = noise - np.outer(strong, strong @ noise) / (strong @ strong)
    # One scale for each input overstates the weak directions, which is conservative.
    for change, max_ratio in ((np.outer(strong, [1, -1, 0.5]), 1.35), (noise, 1.35), (weak, 2.5)):
        true_error = math.sqrt(np.square(x @ change).mean(0).sum() / (x @ kernel).var(0).sum())
        assert (
            0.75 < sketches.compute_error([change], [0 * change], stored) / true_error < max_ratio
        )
    mean_squared_error = np.mean(
        [sketches.compute_error([rng.normal(size=(80, 3))], [0], stored) ** 2 for _ in x]
    )
    assert sensitivity.compute_rms_gain((80, 3), stored[0]) ** 2 * 240 == pytest.approx(
        mean_squared_error, rel=0.15
    )


def test_soap_solves_a_badly_conditioned_regression():
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(16, 16)))[0]
    hessian = (rotation * np.logspace(0, 3, 16) @ rotation.T).astype(np.float32)
    solution = rng.normal(size=(16, 16)).astype(np.float32)
    start = [jnp.zeros((16, 16))]
    (actual,) = soap.minimise(lambda w, _: [hessian @ (w[0] - solution)], start, 400, 0.1)
    assert np.linalg.norm(actual - solution) < 0.02 * np.linalg.norm(solution)
