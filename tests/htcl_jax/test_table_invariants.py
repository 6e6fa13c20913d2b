"""Properties of a result that hold for any table of mixed columns."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import htcl_jax
from continual_jax import UserError
from htcl_jax import statistics
from tests.tables import COLUMN_KINDS, make_table

pytestmark = pytest.mark.slow

KINDS = st.lists(st.sampled_from(list(COLUMN_KINDS)), min_size=3, max_size=6)
SEEDS, TASKS = st.integers(0, 999), [[0, 1], [2, 3]]
FEW_EXAMPLES = settings(max_examples=2, phases=[Phase.generate])  # Each compiles several learners.
EVERY_KIND = list(COLUMN_KINDS)


@pytest.fixture(scope="module")
def run_table(tmp_path_factory):
    def run_experiment(table, methods=("mixture", "slda"), **options):
        options = {"scenario": "class", "orders": 1, "devices": 1} | options
        options.setdefault("out", tmp_path_factory.mktemp("run"))
        return htcl_jax.run(htcl_jax.Experiment(table, methods=methods, **options), progress=False)

    return run_experiment


def get_scores(outcome, metric="accuracy"):
    return outcome[0].summary.set_index("method")[metric]


@given(KINDS, SEEDS)
@FEW_EXAMPLES
def test_the_order_names_and_units_of_columns_change_nothing_and_noise_little(
    run_table, kinds, seed
):
    table, random = make_table(kinds + EVERY_KIND, 300, seed), np.random.default_rng(seed)
    transformed = table[random.permutation(table.columns)].copy()
    for name in transformed.select_dtypes(float):
        transformed[name] = transformed[name] * 10.0 ** random.integers(-6, 7)
    transformed["a"] += 1000 * transformed["a"].std()
    transformed = transformed.rename(
        columns=lambda name: name if name == "label" else f"Value {name}"
    )
    expected = get_scores(run_table(table))
    np.testing.assert_allclose(get_scores(run_table(transformed)), expected, atol=0.5)
    irrelevant = {f"z{i}": COLUMN_KINDS[k](random, 0 * table["label"]) for i, k in enumerate(kinds)}
    assert (get_scores(run_table(table.assign(**irrelevant))) > expected - 2).all()


@pytest.mark.parametrize(
    ("kinds", "sizes"),
    [
        (["rare flag"] * 40, 400),
        (["category"] * 3, 400),
        (["count", "skewed", "informative flag"] * 4, 400),
        (EVERY_KIND, [400, 15, 400, 15]),
    ],
)
def test_mixture_and_ridge_are_not_worse_than_slda(kinds, sizes):
    table = make_table(kinds, np.add(sizes, 1000), 0)
    is_test = table.groupby("label").cumcount() < 1000
    x, y, scores = table.drop(columns="label"), table["label"], {}
    for method in ("slda", "mixture", "ridge"):
        deployment = htcl_jax.Deployment(method, TASKS)
        for labels in TASKS:
            deployment.learn(x[rows := y.isin(labels) & ~is_test], y[rows])
        scores[method] = 100 * np.mean(deployment.predict(x[is_test]) == y[is_test])
    assert scores["mixture"] >= scores["slda"] - 1.5 and scores["ridge"] >= scores["slda"] - 5


def test_noise_scores_chance_and_tells_no_learners_apart(run_table):
    table = make_table(["normal", "category"], 300, 0, separation=0).drop(columns="x0")
    table["patient_id"] = np.arange(len(table)) // 4
    table[list("abcd")] = table.groupby("patient_id")[list("abcd")].transform("first")
    table["a"] += 1e-3 * np.random.default_rng(0).normal(size=len(table))
    results, _ = run_table(table, ("ncm", "slda", "fecam"), seeds=(0, 1, 2), orders="all")
    assert set(statistics.compare(results.runs)["verdict"]) == {"no clear difference"}
    assert (abs(results.runs["accuracy"] - 25) < 3 * results.runs["accuracy_se"]).all()
    # Four copies of each patient have about twice the error of as many independent rows.
    assert (results.runs["accuracy_se"] > 1.3 * np.sqrt(25 * 75 / 240)).all()
    comparison = statistics.compare(results.runs, folds=results.folds)
    assert set(comparison["verdict"]) == {"no clear difference"}


@given(KINDS, SEEDS)
@FEW_EXAMPLES
def test_the_sweep_a_restored_model_and_a_deployment_in_any_order_agree(run_table, kinds, seed):
    table = make_table([*kinds, "class category"], 150, seed)
    table["a"] += 30 * (table["label"] > 1)  # The second task lies outside the first one's range.
    random = np.random.default_rng(seed)
    table["note"] = [
        " ".join(f"w{k}" for k in 3 * label + random.zipf(1.5, random.integers(1, 9)) % 20)
        for label in table["label"]
    ]
    results, directory = run_table(table, ("mixture", "slda", "ncm"), validation=0, text=("note",))
    stream = htcl_jax.RunFolder(directory, data=table).stream
    x = table.drop(columns="label")
    y = table["label"]
    test_values = np.concatenate([split.x[:, 1] for split in stream.evaluation])
    is_test = np.isin(x["b"].to_numpy("f"), test_values)
    for method, accuracy in get_scores((results,), "pooled_accuracy").items():
        restored = htcl_jax.restore(directory, method, 0, results.runs["order"][0])
        expected = restored.predict(x)
        assert 100 * np.mean((expected == y)[is_test]) == pytest.approx(accuracy)
        logits = []
        for order in ((0, 1), (1, 0)):
            deployment = htcl_jax.Deployment(method, TASKS, text=("note",))
            for task in order:
                deployment.learn(x[rows := y.isin(TASKS[task]) & ~is_test], y[rows], task)
            logits.append(deployment.model.logits(x))
        np.testing.assert_allclose(*logits, rtol=1e-3, atol=1e-2)
        text_columns = [model.network.inputs.encoding[-1] for model in (deployment.model, restored)]
        assert text_columns[0] == text_columns[1] and text_columns[0].name == "note"
        assert np.mean(logits[0].argmax(axis=1) == expected) >= 0.99


@pytest.mark.parametrize("method", ["mixture", "bayes", "fecam"])
def test_a_deployment_uses_the_words_of_a_later_task_and_is_saved(method, tmp_path):
    random, tasks = np.random.default_rng(0), [["cat", "dog"], ["दिन", "दान"]]

    def make_texts(labels):
        y = np.repeat(labels, 40)
        words = [
            [p + "कखगघ"[k] for p in (label, "x") for k in random.integers(0, 4, 3)] for label in y
        ]
        return pd.DataFrame({"text": list(map(" ".join, words))}), y

    deployment = htcl_jax.Deployment(method, tasks, text=("text",))
    deployment.learn(*make_texts(tasks[0]))
    deployment.save(tmp_path)
    deployment = htcl_jax.Deployment.load(tmp_path)
    deployment.learn(*make_texts(tasks[1]))
    x, y = make_texts(np.ravel(tasks))
    assert np.mean(deployment.predict(x) == y) >= 0.98


@pytest.mark.parametrize("method", ["mixture", "slda"])
def test_a_task_in_parts_gives_the_model_of_the_whole(method):
    table = make_table(["skewed"], 200, 0).sample(frac=1, random_state=0)
    x, y, predictions = table.drop(columns="label"), table["label"], []
    for parts in ([slice(None)], [slice(380), slice(380, 392), slice(392, None)]):
        deployment = htcl_jax.Deployment(method, TASKS)
        for task, labels in enumerate(TASKS):
            for part in parts:
                deployment.learn(x[y.isin(labels)][part], y[y.isin(labels)][part], task)
        predictions.append(deployment.predict(x))
    assert np.mean(predictions[0] == predictions[1]) >= 0.98


def test_a_deployment_replaces_only_its_own_earlier_save(tmp_path):
    x, first, second = np.arange(4.0)[:, None], *(htcl_jax.Deployment("ncm", TASKS) for _ in "ab")
    first.learn(x, [0, 0, 1, 1])
    second.learn(x, [1, 1, 0, 0])
    first.save(tmp_path)
    with pytest.raises(UserError, match="holds another deployment"):
        second.save(tmp_path)
    first.learn(x + 9, [2, 2, 3, 3])
    first.save(tmp_path)
    assert htcl_jax.Deployment.load(tmp_path).predict([[0], [12]]).tolist() == [0, 3]
    with pytest.raises(UserError, match="the first task would decide its results: pass inputs="):
        htcl_jax.Deployment("ranpac", TASKS).learn(x, [0, 0, 1, 1])


def test_another_unit_of_the_target_is_other_data(run_table, tmp_path):
    table = make_table([], 50, 0).rename(columns={"label": "task"})
    options = {"methods": ("ridge",), "target": "a", "scenario": "domain", "out": tmp_path}
    run_table(table, **options)
    with pytest.raises(UserError, match="holds a run with data_hash"):
        run_table(table.assign(a=1024 * table["a"]), **options)


def test_data_of_too_many_tasks_is_refused(run_table):
    y = np.arange(6006) % 2002
    with pytest.raises(UserError, match="makes 1,001 tasks, and the limit is 1,000"):
        run_table(pd.DataFrame({"x": np.random.default_rng(0).normal(size=len(y)), "label": y}))
