import os
import signal
import subprocess
import sys

import pandas as pd
import pytest

from htcl_jax import Experiment
from htcl_jax.cli import main
from htcl_jax.study.setup import prepare_experiment


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods serr", "unknown method 'serr': did you mean 'ser'?"),
        ("--methods ser+htlc", "did you mean 'htcl'?"),
        ("--methods ser+htcl:level=3", "did you mean 'levels'?"),
        ("--methods der:alhpa=1", "did you mean 'alpha'?"),
        ("--methods finetune:buffer=9", "unknown finetune option 'buffer'"),
        ("--methods der:alpha=big", "alpha must be a number, not 'big'"),
        ("--methods der:alpha=nan", "alpha must be at least 0"),
        ("--methods der:alpha", "expected key=value"),
        ("--methods er:optimizer=adam,momentum=0", "only the sgd optimizer"),
        ("--methods joint+htcl", "all tasks at once"),
        ("--methods er er", "the same method is given twice"),
        ("--methods", "at least one method"),
        ("--methods er+htcl:levels=1", "levels must be from 2"),
        ("--methods er+htcl:group_size=2/2", "does not add up to 5 tasks"),
        ("--methods er+htcl:curvature=exact", "at most 5,000 weights"),
        ("--methods er+htcl:group_size=7 --scenario class --classes-per-task 1", "at most 6"),
        ("--methods er+htcl --validation 0", "validation must be above 0"),
        ("--epoch 3", "did you mean '--epochs'?"),
        ("--epochs many", "--epochs"),
        ("--epochs 0", "epochs must be at least 1"),
        ("--epochs 10000000000", "epochs must be at most 100,000"),
        ("--batch-size 10000000000", "batch_size must be at most"),
        ("--methods er+htcl-mem:steps=10000000000", "steps must be at most"),
        ("--methods mer:draws=1000000", "draws must be at most"),
        ("--hidden 10000000000", "hidden must be at most"),
        ("--methods icarl:buffer=9", "for 10 classes its buffer must be at least 10, not 9"),
        ("--lr -1", "lr must be a positive number"),
        ("--buffer 0", "buffer must be at least 1"),
        ("--buffer 1000000000", "buffer can be at most"),
        ("--hidden 8 0", "hidden must be at least 1"),
        ("--validation 1", "validation must be"),
        ("--seeds -1", "a seed must be"),
        ("--orders 121", "only 120 orders"),
        ("--orders all --scenario class --classes-per-task 1", "all orders of 10 tasks"),
        ("--order 1 2 3 4 5", "must name tasks from 0 to 4"),
        ("--order 0 1 2 3 4 --orders 3", "not both"),
        ("--devices 999", "devices must be from 1"),
        ("--lanes 0", "lanes must be at least 1"),
        ("--scenario domian", "--scenario"),
        ("--model mpl", "did you mean 'mlp'?"),
        ("--data minst", "did you mean 'mnist'?"),
        ("--data mnist --data-dir .", "train-images-idx3-ubyte.gz is missing"),
        ("--data-dir .", "is --data missing?"),
        ("--data mine.csv", "mine.csv does not exist"),
        ("--data .", "has no images"),
        ("--label digit", "--label is only for a table"),
        ("--pixels 16", "--pixels is only for"),
        ("--keep-mb -1", "keep_mb must be at least 0"),
        ("--methods nowhere.learner", "No module named 'nowhere'"),
        ("--model models/net.py:Net", "as MODULE.NAME"),
        ("--model math.sqrt", "needs a field or argument `outputs`"),
        ("--optimizer optax.adamm", "has no attribute 'adamm'"),
        ("--optimizer adma", "did you mean 'adam'?"),
    ],
)
def test_invalid_input_prints_one_error_line_and_creates_no_directory(
    flags, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["run", *flags.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_a_method_option_overrides_a_flag_which_overrides_the_dataset_default():
    methods = prepare_experiment(
        Experiment(methods=("er", "er:buffer=7,lr=1e+0"), buffer=20)
    ).methods
    resolved = [(m.settings["buffer"], m.settings["lr"], m.settings["epochs"]) for m in methods]
    assert resolved == [(20, 0.01, 10), (7, 1.0, 10)]


def test_an_unused_flag_logs_a_warning(caplog, tmp_path):
    (tmp_path / "file").touch()  # The run fails on this path, before it trains.
    assert (
        main(["run", "--methods", "finetune", "--buffer", "20", "--out", f"{tmp_path}/file"]) == 2
    )
    assert "none of these methods uses --buffer" in caplog.text


def test_tuning_on_validation_never_opens_the_test_set(data_dir, tmp_path):
    for path in data_dir("mnist").glob("mnist/train-*"):
        (tmp_path / path.name).symlink_to(path)
    stream = prepare_experiment(
        Experiment(data="mnist", data_dir=tmp_path, evaluate="validation")
    ).stream
    assert sum(len(task.y) for task in stream.evaluation) == pytest.approx(6000, abs=5)


@pytest.mark.slow
def test_a_diverging_method_is_reported_and_other_methods_complete(tmp_path, capsys):
    flags = "--methods finetune:lr=1e30 finetune --order 3 1 0 2 4 --hidden 8 --epochs 1"
    assert main(["run", *flags.split(), "--out", str(tmp_path)]) == 1
    message = "finetune:lr=1e30, seed 0, order 3-1-0-2-4: non-finite loss while training on task 3"
    assert message in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "summary.csv")["accuracy"].isna().tolist() == [True, False]
    assert set(pd.read_csv(tmp_path / "accuracy.csv")["method"]) == {"finetune"}


INTERRUPT_SCRIPT = """
import os, signal, sys, threading
from htcl_jax.cli import main
from htcl_jax.sweeping.core_runner import CoreRunner
compute = CoreRunner.compute
def interrupt_and_block(runner, node, *rest):
    if node.operation.kind == "train":
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait()
    return compute(runner, node, *rest)
CoreRunner.compute = interrupt_and_block
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
sys.exit(main("run --methods finetune --order 0 1 2 3 4 --hidden 4 --out run".split()))
"""


@pytest.mark.slow
def test_sigint_saves_finished_work_without_waiting_for_training(tmp_path):
    command = [sys.executable, "-c", INTERRUPT_SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert process.returncode == -signal.SIGINT
    assert process.stderr.endswith("htcl: stopped; run the same command again to resume\n")
    assert list(tmp_path.glob("run/results/*.json"))


def test_importing_starts_no_backend_and_loads_no_plotting():
    code = (
        "import sys, htcl_jax.cli; assert 'jax' not in sys.modules;"
        "import jax, htcl_jax.study.running; assert 'matplotlib' not in sys.modules;"
        "jax.config.update('jax_num_cpu_devices', 2)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_compilation_cache_is_reused_by_the_next_process(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    environment |= {"CONTINUAL_JAX_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    flags = "-m htcl_jax run --methods finetune --hidden 4 --orders 1 --epochs 1 --out"
    options = {"env": environment, "cwd": tmp_path, "capture_output": True, "check": True}
    logs = [
        subprocess.run([sys.executable, *flags.split(), output_directory], **options).stderr
        for output_directory in "ab"
    ]
    assert [b"cache hit for 'jit_train'" in log for log in logs] == [False, True]
    assert list(tmp_path.glob("compiled/jit_train*"))
