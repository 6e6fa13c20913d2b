import dataclasses
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from continual_jax.data import digits
from continual_jax.errors import UserError
from htcl_jax import Experiment, RunFolder, restore, run
from htcl_jax.sweeping.core_runner import CoreRunner
from tests.toys import assert_trees_close

pytestmark = pytest.mark.slow
HTCL_METHOD = "er+htcl:probes=1,catch_up=0"
SMALL = Experiment(scenario="task", methods=("er", HTCL_METHOD), orders=6, hidden=(8,), epochs=1)

# Commits after every node, and is killed during commit `sys.argv[2]`: after its checkpoints are
# written, and before the journal records them.
KILL_DURING_COMMIT_SCRIPT = f"""
import dataclasses, itertools, os, signal, sys
from htcl_jax import Experiment, run
from htcl_jax.sweeping import recorder, journal
recorder.SECONDS_BETWEEN_COMMITS = 0
write, commits = journal.write_json, itertools.count(1)
def write_or_die(*args):
    if next(commits) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    write(*args)
journal.write_json = write_or_die
run(dataclasses.replace({SMALL!r}, out=sys.argv[1]))
"""


def run_small(directory, **overrides):
    return run(dataclasses.replace(SMALL, out=directory, **overrides), progress=False)[0]


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    return directory, run_small(directory)


@pytest.fixture
def computed_nodes(monkeypatch):
    """The nodes that get computed."""
    nodes, compute = [], CoreRunner.compute
    monkeypatch.setattr(
        CoreRunner, "compute", lambda r, n, *a: nodes.append(n) or compute(r, n, *a)
    )
    return nodes


def test_a_killed_run_resumes_to_the_uninterrupted_results(completed_run, tmp_path, computed_nodes):
    process = subprocess.run([sys.executable, "-c", KILL_DURING_COMMIT_SCRIPT, tmp_path, "35"])
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "summary.csv").exists()
    committed_keys = {
        key for p in tmp_path.glob("results/*") for key in pd.read_json(p)["records"].dropna().index
    }
    resumed = run_small(tmp_path)
    assert len(committed_keys) >= 34
    assert computed_nodes and not committed_keys & {node.key for node in computed_nodes}
    for name in ("accuracy.csv", "groups.csv", "merges.csv"):
        assert (tmp_path / name).read_text() == (completed_run[0] / name).read_text()
    for method, seed, order in resumed.runs[["method", "seed", "order"]].values:
        weights = (restore(f, method, seed, order).weights for f in (tmp_path, completed_run[0]))
        assert_trees_close(*weights, tolerance=0)
    assert not list(tmp_path.glob("frontier/*"))


def test_only_missing_nodes_are_computed(completed_run, tmp_path, computed_nodes):
    shutil.copytree(completed_run[0], tmp_path, dirs_exist_ok=True)
    pd.testing.assert_frame_equal(run_small(tmp_path).summary, completed_run[1].summary)
    assert not computed_nodes
    run_small(tmp_path, methods=(f"{HTCL_METHOD},levels=3",), only=True)
    assert {node.operation.kind for node in computed_nodes} - {"init"} == {
        "start",
        "merge",
        "evaluate",
    }
    computed_nodes.clear()
    run_small(tmp_path, methods=("er",), seeds=(0, 1), only=True)
    assert {node.seed for node in computed_nodes} == {1}
    name = (HTCL_METHOD, 0, completed_run[1].runs["order"][0])
    assert_trees_close(
        *(restore(f, *name).weights for f in (tmp_path, completed_run[0])), tolerance=0
    )


def test_a_restored_model_has_the_recorded_accuracy(completed_run):
    x, y = digits.load("test")
    final_accuracy = completed_run[1].accuracy.query("step == 5")
    for (method, seed, order), recorded in final_accuracy.groupby(["method", "seed", "order"]):
        is_correct = restore(completed_run[0], method, seed, order).predict(x, task=y // 2) == y
        accuracy = [100 * is_correct[y // 2 == task].mean() for task in range(5)]
        np.testing.assert_allclose(accuracy, recorded["accuracy"])


def test_restoring_an_unknown_run_lists_the_known_runs(completed_run):
    with pytest.raises(UserError, match=r"unknown seed '7'.*known: 0"):
        restore(completed_run[0], "er", 7, (0, 1, 2, 3, 4))
    with pytest.raises(UserError, match="needs `task`"):
        restore(completed_run[0], "er", 0, completed_run[1].runs["order"][0]).predict(
            np.zeros((1, 64))
        )


def test_a_conflicting_setting_is_rejected(completed_run):
    with pytest.raises(UserError, match="epochs = 1, not 2"):
        run_small(completed_run[0], epochs=2)


def test_the_tables_have_their_documented_columns(completed_run):
    summary, accuracy = (
        pd.read_csv(completed_run[0] / f"{n}.csv") for n in ("summary", "accuracy")
    )
    assert " ".join(summary) == (
        "method accuracy order_std forgetting forgetting_at_groups orders distinct_runs seeds "
        "carried_bytes trainings seconds diverged majority_accuracy pooled_accuracy "
        "balanced_accuracy macro_f1 incremental_accuracy auc learning_accuracy order_free metric "
        "worst_order_score task_range_mean task_range_max"
    )
    assert " ".join(accuracy) == "method seed order step task accuracy"
    assert summary["method"].tolist() == ["er", HTCL_METHOD]
    assert sorted(set(accuracy.query("method != 'er'")["step"])) == [2, 4, 5]
    assert (completed_run[0] / "accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_a_state_beyond_the_disk_limit_is_recomputed_and_checked(
    completed_run, tmp_path, computed_nodes, caplog
):
    results = run_small(tmp_path, methods=("er",), keep_mb=0.02)
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("checkpoints/**/d/*")) < 40_000
    computed_nodes.clear()
    run_small(tmp_path, methods=("er",), keep_mb=0.02)
    assert not computed_nodes

    order = results.runs["order"].iloc[-1]
    limited_run = RunFolder(tmp_path)
    full_run = RunFolder(completed_run[0])
    assert_trees_close(
        limited_run.state("er", 0, order), full_run.state("er", 0, order), tolerance=0
    )
    assert sum(node.operation.kind == "train" for node in computed_nodes) == 5
    tasks = set(limited_run.state("er", 0, order, step=2)["buffer"]["task"])
    assert tasks == set(map(int, order.split("-")[:2]))

    inexact_run = RunFolder(tmp_path, allow_inexact=True)
    for record in (*limited_run._journal.records.values(), *inexact_run._journal.records.values()):
        record["checksum"] = 0
    with pytest.raises(UserError, match="recomputing it gave other weights than were recorded"):
        limited_run.state("er", 0, order)
    assert_trees_close(
        inexact_run.state("er", 0, order), full_run.state("er", 0, order), tolerance=0
    )
    assert "other weights than were recorded" in caplog.text


def test_a_run_directory_exposes_its_tables_and_each_level(completed_run):
    run_directory = RunFolder(completed_run[0])
    pd.testing.assert_frame_equal(run_directory.runs, completed_run[1].runs)
    order = run_directory.runs["order"][0]
    local, merged = (
        run_directory.model(HTCL_METHOD, 0, order, 4, level).params for level in ("local", "w1")
    )
    assert not np.allclose(local["Dense_0"]["kernel"], merged["Dense_0"]["kernel"])
    assert_trees_close(merged, run_directory.model(HTCL_METHOD, 0, order, 4).params, tolerance=0)
    with pytest.raises(UserError, match="known: 2, 4, 5"):
        run_directory.model(HTCL_METHOD, 0, order, step=3)
    with pytest.raises(UserError, match="remembers no curvature"):
        run_directory.curvature(HTCL_METHOD, 0, order)


def test_deleting_a_corrupt_checkpoint_loses_no_model(completed_run, tmp_path):
    shutil.copytree(completed_run[0], tmp_path, dirs_exist_ok=True)
    name = ("er", 0, completed_run[1].runs["order"][0])
    for path in tmp_path.glob("checkpoints/**/d/*"):
        path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"damaged.*delete it"):
        restore(tmp_path, *name)
    shutil.rmtree(tmp_path / "checkpoints")
    assert_trees_close(
        *(restore(f, *name).weights for f in (tmp_path, completed_run[0])), tolerance=0
    )
