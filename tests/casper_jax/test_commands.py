"""`casper add`, `get`, `list` and `remove`."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from casper_jax import Cascade
from casper_jax.cli import main
from continual_jax.runs import checkpoints

KERNEL = np.random.default_rng(0).normal(size=(32, 3)).astype("f4")
X = np.random.default_rng(1).normal(size=(200, 32)).astype("f4")


def compute_logits(params, x):
    return x @ params["w"]


def run_casper(command_line):
    return main(command_line.split())


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"w": KERNEL}, "w.safetensors")
    np.save("x.npy", X)


def test_an_adapter_directory_round_trips_byte_for_byte():
    arrays = {"q.lora_A.weight": KERNEL.astype(jnp.bfloat16), "step": np.array([2**40])}
    Path("lora").mkdir()
    save_file(arrays, "lora/adapter_model.safetensors", {"format": "pt"})
    Path("lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 3}')
    assert run_casper("add store news lora") == run_casper("get store news back") == 0
    files = [Path(directory, "adapter_model.safetensors") for directory in ("lora", "back")]
    assert files[0].read_bytes() == files[1].read_bytes()
    assert safe_open(files[1], "numpy").metadata() == {"format": "pt"}
    assert json.loads(Path("back/adapter_config.json").read_text())["r"] == 3


@pytest.mark.slow
def test_a_checkpoint_is_exported_as_a_checkpoint_or_as_safetensors():
    tree = {"params": {"Dense_0": {"kernel": jnp.asarray(KERNEL)}}}
    checkpoints.save_checkpoint(Path("trained"), tree)
    for command_line in ("add store a trained", "get store a back", "get store a back.safetensors"):
        assert run_casper(command_line) == 0
    jax.tree.map(np.testing.assert_array_equal, checkpoints.load_checkpoint(Path("back")), tree)
    np.testing.assert_array_equal(load_file("back.safetensors")["params/Dense_0/kernel"], KERNEL)


def test_networks_are_checked_by_a_named_function_listed_and_removed(capsys):
    assert run_casper("add store whole w.safetensors") == 0
    assert (
        run_casper(
            f"add store small w.safetensors --apply {__name__}.compute_logits --inputs x.npy"
        )
        == 0
    )
    change = compute_logits(Cascade.load("store").get("small"), X) - X @ KERNEL
    assert 0 < change.std() < 0.001 * (X @ KERNEL).std()
    assert run_casper("remove store whole") == 0
    capsys.readouterr()
    assert run_casper("list store") == 0
    row, blank, total, _, *parts, _ = capsys.readouterr().out.splitlines()[2:]
    assert row.split()[:3] == ["small", "rounded", "96"] and not blank
    sizes = [int(line.split()[-1].replace(",", "")) for line in (total, *parts)]
    assert sizes[0] == sum(sizes[1:]) == Path("store").stat().st_size


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("add store a w.safetensors", "already a network 'a'"),
        ("add store b absent", "absent does not exist"),
        ("add store b .", ". is not an Orbax checkpoint"),
        ("add store b x.npy", "x.npy is not a safetensors file"),
        ("add store b w.safetensors --apply math.sin --inputs store", "store is not a .npy file"),
        ("add store b w.safetensors --classifier", "a classifier needs apply and inputs"),
        ("add x.npy b w.safetensors", "x.npy is not a Casper store"),
        ("get store a w.safetensors", "w.safetensors exists"),
        ("remove store b", "unknown network 'b'"),
    ],
)
def test_invalid_input_prints_one_error_line_and_modifies_no_file(command_line, message, capsys):
    assert run_casper("add store a w.safetensors") == 0
    before = {path: path.read_bytes() for path in Path().glob("[!.]*")}
    assert run_casper(command_line) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().glob("[!.]*")} == before
