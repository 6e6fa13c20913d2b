"""Fine-tunes and adapters of known architectures, and starts that the store only refers to."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from safetensors.numpy import load_file, save_file

from casper_jax import Cascade
from casper_jax.cli import main
from casper_jax.pretrained import inputs
from casper_jax.pretrained.models import TransformersModel
from casper_jax.store import references, weight_files
from continual_jax.backbones.files import ModelFiles
from tests import backbone_reference as reference

TEXTS = [" ".join(np.random.default_rng(i).choice(reference.WORDS, 3 + i % 9)) for i in range(900)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run_casper(command_line):
    return main(command_line.split())


def compute_logits(directory, items, base=None):
    tensors, metadata, _ = weight_files.read_weights(directory)
    model = TransformersModel(
        ModelFiles(str(base or directory)), tensors, metadata.get("adapter_config.json")
    )
    rows = []
    for x in inputs.read_inputs(items, model.backbone):
        rows.append(
            x if x.ndim > 1 else np.pad(x, (0, model.backbone.size - len(x)), constant_values=-1)
        )
    x = np.stack(rows)
    logits = np.asarray(
        model.compute_outputs(tensors, model.frozen_tensors, x, lambda _, x, y, f: y)
    )
    return logits[x >= 0] if model.head == "token" else logits


@pytest.mark.parametrize("name", reference.HEADS)
def test_head_and_adapter_logits_match_transformers(backbones, name):
    directory = backbones / "heads" / name
    base = name.endswith("lora") and directory.with_name(name.removesuffix("-lora"))
    item = reference.TEXTS[0] if "bert" in name else reference.make_images()[0]
    expected = np.load(backbones / "heads.npz")[name]
    np.testing.assert_allclose(
        compute_logits(directory, [item], base), np.atleast_2d(expected), atol=2e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert-sequence", "bert-token", "bert-sequence-lora", "vit-image"]
)
def test_a_fine_tune_retains_its_predictions_and_is_exported_as_a_directory(
    backbones, tmp_path, monkeypatch, rng, name
):
    monkeypatch.chdir(tmp_path)
    base, is_adapter = backbones / "heads" / name.removesuffix("-lora"), name.endswith("lora")
    shutil.copytree(backbones / "heads" / name, "tuned")
    if not is_adapter:
        tensors = load_file("tuned/model.safetensors")
        tuned = {k: v + rng.normal(0, 0.02, v.shape).astype("f") for k, v in tensors.items()}
        save_file(tuned, "tuned/model.safetensors", {"format": "pt"})
    items = TEXTS
    if "vit" in name:
        items, _ = list(rng.integers(0, 256, (900, 4, 4, 3), np.uint8)), Path("inputs").mkdir()
        for index, image in enumerate(items[:300]):
            Image.fromarray(image).save(f"inputs/{index}.png")
    else:
        Path("inputs").write_text("\n".join(TEXTS[:300]))
    assert (
        run_casper(f"add store n tuned --start {base} --inputs inputs")
        == run_casper("get store n copy")
        == 0
    )
    (stored,) = Cascade.load("store").describe()
    assert stored.measure == "decisions" and stored.code != "exact"
    assert sorted(p.name for p in Path("copy").iterdir()) == sorted(
        p.name for p in Path("tuned").iterdir()
    )
    before, after = (compute_logits(d, items[300:], is_adapter and base) for d in ("tuned", "copy"))
    assert np.mean(before.argmax(axis=-1) != after.argmax(axis=-1)) <= 0.018


def test_a_referenced_start_is_verified_on_read_and_can_be_overridden(
    tmp_path, monkeypatch, capsys, rng
):
    monkeypatch.chdir(tmp_path)
    start = {
        "frozen": rng.normal(size=5000).astype("f"),
        "w": rng.normal(size=5000).astype("f"),
    }
    tuned = start | {"w": start["w"] * np.float32(1.0001), "head": np.ones(3, "f")}
    save_file(start, "start.safetensors")
    save_file(tuned, "tuned.safetensors")
    assert run_casper("add store n tuned.safetensors --start start.safetensors") == 0
    assert Path("store").stat().st_size < 0.5 * start["w"].nbytes
    Path("start.safetensors").rename("moved.safetensors")
    assert run_casper("get store n a.safetensors") == 2
    assert "start.safetensors cannot be read" in capsys.readouterr().err
    assert run_casper("get store n a.safetensors --start tuned.safetensors") == 2
    assert (
        "does not have the weights that this network was stored against" in capsys.readouterr().err
    )
    assert run_casper("get store n a.safetensors --start moved.safetensors") == 0
    assert Path("a.safetensors").read_bytes() == Path("tuned.safetensors").read_bytes()
    assert (
        run_casper(
            "add own n tuned.safetensors --start moved.safetensors --embed-start --tolerance 0.01"
        )
        == 0
    )
    Path("moved.safetensors").unlink()
    np.testing.assert_allclose(Cascade.load("own").get("n")["w"], tuned["w"], atol=0.05)


@given(arrays(np.uint8, (2, 16)), st.sampled_from(["float64", "float32", "bfloat16"]))
def test_bit_pattern_differences_are_lossless(data, dtype):
    array, start = data.view(jnp.dtype(dtype))
    assert (
        references.add_bits(references.subtract_bits(array, start), start).tobytes()
        == array.tobytes()
    )


def test_predictions_of_a_rare_class_are_retained(rng):
    weights = {"w": rng.normal(size=(32, 2)).astype("f"), "b": np.array([14, 0], "f")}
    x, x_unseen = np.split(rng.normal(size=(60_000, 32)).astype("f"), [3000])
    store = Cascade()
    store.add("n", weights, apply=lambda p, x: x @ p["w"] + p["b"], inputs=x, classifier=True)
    before, after = ((x_unseen @ p["w"] + p["b"]).argmax(axis=1) for p in (weights, store.get("n")))
    assert before.mean() < 0.1 and after[before == 1].mean() >= 0.97


def test_an_unsupported_adapter_is_rejected(backbones, tmp_path, capsys):
    config = backbones / "heads/bert-sequence-lora/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    start = backbones / "heads/bert-sequence"
    assert (
        run_casper(f"add {tmp_path}/store n {config.parent} --start {start} --inputs {config}") == 2
    )
    assert "use_dora = True" in capsys.readouterr().err
