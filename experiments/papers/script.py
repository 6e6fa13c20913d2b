"""The flags and output files common to the scripts that reproduce a paper."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import pandas as pd

from continual_jax.runs.run_directory import write_atomically
from continual_jax.runs.tables import write_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Script:
    """Reruns part of a paper. The same command resumes, and scripts reuse each other's work."""

    scale: Literal["tiny", "default", "paper"] = "default"
    """default suits two cores, paper is the full protocol, and tiny only shows that it runs."""
    data_dir: Path | None = None
    """A directory with the datasets' official files. Without it they are downloaded."""
    out: Path = Path("runs")
    """Tables, plots and run directories are written to a subdirectory of this."""

    @property
    def output_directory(self) -> Path:
        """The subdirectory of `out` for this paper and scale, such as `runs/htcl-default`."""
        return self.out / f"{type(self).__module__.rpartition('.')[2]}-{self.scale}"

    def select_by_scale[T](
        self, default: Sequence[T], paper: Sequence[T] | None = None
    ) -> Sequence[T]:
        """Returns the values for the current `scale`.

        Args:
          default: the values at the default scale. The tiny scale uses only the first.
          paper: the values at the paper scale, if they differ from `default`.
        """
        return {"tiny": default[:1], "default": default, "paper": paper or default}[self.scale]

    def write_outputs(self, name: str, table: pd.DataFrame, figure: Figure) -> None:
        """Prints `table`, and saves it and `figure` as NAME.csv and NAME.png."""
        write_tables(self.output_directory, {name: table})
        with write_atomically(self.output_directory / f"{name}.png") as path:
            figure.savefig(path, format="png", dpi=110)
        print(table.to_string(index=False, float_format="{:.2f}".format, na_rep="-"))
        print(f"{name}.csv and {name}.png are in {self.output_directory}")
