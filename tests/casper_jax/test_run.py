import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from casper_jax import Cascade, Experiment, dry_run
from casper_jax.baselines import codecs
from casper_jax.cli import main
from casper_jax.study import methods, running, tasks, trial
from continual_jax.data import digits
from continual_jax.data.split import hold_out

pytestmark = pytest.mark.slow
CASPER = "casper:width=32,chunk=32,steps=60"
METHODS = [CASPER, "float32", "int8", "low-rank", "linear"]
FLAGS = ["--tasks", "4", "--fan-out", "2", "--hidden", "4", "--head-steps", "40"]
# Sends itself SIGKILL while the second addition's store is partly written.
KILL_DURING_SAVE_SCRIPT = """
import os, pathlib, signal, sys
from casper_jax.cli import main
write = pathlib.Path.write_bytes
def write_or_die(path, data):
    if path.name.endswith(".casper.partial") and path.with_suffix("").exists():
        write(path, data[:100])
        os.kill(os.getpid(), signal.SIGKILL)
    return write(path, data)
pathlib.Path.write_bytes = write_or_die
main(sys.argv[1:])
"""


def make_args(directory, *extra_args, methods=METHODS):
    return ["run", *FLAGS, "--methods", *methods, "--out", str(directory), *extra_args]


def get_store_path(directory):
    (path,) = directory.glob("stores/casper*/seed-0.casper")
    return path


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert main(make_args(directory)) == 0
    return directory


@pytest.fixture
def run_copy(run_directory, tmp_path):
    return shutil.copytree(run_directory, tmp_path / "copy")


@pytest.mark.slow
def test_the_summary_has_the_files_sizes_and_a_row_for_each_method(run_directory):
    summary = pd.read_csv(run_directory / "summary.csv", index_col="method")
    assert list(summary.index) == METHODS
    columns = "accuracy_trained accuracy_final worst_drop tasks stored_bytes raw_bytes"
    assert list(summary.columns[:6]) == columns.split()
    assert summary.loc[CASPER, "stored_bytes"] == get_store_path(run_directory).stat().st_size
    assert summary.loc[CASPER, ["levels", "in_root"]].tolist() == [2, 4]
    assert summary.loc["low-rank", "stored_bytes"] <= summary.loc[CASPER, "stored_bytes"]
    assert summary["raw_bytes"].tolist() == [4 * 4 * (65 * 4 + 5 * 2)] * 4 + [4 * 4 * 65 * 2]
    assert summary.loc["float32", "worst_output_error"] == 0
    assert 0 < summary.loc[CASPER, "worst_output_error"] < 0.2
    assert (run_directory / "accuracy.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_reported_accuracies_are_those_of_the_saved_store_on_the_test_set(run_directory):
    x_train = hold_out(digits.load("train"), 0.1)[0].x.reshape(-1, 64)
    x, y = digits.load("test")
    x = (x.reshape(-1, 64) - x_train.mean(0)) / np.sqrt(
        x_train.var(0) + 0.1 * x_train.var(0).mean()
    )
    cascade, expected = Cascade.load(get_store_path(run_directory)), []
    for task in range(4):
        hidden_layer, output_layer = cascade.get(str(task))["params"].values()
        hidden = np.maximum(x[y // 2 == task] @ hidden_layer["kernel"] + hidden_layer["bias"], 0)
        predictions = (hidden @ output_layer["kernel"] + output_layer["bias"]).argmax(axis=1)
        expected.append(100 * np.mean(predictions == y[y // 2 == task] % 2))
    assert min(expected) > 90
    rows = pd.read_csv(run_directory / "accuracy.csv").query("method == @CASPER")
    assert rows["step"].tolist() == [2, 2, 4, 4, 4, 4]
    np.testing.assert_allclose(rows["accuracy"][2:], expected)
    final = pd.read_csv(run_directory / "summary.csv")["accuracy_final"][0]
    assert final == pytest.approx(np.mean(expected))


@pytest.mark.slow
def test_a_kill_while_saving_leaves_the_last_store_and_the_run_resumes(run_directory, tmp_path):
    process = subprocess.run([sys.executable, "-c", KILL_DURING_SAVE_SCRIPT, *make_args(tmp_path)])
    assert process.returncode == -signal.SIGKILL
    assert list(Cascade.load(get_store_path(tmp_path))) == ["0", "1"]
    seconds = json.loads(get_store_path(tmp_path).with_suffix(".json").read_text())[0]["seconds"]
    assert main(make_args(tmp_path)) == 0
    assert pd.read_csv(tmp_path / "additions.csv")["seconds"][0] == pytest.approx(seconds)
    assert get_store_path(tmp_path).read_bytes() == get_store_path(run_directory).read_bytes()
    assert (tmp_path / "accuracy.csv").read_text() == (run_directory / "accuracy.csv").read_text()


@pytest.mark.slow
def test_adding_a_method_computes_only_that_method(run_copy, monkeypatch):
    added_settings, add = [], Cascade.add_many
    monkeypatch.setattr(
        Cascade, "add_many", lambda c, n: added_settings.append(c.settings) or add(c, n)
    )
    assert main(make_args(run_copy, methods=[CASPER, "flat:steps=0"])) == 0
    assert [(settings.steps, settings.fan_out) for settings in added_settings] == [(0, 4)] * 2


@pytest.mark.slow
def test_changed_code_is_rerun_and_earlier_results_are_archived(run_copy, monkeypatch, caplog):
    def read_stores():
        return {str(p.parent.name): p.read_bytes() for p in run_copy.glob("stores/*/*.safetensors")}

    before = read_stores()
    original_fn = running.hash_source
    flags = make_args(run_copy, methods=["int8"])
    with monkeypatch.context() as patch:
        patch.setattr(running, "hash_source", lambda *modules: original_fn(*modules)[::-1])
        patch.setitem(methods._HEAD_FACTORIES, "int8", methods._HEAD_FACTORIES["float32"])
        assert main(flags) == 0
    (line,) = caplog.messages
    assert "computing int8 again, since this has changed: code" in line
    assert read_stores() == before | {"int8": before["float32"], line.split()[-1]: before["int8"]}
    assert (run_copy / "earlier" / "1" / "summary.csv").exists()
    monkeypatch.setattr(
        trial.Trial, "_add", None
    )  # With the original code, its saved results are reused.
    assert main(flags) == 0
    assert read_stores()["int8"] == before["int8"]


@pytest.mark.slow
def test_the_table_shows_the_majority_class_accuracy(run_directory):
    y, class_counts = digits.load("test").y, np.bincount(hold_out(digits.load("train"), 0.1)[0].y)
    predictions = [2 * task + class_counts[2 * task : 2 * task + 2].argmax() for task in range(4)]
    expected = np.mean(
        [100 * np.mean(y[y // 2 == prediction // 2] == prediction) for prediction in predictions]
    )
    assert main(["report", str(run_directory)]) == 0
    assert f"(commonest class) | - | {expected:.2f} |" in (run_directory / "table.md").read_text()


@pytest.mark.slow
def test_a_dry_run_counts_pending_work_and_writes_nothing(run_directory, tmp_path, capsys):
    assert main(make_args(tmp_path / "new", "--dry-run", "--seeds", "0", "1")) == 0
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr().out.count(" 8\n") == len(METHODS)
    settings = {"tasks": 4, "fan_out": 2, "hidden": (4,), "head_steps": 40, "out": run_directory}
    estimate = dry_run(Experiment(**settings, methods=(CASPER, "int8", "auto")))
    assert estimate.left == {CASPER: 0, "int8": 0, "auto": 4}
    assert estimate.disk_bytes == 2 * 4 * 4 * (
        65 * 4 + 5 * 2
    )  # The heads, and at most as much again.


@pytest.mark.slow
def test_a_setting_that_conflicts_with_the_run_directory_is_rejected(run_copy, capsys):
    assert main(make_args(run_copy, "--head-lr", "0.05")) == 2
    assert "holds a run with head_lr" in capsys.readouterr().err


@pytest.mark.parametrize(
    "pattern", ["casper*/*.casper", "casper*/seed*.json", "int8/*.safetensors"]
)
@pytest.mark.slow
def test_a_corrupt_file_is_reported_and_not_modified(run_copy, pattern, capsys):
    (path,) = (run_copy / "stores").glob(pattern)
    path.write_bytes(damaged := path.read_bytes()[:-9])
    assert main(make_args(run_copy)) == 2
    assert f"{path} is" in capsys.readouterr().err
    assert path.read_bytes() == damaged


def test_validation_never_opens_the_test_set(tmp_path, monkeypatch):
    parts, original_fn = [], digits.load
    monkeypatch.setattr(
        digits, "load", lambda part, directory: parts.append(part) or original_fn(part)
    )
    assert main(make_args(tmp_path, "--evaluate", "validation", methods=["float32"])) == 0
    assert set(parts) == {"train"}


@pytest.mark.slow
def test_inspect_describes_a_run_directory_and_lists_a_stores_networks(run_directory, capsys):
    assert main(["inspect", str(run_directory)]) == 0
    output = capsys.readouterr().out
    assert "networks: 4 (4 in the root, 0 coded, 0 beyond tolerance); levels: 2" in output
    assert f"{get_store_path(run_directory).stat().st_size:,}" in output
    assert main(["inspect", str(get_store_path(run_directory))]) == 0
    assert capsys.readouterr().out.count("outputs") == 4


@pytest.mark.slow
def test_degraded_networks_are_reported_by_run_and_by_inspect(tmp_path, capsys):
    method = "casper:width=32,chunk=32,steps=1,fit=levelwise"
    assert main(make_args(tmp_path, methods=[method])) == 0
    assert "4 of 4 networks are beyond their tolerance" in capsys.readouterr().out
    assert main(["inspect", str(tmp_path)]) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("run --methods caspar", "did you mean 'casper'?"),
        ("run --methods casper:fit=level", "did you mean 'levelwise'?"),
        ("run --methods casper:replay=2", "replay must be a fraction"),
        ("run --methods int8:bits=4", "unknown int8 option 'bits'"),
        ("run --methods low-rank", "low-rank needs rank=N"),
        ("run --tasks 46", "at most 45 tasks"),
        ("run --tasks 0", "tasks must be at least 1"),
        ("run --head-steps 99999999999999999999", "head_steps must be from 1 to 1,000,000"),
        ("run --data brax --rounds 99999999999", "rounds must be from 1 to 10,000"),
        ("run --methods hnet:width=4,steps=99999999999", "steps must be from 1 to"),
        ("run --fan-out 1", "fan_out must be at least 2"),
        ("run --pixels 64", "--pixels is only for"),
        ("run --data cifar", "did you mean 'cifar100'?"),
        ("run --data cifar100 --data-dir .", "train.bin is missing"),
        ("inspect absent", "there is no store at absent"),
        ("inspect .", "is not a run directory"),
    ],
)
def test_invalid_input_prints_one_error_line_and_writes_nothing(
    flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_tasks_begin_with_consecutive_classes_and_never_repeat():
    class_groups = tasks.choose_classes(100, 2, 500)
    assert class_groups[:50] == tuple((c, c + 1) for c in range(0, 100, 2))
    assert len(set(map(frozenset, class_groups))) == 500


def test_output_error_is_relative_to_the_output_standard_deviation():
    before = np.array([[3.0, 10.0], [-3.0, 18.0]])  # Standard deviations of 3 and 4.
    assert trial.compute_output_error(before, before + np.array([0.6, 0.8])) == pytest.approx(1 / 5)


def test_baseline_codecs_stay_within_their_formats_error_bounds():
    rng = np.random.default_rng(0)
    start = rng.normal(size=(60, 20)).astype("f4")
    kernel = np.float32(0.5 * start + np.outer(rng.normal(size=60), rng.normal(size=20)))

    def compute_error(codec):
        return np.abs(codec.decode(codec.encode(kernel, start), start) - kernel)

    assert np.all(compute_error(codecs.INT8) <= np.abs(kernel).max(axis=0) / 253)
    assert (
        compute_error(codecs.make_low_rank_codec(1)).mean() < 0.1
    )  # 0.4 if the start were ignored.
    # A head of rank r takes 2 × (80 r + 1) bytes, and the file's header under 400.
    assert codecs.find_max_rank(10 * 2 * (80 * 3 + 1) + 400, [{"kernel": start}] * 10) == 3
