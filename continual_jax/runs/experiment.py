"""Settings common to both commands' experiments: seeds, the run directory and output files."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from continual_jax.data.choice import DataChoice
from continual_jax.errors import require_known, require_seeds
from continual_jax.runs.run_directory import compute_digest, write_atomically

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(DataChoice):
    """Base class of the `Experiment` settings of both commands."""

    seeds: tuple[int, ...] = (0,)
    """Random seeds. The experiment is repeated with each."""
    evaluate: Literal["test", "validation"] = "test"
    """The split to report accuracy on. With validation, the test set is never opened, and HTCL's
    orderings are chosen on a further part of the training data."""
    tensorboard: bool = False
    """Also write accuracy by step as TensorBoard logs."""
    out: Path | None = None
    """The run directory. By default one under runs/, named after the settings."""

    def check(self) -> None:
        """Raises `UserError` for invalid settings that can be detected without loading the data."""
        require_known("evaluate", self.evaluate, ("test", "validation"))
        require_seeds(self.seeds)
        if self.tensorboard:
            from continual_jax.reports import tensorboard

            tensorboard.require_tensorboardx()

    def folder(self, settings: Mapping[str, Any], prefix: str = "") -> Path:
        """Returns the run directory.

        It is `out` if that is set, and otherwise `runs/<prefix><title>-<hash of settings>`.

        Args:
          settings: the resolved settings.
          prefix: the start of the default directory's name.
        """
        return Path(self.out or f"runs/{prefix}{self.title}-{compute_digest(settings)[:8]}")

    def write(self, folder: Path, tables: Mapping[str, pd.DataFrame], plot: Figure) -> None:
        """Writes the output files of a finished run, with TensorBoard logs if `tensorboard` is set.

        Args:
          folder: the run directory.
          tables: each is written to `NAME.csv`.
          plot: is saved as `accuracy.png`.
        """
        from continual_jax.reports import tensorboard
        from continual_jax.runs.tables import write_tables

        write_tables(folder, tables)
        with write_atomically(folder / "accuracy.png") as path:
            plot.savefig(path, format="png", dpi=150)
        if self.tensorboard:
            # Omit methods that diverged: a mean over their remaining runs would be biased upwards.
            accuracy = tables["accuracy"]
            failed_methods = tables["failures"]["method"] if "failures" in tables else ()
            tensorboard.write_logs(folder, accuracy[~accuracy["method"].isin(failed_methods)])
