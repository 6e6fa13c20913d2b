"""Run directories that a release wrote must open in every later one. Never rewrite a fixture."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from continual_jax.data import digits
from continual_jax.errors import UserError
from htcl_jax import Deployment, Experiment, RunFolder, report, restore, run
from tests.tables import make_format_2_table
from tests.toys import assert_trees_close

FIXTURES = Path(__file__).with_name("fixtures")
FORMAT_1 = Experiment(
    scenario="task",
    methods=("er+htcl:probes=1,levels=3", "ser+htcl-mem:rank=1,steps=2", "finetune"),
    order=(3, 1, 4, 0, 2),
    hidden=(3,),
    epochs=1,
    buffer=4,
    precision="float32",
)


@pytest.fixture
def directory(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-1.zip", tmp_path)
    return tmp_path


def test_format_1_models_still_have_their_recorded_accuracy(directory):
    x, y = digits.load("test")
    recorded = pd.read_csv(directory / "accuracy.csv").query("step == 5")
    for method in FORMAT_1.methods:
        is_correct = restore(directory, method, 0, FORMAT_1.order).predict(x, task=y // 2) == y
        accuracy = [100 * is_correct[y // 2 == task].mean() for task in range(5)]
        np.testing.assert_allclose(accuracy, recorded[recorded["method"] == method]["accuracy"])


def test_rerunning_a_format_1_run_archives_its_tables_and_models(directory, caplog):
    before = {path.name: path.read_bytes() for path in directory.glob("*.csv")}
    weights = restore(directory, "finetune", 0, FORMAT_1.order).weights
    results, _ = run(
        Experiment(**vars(FORMAT_1) | {"methods": ("finetune",), "out": directory, "only": True}),
        False,
    )
    assert len(before) == 7
    assert {path.name: path.read_bytes() for path in directory.glob("earlier/1/*")} == before
    (archived_name,) = re.findall(r"finetune@\w+", caplog.text)
    assert_trees_close(restore(directory, archived_name, 0, FORMAT_1.order).weights, weights, 0)
    archived_accuracy = pd.read_csv(directory / "earlier/1/summary.csv").set_index("method")[
        "accuracy"
    ]
    assert results.summary["accuracy"][0] == pytest.approx(archived_accuracy["finetune"])


@pytest.mark.slow
@pytest.mark.parametrize("method", FORMAT_1.methods[::2])
def test_format_1_states_without_a_checkpoint_are_recomputed(directory, method):
    checkpointed = RunFolder(directory).state(method, 0, FORMAT_1.order)
    shutil.rmtree(directory / "checkpoints")
    recomputed = RunFolder(directory).state(method, 0, FORMAT_1.order)
    assert_trees_close(recomputed["weights"], checkpointed["weights"], 1e-4)


def test_a_format_1_htcl_mem_state_without_a_checkpoint_is_rejected(directory):
    shutil.rmtree(directory / "checkpoints")
    with pytest.raises(UserError, match="not kept, and only release"):
        RunFolder(directory).state(FORMAT_1.methods[1], 0, FORMAT_1.order)


@pytest.mark.slow
def test_a_format_1_deployment_reproduces_its_logits_and_resumes(tmp_path):
    shutil.unpack_archive(FIXTURES / "deployment-1.zip", tmp_path)
    deployment, (x, y) = Deployment.load(tmp_path / "live"), digits.load("test")
    np.testing.assert_allclose(
        deployment.model.logits(x[:5]), np.load(tmp_path / "logits.npy"), atol=1e-4
    )
    deployment.learn(x[y // 2 == 3], y[y // 2 == 3])
    deployment.save(tmp_path / "live")
    assert Deployment.load(tmp_path / "live").order == (0, 1, 2, 3)


def test_a_format_1_htcl_mem_deployment_retains_its_classes_on_resuming(tmp_path):
    shutil.unpack_archive(FIXTURES / "deployment-1-mem.zip", tmp_path)
    deployment, (x, y) = Deployment.load(tmp_path / "live"), digits.load("test")
    np.testing.assert_allclose(
        deployment.model.logits(x[:5]), np.load(tmp_path / "logits.npy"), atol=1e-4
    )
    images, labels = digits.load("train")
    deployment.learn(images[labels // 2 == 1], labels[labels // 2 == 1])
    deployment.save(tmp_path / "live")
    # This learner has no buffer, so only the migrated memory can retain the first task.
    assert np.mean(Deployment.load(tmp_path / "live").predict(x[y < 2]) == y[y < 2]) > 0.9


def test_format_1_buffers_and_curvature_open_as_pytrees(directory):
    run_directory, name = RunFolder(directory), (FORMAT_1.methods[1], 0, FORMAT_1.order)
    assert set(run_directory.state(*name, step=2)["buffer"]["task"]) <= {1, 3}
    diagonal, factor = run_directory.curvature(*name)["Dense_0"]
    # The input that stands for the bias is 1, so its second moment is the number of tasks.
    assert diagonal[-1] + (factor[-1] ** 2).sum() == pytest.approx(5, rel=0.05)
    assert factor.shape == (65, 1)


@pytest.mark.slow
def test_format_2_reproduces_its_logits_despite_changed_parsing_and_defaults(tmp_path):
    shutil.unpack_archive(FIXTURES / "format-2.zip", tmp_path)
    table, recorded_logits = make_format_2_table(), np.load(tmp_path / "answers.npz")
    run_directory = RunFolder(tmp_path / "run", data=table, allow_inexact=True)
    deployment = Deployment.load(tmp_path / "deployment")
    for name, expected in recorded_logits.items():
        method, _, step = name.partition(" ")  # The states of step 1 have no checkpoint.
        model = run_directory.model(method, 0, "1-0", int(step)) if step else deployment.model
        np.testing.assert_allclose(model.logits(table), expected, rtol=1e-3, atol=1e-3)
    deployment.learn(table[table["label"] > 1], table["label"][table["label"] > 1])
    deployment.save(tmp_path / "deployment")
    assert Deployment.load(tmp_path / "deployment").order == (0, 1)
    assert "not tested" in report(tmp_path / "run").read_text()
