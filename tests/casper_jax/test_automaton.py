import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from casper_jax.hypernetworks.automaton import BLOCK_SIZE, CELL_COUNT, Recogniser, temporal_sdr
from continual_jax.errors import UserError


@given(st.integers(0, 1000), st.integers(3, 20), st.integers(3, 30))
def test_an_sdr_is_sparse_and_overlaps_more_with_a_similar_sequence_than_its_reverse(
    seed, step_count, size
):
    sequence, noise = np.random.default_rng(seed).normal(size=(2, step_count, size))
    original, similar, reverse = temporal_sdr(
        np.stack([sequence, sequence + 0.02 * noise, sequence[::-1]])
    )
    assert original.sum() == CELL_COUNT // BLOCK_SIZE
    assert (original & similar).sum() > 0.85 * original.sum() > (original & reverse).sum()


def test_a_reloaded_recogniser_identifies_the_task_of_held_out_sequences(tmp_path):
    rng, recogniser = np.random.default_rng(0), Recogniser()
    shapes = {"a": (8, 3), "b:c": (8, 3), "d": (8, 5)}
    paths = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    for name, path in paths.items():
        recogniser.add(name, path + rng.normal(0, 0.3, (20, *path.shape)))
    recogniser.save(tmp_path / "file")
    recogniser = Recogniser(tmp_path / "file")
    for name, path in paths.items():
        assert recogniser.identify(path + rng.normal(0, 0.3, (9, *path.shape))) == [name] * 9
    with pytest.raises(UserError, match="no task has sequences of 8x4"):
        recogniser.identify(np.zeros((1, 8, 4)))
    with pytest.raises(UserError, match="already a task 'a'"):
        recogniser.add("a", np.zeros((1, 8, 4)))
