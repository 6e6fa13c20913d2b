import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics

from continual_jax.errors import UserError
from continual_jax.models.trained import Model
from htcl_jax import Sweep, parse_method, statistics
from htcl_jax.study.results import tabulate_results
from htcl_jax.study.scores import require_metric
from htcl_jax.sweeping.journal import Journal
from tests.toys import FLAGS, make_toy_network, make_toy_stream

ORDERS = [(0, 1, 2), (2, 1, 0)]


def run_sweep(scenario):
    stream = make_toy_stream(scenario=scenario)
    network, journal = make_toy_network(stream), Journal()
    method = parse_method("finetune", network, FLAGS)
    sweep = Sweep(stream, [method], ORDERS, metric="macro_f1")
    return stream, network, method, sweep, journal, sweep.run(journal)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["class", "domain"])
def test_a_runs_metrics_match_scikit_learn_on_its_models_predictions(scenario):
    stream, network, method, sweep, journal, results = run_sweep(scenario)
    model = Model(network, results.final_state("finetune", 0, ORDERS[1]))
    x = np.concatenate([split.x for split in stream.evaluation])
    y = np.repeat(np.arange(6), [20 + c for c in range(6)])
    predicted = model.predict(x, y // 2)
    probabilities = softmax(model.logits(x).astype(float), axis=1)
    if scenario == "class":
        auc = metrics.roc_auc_score(y, probabilities, multi_class="ovr")
    else:
        tasks = [y // 2 == task for task in range(3)]
        auc = np.mean([metrics.roc_auc_score(y[t] % 2, probabilities[t, 1]) for t in tasks])
    expected = {
        "pooled_accuracy": metrics.accuracy_score(y, predicted),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
        "macro_f1": metrics.f1_score(y, predicted, average="macro"),
        "auc": auc,
    }
    run = results.runs.iloc[1]
    assert {name: run[name] / 100 for name in expected} == pytest.approx(expected)
    np.testing.assert_allclose(
        results.classes["recall"][6:] / 100, metrics.recall_score(y, predicted, average=None)
    )
    assert results.confusion["examples"].sum() == 2 * len(y)
    matrix = results.accuracy.query("order == '2-1-0'")["accuracy"].to_numpy().reshape(3, 3)
    seen_task_accuracies = [
        np.average(matrix[i, 2 - i :], weights=[41, 45, 49][2 - i :]) for i in range(3)
    ]
    assert run["incremental_accuracy"] == pytest.approx(np.mean(seen_task_accuracies))
    just_learned = [matrix[0, 2], matrix[1, 1], matrix[2, 0]]
    assert run["learning_accuracy"] == pytest.approx(np.mean(just_learned))
    assert results.steps.query("order == '2-1-0'")["learning_accuracy"].tolist() == just_learned
    assert results.summary["order_std"][0] == pytest.approx(np.ptp(results.runs["macro_f1"]) / 2)

    journal.records[sweep.plan.runs[0].group_nodes[-1].evaluation.key]["diverged"] = "somewhere"
    summary = tabulate_results([method], stream, sweep.plan, journal, sweep.executor).summary
    assert summary[["accuracy", "order_std", "forgetting", *expected]].isna().all(axis=None)


def test_a_lower_mse_ranks_better():
    noise = np.random.default_rng(0).normal(0, 0.01, 12)
    names = [(m, s, o) for m in "ab" for s in range(3) for o in ("0-1", "1-0")]
    runs = pd.DataFrame(names, columns=["method", "seed", "order"])
    runs["mse"] = noise + (runs["method"] == "a") + 2 * (runs["order"] == "0-1")
    assert statistics.compare(runs, metric="mse")["verdict"][0] == "more accurate"
    assert set(statistics.extremes(runs, metric="mse")["best_order"]) == {"1-0"}


@pytest.mark.parametrize(
    ("metric", "available_metrics", "message"),
    [
        ("f1", ["accuracy"], "unknown metric"),
        ("r2", ["accuracy"], "no metric of classification"),
        ("auc", ["accuracy", "mse"], "no metric of regression"),
        ("macro_f1", ["accuracy"], "format 1 kept no counts"),
    ],
)
def test_an_unavailable_metric_is_rejected_with_the_reason(metric, available_metrics, message):
    with pytest.raises(UserError, match=message):
        require_metric(metric, available_metrics)
