"""Runs every script at a tiny scale. Figure 2 (c) is in test_policies.py, which compiles Brax."""

import numpy as np
import pandas as pd
import pytest

from tests.scripts import EXPERIMENTS, run_script, run_tiny

pytestmark = pytest.mark.slow
FIGURES = {path.stem for kind in ("figure", "table") for path in EXPERIMENTS.glob(f"*_{kind}*.py")}
SMALL = ["--data", "digits", "--tasks", 2, "--hidden", 4]
ONE_SWEEP = [*SMALL, "--epochs", 1, "--seeds", 0, "--methods", "finetune"]
OTHER_SCRIPT_FLAGS = {
    "split_mnist": ONE_SWEEP,
    "hsu_baselines": [*ONE_SWEEP, "--order", 0, 1],
    "der_baselines": [*ONE_SWEEP, "--order", 0, 1],
    "mem_ablation": ONE_SWEEP,
    "mem_results": ["--tiny"],
    "choosing": [*ONE_SWEEP, "--orders", 2],
    "order_free": ["--tiny"],
    "casper_tune_heads": ["--tasks", 1, "--hidden", "--head-steps", 1],
}


def test_every_script_has_a_test():
    assert FIGURES | OTHER_SCRIPT_FLAGS.keys() == {path.stem for path in EXPERIMENTS.glob("*.py")}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


def compute_mean_forgetting(final_accuracy, accuracy):
    peak_accuracy = (
        accuracy.query("step < 4").groupby(["order", "task"])["accuracy"].max().unstack()
    )
    return np.mean(
        [
            (peak_accuracy - final_accuracy).loc[o].drop(int(o[-1])).mean()
            for o in final_accuracy.index
        ]
    )


# A figure's learner, a column, and its value in that learner's last row, from the sweep's own table
# of accuracies and its last step, `[orders, tasks]`.
HTCL_FIGURE_CHECKS = {
    "htcl_table1": (
        "ser",
        "order_std",
        lambda final_accuracy, _: final_accuracy.mean(axis=1).std(ddof=0),
    ),
    "htcl_table2": ("bcl", "mean", lambda final_accuracy, _: final_accuracy.iloc[-1].mean()),
    "htcl_figure3": ("ser", "accuracy", lambda final_accuracy, _: final_accuracy.mean(axis=None)),
    "htcl_figure4": ("der", "order_std", lambda final_accuracy, _: final_accuracy[3].std(ddof=0)),
    "htcl_figure5": ("er", "forgetting", compute_mean_forgetting),
    "htcl_figure6": ("er", "max", lambda final_accuracy, _: final_accuracy[3].max()),
    "htcl_figure7": ("ser", "accuracy", lambda final_accuracy, _: final_accuracy.mean(axis=None)),
    "htcl_figure8": ("ser", "worst_task", lambda final_accuracy, _: final_accuracy.mean().min()),
}


@pytest.mark.parametrize("name", sorted(n for n in FIGURES if n.startswith("htcl")))
def test_an_htcl_figure_matches_the_sweeps_accuracies(name, output_directory):
    table, (learner, column, expected) = run_tiny(name, output_directory), HTCL_FIGURE_CHECKS[name]
    accuracy = pd.read_csv(output_directory / "htcl-tiny/digits/accuracy.csv")
    names = accuracy["method"][accuracy["method"].str.fullmatch(rf"{learner}(:[^+]*)?")]
    accuracy = accuracy[accuracy["method"] == names.iloc[0]]
    final_accuracy = accuracy.query("step == 4").pivot(
        index="order", columns="task", values="accuracy"
    )
    rows = table[table["method"] == learner] if "method" in table else table
    assert rows[column].iloc[-1] == pytest.approx(expected(final_accuracy, accuracy))


@pytest.mark.parametrize("name", sorted(FIGURES - HTCL_FIGURE_CHECKS.keys() - {"casper_figure2c"}))
def test_a_casper_figure_matches_the_recorded_summary(name, output_directory):
    row = run_tiny(name, output_directory).iloc[-1]
    recorded = pd.concat(map(pd.read_csv, output_directory.glob("casper-tiny/*/summary.csv")))
    if name == "casper_table2":
        assert np.isclose(recorded["seconds"], 60 * row["minutes"]).any()
    else:
        assert row["accuracy_trained"] > 90
        assert np.isclose(recorded["accuracy_final"], row["accuracy_final"]).any()


@pytest.mark.parametrize("name", OTHER_SCRIPT_FLAGS)
def test_any_other_script_prints_its_table(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_script(name, *OTHER_SCRIPT_FLAGS[name])
    assert ("lr 0.1" if name.startswith("casper") else "finetune") in capsys.readouterr().out
