import dataclasses
import shutil

import jax
import numpy as np
import pandas as pd
import pytest

import continual_jax as cj
from casper_jax.store import weight_files
from htcl_jax import Deployment, Experiment, RunFolder, Sweep, run
from htcl_jax.methods.method import count_bytes
from htcl_jax.study.setup import prepare_experiment
from tests.backbone_reference import WORDS

pytestmark = pytest.mark.slow
RNG = np.random.RandomState(0)
Y = np.arange(160) % 4
TEXTS = [" ".join([WORDS[y], *RNG.choice(WORDS, 5)]) for y in Y]
TABLE = pd.DataFrame({"review": TEXTS, "label": Y})
IMAGES = (RNG.randint(160, size=(160, 8, 8, 3)) + 30 * Y[:, None, None, None]).astype("u1")


def make_text_experiment(backbones, *methods, **settings):
    settings = {"data": TABLE, "text": ("review",), "tokens": 8, "scenario": "class"} | settings
    return Experiment(backbone=str(backbones / "bert"), methods=methods, order=(1, 0), **settings)


def test_a_restored_model_accepts_raw_images_and_detects_a_changed_backbone(backbones, tmp_path):
    model = shutil.copytree(backbones / "vit", tmp_path / "vit")
    data = {"x": IMAGES[:120], "y": Y[:120], "x_test": IMAGES[120:], "y_test": Y[120:]}
    settings = {"methods": ("ncm",), "order": (0, 1), "scenario": "class", "out": tmp_path / "run"}
    results, directory = run(Experiment(data, backbone=str(model), **settings), False)
    moved_path = model.rename(tmp_path / "moved")
    predicted = (
        RunFolder(directory, backbone=moved_path).model("ncm", 0, (0, 1)).predict(IMAGES[120:])
    )
    assert 100 * np.mean(predicted == Y[120:]) == pytest.approx(results.summary["accuracy"][0])
    assert results.summary["accuracy"][0] > 50
    with pytest.raises(cj.UserError, match="have changed"):
        RunFolder(directory, backbone=backbones / "dinov2").model("ncm", 0, (0, 1)).predict(IMAGES)


def test_a_tables_other_columns_are_concatenated_with_its_text_features(backbones, tmp_path):
    table = TABLE.assign(time=1.7e9 + 1000 * Y + RNG.rand(160), site=["x", "y", "z", "z", "y"] * 32)
    experiment = make_text_experiment(backbones, "slda", data=table, out=tmp_path)
    _, directory = run(experiment, False)
    run_directory = RunFolder(directory, data=table)
    assert run_directory.network.inputs.shape == (16 + 1 + 3,)
    np.testing.assert_array_equal(
        run_directory.model("slda", 0, (1, 0)).predict(table[::-1]), Y[::-1]
    )


@pytest.mark.parametrize("method", ["er:lora=2,lr=0.02", "ncm:lora=2,lr=0.02"])
def test_adapter_predictions_match_in_a_sweep_a_restored_model_and_a_deployment(
    backbones, tmp_path, method
):
    experiment = make_text_experiment(
        backbones, method, out=tmp_path / "run", precision="float32", buffer=8
    )
    results, directory = run(experiment, False)
    run_directory = RunFolder(directory, data=TABLE)
    raw_stream = prepare_experiment(experiment).stream.raw()
    restored = run_directory.model(method, 0, (1, 0))

    def decode_texts(split):
        return [" ".join(WORDS[token - 4] for token in row if token >= 4) for row in split.x]

    scores = [
        100 * np.mean(restored.predict(decode_texts(s)) == s.y) for s in raw_stream.evaluation
    ]
    assert np.mean(scores) == pytest.approx(results.summary["accuracy"][0])
    assert np.abs(restored.params["encoder"]["0.value.lora_B"]["kernel"]).max() > 0.01

    settings = {
        name: getattr(experiment, name) for name in ("backbone", "tokens", "precision", "buffer")
    }
    inputs = run_directory.network.inputs._replace(columns=())
    deployment = Deployment(method, [[0, 1], [2, 3]], inputs=inputs, **settings)
    deployment.learn(decode_texts(raw_stream.train[1]), raw_stream.train[1].y, 1)
    deployment.save(tmp_path / "live")
    deployment = Deployment.load(tmp_path / "live")
    deployment.learn(decode_texts(raw_stream.train[0]), raw_stream.train[0].y, 0)
    np.testing.assert_allclose(deployment.model.logits(TEXTS), restored.logits(TEXTS), atol=2e-3)


def test_states_contain_only_adapters_and_no_program_embeds_the_backbone(backbones):
    prepared = prepare_experiment(make_text_experiment(backbones, "finetune:lora=2", "ncm"))
    method = prepared.methods[0]
    # Two blocks, each with A and B for its query and its value, and then the head.
    assert count_bytes(method.state_shapes) == 4 * (2 * 2 * 2 * 16 * 2 + 17 * 4)
    sweep = Sweep(prepared.stream, prepared.methods, prepared.orders, devices=1)
    node = next(
        n
        for n in sweep.plan.nodes
        if n.operation.kind == "evaluate" and n.operation.method is method
    )
    program = sweep.executor.core_runner.cache.get_program(node)
    traced = program.function.trace(*program.get_abstract_call())
    assert count_bytes(traced.jaxpr.consts) < 1000 < count_bytes(program.shared[1])


def test_new_adapters_do_not_change_a_vision_transformers_features(backbones):
    backbone, head = cj.load_backbone(backbones / "dinov2"), cj.Head("class", ((0, 1), (2, 3)))
    frozen_network = cj.Network(cj.MLP((), 4), head, cj.Inputs((16,), "float32"), backbone=backbone)
    network = cj.with_adapters(frozen_network, 2)
    compute_features = jax.jit(
        lambda x: network.features_in_batches(network.init(jax.random.key(0)), x)
    )
    np.testing.assert_allclose(
        compute_features(backbone.stored(IMAGES[:5])), backbone(IMAGES[:5]), atol=1e-4
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"backbone": None, "tokens": None}, "give --backbone"),
        ({"data": TABLE.assign(other=RNG.rand(160))}, "only a table's text"),
        ({"methods": ("er:lora=-1",)}, "lora must be at least 1"),
        ({"methods": ("er:lora=half",)}, "lora must be a whole number"),
    ],
)
def test_invalid_adapter_settings_are_rejected(backbones, overrides, message):
    with pytest.raises(cj.UserError, match=message):
        prepare_experiment(
            dataclasses.replace(make_text_experiment(backbones, "er:lora=2"), **overrides)
        )


def test_adapters_are_saved_under_pefts_names_with_its_orientation(backbones, tmp_path):
    layers = {"1.query.lora_A": np.ones((16, 2), "f"), "1.query.lora_B": np.ones((2, 16), "f")}
    params = {"encoder": {name: {"kernel": kernel} for name, kernel in layers.items()}}
    cj.save_adapters(params, cj.load_backbone(backbones / "bert"), tmp_path / "lora")
    arrays, metadata, _ = weight_files.read_weights(tmp_path / "lora")
    stem = "base_model.model.encoder.layer.1.attention.self.query"
    assert {name: array.shape for name, array in arrays.items()} == {
        f"{stem}.lora_A.weight": (2, 16),
        f"{stem}.lora_B.weight": (16, 2),
    }
    assert (
        metadata["adapter_config.json"]["r"] == metadata["adapter_config.json"]["lora_alpha"] == 2
    )


def test_a_vits_adapters_are_saved_with_a_head_on_its_raw_features(backbones, tmp_path):
    backbone, rng = cj.load_backbone(backbones / "vit"), np.random.default_rng(0)
    inputs = cj.Inputs((16,), "float32", tuple(rng.normal(size=16)), (2.0,))
    network = cj.Network(cj.MLP((), 2), cj.Head("class", ((0,), (1,))), inputs, backbone=backbone)
    network = cj.with_adapters(network, 2)
    model = cj.Model(network, cj.State(network.init(jax.random.key(0))))
    cj.save_adapters(model, backbone, tmp_path / "lora")
    arrays, metadata, _ = weight_files.read_weights(tmp_path / "lora")
    assert "base_model.model.vit.layers.1.attention.v_proj.lora_B.weight" in arrays
    assert metadata["adapter_config.json"]["modules_to_save"] == ["classifier"]
    images = rng.integers(0, 256, (3, 32, 32, 3), np.uint8)
    weight, bias = (arrays[f"base_model.model.classifier.{name}"] for name in ("weight", "bias"))
    np.testing.assert_allclose(backbone(images) @ weight.T + bias, model.logits(images), atol=1e-4)
