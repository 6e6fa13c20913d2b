"""Tests that record numbers and duplicate rows cannot leak labels into the evaluation."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax.data.choice import DataChoice
from continual_jax.data.inputs import infer_inputs
from continual_jax.data.loading import load_dataset
from continual_jax.data.split import Split, make_held_out_mask
from continual_jax.errors import UserError
from continual_jax.stream import Head, make_stream

RNG = np.random.RandomState(0)
ROW_INDICES = np.arange(400)
LABELS = ROW_INDICES // 100
NOISE = pd.DataFrame(RNG.normal(size=(400, 3)), columns=list("abc")).assign(label=LABELS)
INCREASING_IDS = RNG.randint(1, 5000, 400).cumsum()
HEAD = Head("class", ((0, 1), (2, 3)))


def load_test_dataset(data, **flags):
    return load_dataset(DataChoice(data, **flags), with_test=True)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("n", np.delete(np.arange(401), 200)),
        ("n", 9000 - 10 * ROW_INDICES),
        ("n", RNG.randint(1, 8, 400).cumsum().astype(float)),
        ("n", ROW_INDICES + 10**6 * LABELS),
        ("n", RNG.permutation(100)[ROW_INDICES % 100] + 100 * LABELS),
        ("n", ROW_INDICES % 200),
        ("n", np.r_[0, ROW_INDICES[:-1]]),
        ("n", [f"{row:05}" for row in ROW_INDICES]),
        ("customerID", RNG.permutation(INCREASING_IDS)),
        ("Case No.", INCREASING_IDS),
        ("patient_id", ROW_INDICES // 4),
        ("id", [f"R-{row}" for row in ROW_INDICES]),
        ("id", ROW_INDICES + 0.5),
    ],
)
def test_record_number_columns_are_dropped_with_a_warning(tmp_path, caplog, name, values):
    table = NOISE.assign(**{name: values})
    pd.concat([table] * 2).to_csv(tmp_path / "twice.csv", index=False)
    assert (
        load_test_dataset(table).columns
        == load_test_dataset(tmp_path / "twice.csv").columns
        == tuple("abc")
    )
    assert infer_inputs(table.drop(columns="label"), LABELS).columns == tuple("abc")
    assert caplog.text.count(f"{name!r} only numbers the records") == 3


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mass", np.sort(RNG.normal(size=400))),
        ("age", np.sort(RNG.randint(18, 90, 400))),
        ("bytes", 10**6 * LABELS + RNG.randint(0, 10**6, 400)),
        ("heat_index", RNG.randint(0, 10**6, 400)),
        ("store", LABELS),
        ("time", 1_700_000_000 + ROW_INDICES),
        ("created_at", 10**18 + INCREASING_IDS),
        ("day", 100 + ROW_INDICES),
    ],
)
def test_sorted_measurement_and_time_columns_are_retained(name, values):
    assert load_test_dataset(NOISE.assign(**{name: values})).columns == (*"abc", name)


@pytest.mark.parametrize(
    "values",
    [INCREASING_IDS, -INCREASING_IDS, 1_700_000_000 + ROW_INDICES, 10**18 + 3 * ROW_INDICES],
)
def test_an_ambiguous_column_is_rejected_if_it_leaks_the_label(values):
    table = NOISE.assign(n=values)
    with pytest.raises(UserError, match=r"'n' follows the order of the rows.*--keep"):
        load_test_dataset(table)
    assert "n" in load_test_dataset(table, keep=("n",)).columns
    assert "n" in load_test_dataset(table.assign(label=ROW_INDICES % 4)).columns


def list_rows_by_split(dataset, head=HEAD):
    stream = make_stream(dataset.train, dataset.test, head, groups=dataset.groups)
    parts = (stream.train, stream.validation, stream.evaluation)
    return [[row.tobytes() for split in part for row in split.x] for part in parts]


@pytest.mark.parametrize(
    "duplicates",
    [NOISE, NOISE[::7], NOISE.assign(label=LABELS[::-1]), NOISE.assign(label=ROW_INDICES % 4)],
    ids=["all", "some", "other-task", "other-label"],
)
def test_duplicates_are_in_the_same_split_even_if_ids_or_labels_differ(duplicates):
    table = pd.concat([NOISE, duplicates, duplicates])
    arrays = {"x": table[list("abc")].to_numpy(), "y": table["label"].to_numpy()}
    for data in (table.assign(id=range(len(table))), arrays):
        parts = list_rows_by_split(load_test_dataset(data))
        assert sum(len(set(part)) for part in parts) == 400
        fractions = [len(part) / len(table) for part in parts]
        np.testing.assert_allclose(fractions, [0.72, 0.08, 0.2], atol=0.015)


def test_make_stream_puts_duplicates_in_the_same_split():
    x = np.tile(RNG.normal(size=(400, 1)), (3, 1))
    stream = make_stream(Split(x, np.tile(LABELS, 3)), None, HEAD)
    assert not set(stream.train[0].x.flat) & set(stream.validation[0].x.flat)


def test_training_duplicates_of_an_explicit_test_set_are_dropped():
    x = NOISE[list("abc")].to_numpy(np.float32)
    arrays = {"x": x, "y": LABELS, "x_test": x[::10].astype(float), "y_test": LABELS[::10]}
    np.testing.assert_array_equal(load_test_dataset(arrays).train.x, x[ROW_INDICES % 10 > 0])
    with pytest.raises(UserError, match="a copy of every training example of a class"):
        load_test_dataset(arrays | {"x_test": x, "y_test": LABELS})


@pytest.mark.parametrize("levels", [(2,), (2, 2, 3), (5, 5, 5), (30, 2)])
def test_low_cardinality_rows_are_not_treated_as_duplicates(levels):
    x = np.column_stack([RNG.randint(level, size=400) for level in levels])
    np.testing.assert_array_equal(
        load_test_dataset({"x": x, "y": LABELS}).test.x, x[make_held_out_mask(LABELS, 0.2)]
    )


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 12)), min_size=1), st.floats(0.05, 0.9))
def test_groups_are_never_split_and_every_class_retains_an_example(rows, fraction):
    y, groups = np.array(rows).T
    is_held_out = make_held_out_mask(y, fraction, groups)
    assert not set(groups[is_held_out]) & set(groups[~is_held_out])
    assert set(y[~is_held_out]) == set(y)


def test_rows_without_copies_are_held_out_in_the_order_of_the_fixed_shuffle():
    shuffled = np.random.RandomState(0).permutation(400)
    expected = [row for label in range(4) for row in shuffled[LABELS[shuffled] == label][:20]]
    assert np.flatnonzero(make_held_out_mask(LABELS, 0.2, ROW_INDICES)).tolist() == sorted(expected)
