"""A study from tuning to comparison, on minimal data."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import continual_jax as cj
from continual_jax.data import arrays
from continual_jax.errors import UserError
from continual_jax.learners.table import LEARNERS
from htcl_jax import Experiment, compare, load_experiment, parse_method, save_experiment
from htcl_jax.cli import main
from htcl_jax.orders import parse_order_flag
from htcl_jax.reports.findings import describe_findings
from htcl_jax.statistics import compare as compare_runs
from htcl_jax.study import grids
from htcl_jax.sweeping.core_runner import CoreRunner
from tests.toys import make_blobs

GRID = "lr=1e-9,1e-8,0.05,1e30"


@pytest.fixture(scope="module")
def tuned_run(tmp_path_factory):
    """The run directory, and `(with_test, text of trials.csv)` for each load of the data."""
    directory, load_calls, original_load = tmp_path_factory.mktemp("tuned"), [], arrays.load
    (x, y), (x_test, y_test) = make_blobs([40] * 4, seed=0), make_blobs([20] * 4, seed=1)
    np.savez(directory / "data.npz", x=x, y=y, x_test=x_test, y_test=y_test)

    def record_load(stored, with_test, source):
        trials = directory / "run/tuning/trials.csv"
        load_calls.append((with_test, trials.read_text() if trials.exists() else None))
        masked_arrays = {k: stored[k] if with_test or "test" not in k else None for k in stored}
        return original_load(masked_arrays, with_test, source)

    flags = f"--methods finetune --grid {GRID} --hidden 4 --seeds 0 1 --metric macro_f1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "load", record_load)
        args = ["--data", directory / "data.npz", "--out", directory / "run", *flags.split()]
        assert main(["tune", *map(str, args)]) == 0
    return directory / "run", load_calls


@pytest.fixture
def run_copy(tuned_run, tmp_path):
    return shutil.copytree(tuned_run[0], tmp_path / "copy")


@pytest.mark.slow
def test_no_test_data_is_loaded_before_the_tuning_results_are_written(tuned_run):
    directory, load_calls = tuned_run
    assert load_calls == [(False, None), (True, (directory / "tuning/trials.csv").read_text())]


@pytest.mark.slow
def test_poor_settings_get_one_run_and_only_the_best_is_summarised(tuned_run):
    trials, summary = (pd.read_csv(tuned_run[0] / f"{n}.csv") for n in ("tuning/trials", "summary"))
    assert trials.groupby("round")["runs"].agg(["size", "max"]).values.tolist() == [[4, 1], [2, 2]]
    assert trials.loc[trials["score"].isna(), "setting"].tolist() == ["finetune:lr=1e30"]
    assert trials.loc[trials["winner"], "setting"].tolist() == ["finetune:lr=0.05"]
    assert summary[["method", "orders", "seeds"]].values.tolist() == [["finetune:lr=0.05", 2, 2]]


@pytest.mark.slow
def test_run_and_tune_resume_from_only_the_output_directory(run_copy, monkeypatch):
    before = (run_copy / "summary.csv").read_text()
    monkeypatch.delattr(CoreRunner, "compute")
    for command in ("run", "tune"):
        assert main([command, "--out", str(run_copy)]) == 0
        assert (run_copy / "summary.csv").read_text() == before


@pytest.mark.slow
def test_a_new_method_adds_a_row_and_directories_are_compared_by_paired_runs(
    tuned_run, run_copy, capsys
):
    def run_and_list_methods(*flags):
        assert main(["run", "--out", str(run_copy), *flags]) == 0
        return pd.read_csv(run_copy / "summary.csv")["method"].tolist()

    assert run_and_list_methods("--methods", "finetune:lr=1e-9") == [
        "finetune:lr=0.05",
        "finetune:lr=1e-9",
    ]
    table, settings, _ = compare([tuned_run[0], run_copy])
    by_method = pd.read_csv(run_copy / "runs.csv").groupby("method")["macro_f1"].mean()
    assert table["difference"][1:].tolist() == pytest.approx([0, by_method.diff().iloc[1]])
    assert table["paired"][1:].tolist() == [4, 4] and settings.empty

    flags = ("--methods", "finetune:lr=0.05", "--only", "--seeds", "2", "3")
    assert run_and_list_methods(*flags) == ["finetune:lr=0.05"]
    assert (
        main(["compare", str(tuned_run[0]), str(run_copy), "--out", str(run_copy.parent / "both")])
        == 0
    )
    assert "unpaired: no seed and order in common" in capsys.readouterr().out
    assert compare([tuned_run[0], run_copy]).settings.values.tolist() == [["seeds", "0 1", "2 3"]]
    assert r"$\pm$" in (run_copy.parent / "both/table.tex").read_text()


def test_a_config_file_round_trips_and_flags_override_it(tmp_path):
    overrides = {"methods": ("er+htcl:group_size=2/3",), "ignore": ('a "b"\\', "é"), "lr": 1e-5}
    experiment = Experiment(**overrides, orders="all", hidden=(), learners={"mine": "a.b"})
    save_experiment(experiment, tmp_path / "a.toml")
    assert load_experiment(tmp_path / "a.toml") == experiment
    other = dataclasses.replace(experiment, orders=None, order=(1, 0))
    assert load_experiment(tmp_path / "a.toml", order=(1, 0)) == other


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "did you mean 'epochs'"),
        ("epochs = 1.5", "must be a whole number"),
        ("lr = [1, 2]", "one value"),
        ("lr: 1", "not valid TOML"),
        ("data = '<dict>'", "pass data="),
    ],
)
def test_an_invalid_config_file_is_rejected(text, message, tmp_path):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_experiment(tmp_path / "a.toml")


def test_a_format_1_run_directory_loads_as_an_experiment(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("fixtures") / "format-1.zip", tmp_path)
    study = load_experiment(tmp_path, methods=("gem",))
    assert study.methods[-2:] == ("finetune", "gem") and study.order == ("3-1-4-0-2",)
    assert (study.scenario, study.hidden, study.buffer, study.momentum) == ("task", (3,), 4, None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--grid alhpa=1,2 --methods der", "did you mean 'alpha'"),
        ("--grid lr=1,2 --lr 1", "both set lr"),
        ("--grid lr", "OPTION=VALUE"),
        ("--grid lr=1,fast", "must be a number"),
        ("--metric r2", "no metric of classification"),
    ],
)
def test_an_invalid_grid_is_rejected_before_training(flags, message, tmp_path, capsys):
    assert main(["tune", "--methods", "er", *flags.split(), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_grid_covers_wrapper_options_and_excludes_explicit_options():
    method = parse_method("der:alpha=1+search", cj.toy_problem()[1])
    assert "alpha" not in grids.get_tunable_options(method)
    assert list(grids.expand_grid(method, {"lr": ["1"], "group_size": ["2", "3"]})) == [
        "der:lr=1,alpha=1+search:group_size=2",
        "der:lr=1,alpha=1+search:group_size=3",
    ]


@pytest.mark.parametrize(("name", "options"), [("er", ["lr"]), ("ewc", ["lr", "strength"])])
def test_each_default_grid_has_twelve_settings_including_the_defaults(name, options):
    method = parse_method(name, cj.toy_problem()[1])
    points = list(
        grids.expand_grid(method, grids.make_default_grid(method, LEARNERS[name], ())).values()
    )
    assert len(points) == 12
    assert {option: f"{method.settings[option]:g}" for option in options} in points


def test_a_grid_edge_is_reported_only_if_the_range_can_be_extended():
    candidates = [{"a": a, "b": b, "c": c} for a in ("0", "1", "10") for b in "23" for c in "xy"]
    assert grids.describe_boundary_values({"a": "0", "b": "2", "c": "x"}, candidates) == [
        "b=2 is the lowest"
    ]
    assert grids.describe_boundary_values({"a": "10"}, candidates) == ["a=10 is the highest"]


def test_orders_can_be_specified_in_three_notations():
    expected = [(0, 1, 2), (2, 1, 0)]
    for args in (["forward", "reverse"], ["0-1-2", (2, 1, 0)], list("012210")):
        assert parse_order_flag(args, 3) == expected


def test_findings_compare_methods_and_report_the_main_source_of_variance():
    names = [(m, s, o) for m in "abcd" for s in range(3) for o in ("0-1", "1-0")]
    runs = pd.DataFrame(names, columns=["method", "seed", "order"])
    by_order = runs["method"].map({"a": 4, "b": 0, "c": 4, "d": np.nan}) * (runs["order"] == "0-1")
    runs["accuracy"] = (
        50 + by_order + runs["seed"] * (runs["method"] == "c") - 9 * (runs["method"] == "b")
    )
    finding_a, finding_b, finding_c, finding_d = describe_findings(
        runs, compare_runs(runs), "accuracy"
    )
    assert "is the baseline; the order mattered more than the seed (± 2.00 by order" in finding_a
    assert "is worse than a (-11.00" in finding_b and "the order did not matter" in finding_b
    assert "is not distinguishable from a (+1.00" in finding_c
    assert finding_d == "d diverged in 6 of 6 runs, so it has no score."
