"""Any number of devices, processes and lanes gives the same results."""

import dataclasses
import os
import signal
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from continual_jax.errors import UserError
from htcl_jax import Experiment, RunFolder, Sweep, choose_orders, dry_run, parse_method, run
from htcl_jax.cli import main
from tests.toys import FLAGS, assert_trees_close, make_toy_network, make_toy_stream

METHODS = ("er", "er+htcl:curvature=fisher,catch_up=0")
pytestmark = pytest.mark.slow
SMALL = Experiment(methods=METHODS, orders=8, hidden=(6,), epochs=1)
# Records in `shard_counts` the number of devices that each stack of states is sharded over.
PRELUDE = f"""
import dataclasses, os, signal, sys, jax
from htcl_jax import Experiment, run
from htcl_jax.sweeping import mesh_runner, recorder
jax.config.update("jax_enable_x64", True)
small, shard_counts, original = {SMALL!r}, [], mesh_runner.MeshRun.compute
def record_shard_counts(self, *args):
    for stack in jax.tree.leaves(self.stacks):
        shard_counts.append(len(stack) // len(stack.addressable_shards[0].data))
    return original(self, *args)
mesh_runner.MeshRun.compute = record_shard_counts
"""
FOUR_DEVICE_SCRIPT = """
jax.config.update("jax_num_cpu_devices", 4)
import flax.linen as nn, htcl_jax, numpy as np
layer = nn.Dense(1, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))
results = htcl_jax.sweep_orders(
    lambda key: layer.init(key, np.ones(1)),
    lambda state, task, key: jax.tree.map(lambda a: a * task[0] + 1, state),
    lambda state, task: {"score": layer.apply(state, np.ones(1))[0]},
    np.array([[2], [3]], np.float32),
)
assert results.runs["score"].tolist() == [10 + 4, 9 + 3] * 3
small = dataclasses.replace(small, lanes=2)
run(dataclasses.replace(small, out="whole"))
print(*set(shard_counts), flush=True)
recorder.SECONDS_BETWEEN_COMMITS, commit = 0, recorder.Journal.commit
def commit_and_die(journal, *args):
    commit(journal, *args)
    if len(journal.records) > 20:
        os.kill(os.getpid(), signal.SIGKILL)
recorder.Journal.commit = commit_and_die
run(dataclasses.replace(small, out="killed"))
"""
TWO_PROCESS_SCRIPT = """
process = int(os.environ["SLURM_PROCID"])
small = dataclasses.replace(small, distributed=True, devices=1, out=f"out{process}")
commit = recorder.Journal.commit
def commit_and_fail(journal, *args):
    commit(journal, *args)
    if len(journal.records) > 20 and not process:
        recorder.Journal.commit = commit
        raise ValueError("the disk is full")
recorder.SECONDS_BETWEEN_COMMITS, recorder.Journal.commit = 0, commit_and_fail
try:
    run(small)
except ValueError as error:
    print(error)
recorder.SECONDS_BETWEEN_COMMITS = 20
results, _ = run(small)
print(*set(shard_counts), results.summary["accuracy"].tolist())
for overrides in ({"normalize": "none"}, {"data": "absent.csv"}):
    try:
        run(dataclasses.replace(small, **overrides if process else {}))
    except ValueError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory):
    with jax.enable_x64():
        return run(dataclasses.replace(SMALL, devices=1, out=tmp_path_factory.mktemp("one")), False)


def assert_same_run(directory, expected):
    actual, expected = RunFolder(directory), RunFolder(expected)
    pd.testing.assert_frame_equal(actual.accuracy, expected.accuracy)
    pd.testing.assert_frame_equal(actual.groups, expected.groups)
    for name in expected.runs[["method", "seed", "order"]].values:
        state = actual.state(*name)
        assert state["weights"]["params"]["Dense_0"]["kernel"].dtype == np.float64
        assert_trees_close(state, expected.state(*name), 1e-12)


def start_script(code, directory, **environment):
    command, environment = [sys.executable, "-c", PRELUDE + code], os.environ | environment
    environment["JAX_PLATFORMS"] = "cpu"
    return subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    )


def test_four_devices_agree_with_one_and_their_killed_run_resumes_on_one(
    single_device_run, tmp_path, float64
):
    child = start_script(FOUR_DEVICE_SCRIPT, tmp_path)
    assert child.communicate(timeout=600)[0] == "4\n"
    assert child.returncode == -signal.SIGKILL
    assert_same_run(tmp_path / "whole", single_device_run[1])
    resumed = dataclasses.replace(SMALL, devices=1, out=tmp_path / "killed")
    assert 0 < dry_run(resumed).left < dry_run(SMALL).left
    assert_same_run(run(resumed, progress=False)[1], single_device_run[1])


def test_two_processes_stop_together_on_a_failure_and_resume_to_agree_with_one(
    single_device_run, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    job = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    job |= {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
    children = [
        start_script(
            TWO_PROCESS_SCRIPT, tmp_path, **job, SLURM_PROCID=process, SLURM_LOCALID=process
        )
        for process in "01"
    ]
    try:
        outputs = [child.communicate(timeout=600)[0].splitlines() for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0, 0]
    for *_, stop_line, result_line, other_setting, missing_file in outputs:  # Gloo logs first.
        assert stop_line.endswith("the disk is full")
        device_count, accuracy = result_line.split(" ", 1)
        assert device_count == "2"
        assert accuracy == str(single_device_run[0].summary["accuracy"].tolist())
        assert "process 1 has normalize = none, not standard" in other_setting
        assert "absent.csv does not exist" in missing_file
    assert [path.name for path in tmp_path.iterdir()] == ["out0"]
    assert_same_run(tmp_path / "out0", single_device_run[1])


def limit_lane_memory(method, max_width):
    """Returns `method` with a training step that runs out of memory above `max_width` lanes."""

    def exhaust_memory(loss):
        return loss + jnp.sort(loss.sum() + jnp.arange(2**44, dtype=float))[2**43]

    checked = jax.custom_batching.custom_vmap(
        lambda loss: loss if max_width else exhaust_memory(loss)
    )
    checked.def_vmap(
        lambda width, _, loss: (loss if width <= max_width else exhaust_memory(loss), True)
    )

    def learn(state, task, key):
        state, loss = method.learner.learn(state, task, key)
        return state, checked(loss)

    return dataclasses.replace(method, build=lambda _: method.learner._replace(learn=learn))


def test_out_of_memory_reduces_the_width_and_changes_no_result(float64, caplog):
    stream, orders = make_toy_stream(), choose_orders(3, 5)
    method = parse_method("finetune", make_toy_network(stream), FLAGS)
    expected = Sweep(stream, [method], orders, lanes=1).run()
    sweep = Sweep(stream, [limit_lane_memory(method, 2)], orders, lanes=5)
    actual = sweep.run()
    assert sweep.executor.mesh_runner.max_width == 2
    assert "out of memory with 5 lanes, going on with 2" in caplog.text
    for order in orders:
        assert_trees_close(*(r.final_state("finetune", 0, order) for r in (actual, expected)))
    with pytest.raises(UserError, match="out of memory in one `train` step"):
        Sweep(stream, [limit_lane_memory(method, 0)], orders, lanes=1).run()


def test_a_dry_run_counts_the_trainings_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "--dry-run", "--methods", *METHODS, "--hidden", "6", "--epochs", "1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    # 5 + 20 + 60 + 120 + 120 prefixes; and 5 + 20 + 10 × (3 + 6) + 30 with pairs, 25 in common.
    assert lines[3].split() == [METHODS[0], "600", "325", "325"]
    assert lines[4].split() == [METHODS[1], "1,080", "145", "145"]
    assert lines[5].endswith(": 445")
    assert not list(tmp_path.iterdir())


def test_a_dry_run_reads_the_run_directory_and_estimates_its_size(single_device_run, float64):
    completed_experiment = dataclasses.replace(SMALL, out=single_device_run[1])
    assert dry_run(completed_experiment).left == 0
    written_bytes = sum(
        path.stat().st_size for path in single_device_run[1].rglob("*") if path.is_file()
    )
    assert written_bytes < dry_run(SMALL).disk_bytes < 3 * written_bytes
    with pytest.raises(UserError, match="epochs = 1, not 2"):
        dry_run(dataclasses.replace(completed_experiment, epochs=2))
