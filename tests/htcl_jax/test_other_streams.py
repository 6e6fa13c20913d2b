"""Regression, and learners with a custom `predict`, from the command to a restored model."""

import numpy as np
import pandas as pd
import pytest

from htcl_jax import Deployment, Experiment, RunFolder, run
from htcl_jax.cli import main
from htcl_jax.statistics import forgetting_by_step
from tests.toys import make_toy_stream

SMALL = {"tasks": 2, "order": (1, 0), "hidden": (8,), "epochs": 2}


@pytest.mark.slow
def test_regression_reports_the_restored_models_squared_error(tmp_path, capsys):
    flags = ["--data", "sine", "--tasks", "2", "--order", "1", "0", "--methods", "er"]
    assert main(["run", *flags, "--out", str(tmp_path)]) == 0
    run_directory = RunFolder(tmp_path)
    model = run_directory.model("er", 0, (1, 0))
    errors = [np.mean((model.predict(x) - y) ** 2) for x, y in run_directory.stream.evaluation]
    np.testing.assert_allclose(run_directory.accuracy.query("step == 2")["mse"], errors, atol=1e-5)
    assert np.mean(errors) < 0.2
    assert f"{np.mean(errors):.4f}" in capsys.readouterr().out


@pytest.mark.slow
def test_restored_icarl_and_dualnet_have_their_recorded_accuracy(tmp_path):
    run(Experiment(methods=("icarl", "dualnet"), out=tmp_path, **SMALL), progress=False)
    run_directory = RunFolder(tmp_path)
    for method, rows in run_directory.accuracy.query("step == 2").groupby("method"):
        model = run_directory.model(method, 0, (1, 0))
        accuracies = [
            100 * np.mean(model.logits(x).argmax(1) == y)
            for x, y in run_directory.stream.evaluation
        ]
        np.testing.assert_allclose(rows["accuracy"], accuracies)


@pytest.mark.slow
def test_a_deployed_icarl_predicts_by_its_class_means_and_only_classes_seen():
    (x, y) = make_toy_stream().train[0]
    deployment = Deployment("icarl:lr=1e-9", [[0, 1], [2, 3]], epochs=1)
    deployment.learn(x, y)
    assert np.mean(deployment.predict(x) == y) > 0.8
    assert set(deployment.predict(make_toy_stream().train[1].x)) <= {0, 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data sine --methods icarl", "icarl needs classes"),
        ("--data sine --methods lwf+htcl", "lwf needs classes"),
        ("--data sine --methods er+htcl-mem:memory=mixture", "does not suit these inputs"),
        ("--data sine --scenario class", "has no class scenario"),
        ("--data sine --augment crop-flip", "--augment is for a model that learns from images"),
        ("--model gcn", "a gcn needs a graph"),
        ("--methods icarl:fill=step", "unknown icarl option 'fill'"),
        ("--methods dualnet --hidden", "dualnet needs a model with a hidden layer"),
        ("--tasks 6", "this data makes 5 tasks, not 6"),
        ("--tasks 1", "tasks must be from 2"),
    ],
)
def test_an_invalid_combination_is_rejected_with_the_cause(flags, message, tmp_path, capsys):
    assert main(["run", *flags.split(), "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_augmented_and_unaugmented_runs_cannot_use_the_same_directory(tmp_path, capsys):
    flags = [
        "run",
        "--tasks",
        "2",
        "--epochs",
        "1",
        "--methods",
        "finetune",
        "--out",
        str(tmp_path),
    ]
    assert main([*flags, "--augment", "crop-flip"]) == 0
    assert main([*flags, "--augment", "none"]) == 2
    assert "augment = crop-flip" in capsys.readouterr().err


def test_forgetting_by_step_is_eq_12_on_the_tasks_so_far():
    matrix = [[10, 20, 90], [80, 20, 70], [50, 95, 75]]
    rows = [("m", 0, "2-0-1", step + 1, task, a) for (step, task), a in np.ndenumerate(matrix)]
    table = pd.DataFrame(rows, columns=["method", "seed", "order", "step", "task", "accuracy"])
    assert forgetting_by_step(table).values.tolist() == [["m", 2, 20], ["m", 3, (15 + 30) / 2]]
