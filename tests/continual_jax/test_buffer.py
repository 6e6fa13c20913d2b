import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax.examples import Examples, shuffle_indices
from continual_jax.learners import buffer as buffers

KEYS = jax.random.split(jax.random.key(0), 4000)
offer = jax.jit(buffers.offer)


def make_empty_buffer(slot_count):
    zeros = jnp.zeros(slot_count, jnp.int32)
    return buffers.Buffer(zeros, zeros, zeros, None, jnp.int32(0))


def make_numbered_examples(start, count, row_count):
    ids = np.arange(start, start + row_count, dtype=np.int32)
    return Examples(ids, 2 * ids, 3 * ids, np.arange(row_count) < count)


def test_reservoir_sampling_retains_each_example_with_equal_probability():
    def fill_buffer(key):
        first_key, second_key = jax.random.split(key)
        return offer(
            offer(make_empty_buffer(5), make_numbered_examples(0, 3, 20), first_key),
            make_numbered_examples(3, 17, 20),
            second_key,
        ).x

    frequencies = np.bincount(jax.vmap(fill_buffer)(KEYS).ravel()) / len(KEYS)
    np.testing.assert_allclose(frequencies, np.full(20, 5 / 20), atol=0.025)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=4), st.integers(0, 1000))
def test_the_buffer_stores_intact_distinct_examples_for_any_padding(counts, seed):
    lightly_padded = heavily_padded = make_empty_buffer(7)
    for step, count in enumerate(counts):
        start, key = sum(counts[:step]), jax.random.key(seed + step)
        lightly_padded = offer(lightly_padded, make_numbered_examples(start, count, 12), key)
        heavily_padded = offer(heavily_padded, make_numbered_examples(start, count, 31), key)
    x, y, task, real, _ = lightly_padded.examples
    assert lightly_padded.seen == sum(counts)
    assert len(set(x[real].tolist()) & set(range(sum(counts)))) == min(7, sum(counts))
    assert (y == 2 * x).all() and (task == 3 * x).all()
    np.testing.assert_array_equal(lightly_padded.x, heavily_padded.x)


@pytest.mark.parametrize("filled_count", [0, 2, 7, 10])
def test_draws_are_distinct_and_uniform(filled_count):
    buffer = offer(make_empty_buffer(10), make_numbered_examples(0, filled_count, 12), KEYS[0])
    samples = jax.device_get(jax.vmap(lambda key: buffers.draw(buffer, 4, key))(KEYS))
    row_count = min(4, filled_count)
    assert all(
        len(set(x[real])) == real.sum() == row_count
        for x, _, _, real in zip(*samples[:4], strict=True)
    )
    frequencies = np.bincount(samples.x[samples.real]) / len(KEYS)
    np.testing.assert_allclose(
        frequencies, np.full(filled_count, row_count / max(filled_count, 1)), atol=0.03
    )


@given(st.integers(0, 12), st.integers(0, 1000))
def test_a_shuffle_is_a_permutation_that_ignores_padding(count, seed):
    lightly_padded, heavily_padded = (
        np.asarray(shuffle_indices(np.arange(row_count) < count, jax.random.key(seed)))[
            :count
        ].tolist()
        for row_count in (12, 31)
    )
    assert lightly_padded == heavily_padded
    assert sorted(lightly_padded) == list(range(count))
