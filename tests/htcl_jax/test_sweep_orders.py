"""Tests `sweep_orders` on user-defined functions, against a reference loop over each order."""

import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st

from continual_jax import UserError, task_key
from htcl_jax import RunFolder, compare, statistics, sweep_orders
from htcl_jax.cli import main
from htcl_jax.sweeping import journal, recorder
from htcl_jax.sweeping.journal import Journal
from tests.test_docs import BLOCK, ROOT
from tests.toys import assert_trees_close

pytestmark = pytest.mark.usefixtures("float64")
TASKS = np.random.default_rng(0).normal(size=(3, 4, 2))


def init_state(key):
    return {"mean": jax.random.normal(key, (2,)), "count": 0, "empty": jnp.zeros(0)}


def train_task(state, task, key, rate=0.5):
    target = task.mean(axis=0) + 0.1 * jax.random.normal(key, (2,))
    mean = state["mean"] + rate * (target - state["mean"])
    return state | {"mean": mean, "count": state["count"] + 0.5}


def evaluate_task(state, task):
    return {"score": -jnp.abs(task - state["mean"]).mean(), "loss": jnp.square(state["mean"]).sum()}


def run_sweep(**overrides):
    functions = {"init_state": init_state, "train_task": train_task, "evaluate_task": evaluate_task}
    return sweep_orders(**functions | {"tasks": TASKS, "seeds": [0], "progress": False} | overrides)


def run_reference_loop(tasks, seed, order, **options):
    """Returns the state after each step."""
    states = [init_state(task_key(jax.random.key(seed), "init"))]
    for task in order:
        key = task_key(jax.random.key(seed), "train", [task])
        states.append(train_task(states[-1], tasks[task], key, **options))
    return states[1:]


@pytest.mark.slow
@settings(max_examples=4)
@given(st.lists(st.integers(1, 2), min_size=3, max_size=4), st.sampled_from([5, 1]))
def test_every_run_matches_the_reference_loop_for_its_order(sizes, lane_count):
    tasks = [np.random.default_rng(i).normal(size=(size, 2)) for i, size in enumerate(sizes)]
    held_out = [task[::-1] + 1 for task in tasks]
    options = {"tasks": tasks, "evaluation_tasks": held_out, "orders": 3, "seeds": [7, 2]}
    results = run_sweep(**options, grid={"rate": [0.3, 0.9]}, lanes=lane_count)
    assert len(results.runs) == 12
    scores = results.scores.set_index(["method", "seed", "order"]).sort_index()
    for run in results.runs.itertuples():
        order, rate = list(map(int, run.order.split("-"))), float(run.method.split("=")[1])
        states = run_reference_loop(tasks, run.seed, order, rate=rate)
        expected = np.array([[evaluate_task(s, t)["score"] for t in held_out] for s in states])
        actual = scores.loc[run[1:4]].pivot(index="step", columns="task", values="score")
        np.testing.assert_allclose(actual, expected)
        assert run.score == pytest.approx(expected[-1].mean())
        drops = [expected[:-1, task].max() - expected[-1, task] for task in order[:-1]]
        assert run.forgetting == pytest.approx(np.mean(drops))
        assert_trees_close(results.restore_state(*run[1:4]), states[-1])
    assert_trees_close(results.restore_state(*run[1:4], step=2), states[1])


@pytest.fixture(scope="module")
def completed_sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    methods = {"slow": train_task, "fast": lambda *arguments: train_task(*arguments, rate=0.9)}
    options = {"train_task": methods, "seeds": [0, 1, 2], "task_names": ["=a", "b", "c"]}
    with jax.enable_x64():
        return directory, run_sweep(**options, output_directory=directory)


def test_the_summary_follows_from_the_runs(completed_sweep):
    results = completed_sweep[1]
    grid = results.runs.query("method == 'fast'").pivot(index="seed", columns="order")["score"]
    row = results.summary.set_index("method").loc["fast"]
    assert results.summary["method"].tolist() == ["slow", "fast"]
    assert row["score"] == pytest.approx(grid.to_numpy().mean())
    assert row["order_std"] == pytest.approx(grid.to_numpy().std(axis=1).mean())
    assert row[["orders", "seeds", "trainings", "diverged"]].tolist() == [6, 3, 3 * 15, 0]
    (compared,) = results.compare_methods().itertuples()
    assert compared.difference == pytest.approx(results.summary["score"].diff().iloc[1])
    assert compared.difference_low < compared.difference < compared.difference_high
    assert statistics.compare(results.runs, metric="score").equals(results.compare_methods())


@pytest.mark.slow
def test_the_output_directory_supports_opening_and_reporting(completed_sweep):
    directory, results = completed_sweep
    run_directory = RunFolder(directory)
    pd.testing.assert_frame_equal(run_directory.runs, results.runs)
    assert run_directory.tasks["task_name"].tolist() == ["=a", "b", "c"]
    expected = run_reference_loop(TASKS, 1, (2, 0, 1))[-1]["mean"]
    np.testing.assert_allclose(run_directory.state("slow", 1, "2-0-1")["mean"], expected)
    with pytest.raises(UserError, match="call sweep_orders with them again"):
        run_directory.model("slow", 1, "2-0-1")
    assert main(["report", str(directory), "--metric", "loss"]) == 0
    page = (directory / "report.html").read_text()
    assert "of which less is better" in page
    assert f"slow (loss {results.summary['loss'][0]:#.4g})" in page


@pytest.mark.slow
def test_directories_are_compared_by_paired_runs_and_htcl_run_rejects_them(
    completed_sweep, tmp_path, capsys
):
    run_sweep(seeds=[0, 1, 2], output_directory=tmp_path)
    row = compare([completed_sweep[0], tmp_path], baseline="fast").table.iloc[-1]
    assert row["paired"] == 18
    assert row["difference"] == pytest.approx(-completed_sweep[1].summary["score"].diff().iloc[1])
    assert main(["compare", str(completed_sweep[0]), str(tmp_path)]) == 0
    assert main(["run", "--out", str(tmp_path)]) == 2
    assert "holds a run of sweep_orders" in capsys.readouterr().err


def test_forgetting_of_a_loss_is_its_increase():
    def evaluate_error(state, task):
        return {"gap": -evaluate_task(state, task)["score"]}

    minimised = run_sweep(evaluate_task=evaluate_error, lower_is_better=["gap"]).runs
    np.testing.assert_allclose(minimised["forgetting"], run_sweep().runs["forgetting"])


@pytest.mark.slow
@pytest.mark.parametrize("lane_count", [1, 4])
def test_a_failure_at_any_commit_resumes_to_the_same_results(lane_count, tmp_path, monkeypatch):
    expected, write_json, commits = run_sweep(lanes=lane_count), journal.write_json, []

    def write_or_fail(path, entry):
        commits.append(path)
        if len(commits) % 4 == 0:
            raise OSError("the disk is full")
        write_json(path, entry)

    monkeypatch.setattr(recorder, "SECONDS_BETWEEN_COMMITS", 0)
    monkeypatch.setattr(journal, "write_json", write_or_fail)
    for attempt in range(30):
        try:
            actual = run_sweep(lanes=lane_count, output_directory=tmp_path)
            break
        except OSError:
            assert attempt < 29
    assert attempt >= 2
    pd.testing.assert_frame_equal(actual.scores, expected.scores, check_exact=True)
    for order in expected.runs["order"]:
        assert_trees_close(*(r.restore_state(order=order) for r in (actual, expected)), tolerance=0)
    assert not list(tmp_path.glob("frontier/*"))


@pytest.mark.slow
def test_only_new_or_changed_work_is_computed(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_COMMIT_BYTES", 50)
    first_results = run_sweep(output_directory=tmp_path, orders=["forward", (2, 0, 1)])
    records = Journal(tmp_path).records
    assert run_sweep(output_directory=tmp_path).summary["trainings"].tolist() == [15]
    assert Journal(tmp_path).records.items() >= records.items()
    commit_count = len(list(tmp_path.glob("results/*")))
    repeated_results = run_sweep(output_directory=tmp_path, orders=["forward", (2, 0, 1)])
    assert len(list(tmp_path.glob("results/*"))) == commit_count
    pd.testing.assert_frame_equal(repeated_results.summary, first_results.summary)
    changed = {"train_task": lambda *arguments: train_task(*arguments, rate=0.1)}
    actual = run_sweep(output_directory=tmp_path, train_task=changed).restore_state(order="0-1-2")
    assert_trees_close(actual, run_reference_loop(TASKS, 0, (0, 1, 2), rate=0.1)[-1])
    with pytest.raises(UserError, match="data_hash"):
        run_sweep(output_directory=tmp_path, tasks=TASKS + 1e-9)


@pytest.mark.slow
def test_a_recomputed_checkpoint_that_differs_from_its_record_is_rejected(tmp_path, monkeypatch):
    run_sweep(output_directory=tmp_path, orders=1, keep_mb=0)
    monkeypatch.setattr("htcl_jax.sweeping.core_runner.compute_checksum", lambda _: jnp.uint32(1))
    results = run_sweep(output_directory=tmp_path, orders=1)
    with pytest.raises(UserError, match="other weights than were recorded"):
        results.restore_state()
    with pytest.raises(UserError, match="other weights than were recorded"):
        RunFolder(tmp_path).state("train_task", 0, results.runs["order"][0])
    assert results.restore_state(allow_inexact=True)["count"] == 1.5


def test_insufficient_disk_space_is_reported_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3e9))
    with pytest.raises(UserError, match=r"need 11,200 MB of disk in .*, and 3,000 MB is free"):
        # Six final states, and twice the four that are live at once, of 800 MB each.
        sweep_orders(
            lambda key: jnp.zeros(10**8),
            lambda state, task, key: state + task,
            lambda state, task: {"score": state[0]},
            np.arange(3.0),
            seeds=[0],
            output_directory=tmp_path,
            devices=1,
        )
    assert not Journal(tmp_path).records


@pytest.mark.slow
def test_a_train_state_with_a_key_a_traced_optimiser_and_frozen_weights():
    def create_state(key, lr):
        model = TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.sgd(lr))
        return model, key, jnp.inf

    def descend(state, task, key, frozen):
        model, key, best = state
        return (
            model.apply_gradients(grads={"w": task["x"] * frozen}),
            jax.random.split(key)[0],
            best,
        )

    results = sweep_orders(
        create_state,
        descend,
        lambda state, task: {"score": state[0].params["w"].sum()},
        {"x": np.array([[1.0, 2], [3, 4]]), "key": jax.random.split(jax.random.key(0))},
        seeds=[0],
        grid={"lr": np.array([0.5, 0.25])},
        frozen=np.array([1.0, 10]),
        lanes=4,
    )
    assert results.summary["score"].tolist() == [2 - 32, 2 - 16]
    model, key, _ = results.restore_state("descend:lr=0.25", order=(1, 0))
    assert (model.params["w"].tolist(), int(model.step)) == ([0, -14], 2)
    assert key == jax.random.split(jax.random.split(task_key(jax.random.key(0), "init"))[0])[0]


def test_an_option_that_is_branched_on_is_static():
    def train_with_branch(state, task, key, rate):
        return train_task(state, task, key, rate if rate > 0.5 else 0.5)

    actual = run_sweep(train_task=train_with_branch, grid={"rate": [0.1]}).runs
    np.testing.assert_allclose(actual["score"], run_sweep().runs["score"])


@pytest.mark.parametrize("lane_count", [1, 4])
def test_a_diverged_run_is_reported_and_its_method_has_no_mean(lane_count):
    def train_or_diverge(state, task, key):
        is_first_on_task_1 = (state["count"] == 0) & (task[0, 0] == TASKS[1, 0, 0])
        return train_task(state, jnp.where(is_first_on_task_1, jnp.nan, task), key)

    results = run_sweep(train_task=train_or_diverge, lanes=lane_count)
    assert results.failures[["order", "cause"]].values.tolist() == [
        [order, "training on task 1"] for order in ("1-0-2", "1-2-0")
    ]
    assert len(results.runs) == 4
    assert results.summary[["score", "order_std"]].isna().all(axis=None)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks": (np.ones((3, 2)), np.ones(4))}, "same leading task axis"),
        ({"tasks": [np.ones((3, 2)), np.ones(3)]}, "each entry is one task"),
        ({"tasks": TASKS[:1]}, "at least 2 tasks"),
        ({"tasks": np.array(["a", "b"])}, "must hold numbers"),
        ({"evaluation_tasks": TASKS[:2]}, "has 2 tasks, not 3"),
        ({"orders": [(0, 1, 3)]}, "must name tasks from 0 to 2"),
        ({"grid": {"rat": [0.1]}}, "rat is given, and no function has that parameter"),
        ({"grid": {"rate": 0.1}}, "must be a list"),
        ({"frozen": np.ones(1)}, "frozen is given"),
        ({"metric": "scor"}, "did you mean 'score'"),
        ({"train_task": lambda s, t, k: (s, 0.0)}, "structure of init_state's"),
        ({"train_task": lambda s, t, k: s | {"mean": t}}, r"'mean'\] is float64\[4,2\], but"),
        ({"train_task": lambda s, t, k: s["absent"]}, r"test_sweep_orders.py, line \d+: KeyError"),
        ({"evaluate_task": lambda s, t: 1.0}, "must return a dict"),
        ({"evaluate_task": lambda s, t: {"score": t}}, "must be a scalar"),
        ({"evaluate_task": lambda s, t: {"seed": 1}}, "cannot be called 'seed'"),
    ],
)
def test_an_invalid_argument_is_rejected_with_the_cause(overrides, message):
    with pytest.raises(UserError, match=message):
        run_sweep(**overrides)


@pytest.mark.slow
def test_the_readme_sweeps_an_nnx_model(tmp_path, monkeypatch):
    blocks = BLOCK.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    (code,), namespace = [code for language, code in blocks if language == "python"], {}
    assert len(code.splitlines()) < 25
    monkeypatch.chdir(tmp_path)
    exec(code, namespace)
    model = namespace["results"].restore_state(seed=1, order="3-0-1-2")
    scores = (model(namespace["x"]).argmax(axis=-1) == namespace["y"])[:, 1200:].mean(axis=1)
    assert np.argmax(scores) == 2
    run = namespace["results"].runs.query("seed == 1 and order == '3-0-1-2'")
    assert run["score"].item() == pytest.approx(np.mean(scores))
