"""The entropy code against docs/casper-format.md, and the basis that networks share."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from casper_jax import Cascade, TaskNetwork
from casper_jax.codes import coding, entropy, residuals, sensitivity


def compute_reference_frequencies(index):
    """Returns the format's frequencies of −max_magnitude to max_magnitude, in pure Python."""
    scale = (16, 19, 23, 27)[index % 4] * 2.0 ** (index // 4 - 9)
    max_magnitude, weights = 4 + math.floor(16 * scale), []
    for value in range(-max_magnitude, max_magnitude + 1):
        weight = 16 / (16 + (value / scale) * (value / scale))
        for _ in range(3):
            weight *= weight
        weights.append(math.floor(weight * 2**24))
    total = sum(weights)
    counts = [1 + weight * (2**24 - len(weights)) // total for weight in weights]
    counts[max_magnitude] += 2**24 - sum(counts)
    return counts


def decode_reference(data, row_lengths):
    data += bytes(-len(data) % 4)
    words = [
        int.from_bytes(data[offset : offset + 4], "little") for offset in range(0, len(data), 4)
    ]
    state = 0

    def pop_symbol(counts):
        nonlocal state
        while state < 2**32 and words:
            state = state * 2**32 + words.pop()
        state, slot = divmod(state, 2**24)
        ends = itertools.accumulate(counts)
        symbol, end = next((symbol, end) for symbol, end in enumerate(ends) if slot < end)
        state = state * counts[symbol] + slot - (end - counts[symbol])
        return symbol

    for length in row_lengths:
        counts = compute_reference_frequencies(pop_symbol([2**18] * 64))
        yield from (pop_symbol(counts) - len(counts) // 2 for _ in range(length))


@given(st.integers(0, 2**16), st.floats(-2, 2.5))
def test_the_reference_decoder_decodes_the_librarys_encoding(seed, log_scale):
    rng = np.random.default_rng(seed)
    shapes = [(2, 9), (0,), (3, 2), (5,)]
    arrays = [np.rint(10**log_scale * rng.standard_t(4, shape)).astype("i4") for shape in shapes]
    data = entropy.encode(arrays)
    assert list(decode_reference(data, [9, 9, 6, 5])) == [v for a in arrays for v in a.ravel()]
    for actual, array in zip(entropy.decode(data, shapes), arrays, strict=True):
        np.testing.assert_array_equal(actual, array)


@given(st.lists(st.integers(-(2**30), 2**30) | st.integers(-3, 3), max_size=30))
def test_any_integers_round_trip(values):
    (actual,) = coding.unpack(coding.pack([np.array(values)], [1]))
    assert actual.tolist() == values


@pytest.mark.parametrize("deviation", [0.3, 1, 40])
def test_rows_of_different_scales_encode_within_three_percent_of_their_entropy(deviation):
    rows = np.rint(np.random.default_rng(0).normal(size=(2, 20_000)) * [[deviation], [5]])
    fractions = [np.unique(row, return_counts=True)[1] / len(row) for row in rows]
    entropy_bytes = sum(-len(rows[0]) * fraction @ np.log2(fraction) / 8 for fraction in fractions)
    assert entropy_bytes < len(coding.pack([rows], [1]).data) < 1.03 * entropy_bytes


def test_a_coarse_code_preserves_the_projection_onto_the_difference():
    difference = np.random.default_rng(0).normal(size=4000).astype("f4")
    moments = sensitivity.to_moments((4000,), sensitivity.Sensitivity(1.0))
    encoded = residuals.encode([residuals.Encoder(difference, moments)], noise=2.7)
    (actual,) = residuals.decode(encoded, [(4000,)], [None], [None])
    assert (actual == 0).mean() > 0.8
    assert actual @ difference == pytest.approx(difference @ difference, rel=0.02)


@given(st.floats(0, 1), st.booleans())
def test_the_start_coefficient_is_recovered_under_a_rank_one_update(fraction, is_wide):
    start, left, right = (np.random.default_rng(0).normal(size=s) for s in [(60, 8), 60, 8])
    array = fraction * start + np.outer(left + start[:, 0], right)
    actual = residuals.fit_start_scale(*(a.T if is_wide else a for a in (array, start)))
    assert actual == pytest.approx(fraction, abs=0.01)


def generate_kernels(count, direction_count, is_wide, seed=0):
    """Yields rank-one kernels whose longer factor is near a `direction_count`-D subspace."""
    rng = np.random.default_rng(seed)
    basis = rng.normal(size=(direction_count, 200))
    for _ in range(count):
        long_factor = rng.normal(size=direction_count) @ basis + 0.1 * rng.normal(size=200)
        kernel = np.outer(long_factor, rng.normal(size=6)).astype("f4")
        yield kernel.T if is_wide else kernel


def make_store(networks):
    store = Cascade(tolerance=0.05)
    store.add_many({str(n): TaskNetwork({"w": kernel}) for n, kernel in enumerate(networks)})
    return store


@pytest.mark.parametrize("is_wide", [False, True])
def test_related_networks_use_a_common_basis_that_persists_after_its_sources_are_removed(
    is_wide, tmp_path
):
    networks = [*generate_kernels(24, 3, is_wide), *generate_kernels(1, 0, is_wide, seed=1)]
    store = make_store(networks)
    codes, sizes = zip(*((n.code, n.bytes) for n in store.describe()), strict=True)
    assert codes == ("low-rank",) * 16 + ("basis",) * 8 + ("low-rank",)
    assert np.mean(sizes[16:24]) < 0.7 * np.mean(sizes[:16])

    for name in range(16):
        store.remove(str(name))
    store.save(tmp_path / "store")
    other_store = Cascade(tolerance=0.05)
    other_store.add("another's", 1)
    other_store.save(tmp_path / "store")
    loaded = Cascade.load(tmp_path / "store")
    for name in range(16, 25):
        actual, kernel = loaded.get(str(name))["w"], networks[name]
        np.testing.assert_array_equal(actual, store.get(str(name))["w"])
        assert np.linalg.norm(actual - kernel) <= 0.05 * np.linalg.norm(kernel)
        loaded.remove(str(name))
    assert not loaded.state.bases


def test_replacing_networks_makes_no_second_basis():
    networks = list(generate_kernels(16, 3, False))
    store = make_store(networks)
    for name in range(6):
        store.replace(str(name), {"w": -networks[name]})
    assert len(store.state.bases) == 1


def test_unrelated_networks_get_no_basis():
    assert not make_store(generate_kernels(33, 0, False)).state.bases
