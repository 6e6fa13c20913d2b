"""Compares the store with simpler codes on a public fine-tune, scored by `transformers`.

python benchmarks/casper_pretrained.py --data-dir DIR [--model NAME --start NAME]

It needs the `peers` extra, and Linux to measure memory. The inputs are sentences of 20 Newsgroups'
training posts, and agreement is on sentences of its test posts. Sizes are of the whole file for
the store, and of the weights alone for the others.
"""

import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path
from typing import Any

import numpy as np
import tyro

_LENGTHS, _RANK = range(40, 130), 16


def read_sentences(data_dir: Path, part: str, count: int) -> list[str]:
    """Returns one sentence from each of `count` random posts of the `train` or `test` part."""
    paths, sentences = sorted(data_dir.glob(f"**/20news-bydate-{part}/*/*")), list[str]()
    for index in np.random.RandomState(0).permutation(len(paths))[: 3 * count]:
        body = " ".join(paths[index].read_text("latin-1").partition("\n\n")[2].split())
        matches = [
            s for s in re.findall(r"(?<=[.?!] )[A-Z][\w ,'-]+[.?!]", body) if len(s) in _LENGTHS
        ]
        sentences += matches[len(matches) // 2 :][:1]
    return sentences[:count]


def run_casper(python: str, *arguments: Any) -> str:
    """Runs the command, and returns its time and the peak memory of any child so far."""
    start_time = time.perf_counter()
    subprocess.run([python, "-m", "casper_jax", *map(str, arguments)], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    return f"{arguments[0]}: {time.perf_counter() - start_time:.1f} s, peak {peak:.2f} GB"


def list_baselines() -> Iterator[tuple[str, Callable[[Any, Any], tuple[Any, float]]]]:
    """Yields each baseline's name, and `(matrix, its start) -> (decoded matrix, bytes)`."""
    import torch

    def encode_int8(weights: Any, _: Any) -> tuple[Any, float]:
        scale = weights.abs().amax(1, True).clamp(min=1e-12) / 127
        return (weights / scale).round() * scale, weights.numel() + 4 * len(weights)

    def encode_signs(weights: Any, start: Any) -> tuple[Any, float]:
        return start + (weights - start).sign() * (
            weights - start
        ).abs().mean(), weights.numel() / 8

    def encode_low_rank(weights: Any, start: Any) -> tuple[Any, float]:
        u, s, v = torch.svd_lowrank(weights - start, _RANK + 8, niter=4)
        return start + (u * s)[:, :_RANK] @ v[:, :_RANK].T, 2 * _RANK * sum(weights.shape)

    yield from {
        "int8": encode_int8,
        "one-bit deltas": encode_signs,
        "SVD, rank 16": encode_low_rank,
    }.items()


def main(
    data_dir: Path,
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    start: str = "distilbert/distilbert-base-uncased",
    inputs: int = 384,
    unseen: int = 2000,
    rivals: bool = True,
    python: str = sys.executable,
) -> None:
    """Prints each code's bytes, and the fraction of the model's predictions that it preserves.

    Args:
      data_dir: the directory with 20 Newsgroups, unpacked.
      model: a sequence or token classifier.
      start: the base model that it was fine-tuned from.
      inputs: the number of sentences passed to the store.
      unseen: the number of sentences that agreement is measured on.
      rivals: whether to score the simpler codes too.
      python: the interpreter that runs `casper`.
    """
    with tempfile.TemporaryDirectory() as name:
        store, inputs_path, export_path = (Path(name, file) for file in ("store", "texts", "copy"))
        inputs_path.write_text("\n".join(read_sentences(data_dir, "train", inputs)))
        print(
            run_casper(python, "add", store, "n", model, "--start", start, "--inputs", inputs_path)
        )
        print(run_casper(python, "get", store, "n", export_path), flush=True)
        compare_codes(
            model, start, store, export_path, read_sentences(data_dir, "test", unseen), rivals
        )


def compare_codes(
    model: str,
    start: str,
    store: Path,
    export_path: Path,
    texts: list[str],
    include_baselines: bool,
) -> None:
    """Prints the agreement with `model` of the export at `export_path` and of each baseline."""
    import torch
    import transformers

    model_class = getattr(
        transformers, transformers.AutoConfig.from_pretrained(model).architectures[0]
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(export_path)
    texts = sorted(texts, key=len)
    batches = [
        tokenizer(texts[i : i + 32], padding=True, return_tensors="pt")
        for i in range(0, len(texts), 32)
    ]

    @torch.no_grad()
    def predict_classes(network: Any) -> Any:
        predictions = [network(**batch).logits.argmax(-1) for batch in batches]
        pairs = zip(predictions, batches, strict=True)
        return torch.cat([y[b.attention_mask > 0] if y.ndim > 1 else y for y, b in pairs])

    def print_row(name: str, size: float, network: Any) -> None:
        is_unchanged = (predict_classes(network) == expected).float()
        is_rare = expected != expected.mode()[0]
        agreement = (
            f"{100 * is_unchanged.mean():.2f}%, "
            f"and {100 * is_unchanged[is_rare].mean():.2f}% of the rarer"
        )
        print(f"{name}: {size / 1e6:.2f} MB, {agreement}", flush=True)

    network = model_class.from_pretrained(model)
    expected = predict_classes(network)
    weights = {k: v.clone() for k, v in network.state_dict().items()}
    print_row("the store", store.stat().st_size, model_class.from_pretrained(export_path))
    print(f"one bit a weight: {sum(v.numel() for v in weights.values()) / 8e6:.2f} MB")
    if not include_baselines:
        return
    size = sum(len(zstd.compress(v.numpy().tobytes())) for v in weights.values())
    print(f"zstd: {size / 1e6:.2f} MB, exact")
    base = {
        f"{network.base_model_prefix}.{k}": v
        for k, v in transformers.AutoModel.from_pretrained(start).state_dict().items()
    }
    for name, encode in list_baselines():
        encoded = {
            k: encode(v, base[k]) if v.ndim == 2 and k in base else (v.half(), 2 * v.numel())
            for k, v in weights.items()
        }
        network.load_state_dict({k: v for k, (v, _) in encoded.items()})
        print_row(name, sum(size for _, size in encoded.values()), network)


if __name__ == "__main__":
    tyro.cli(main)
