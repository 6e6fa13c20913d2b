"""Compares quality and bytes of `auto` with int8, truncated SVD and sparse ternary deltas.

    python benchmarks/casper_codes.py --data cifar100|tiny-imagenet|brax|20newsgroups

Takes `casper run`'s flags. For 20newsgroups the networks are LoRA adapters of MiniLM. Heads take
under a minute once features are cached. docs/results.md has the figures.
"""

import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import tyro
from adapters import Adapters
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

import casper_jax
from casper_jax.codes import coding
from casper_jax.rl.suite import PolicySuite
from casper_jax.study.heads import Heads
from casper_jax.study.methods import parse_methods
from casper_jax.study.tasks import load_tasks
from continual_jax.type_aliases import Params

# For each kind of network: further tolerances of `auto`, ranks, and densities.
GRIDS = {
    "heads": ((0.05, 0.06, 0.1, 0.14, 0.2), (1, 2, 4, 7, 8, 9, 12), (0.02, 0.05, 0.1, 0.2, 0.5)),
    "adapters": ((0.1,), (1, 2), (0.02, 0.1, 0.15, 0.2, 0.3)),
    "policies": ((), (16, 24), (0.7,)),
}


def quantize_ternary(
    array: np.ndarray, start: np.ndarray, density: float
) -> tuple[np.ndarray, int]:
    """Encodes the signs of the largest deltas and one scale, as ComPEFT (Yadav et al., 2023) does.

    Returns the decoded array and its encoded bytes. The signs use the store's entropy coder, no
    header is counted, and an array of under 1,000 elements is stored in float16.
    """
    if array.size < 1000:
        return array.astype(np.float16).astype(np.float32), 2 * array.size
    base = np.vdot(array, start) / (np.vdot(start, start) or 1) * start
    delta = array - base
    signs = np.sign(delta) * (np.abs(delta) >= np.quantile(np.abs(delta), 1 - density))
    scale = np.vdot(delta, delta) / np.vdot(delta, signs)  # It does not shrink the change.
    return base + scale * signs, 4 + len(coding.pack([signs], [1]).data)


def compress_with_ternary(suite: Any, density: float) -> tuple[list[Params], int]:
    """Returns the suite's networks after ternary coding at `density`, and their total bytes."""
    networks, byte_count = [], 0
    for params, start in zip(suite.trained_params, suite.context.starts, strict=True):
        (arrays, structure), starts = jax.tree.flatten(params), jax.tree.leaves(start)
        encoded = [
            quantize_ternary(a, np.asarray(s), density) for a, s in zip(arrays, starts, strict=True)
        ]
        byte_count += sum(count for _, count in encoded)
        networks.append(jax.tree.unflatten(structure, [array for array, _ in encoded]))
    return networks, byte_count


def compress_with_method(
    suite: Any, text: str, settings: dict[str, Any]
) -> tuple[list[Params], int]:
    """Returns the suite's networks as the method `text` decodes them, and the store's bytes."""
    store = parse_methods((text,), settings)[text].open(suite.context, None)
    names = list(map(str, range(len(suite.trained_params))))
    store.add_many({name: suite.get_network(int(name)) for name in names})
    return list(map(store.get, names)), store.stored_bytes


def open_suite(
    experiment: casper_jax.Experiment, directory: Path
) -> tuple[str, Any, dict[str, Any]]:
    """Returns the kind of network (a key of `GRIDS`), the suite and its settings."""
    if experiment.data == "20newsgroups":
        return "adapters", Adapters(experiment.data_dir), casper_jax.Experiment().settings()
    settings, seed = experiment.settings(), experiment.seeds[0]
    if experiment.data == "brax":
        return "policies", PolicySuite(directory, settings, seed), settings
    recipe: Any = parse_methods(("auto",), settings)["auto"].head_settings
    return "heads", Heads(directory, load_tasks(settings, experiment), recipe, seed), settings


def main(experiment: casper_jax.Experiment) -> None:
    directory = experiment.folder(
        {"flags": repr(dataclasses.replace(experiment, data_dir=None))}, "codes-"
    )
    directory.mkdir(parents=True, exist_ok=True)
    kind, suite, settings = open_suite(experiment, directory)
    tolerances, ranks, densities = GRIDS[kind]
    texts = ["auto", *(f"auto:tolerance={t}" for t in tolerances), "int8"]
    texts += [*(f"low-rank:rank={r}" for r in ranks), *(f"ternary:density={d}" for d in densities)]

    def compute_scores(networks: list[Params]) -> np.ndarray:
        return np.array([suite.score(task, p).accuracy for task, p in enumerate(networks)])

    trained_scores, rows = compute_scores(suite.trained_params), []
    for text in texts:
        start_time = time.perf_counter()
        if text.startswith("ternary"):
            networks, byte_count = compress_with_ternary(suite, float(text.partition("=")[2]))
        else:
            networks, byte_count = compress_with_method(suite, text, settings)
        seconds, final_scores = time.perf_counter() - start_time, compute_scores(networks)
        rows.append(
            (
                text,
                byte_count,
                100 * final_scores.mean() / trained_scores.mean(),
                max(trained_scores - final_scores),
                seconds,
            )
        )
    table = pd.DataFrame(rows, columns=["method", "bytes", "kept", "worst_drop", "seconds"])
    raw_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(suite.trained_params))
    print(
        f"{len(trained_scores)} {kind}: {trained_scores.mean():.2f} as trained, "
        f"in {raw_bytes:,} bytes of float32"
    )
    print(table.round(2).to_string(index=False))
    plot_quality(table, f"{len(trained_scores)} {kind}: {experiment.title}").savefig(
        directory / "codes.png", dpi=100
    )
    print(f"codes.png is in {directory}")


def plot_quality(table: pd.DataFrame, title: str) -> Figure:
    """Plots the retained score against kilobytes, with one curve for each method."""
    figure = Figure(figsize=(4.6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, method_rows in table.groupby(table["method"].str.partition(":")[0], sort=False):
        method_rows = method_rows.sort_values("bytes")
        axes.plot(method_rows["bytes"] / 1000, method_rows["kept"], "o-", ms=4, label=name)
    axes.plot(table["bytes"][0] / 1000, table["kept"][0], "k*", ms=10, label="the default")
    axes.set(xscale="log", xlabel="kB", ylabel="score kept (%)", ylim=(96.5, 100.7))
    axes.set_title(title, loc="left", parse_math=False)
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(frameon=False, loc="outside lower center", ncols=5, fontsize="x-small")
    return figure


if __name__ == "__main__":
    main(tyro.cli(casper_jax.Experiment))
