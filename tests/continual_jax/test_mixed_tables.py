"""Tables with categories, text, missing values, groups and targets."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import mean_squared_error, r2_score

from continual_jax.data.choice import DataChoice
from continual_jax.data.columns import Column
from continual_jax.data.loading import load_dataset
from continual_jax.errors import UserError
from continual_jax.models.trained import describe_network, rebuild_network
from htcl_jax import Deployment, Experiment, RunFolder, run
from htcl_jax.study.setup import prepare_experiment

ROW_COUNT = 120
_RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "site": np.repeat(["north", "south"], ROW_COUNT // 2),
        "patient": [f"p{row // 3}" for row in range(ROW_COUNT)],
        "mass": _RNG.normal(50, 9, ROW_COUNT).round(4),
        "age": np.where(np.arange(ROW_COUNT) % 7 == 3, np.nan, _RNG.integers(20, 40, ROW_COUNT)),
        "ward": _RNG.choice(["A", "b", "=c"], ROW_COUNT),
        "note": [f"own{row // 3} {'cough' if row % 2 else 'fever'}, é" for row in range(ROW_COUNT)],
        "label": np.tile(["well", "ill"], ROW_COUNT // 2),
    }
)
FLAGS = {"task": "site", "group": "patient", "text": ("note",), "missing": "impute"}


def load_test_dataset(data, **overrides):
    return load_dataset(DataChoice(data, **FLAGS | overrides), True)


@pytest.mark.parametrize("evaluate", ["test", "validation"])
def test_groups_are_never_split_and_only_training_rows_are_fitted(evaluate):
    prepared = prepare_experiment(
        Experiment(TABLE, methods=("finetune",), evaluate=evaluate, **FLAGS)
    )
    stream, masses = prepared.stream, TABLE["mass"].astype("f")
    train, *held_out_parts = (
        TABLE[masses.isin(np.concatenate([split.x[:, 0] for split in part]))]
        for part in (stream.train, stream.validation, stream.evaluation)
    )
    patients = [set(part["patient"]) for part in (train, *held_out_parts)]
    assert all(patients) and sum(map(len, patients)) == len(set().union(*patients))
    _, age, ward, note = prepared.network.inputs.encoding
    assert age.weights == (train["age"].median(),) and ward.values == ("=c", "a", "b")
    assert set(note.values) == {"cough", "fever", "é"} | {f"own{p[1:]}" for p in patients[0]}

    description = json.loads(json.dumps(describe_network(prepared.network, "mlp", (256, 256))))
    shuffled = train[train.columns[::-1]].rename(columns=str.upper)
    stored = np.concatenate([split.x for split in stream.train])
    np.testing.assert_allclose(rebuild_network(description).inputs.conform(shuffled), stored, 1e-6)


def test_text_encoding_has_the_expected_values_in_both_formats():
    texts = pd.Series(["the cat, the hat", "The dog", "a cat and a dog", "a"])
    vectorizer = TfidfVectorizer(token_pattern=r"\w+", min_df=2, sublinear_tf=True).fit(texts)
    new = pd.Series(["cat cat THE bird", "bird", None])
    legacy = Column("t", "text").fit(texts, is_legacy=True).encode(new)
    np.testing.assert_allclose(
        legacy / 4, vectorizer.transform(new.fillna("")).toarray(), atol=1e-4
    )

    assert vectorizer.get_feature_names_out().tolist() == ["a", "cat", "dog", "the"]
    # Each of these words is in two texts, so all have the same IDF, which is normalised to one.
    # "bird" has no input, and counts in the length of the first text.
    cat_frequency = 1 + np.log(2)
    expected = np.zeros((3, 4))
    expected[0] = np.array([0, cat_frequency, 0, 1]) / np.sqrt(cat_frequency**2 + 2)
    np.testing.assert_allclose(Column("t", "text").fit(texts).encode(new) / 4, expected)


@given(st.lists(st.lists(st.sampled_from("abcdef"), min_size=1, max_size=9), min_size=7))
def test_text_encoding_is_the_normalised_term_frequency_times_the_idf(documents):
    texts = pd.Series(map(" ".join, documents))
    vectorizer = TfidfVectorizer(token_pattern=r"\w+", sublinear_tf=True, use_idf=False)
    frequencies = vectorizer.fit_transform(texts).toarray()
    counts = np.count_nonzero(frequencies, axis=0)
    idf = TfidfVectorizer(token_pattern=r"\w+", min_df=2).fit(texts).idf_
    idf /= np.sqrt(np.average(idf**2, weights=counts[counts > 1]))
    actual = Column("t", "text").fit(texts).encode(texts)
    np.testing.assert_allclose(actual / 4, frequencies[:, counts > 1] * idf, atol=1e-4)


def test_a_numeric_code_is_one_category_for_any_dtype():
    column = Column("zip", "category").fit(pd.Series(["007", "007", "10", "10"]))
    assert column.encode(pd.Series([10.0, 7.0])).tolist() == [[1, 0], [0, 1]]


def test_every_kind_of_file_gives_the_same_dataset(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv.gz", index=False, sep=";", decimal=",", na_rep="NA")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as writer:
        pd.DataFrame({"About": ["this file"]}).to_excel(writer, sheet_name="notes")
        TABLE.replace("=c", "c").to_excel(writer, sheet_name="data", index=False, startrow=2)
    for name, table in (("a.csv.gz", TABLE), ("a.xlsx", TABLE.replace("=c", "c"))):
        actual, expected = load_test_dataset(tmp_path / name), load_test_dataset(table)
        for part in ("train", "test"):
            np.testing.assert_equal(tuple(getattr(actual, part)), tuple(getattr(expected, part)))
    with pytest.raises(UserError, match="row 7, column 'age': the value is missing"):
        load_test_dataset(tmp_path / "a.xlsx", missing="refuse")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx"])
def test_a_corrupt_file_is_reported(name, tmp_path):
    (tmp_path / name).write_text("a,label\n1,2\n")
    with pytest.raises(UserError, match="is not a"):
        load_test_dataset(tmp_path / name)


def test_rows_with_missing_values_are_dropped_on_request(caplog):
    dataset = load_test_dataset(TABLE, missing="drop")
    assert len(dataset.train.y) + len(dataset.test.y) == TABLE["age"].count()
    assert "17 of 120 rows" in caplog.text


@pytest.mark.parametrize(
    ("columns", "overrides", "message"),
    [
        ({}, {"missing": "refuse"}, "row 4, column 'age': the value is missing.*--missing"),
        ({"mass": TABLE["mass"].round().astype(str) + " kg"}, {}, "kg' is not a number"),
        ({"ward": TABLE["mass"].map("w{}".format)}, {}, "120 different values"),
        ({}, {"group": "site"}, "--group and --task name the same column"),
        ({}, {"target": "mass", "task": None}, "give --task"),
        ({}, {"target": "mass", "label": "label"}, "not both"),
        ({}, {"target": "age"}, "column 'age': the value is missing"),
    ],
)
def test_an_ambiguous_or_invalid_column_is_rejected(columns, overrides, message):
    with pytest.raises(UserError, match=message):
        load_test_dataset(TABLE.assign(**columns), **overrides)


@pytest.mark.slow
def test_a_restored_regressor_takes_raw_rows_and_has_the_recorded_errors(tmp_path):
    table = TABLE.assign(cost=1e6 + 300 * TABLE["mass"] + 4000 * (TABLE["ward"] == "A"))
    settings = {
        "methods": ("joint",),
        "order": (0, 1),
        "hidden": (8,),
        "epochs": 30,
        "out": tmp_path,
    }
    experiment = Experiment(table, target="cost", metric="r2", **FLAGS, **settings)
    summary = run(experiment, progress=False)[0].summary
    evaluation_splits = prepare_experiment(dataclasses.replace(experiment)).stream.evaluation
    test = table[
        table["mass"].astype("f").isin(np.concatenate([s.x[:, 0] for s in evaluation_splits]))
    ]
    predicted = RunFolder(tmp_path).model("joint", 0, (0, 1)).predict(test)
    assert summary["r2"][0] == pytest.approx(r2_score(test["cost"], predicted), rel=1e-4)
    assert summary["mse"][0] == pytest.approx(mean_squared_error(test["cost"], predicted), 1e-4)
    assert summary["r2"][0] > 0.5


@pytest.mark.slow
def test_a_saved_deployment_takes_raw_rows(tmp_path):
    settings = {"text": ("note",), "missing": "impute", "hidden": (8,), "epochs": 40}
    deployment = Deployment("finetune", [["ill", "well"]] * 2, **settings)
    inputs = ["age", "ward", "note"]
    deployment.learn(TABLE[inputs][:60], TABLE["label"][:60])
    deployment.save(tmp_path)
    assert Deployment.load(tmp_path).predict(TABLE[60:]).tolist() == TABLE["label"][60:].tolist()


def test_categories_normalise_character_width_but_not_superscripts():
    full_width = "\uff52\uff45\uff44"  # The letters of "red".
    cells = pd.Series(
        ["red", full_width, "\u30ac", "\uff76\uff9e", "x2", "x2", "x\u00b2", "x\u00b2"]
    )
    column = Column("kind", "category").fit(cells)
    assert column.values == ("red", "x2", "x\u00b2", "\u30ac")
    assert column.encode(cells).argmax(axis=1).tolist() == [0, 0, 3, 3, 1, 1, 2, 2]
    saved = Column("kind", "category", values=("x2", full_width, "red"))
    assert saved.encode(cells[:3]).tolist() == [[0, 1, 0], [0, 1, 0], [0, 0, 0]]
