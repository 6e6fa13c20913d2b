"""Every setting of a backbone's files is applied or rejected, and cached files need no hub."""

import json
import shutil
from unittest import mock

import huggingface_hub as hub
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import continual_jax as cj
from tests import backbone_reference as reference


def update_json(path, **overrides):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | overrides))


@pytest.mark.parametrize("variant", reference.VARIANTS)
def test_a_changed_setting_gives_the_reference_librarys_features(backbones, variant):
    model = backbones / variant.partition(":")[0]
    original_backbone = cj.load_backbone(model)
    reference.apply_variant(model, variant)
    backbone = cj.load_backbone(model)
    features = backbone(reference.TEXTS if backbone.reads_text else reference.make_images())
    np.testing.assert_allclose(features, np.load(backbones / "features.npz")[variant], atol=2e-4)
    assert backbone.content != original_backbone.content


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("vit/preprocessor_config.json", "do_flip_channel_order", True),
        ("vit/preprocessor_config.json", "image_processor_type", "LevitImageProcessor"),
        ("vit/preprocessor_config.json", "size", {"longest_edge": 32}),
        ("vit/config.json", "head_dim", 4),
        ("bert/config.json", "auto_map", {"AutoModel": "custom.Model"}),
        ("bert/config_sentence_transformers.json", "truncate_dim", 8),
        ("bert/tokenizer_config.json", "truncation_side", "left"),
    ],
)
def test_an_unsupported_setting_is_rejected_with_its_key(backbones, file, key, value):
    update_json(backbones / file, **{key: value})
    with pytest.raises(cj.UserError, match=f"has {key} = .*not supported"):
        cj.load_backbone((backbones / file).parent)


def test_an_unused_tensor_is_rejected(backbones):
    update_json(backbones / "bert/config.json", num_hidden_layers=1)
    with pytest.raises(cj.UserError, match=r"encoder\.layer\.1.* would be left unused"):
        cj.load_backbone(backbones / "bert")


def test_a_run_of_release_0_3_retains_its_preprocessing(backbones):
    expected = (original_backbone := cj.load_backbone(backbones / "bert"))(reference.TEXTS)
    update_json(backbones / "bert/tokenizer_config.json", model_max_length=8)
    np.testing.assert_array_equal(
        cj.Backbone(original_backbone.name, None, original_backbone.content)(reference.TEXTS),
        expected,
    )


def test_sharded_weights_give_the_same_features(backbones):
    model = backbones / "bert"
    expected = cj.load_backbone(model)(reference.TEXTS)
    tensors = load_file(model / "model.safetensors")
    shards = {name: f"{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({k: v for k, v in tensors.items() if shards[k] == shard}, model / shard)
    (model / "model.safetensors").unlink()
    update_json(model / "model.safetensors.index.json", weight_map=shards)
    np.testing.assert_array_equal(cj.load_backbone(model)(reference.TEXTS), expected)


def test_an_image_of_16_bits_has_the_features_of_its_8_bit_copy(backbones, tmp_path):
    pixels = reference.make_images()[0][:32, :32, 0]
    Image.fromarray(pixels).save(tmp_path / "8.png")
    Image.fromarray(pixels_16_bit := pixels.astype(np.uint16) * 257).save(tmp_path / "16.png")
    features = cj.load_backbone(backbones / "vit")(
        [tmp_path / "8.png", tmp_path / "16.png", pixels_16_bit]
    )
    np.testing.assert_allclose(features[1:], features[[0, 0]], atol=1e-5)


def make_hub_error(kind, status):
    return kind("refused by the mock", response=mock.Mock(status_code=status, headers={}))


@pytest.mark.parametrize("status", [None, 429, 503])
def test_a_cached_model_loads_while_the_hub_is_unreachable(
    backbones, tmp_path, monkeypatch, status
):
    def fail_request(*_, **__):
        raise make_hub_error(hub.errors.HfHubHTTPError, status) if status else ConnectionError()

    repository = tmp_path / "models--owner--bert"
    shutil.copytree(backbones / "bert", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "get_hf_file_metadata", fail_request)
    assert cj.load_backbone("owner/bert").name == "owner/bert@" + "a" * 40


def test_a_gated_model_says_to_log_in(monkeypatch):
    def fail_request(*_, **__):
        raise make_hub_error(hub.errors.GatedRepoError, 401)

    monkeypatch.setattr(hub, "get_hf_file_metadata", fail_request)
    with pytest.raises(cj.UserError, match=r"is gated.*hf auth login"):
        cj.load_backbone("owner/gated")
