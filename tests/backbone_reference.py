"""Reference outputs of transformers, timm and sentence-transformers, so tests need no PyTorch.

With the `peers` extra installed, running this file rewrites backbones.zip. That holds three tiny
models with random weights, and the features that they and the pretrained models give.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).with_name("backbones.zip")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PRETRAINED = (
    *("facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50"),
    *("timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k", MINILM),
)
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "up", "down", "the", "a"]
TEXTS = ["The RED cat, up", "", "Ünïcode 猫 " + "green dog " * 200]

_PROCESSOR, _TOKENIZER = "preprocessor_config.json", "tokenizer_config.json"
_CROP = {"crop_size": {"height": 32, "width": 32}, "do_center_crop": True}
_MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "pool", "type": "sentence_transformers.models.Pooling"},
]
_SENTENCE = {"modules.json": _MODULES, "pool/config.json": {"embedding_dimension": 16}}
# Changes to the JSON files of a tiny model. A value of None removes its key.
VARIANTS = {
    "vit:rescale": {_PROCESSOR: {"rescale_factor": 1 / 127.5, "do_normalize": False}},
    "vit:squash": {_PROCESSOR: {"size": {"height": 41, "width": 41}, **_CROP}},
    "dinov2:defaults": {_PROCESSOR: dict.fromkeys(("resample", "do_center_crop", "image_mean"))},
    "bert:limit": {_TOKENIZER: {"model_max_length": 8}},
    "bert:cased": {_TOKENIZER: {"do_lower_case": False}},
    "bert:lowered": _SENTENCE
    | {_TOKENIZER: {"do_lower_case": False}, "sentence_bert_config.json": {"do_lower_case": True}},
    "bert:prompt": _SENTENCE
    | {"config_sentence_transformers.json": {"prompts": {"q": "up "}, "default_prompt_name": "q"}},
}
HEADS = (
    *("bert-sequence", "bert-token", "distilbert-sequence", "vit-image", "dinov2-image"),
    *("bert-sequence-lora", "vit-image-lora"),
)


def apply_variant(directory, variant):
    for name, value in VARIANTS[variant].items():
        if (path := directory / name).exists():
            value = {
                k: v for k, v in (json.loads(path.read_text()) | value).items() if v is not None
            }
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(value))


def make_images():
    """Returns two smooth images, one wide and one tall, whose margins are odd after resizing."""
    rng, images = np.random.RandomState(0), []
    for height, width in ((45, 71), (90, 61)):
        waves = np.sin(np.mgrid[:height, :width].T @ rng.uniform(0, 0.4, (2, 3)))
        images.append((127 + 100 * waves + rng.randint(20, size=waves.shape)).astype("u1"))
    return images


def save_tiny_models(directory):
    import torch
    import transformers as hf

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vocabulary = {w: i for i, w in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS])}
    parts = {
        "vit": (
            hf.ViTConfig(**sizes, intermediate_size=24, image_size=32, patch_size=8),
            hf.ViTImageProcessor(size={"height": 32, "width": 32}),
        ),
        "dinov2": (
            hf.Dinov2Config(**sizes, mlp_ratio=2, image_size=56, patch_size=8),
            hf.BitImageProcessor(size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32}),
        ),
        "bert": (
            hf.BertConfig(**sizes, intermediate_size=24, vocab_size=20, max_position_embeddings=40),
            hf.BertTokenizer(vocab=vocabulary, model_max_length=40),
        ),
    }
    torch.manual_seed(0)
    for name, (config, processor) in parts.items():
        model = hf.AutoModel.from_config(config)
        for weights in model.parameters():  # Biases and scales would otherwise be 0 and 1.
            weights.add_(torch.randn_like(weights) * (0.02 if weights.ndim == 4 else 0.2))
        model.save_pretrained(directory / name)
        processor.save_pretrained(directory / name)


def save_tiny_heads(directory):
    """Writes `HEADS` beside the tiny models in `directory`, and their logits as heads.npz."""
    import peft
    import torch
    import transformers as hf
    from PIL import Image

    torch.manual_seed(0)
    configs = {
        "distilbert": hf.DistilBertConfig(
            vocab_size=20, dim=16, hidden_dim=24, n_layers=2, n_heads=2, max_position_embeddings=40
        ),
    }
    logits = {}
    for name in HEADS:
        kind, head, *adapter = name.split("-")
        model_class = getattr(hf, f"AutoModelFor{head.title()}Classification")
        if adapter:
            targets = ["query", "value"] if kind == "bert" else ["q_proj", "v_proj"]
            options = (
                {"task_type": "SEQ_CLS"} if kind == "bert" else {"modules_to_save": ["classifier"]}
            )
            model = model_class.from_pretrained(directory / "heads" / f"{kind}-{head}")
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=4, target_modules=targets, **options)
            )
        else:
            config = configs.get(kind) or hf.AutoConfig.from_pretrained(directory / kind)
            config.num_labels = 3
            model = model_class.from_config(config)
        for weights in filter(lambda w: w.requires_grad, model.parameters()):
            weights.add_(torch.randn_like(weights) * (0.02 if weights.ndim == 4 else 0.2))
        model.eval().save_pretrained(directory / "heads" / name)
        if head == "image":
            processor = hf.AutoImageProcessor.from_pretrained(directory / kind, backend="pil")
            x = processor(Image.fromarray(make_images()[0]), return_tensors="pt")
        else:
            processor = hf.AutoTokenizer.from_pretrained(directory / "bert")
            x = {"input_ids": processor(TEXTS[0], return_tensors="pt").input_ids}
        if not adapter:
            processor.save_pretrained(directory / "heads" / name)
        logits[name] = model(**x).logits[0].numpy()
    for card in directory.glob("heads/*/README.md"):
        card.unlink()
    for path in directory.glob("heads/*/adapter_config.json"):  # It names the temporary directory.
        path.write_text(
            json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": None})
        )
    np.savez(directory / "heads.npz", **logits)


def compute_features(name):
    import torch
    import transformers as hf
    from PIL import Image
    from sentence_transformers import SentenceTransformer

    images = list(map(Image.fromarray, make_images()))
    if name.endswith(("bert", MINILM)):
        return SentenceTransformer(name).encode(TEXTS)
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(name.removeprefix("timm/"), True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(torch.stack(list(map(transform, images)))).numpy()
    inputs = hf.AutoImageProcessor.from_pretrained(name, backend="pil")(images, return_tensors="pt")
    outputs = hf.AutoModel.from_pretrained(name).eval()(**inputs)
    return (
        outputs.pooler_output.flatten(1) if "resnet" in name else outputs.last_hidden_state[:, 0]
    ).numpy()


def compute_variant_features(directory, variant):
    with tempfile.TemporaryDirectory() as temp_directory:
        name = variant.partition(":")[0]
        apply_variant(
            model_copy := shutil.copytree(directory / name, Path(temp_directory, name)), variant
        )
        return compute_features(str(model_copy))


def compute_64_pixel_features():
    """Returns ResNet-18 features of uncropped images resized bilinearly, as by `--pixels 64`."""
    import timm
    import torch

    model = timm.create_model("resnet18.a1_in1k", True, num_classes=0).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std"))
    x = torch.from_numpy(np.stack([a[:32, :32] for a in make_images()])).permute(0, 3, 1, 2) / 255
    return model((torch.nn.functional.interpolate(x, 64, mode="bilinear") - mean) / std).numpy()


if __name__ == "__main__":
    import torch

    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        directory = Path(name)
        save_tiny_models(directory)
        save_tiny_heads(directory)
        features = {
            tiny: compute_features(str(directory / tiny)) for tiny in ("vit", "dinov2", "bert")
        }
        features |= {variant: compute_variant_features(directory, variant) for variant in VARIANTS}
        features |= {name: compute_features(name) for name in PRETRAINED} | {
            "64": compute_64_pixel_features()
        }
        np.savez(directory / "features.npz", **features)
        shutil.make_archive(str(ARCHIVE.with_suffix("")), "zip", directory)
