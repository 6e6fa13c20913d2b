import json
import os
import shutil
import socket

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import continual_jax as cj
from continual_jax.backbones import extraction, files
from continual_jax.data.choice import DataChoice
from continual_jax.data.loading import choose_backbone, load_dataset
from tests import backbone_reference as reference

IMAGES = reference.make_images()


def get_inputs(name):
    return reference.TEXTS if name.endswith(("bert", reference.MINILM)) else IMAGES


def load_or_skip(name, size=None):
    try:
        return cj.load_backbone(name, size)
    except cj.UserError as error:
        if "could not download" not in str(error) and "no open model" not in str(error):
            raise
        pytest.skip(str(error))


@pytest.mark.parametrize("name", ["vit", "dinov2", "bert"])
def test_each_architecture_agrees_with_transformers(backbones, name):
    expected = np.load(backbones / "features.npz")[name]
    actual = cj.load_backbone(backbones / name)(get_inputs(name))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5)


# The largest ones have the architectures of the others.
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["facebook/dinov2-small", "microsoft/resnet-50", "timm/resnet18.a1_in1k", reference.MINILM],
)
def test_pretrained_models_match_their_reference_libraries(backbones, name):
    expected = np.load(backbones / "features.npz")[name]
    np.testing.assert_allclose(load_or_skip(name)(get_inputs(name)), expected, rtol=0, atol=1e-4)


def test_pixels_resizes_without_cropping_also_for_a_weights_only_file(backbones):
    load_or_skip(files.RESNET18)
    weights = files.ModelFiles(files.RESNET18).get_path(files.WEIGHTS_FILE)
    actual = cj.load_backbone(weights, 64)(np.stack([image[:32, :32] for image in IMAGES]))
    np.testing.assert_allclose(actual, np.load(backbones / "features.npz")["64"], rtol=0, atol=1e-4)


def test_an_image_has_the_same_features_as_a_file_an_array_and_channels_first(backbones, tmp_path):
    backbone, image = cj.load_backbone(backbones / "dinov2"), IMAGES[0]
    Image.fromarray(image).save(tmp_path / "a.png")
    expected = backbone([image])
    np.testing.assert_array_equal(backbone([tmp_path / "a.png"]), expected)
    np.testing.assert_array_equal(backbone(image.transpose(2, 0, 1)[None]), expected)
    np.testing.assert_allclose(backbone(image[None] / 255), expected, atol=0.02)


def test_only_new_or_corrupt_cache_items_are_extracted_again(backbones, cache, monkeypatch):
    backbone = cj.load_backbone(backbones / "bert")
    counts = []
    original_call = extraction.Encoder.__call__
    monkeypatch.setattr(
        extraction.Encoder,
        "__call__",
        lambda *args: counts.append(len(args[1])) or original_call(*args),
    )
    first_features = backbone(["red cat", "dog", "red cat"], cache=True)
    np.testing.assert_array_equal(
        backbone(["dog", "bird", "red cat"], cache=True)[::-2], first_features[:2]
    )
    assert counts == [2, 1]
    shard = min(cache.glob("features/*/*.npz"))
    shard.write_bytes(shard.read_bytes()[:-40])
    np.testing.assert_array_equal(
        backbone(["red cat", "dog", "bird"], cache=True)[:2], first_features[:2]
    )
    assert counts == [2, 1, 2]
    truncating_backbone = cj.load_backbone(backbones / "bert", 4)
    assert not np.allclose(
        *(b(["red cat up"], cache=True) for b in (backbone, truncating_backbone))
    )


def test_an_interrupted_extraction_caches_its_completed_batches(backbones, monkeypatch):
    backbone = cj.load_backbone(backbones / "vit")
    batch_sizes = []
    original_call = extraction.Encoder.__call__
    images = np.random.RandomState(0).randint(256, size=(1500, 8, 8, 3)).astype("u1")

    def encode_or_interrupt(*args):
        if len(batch_sizes) == 3:
            batch_sizes.append(0)
            raise KeyboardInterrupt
        batch_sizes.append(len(args[1]))
        return original_call(*args)

    monkeypatch.setattr(extraction, "choose_devices", lambda: extraction.jax.devices()[:1])
    monkeypatch.setattr(extraction.Encoder, "__call__", encode_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        backbone(images, cache=True)
    cached_count, encoded_count = sum(batch_sizes[:3]), sum(batch_sizes)
    resumed = backbone(images, cache=True)
    assert sum(batch_sizes) - encoded_count == len(images) - cached_count
    np.testing.assert_array_equal(resumed, backbone(images))


@pytest.mark.parametrize(
    ("file", "overrides", "message"),
    [
        ("config.json", {"model_type": "swin"}, "has the architecture swin"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act = relu, which is not supported"),
        ("config.json", {"num_hidden_layers": 3}, "no encoder.layer.2"),
        ("config.json", None, "config.json is missing or damaged"),
        ("model.safetensors", None, "truncated or damaged"),
        ("tokenizer.json", None, "tokenizer.json is damaged"),
    ],
)
def test_an_unsupported_architecture_or_corrupt_file_is_reported(
    backbones, tmp_path, file, overrides, message
):
    path = shutil.copytree(backbones / "bert", tmp_path / "model") / file
    content = path.read_bytes()
    path.write_bytes(
        json.dumps(json.loads(content) | overrides).encode() if overrides else content[:-9]
    )
    with pytest.raises(cj.UserError, match=message):
        cj.load_backbone(path.parent)


def test_a_connection_failure_or_invalid_name_is_reported_without_retries(monkeypatch, caplog):
    with socket.socket() as closed_port:  # It is bound, and does not listen.
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}/config.json"
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda **_: url)
        with pytest.raises(cj.UserError, match="could not download the backbone some/model"):
            cj.load_backbone("some/model")
    assert "Retry" not in caplog.text
    with pytest.raises(cj.UserError, match="no open model of that name"):
        cj.load_backbone("two words")
    with pytest.raises(cj.UserError, match="does not exist"):
        cj.load_backbone("./models/mine")


def test_a_known_model_is_pinned_to_one_commit():
    assert load_or_skip(files.RESNET18).name.endswith("@491b427b45c94c7fb0e78b5474cc919aff584bbf")


def write_texts(root, encoding="utf-8", newline="\n"):
    for label in ("cat", "dog"):
        (root / label).mkdir(parents=True)
        for index, word in enumerate(reference.WORDS):
            text = f"the {label} é\n{word} {label}\n"
            (root / label / f"{index}.txt").write_text(text, encoding, newline=newline)
    return root


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_texts_with_a_bom_and_crlf_load_as_the_same_data(tmp_path, encoding):
    expected = load_dataset(DataChoice(write_texts(tmp_path / "a")), True)
    actual = load_dataset(DataChoice(write_texts(tmp_path / "b", encoding, "\r\n")), True)
    np.testing.assert_array_equal(actual.train.x, expected.train.x)
    assert {"cat", "é"} <= set(expected.encoding[0].values)


def test_non_utf8_texts_are_rejected_unless_the_encoding_is_specified(tmp_path):
    root = write_texts(tmp_path, "cp1252")
    with pytest.raises(cj.UserError, match=f"cat{os.sep}0.txt is not UTF-8"):
        load_dataset(DataChoice(root), True)
    assert "é" in load_dataset(DataChoice(root, encoding="cp1252"), True).encoding[0].values


def test_duplicate_images_are_in_the_same_split_when_loaded_lazily(backbones, tmp_path):
    rng = np.random.RandomState(0)
    for index in range(40):
        (directory := tmp_path / str(index % 2)).mkdir(exist_ok=True)
        image = Image.fromarray(rng.randint(256, size=(9, 9, 3)).astype("u1"))
        for suffix in ("png", "bmp"):
            image.save(directory / f"{index}.{suffix}")
    dataset = load_dataset(DataChoice(tmp_path), True, cj.load_backbone(backbones / "vit"))
    train, test = ({dataset.items[i].stem for i in split.x[:, 0]} for split in dataset[:2])
    assert (len(train), len(test), train & test) == (32, 8, set())


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("bert", {}, "reads texts: give"),
        ("bert", {"pixels": 64}, "--pixels does not apply|tokens must be"),
        ("vit", {"tokens": 64}, "--tokens does not apply"),
        (
            "vit",
            {"data": pd.DataFrame({"a": ["x", "y"] * 9, "label": [0, 1] * 9}), "text": ("a",)},
            "these are texts",
        ),
    ],
)
def test_a_backbone_incompatible_with_the_data_is_rejected(backbones, name, flags, message):
    choice = DataChoice(backbone=str(backbones / name), **flags)
    with pytest.raises(cj.UserError, match=message):
        load_dataset(choice, True, choose_backbone(choice))
