import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax.data.split import Split, hold_out
from continual_jax.errors import UserError
from continual_jax.stream import Head, consecutive_classes, make_stream, pool

CLASSES = ((7, 2), (4, 9, 5))
Y = np.repeat([2, 4, 5, 7, 9], 10)
DATA = Split(Y[:, None].astype(np.float32), Y)


@pytest.mark.parametrize(
    ("scenario", "labels", "output_count"),
    [
        ("domain", {7: 0, 2: 1, 4: 0, 9: 1, 5: 2}, 3),
        ("task", {7: 0, 2: 1, 4: 0, 9: 1, 5: 2}, 6),
        ("class", {2: 0, 4: 1, 5: 2, 7: 3, 9: 4}, 5),
    ],
)
def test_each_scenario_has_its_expected_labels_and_output_count(scenario, labels, output_count):
    stream = make_stream(DATA, DATA, Head(scenario, CLASSES))
    for part in (stream.train, stream.validation, stream.evaluation):
        assert {int(x[0]): y for task in part for x, y in zip(*task, strict=True)} == labels
    assert stream.head.outputs == output_count


@given(st.lists(st.integers(2, 40), min_size=1, max_size=5), st.floats(0.01, 0.99))
def test_hold_out_partitions_every_class(sizes, fraction):
    y = np.repeat(np.arange(len(sizes)), sizes)
    train, held_out = hold_out(Split(np.arange(len(y)), y), fraction)
    assert sorted([*train.x, *held_out.x]) == list(range(len(y)))
    assert set(train.y) == set(held_out.y) == set(y)
    assert np.all(np.abs(np.bincount(held_out.y) - fraction * np.array(sizes)) <= 1)


def test_tasks_of_unequal_size_are_padded_to_one_length():
    stream = make_stream(DATA, DATA, Head("domain", CLASSES))
    small, large = pool(stream.train, [0]), pool(stream.train, [1])
    assert small.x.shape == large.x.shape == (27, 1)
    assert (small.size, large.size) == (18, 27)
    assert pool(stream.train, [1, 0]).task.tolist() == [1] * 27 + [0] * 18


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (lambda: Head("class", consecutive_classes(3, 2)), "at least two tasks"),
        (lambda: Head("domain", ((0,), (1,))), "at least 2 classes"),
        (lambda: Head("class", ((0, 1), (1, 2))), "more than one task"),
        (lambda: make_stream(DATA, DATA, Head("class", ((2,), (3,)))), "task 1 has no training"),
        (lambda: make_stream(DATA, None, Head("class", CLASSES), 0), "validation above 0"),
        (lambda: make_stream(Split(DATA.x * np.inf, Y), DATA, Head("class", CLASSES)), "finite"),
    ],
)
def test_an_invalid_stream_is_rejected(make_invalid, message):
    with pytest.raises(UserError, match=message):
        make_invalid()


def test_the_last_task_may_be_smaller_but_absorbs_a_single_remaining_class():
    assert consecutive_classes(8, 3) == ((0, 1, 2), (3, 4, 5), (6, 7))
    assert consecutive_classes(5, 2) == ((0, 1), (2, 3, 4))
    assert consecutive_classes(2, 1) == ((0,), (1,))


def test_tasks_that_share_labels_share_their_outputs_even_if_one_lacks_a_class():
    head = Head("domain", ((0, 1), (2, 3), (4,)), names=("ant", "cat", "bee", "cat", "bee"))
    assert (head.labels, head.outputs) == (((0, 2), (1, 2), (1,)), 3)
