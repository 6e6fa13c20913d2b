"""Passes the exact tasks and settings of a sweep to `peers.py`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from measuring import measure_process

from htcl_jax.study.setup import PreparedExperiment

PEER_NAMES = {
    "loop": "PyTorch loop",
    "autocast": "PyTorch with autocast",
    "compiled": "torch.compile",
    "both": "torch.compile with autocast",
    "avalanche": "Avalanche",
    "search": "PyTorch search",
}


def export_tasks(prepared: PreparedExperiment, path: Path) -> dict[str, Any]:
    """Writes the tasks to `path`, already scaled, and returns the job that trains on them."""
    stream, inputs = prepared.stream, prepared.network.inputs
    parts = {"train": stream.train, "validation": stream.validation, "test": stream.evaluation}
    arrays: dict[str, np.ndarray] = {}
    for part, splits in parts.items():
        for task, (x, y) in enumerate(splits):
            scaled = ((x - inputs.shift[0]) / inputs.scale[0]).astype(np.float32)
            arrays |= {f"{part}{task}x": scaled, f"{part}{task}y": y}
    np.savez(path, allow_pickle=False, **arrays)
    setting_names = ("model", "hidden", "epochs", "batch_size", "buffer")
    job = {"tasks": str(path), "learner": prepared.methods[0].settings["learner"]}
    return job | {name: prepared.settings[name] for name in setting_names}


def time_peer(python: Path, peer: str, job: dict[str, Any], order: Sequence[int]) -> dict[str, Any]:
    """Runs `peer` on `order`, and returns its `wall` and `cpu` seconds, `accuracy` and `device`."""
    text = json.dumps(job | {"peer": peer, "order": order})
    return json.loads(measure_process([python, Path(__file__).with_name("peers.py"), text]).line)
