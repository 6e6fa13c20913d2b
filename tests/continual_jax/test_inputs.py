import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax.data.choice import DataChoice
from continual_jax.data.inputs import Inputs, describe_dataset_inputs, infer_inputs
from continual_jax.data.loading import load_dataset
from continual_jax.errors import UserError
from htcl_jax import Deployment

RNG = np.random.RandomState(0)
STEPS, Y = RNG.randint(0, 3600, 100), np.arange(100) % 2
COLUMNS = {
    "seconds": 1_700_000_000 + STEPS,
    "milliseconds": 1_700_000_000_000 + STEPS,
    "nanoseconds": 1_700_000_000_000_000_000 + STEPS * 10**6,
    "tiny": STEPS * 1e-200,
    "huge": STEPS * -1e300,
    "near one": 1 + STEPS * 1e-10,
}


def preprocess_inputs(inputs, x):
    """Returns `x` as the model receives it: conformed, shifted and scaled in float32."""
    stored = inputs.conform(x).astype(np.float32)
    return (stored - np.float32(inputs.shift)) / np.float32(inputs.scale)


@pytest.mark.parametrize("kind", ["csv", "parquet", "arrays", "deployed"])
@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_of_any_magnitude_is_standardised_from_raw_rows(tmp_path, name, kind):
    table = pd.DataFrame({"time": COLUMNS[name]})
    if kind == "deployed":
        inputs = infer_inputs(table, Y).fitted(table.to_numpy())
    else:
        data = {"x": table.to_numpy(), "y": Y}
        if kind != "arrays":
            getattr(table.assign(label=Y), f"to_{kind}")(data := tmp_path / f"data.{kind}")
        dataset = load_dataset(DataChoice(data), with_test=True)
        inputs = describe_dataset_inputs(dataset, [dataset.train, dataset.test])
        round_tripped = inputs.conform(inputs.raw(*dataset.test).x).astype(np.float32)
        np.testing.assert_allclose(round_tripped, dataset.test.x, rtol=1e-6)
    expected = (STEPS - STEPS.mean()) / STEPS.std() * (-1 if name == "huge" else 1)
    np.testing.assert_allclose(preprocess_inputs(inputs, table)[:, 0], expected, atol=1e-4)


@given(
    start=st.sampled_from([0, 0.1, -3, 1.7e9]),
    initial_values=st.sampled_from([0 * STEPS, 1e-9 * STEPS, 0.01 * (np.arange(100) == 7)]),
    later_scale=st.sampled_from([1.0, -1e6, 1e30]),
)
def test_a_column_that_starts_to_vary_is_scaled_and_earlier_rows_are_unchanged(
    start, initial_values, later_scale
):
    tasks = [
        np.c_[start + x, STEPS]
        for x in (initial_values, later_scale * STEPS, later_scale * 1e4 * STEPS)
    ]
    inputs = Inputs((2,), "float32").fitted(tasks[0])
    for count, x in enumerate(tasks[1:], 1):
        previous_inputs, inputs = inputs, inputs.extended(x)
        for earlier_rows in tasks[:count]:
            np.testing.assert_array_equal(
                preprocess_inputs(inputs, earlier_rows),
                preprocess_inputs(previous_inputs, earlier_rows),
            )
        assert 0.3 < preprocess_inputs(inputs, x)[:, 0].std() < 1.5
        assert np.abs(preprocess_inputs(inputs, x)).max() < 8
    restored = Inputs(**json.loads(json.dumps(inputs._asdict())))
    np.testing.assert_array_equal(restored.conform(x), inputs.conform(x))


def test_a_column_that_only_drifts_retains_its_scaling():
    x = RNG.normal(size=(100, 1))
    inputs = Inputs((1,), "float32").fitted(x).extended(x + 5)
    np.testing.assert_allclose(
        preprocess_inputs(inputs, x + 5), (x + 5 - x.mean()) / x.std(), rtol=1e-5
    )


def test_a_non_numeric_column_is_reported():
    table = pd.DataFrame({"mass": [1.5], "day": pd.to_datetime(["2020-01-01"])})
    with pytest.raises(UserError, match=r"the columns \['day'\] are not"):
        Inputs((2,), "float32").conform(table)


@pytest.mark.slow
def test_a_saved_deployment_learns_from_a_time_column_that_was_constant_at_first(tmp_path):
    first_table = pd.DataFrame({"mass": RNG.normal(size=100) + 9 * Y, "time": 1_700_000_000})
    second_table = pd.DataFrame({"mass": 4.5, "time": 1_700_000_020 + 40 * Y})
    deployment = Deployment("er", [["a", "b"], ["c", "d"]], hidden=(32,), epochs=60)
    for table, labels in (
        (first_table, np.where(Y, "b", "a")),
        (second_table, np.where(Y, "d", "c")),
    ):
        deployment.learn(table, labels)
        deployment.save(tmp_path)
        deployment = Deployment.load(tmp_path)
    predicted = deployment.predict(pd.concat([first_table[:2], second_table[:2]]))
    assert predicted.tolist() == ["a", "b", "c", "d"]
