"""Loads the dataset and backbone that a `DataChoice` selects."""

from pathlib import Path

import pandas as pd

from continual_jax.backbones.backbone import Backbone, load_backbone, replace_backbone_fields
from continual_jax.data import arrays, class_directories, images, items, tables
from continual_jax.data.choice import TABLE_FIELDS, TFDS_PREFIX, USER_DATA, DataChoice
from continual_jax.data.sources import SOURCES
from continual_jax.data.split import Dataset, Request
from continual_jax.errors import UserError, require
from continual_jax.models.layers import Precision

_TABLE_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".gz"), tables.read_csv),
    **dict.fromkeys((".parquet", ".pq"), tables.read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm"), tables.read_excel),
}


def load_dataset(
    choice: DataChoice,
    with_test: bool,
    backbone: Backbone | None = None,
    tasks: int | None = None,
    validation: float = 0.1,
    is_legacy: bool = False,
) -> Dataset:
    """Loads a named or user-supplied dataset, with its inputs in their storage dtype.

    Args:
      choice: the dataset and its reading options.
      with_test: whether to include the test set. If False, separate test files are never opened.
      backbone: if set, the images or texts are returned in `Dataset.items`, for feature extraction.
      tasks: the number of tasks, for the sources that can generate any number.
      validation: the fraction that `make_stream` will hold out, which is excluded when fitting a
        table's encoding.
      is_legacy: whether to read words, categories and ids as release 0.3 did, so that the states of
        its runs can be recomputed.

    Raises:
      UserError: if the data is invalid, or an option in `choice` does not apply to it.
    """
    name = choice.preset(SOURCES)
    path = Path(choice.data) if name == USER_DATA and isinstance(choice.data, str | Path) else None
    is_directory, suffix = path and path.is_dir(), path.suffix.lower() if path else ""
    is_table = suffix in _TABLE_READERS or isinstance(choice.data, pd.DataFrame)
    for flag in TABLE_FIELDS:
        is_set = getattr(choice, flag) not in (None, (), [], "refuse")
        require(
            not is_set or is_table or (flag == "encoding" and is_directory),
            f"--{flag} is only for a table",
        )
    if (pixels := choice.pixels) is not None:
        is_resizable = is_directory or backbone or name.startswith(TFDS_PREFIX)
        require(
            is_resizable, "--pixels is only for a directory of images, tfds:NAME, or the backbone"
        )
        require(4 <= pixels <= 512, f"pixels must be from 4 to 512, not {pixels}")
    require(name != USER_DATA or not choice.data_dir, "--data-dir is only for a named dataset")

    data_directory = Path(choice.data_dir) if choice.data_dir else None
    table_arguments = (choice, with_test, validation, bool(backbone), is_legacy)
    if name in SOURCES:
        dataset = SOURCES[name](Request(data_directory, with_test, tasks, bool(backbone)))
    elif name != USER_DATA:
        from continual_jax.data import tfds  # TensorFlow Datasets is slow to import.

        dataset = tfds.load(name.removeprefix(TFDS_PREFIX), data_directory, pixels, with_test)
    elif isinstance(choice.data, pd.DataFrame):
        dataset = tables.to_dataset(tables.read_frame(choice.data, choice), *table_arguments)
    elif not path:
        dataset = arrays.load(choice.data, with_test)  # type: ignore[arg-type]
    elif is_directory and backbone:
        dataset = class_directories.load_items(
            path, backbone.reads_text, choice.encoding, with_test
        )
    elif is_directory and class_directories.has_images(path):
        require(not choice.encoding, "--encoding is not for images")
        dataset = class_directories.load(path, pixels or images.DEFAULT_SIDE, with_test)
    elif is_directory:
        dataset = class_directories.load_items(path, True, choice.encoding, with_test)
        dataset = items.encode_as_tfidf(dataset, validation, with_test, is_legacy)
    elif suffix == ".npz":
        dataset = arrays.load_file(path, with_test)
    elif suffix in _TABLE_READERS:
        dataset = tables.to_dataset(_TABLE_READERS[suffix](path, choice), *table_arguments)
    else:
        raise UserError(
            f"{path} is not a .csv, .tsv, .xlsx, .parquet or .npz file, "
            "or a directory for each class"
        )
    require(
        not dataset.tasks or choice.classes_per_task is None,
        "the data names its tasks, so --classes-per-task does not apply",
    )
    dataset = dataset if with_test else dataset._replace(test=None)
    return items.prepare_for_backbone(dataset, backbone) if backbone else dataset


def choose_backbone(
    choice: DataChoice, default: tuple[str, int] | None = None, is_legacy: bool = False
) -> Backbone | None:
    """Loads `choice.backbone`, or else `default`, a (name, pixels) pair; None if neither is set."""
    name, pixels = (choice.backbone, None) if choice.backbone or not default else default
    require(name or choice.tokens is None, "--tokens is only for a --backbone that reads texts")
    if not name:
        return None
    require(not (choice.pixels and choice.tokens), "give --pixels or --tokens, not both")
    sizes = (choice.tokens, choice.pixels, pixels)
    backbone = load_backbone(
        name, next((size for size in sizes if size is not None), None), is_legacy=is_legacy
    )
    inapplicable_flag = "pixels" if backbone.reads_text else "tokens"
    require(
        getattr(choice, inapplicable_flag) is None,
        f"--{inapplicable_flag} does not apply to the backbone {name}",
    )
    return backbone


def configure_backbone(
    backbone: Backbone, dataset: Dataset, precision: Precision = "float32"
) -> Backbone:
    """Returns `backbone` with `precision`, and the white level and text columns of `dataset`."""
    return replace_backbone_fields(
        backbone, precision=precision, brightest=dataset.brightest, columns=dataset.texts
    )
