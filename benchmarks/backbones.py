"""Times feature extraction against transformers, timm and sentence-transformers, in ms per item.

    python benchmarks/backbones.py [--peers-python PATH]

Run it on one core. Both sides start from raw images or texts, and are timed on their second pass.
The peers take the better of two batch sizes, and bfloat16 by autocast. docs/performance.md has the
figures.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CASES = [
    *((name, "float32") for name in ("facebook/dinov2-small", "google/vit-base-patch16-224")),
    *((name, "float32") for name in ("timm/resnet50.a1_in1k", TEXT_MODEL)),
    *((name, "bfloat16") for name in ("facebook/dinov2-small", TEXT_MODEL)),
]


def make_inputs(name: str) -> list[Any]:
    """Returns random texts or images for the model `name`."""
    rng = np.random.RandomState(0)
    if name == TEXT_MODEL:
        return ["some usual words " * count for count in rng.randint(5, 100, 192)]
    return list(rng.randint(256, size=(16 if "base" in name else 32, 256, 256, 3), dtype="u1"))


def time_extraction(extract_features: Callable[[list[Any]], Any], x: list[Any]) -> float:
    """Returns the CPU milliseconds per item of `extract_features(x)`, after a warm-up call."""
    extract_features(x)
    start_time = time.process_time()
    extract_features(x)
    return 1000 * (time.process_time() - start_time) / len(x)


def time_peer_extraction(name: str, precision: str) -> float:
    """Returns the milliseconds per item of the model `name` in its PyTorch library."""
    import timm
    import torch
    import transformers
    from PIL import Image
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(1)
    model: Any
    if name == TEXT_MODEL:
        model = SentenceTransformer(name)
    elif name.startswith("timm/"):
        model = timm.create_model(name.removeprefix("timm/"), True, num_classes=0).eval()
        model = model.to(memory_format=torch.channels_last)
        preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    else:
        model = transformers.AutoModel.from_pretrained(name).eval()
        preprocess = transformers.AutoImageProcessor.from_pretrained(name)

    def extract_features(x: list[Any], batch_size: int) -> None:
        if name == TEXT_MODEL:
            model.encode(x, batch_size=batch_size)
            return
        for start in range(0, len(x), batch_size):
            images = list(map(Image.fromarray, x[start : start + batch_size]))
            if name.startswith("timm/"):
                model(torch.stack(list(map(preprocess, images))))
            else:
                model(**preprocess(images, return_tensors="pt"))

    with torch.inference_mode(), torch.autocast("cpu", enabled=precision == "bfloat16"):
        return min(
            time_extraction(lambda x, n=n: extract_features(x, n), make_inputs(name))  # type: ignore[misc]
            for n in (4, 16)
        )


def main(peers_python: str) -> None:
    from continual_jax import load_backbone
    from continual_jax.runs.terminal import print_table

    process = subprocess.run([peers_python, __file__, "--theirs"], check=True, capture_output=True)
    rows = []
    for (name, precision), peer_milliseconds in zip(
        CASES, json.loads(process.stdout.splitlines()[-1]), strict=True
    ):
        milliseconds = time_extraction(load_backbone(name, precision=precision), make_inputs(name))  # type: ignore[arg-type]
        rows.append(
            [
                name,
                precision,
                f"{milliseconds:.1f}",
                f"{peer_milliseconds:.1f}",
                f"{peer_milliseconds / milliseconds:.2f}",
            ]
        )
    print_table(["backbone", "precision", "ours", "theirs", "ratio"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)  # The peers' environment may lack tyro.
    parser.add_argument("--peers-python", default=sys.executable)
    parser.add_argument("--theirs", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.theirs:
        print(json.dumps([time_peer_extraction(*case) for case in CASES]))
    else:
        main(flags.peers_python)
