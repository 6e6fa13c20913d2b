"""Tests of the search for extreme orders, order-effect estimates, and orders of any length."""

import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import htcl_jax
from continual_jax import UserError
from continual_jax.data import digits
from htcl_jax import order_effects, statistics
from htcl_jax.cli import main
from htcl_jax.orders import choose_orders, format_order, parse_order
from htcl_jax.searching import rounds

TINY = "--hidden 4 --epochs 1 --batch-size 64 --devices 1"


def simulate_trials(trials, interference, noise):
    """Each training sets its task to 90, and adds its row of `interference` to the earlier ones.

    Noise is drawn for each seed and prefix, and for each seed and task, as a sweep's keys are.
    """
    runs, rows, task_count = [], [], len(interference)
    for seed, order in trials:
        scores = np.full(task_count, 50.0)
        seed_noise = np.random.RandomState(seed).normal(size=(task_count, task_count))
        for step, task in enumerate(order, 1):
            earlier = list(order[: step - 1])
            scores[earlier] += interference[task, earlier]
            scores[task] = 90
            jitter = np.random.default_rng([seed, *order[:step]]).normal(size=task_count)
            observed = scores + noise * (seed_noise[task] + jitter)
            rows += [(seed, format_order(order), step, *cell) for cell in enumerate(observed)]
        runs.append((seed, format_order(order), observed.mean()))
    return rounds.Outcome(
        pd.DataFrame(runs, columns=["seed", "order", "accuracy"]).assign(method="m"),
        pd.DataFrame(rows, columns=["seed", "order", "step", "task", "score"]).assign(method="m"),
    )


def make_problem(interference, noise, log=None):
    def run_trials(trials):
        (log if log is not None else []).extend(trials)
        return simulate_trials(trials, interference, noise)

    steps = tuple(range(1, len(interference) + 1))
    return rounds.SearchProblem("m", steps, 0, False, count_prefixes, run_trials)


def count_prefixes(trials):
    return len({(seed, order[:k]) for seed, order in trials for k in range(1, len(order) + 1)})


def test_a_search_finds_the_extreme_percentiles_within_its_budget():
    interference, log = np.random.default_rng(0).normal(-3, 3, (7, 7)), []
    problem = make_problem(interference, 1.0, log)
    picks = rounds.search_extremes(problem, 680, "accuracy", 0)
    search_seeds = {seed for seed, _ in log}
    best, worst = rounds.confirm_orders(problem, picks, "accuracy", 0)
    assert best["trainings"] == count_prefixes(log) <= 680
    assert len({seed for seed, _ in log} - search_seeds) == best["seeds"]

    def compute_total(order):
        return sum(interference[later, task] for task, later in itertools.combinations(order, 2))

    totals = list(map(compute_total, itertools.permutations(range(7))))
    assert compute_total(parse_order(best["order"])) >= np.quantile(totals, 0.99)
    assert compute_total(parse_order(worst["order"])) <= np.quantile(totals, 0.01)


def test_where_order_has_no_effect_neither_the_report_nor_a_confirmation_claims_one():
    problem, claim_count, gain_count = make_problem(np.zeros((5, 5)), 1.0), 0, 0
    for trial in range(100):
        trials = list(itertools.product(range(3 * trial, 3 * trial + 3), choose_orders(5, 20)))
        runs = problem.run_trials(trials).runs.assign(forgetting_at_groups=0)
        has_extreme_order = (
            statistics.extremes(runs).iloc[0][["best_order", "worst_order"]] != "none"
        )
        claim_count += (
            order_effects.estimate_position_effects(runs, "accuracy")["matters"].any()
            | has_extreme_order.any()
        )
        picks = rounds.SelectedOrders(((0, 1, 2, 3, 4), (4, 3, 2, 1, 0)), 4, 0)
        gain_count += (
            "better" in rounds.confirm_orders(problem, picks, "accuracy", trial)[0]["verdict"]
        )
    assert claim_count <= 5 and gain_count <= 5


@given(st.integers(0, 99), st.integers(3, 5))
def test_the_simulated_interference_is_recovered(seed, task_count):
    interference = np.random.default_rng(seed).normal(-3, 3, (task_count, task_count))
    trials = itertools.product((0, 1), choose_orders(task_count, 6))
    table = order_effects.estimate_interference(
        simulate_trials(trials, interference, 0).by_task, 120
    )
    for _, trained, affected, change, _, _ in table.itertuples(index=False):
        assert change == pytest.approx(
            40 if trained == affected else interference[trained, affected]
        )
    assert len(table) > task_count


def test_three_tasks_and_three_seeds_suffice_to_detect_a_position_effect():
    interference = np.zeros((3, 3)) - 8 * (np.arange(3) == 2)[:, None]
    runs = simulate_trials(itertools.product(range(3), choose_orders(3, 6)), interference, 0.3).runs
    assert order_effects.estimate_position_effects(runs, "accuracy")["matters"].all()


def test_an_interfering_task_is_detected_and_held_out_variance_is_explained():
    interference = np.zeros((6, 6)) - 8 * (np.arange(6) == 2)[:, None]
    runs, by_task, _ = simulate_trials(
        itertools.product(range(3), choose_orders(6, 40)), interference, 0.3
    )
    effects = order_effects.estimate_position_effects(runs, "accuracy").query("position == 'last'")
    assert effects["matters"].all() and effects.loc[effects["effect"].idxmin(), "task"] == 2
    assert order_effects.compute_explained_variance(runs, by_task, "accuracy") > 0.8
    ranges = order_effects.compute_task_ranges(
        simulate_trials(itertools.product([0], choose_orders(6, 40)), interference, 0).by_task
    )
    np.testing.assert_allclose(ranges.iloc[0], [8, 8, 0, 8, 8, 8])


FUNCTIONS = (
    lambda key: jnp.zeros(()),
    lambda state, task, key: (state + task) / 2 + 0.01 * jax.random.normal(key),
    lambda state, task: {"error": jnp.square(state - task)},
)
TARGETS = jnp.array([0.0, 1.0, 2.0, 9.0])


@pytest.mark.slow
def test_an_order_may_skip_and_repeat_tasks(tmp_path):
    orders = ["3-1", "0-3-0-3-2", "2"]
    results = htcl_jax.sweep_orders(
        *FUNCTIONS, TARGETS, None, orders, [0, 1], tmp_path, progress=False
    )
    for _, row in results.runs.iterrows():
        state, order = 0.0, parse_order(row["order"])
        for task in order:
            state = (state + TARGETS[task]) / 2
        expected = np.mean([(state - TARGETS[task]) ** 2 for task in set(order)])
        assert row["error"] == pytest.approx(expected, rel=0.05)
    assert results.scores.groupby("order")["step"].max().to_dict() == {
        "3-1": 2,
        "0-3-0-3-2": 5,
        "2": 1,
    }
    assert "Interference" in results.write_report().read_text()


@pytest.mark.slow
def test_a_users_functions_are_searched_and_the_search_resumes(tmp_path):
    options = {"budget": 150, "output_directory": tmp_path, "progress": False}
    table = htcl_jax.search_orders(*FUNCTIONS, TARGETS, **options).set_index("goal")
    # The mean target is 3. The state ends farthest from it after 9 comes first, or last.
    assert table["error"]["best"] < 12.8 and table["error"]["worst"] > 15.3
    commits = sorted(tmp_path.rglob("results/*"))
    assert htcl_jax.search_orders(*FUNCTIONS, TARGETS, **options).set_index("goal").equals(table)
    assert sorted(tmp_path.rglob("results/*")) == commits
    with pytest.raises(UserError, match="budget must be at least 76 trainings"):
        htcl_jax.search_orders(*FUNCTIONS, TARGETS, budget=75)


@pytest.mark.slow
def test_the_command_loads_no_test_data_before_writing_the_selected_orders(tmp_path, monkeypatch):
    def load_part(part, *arguments):
        picks.append(
            json.loads((tmp_path / "search/picks.json").read_text()) if part == "test" else None
        )
        return load(part, *arguments)

    load, picks = digits.load, []
    monkeypatch.setattr(digits, "load", load_part)
    flags = f"{TINY} --methods finetune finetune+search --tasks 4 --out {tmp_path}"
    assert main(f"search --budget 160 {flags}".split()) == 0
    table = pd.read_csv(tmp_path / "search.csv")
    columns = ["method", "goal", "order", "accuracy", "accuracy_low", "accuracy_high", "trainings"]
    assert list(table)[:7] == columns and table["trainings"].between(140, 160).all()
    assert [format_order(o) for m in picks[-1].values() for o in m["orders"]] == table[
        "order"
    ].tolist()
    assert picks[0] is None


@pytest.mark.slow
def test_a_built_in_learner_takes_pairs_and_recurring_tasks(tmp_path, capsys):
    flags = f"run {TINY} --order 3-1 0-1-0 --out {tmp_path} --methods finetune"
    assert main(flags.split()) == 0
    run = htcl_jax.RunFolder(tmp_path)
    x, y = digits.load("test")
    for name, accuracy in run.runs[["order", "accuracy"]].to_numpy():
        is_correct = run.model("finetune", 0, name).predict(x, y // 2) == y
        assert accuracy == pytest.approx(
            100 * np.mean([is_correct[y // 2 == t].mean() for t in set(parse_order(name))])
        )
    assert main(f"{flags}+search".split()) == 2
    assert "the order 0-1-0 repeats one" in capsys.readouterr().err


@pytest.mark.slow
def test_class_orders_share_one_table(tmp_path):
    options = {"methods": ("ncm",), "classes_per_task": 5, "devices": 1, "out": tmp_path}
    results = htcl_jax.sweep_class_orders(htcl_jax.Experiment(**options), 2, progress=False)
    expected = [format_order(np.random.RandomState(seed).permutation(10)) for seed in (0, 1)]
    assert results.runs["order"].tolist() == expected
    scores = [htcl_jax.RunFolder(tmp_path / f"class-orders/{s}").runs["accuracy"][0] for s in "01"]
    row = results.summary.iloc[0]
    assert (row["orders"], row["worst_order_score"]) == (2, pytest.approx(min(scores)))
    assert row["order_std"] == pytest.approx(np.std(scores))
