"""The dataset selection settings that the `htcl` and `casper` commands share."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from continual_jax.errors import require, require_known

# The command line parses `data` as a string; the Python API also accepts objects.
if TYPE_CHECKING:
    import pandas as pd

    Data = str | Path | Mapping[str, Any] | pd.DataFrame
else:
    Data = str

USER_DATA = "own"
TFDS_PREFIX = "tfds:"
# The `DataChoice` fields that specify how to read a table.
TABLE_FIELDS = (
    *("label", "target", "task", "group", "ignore", "keep"),
    *("text", "categorical", "missing", "decimal", "encoding"),
)
# The fields that only specify the data's location and how to read it.
DATA_READING_FIELDS = ("data_dir", *TABLE_FIELDS)


@dataclasses.dataclass(frozen=True)
class DataChoice:
    """Settings that select a dataset and specify how to read it."""

    data: Data = "digits"
    """digits (bundled), mnist, cifar100, tiny-imagenet or tfds:NAME; for htcl also 20newsgroups,
    cora, sine, permuted-mnist or rotated-mnist; for casper also brax. Or a path: a .csv, .xlsx,
    .parquet or .npz file, or a directory of images or texts with one subdirectory per class."""
    data_dir: Path | None = None
    """A directory with a named dataset's official files. By default they are downloaded."""
    label: str | None = None
    """A table's column of classes. By default the one named label."""
    target: str | None = dataclasses.field(default=None, kw_only=True)
    """A table's column of numbers to predict, for regression, instead of --label."""
    task: str | None = None
    """A table's column of tasks, such as sites or years. By default the one named task, if any."""
    group: str | None = dataclasses.field(default=None, kw_only=True)
    """A table's column of group ids, such as the patient. No split separates a group's rows."""
    ignore: tuple[str, ...] = ()
    """A table's columns that are not inputs."""
    keep: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    """A table's columns that are inputs, although they look like record numbers."""
    text: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    """A table's columns of free text."""
    categorical: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)
    """A table's columns of categories that look like numbers, such as postcodes."""
    missing: Literal["refuse", "impute", "drop"] = dataclasses.field(default="refuse", kw_only=True)
    """How to handle a table's missing values: raise an error, impute them, or drop their rows."""
    decimal: Literal[".", ","] | None = None
    """A CSV file's decimal mark, if its numbers are ambiguous."""
    encoding: str | None = dataclasses.field(default=None, kw_only=True)
    """The encoding of a CSV file or texts, such as cp1252 or shift_jis, unless UTF-8 or UTF-16."""
    classes_per_task: int | None = None
    """The number of consecutive classes per task, if the data does not define tasks."""
    pixels: int | None = None
    """The side length that images are resized to, without cropping, for a directory, tfds or the
    backbone. By default a backbone uses the size and crop in its configuration."""
    backbone: str | None = dataclasses.field(default=None, kw_only=True)
    """A frozen pretrained model whose features are learned from: a ViT, DINOv2, ResNet or BERT, by
    its name on Hugging Face or as a directory. For cifar100 and tiny-imagenet, by default a
    ResNet-18 at 64 pixels."""
    tokens: int | None = dataclasses.field(default=None, kw_only=True)
    """The maximum number of tokens that the backbone reads per text. By default the model's."""

    def preset(self, dataset_names: Collection[str]) -> str:
        """Returns `data` if it is in `dataset_names` or starts with "tfds:", or else `USER_DATA`.

        Raises:
          UserError: if `data` is neither a known name nor an existing path.
        """
        if not isinstance(self.data, str | Path):
            return USER_DATA
        if isinstance(self.data, str) and self.data.startswith(TFDS_PREFIX):
            return self.data
        if self.data not in dataset_names and not (path := Path(self.data)).exists():
            require(not path.suffix and path.name == self.data, f"{self.data} does not exist")
            require_known("data source", str(self.data), dataset_names)
        return str(self.data) if self.data in dataset_names else USER_DATA

    @property
    def title(self) -> str:
        """The dataset's short name, for plot titles and directory names."""
        if isinstance(self.data, str) and self.data.startswith(TFDS_PREFIX):
            return re.sub(r"\W+", "-", self.data)
        if not isinstance(self.data, str | Path):
            return "arrays"
        return Path(Path(self.data).resolve().name.removesuffix(".gz")).stem
