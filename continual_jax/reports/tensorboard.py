"""Writes the accuracy after each task as TensorBoard logs."""

import importlib.util
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from continual_jax.errors import require


def require_tensorboardx() -> None:
    """Raises `UserError` if tensorboardX is not installed. Call it before training starts."""
    require(
        importlib.util.find_spec("tensorboardX"),
        "--tensorboard needs the tensorboardX package: install the extra named tensorboard",
    )


def write_logs(directory: Path, accuracy: pd.DataFrame) -> None:
    """Replaces the logs in `directory/tensorboard/METHOD/seed-N`.

    Args:
      directory: the run directory.
      accuracy: a table with the columns `method`, `seed`, `order`, `step`, `task` and `accuracy`.
    """
    from tensorboardX import SummaryWriter

    shutil.rmtree(directory / "tensorboard", ignore_errors=True)
    groups: Any = accuracy.groupby(["method", "seed"])
    for (method, seed), rows in groups:
        log_directory = directory / "tensorboard" / quote(method, safe="+=,") / f"seed-{seed}"
        with SummaryWriter(str(log_directory)) as writer:
            for step, step_rows in rows.groupby("step"):
                accuracy_by_order = step_rows.groupby("order")["accuracy"].mean()
                writer.add_scalar("accuracy/mean", accuracy_by_order.mean(), step)
                writer.add_scalar("accuracy/order_std", accuracy_by_order.std(ddof=0), step)
                for task, value in step_rows.groupby("task")["accuracy"].mean().items():
                    writer.add_scalar(f"task/{task}", value, step)
