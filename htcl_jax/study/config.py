"""Reads and writes an experiment as a TOML file whose keys are the flags.

Every run directory has such a file, `study.toml`.
"""

import dataclasses
import json
import logging
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from continual_jax.data.choice import USER_DATA
from continual_jax.errors import UserError, require, require_known
from continual_jax.runs import user_code
from continual_jax.runs.options import convert_value, get_union_members
from continual_jax.runs.run_directory import (
    MANIFEST_FILE,
    MODEL_INDEX_FILE,
    read_manifest,
    write_atomically,
)
from continual_jax.runs.tables import read_table
from htcl_jax.methods.parsing import find_learner, get_learner_name
from htcl_jax.orders import choose_orders, format_order
from htcl_jax.study import model_index, reconstruction
from htcl_jax.study.experiment import PRESETS, Experiment

STUDY_FILE = "study.toml"
# These fields are specific to one invocation on one machine.
_UNSAVED_FIELDS = ("out", "only", "devices", "lanes", "distributed")


def load_experiment(path: Path | str, **changes: Any) -> Experiment:
    """Loads an experiment from a config file or a run directory.

    Args:
      path: a TOML file or a run directory. For a directory, `out` defaults to `path`, and `methods`
        are appended to the saved ones.
      **changes: `Experiment` fields that override the loaded values.

    Returns:
      The experiment.

    Examples:
      >>> import tempfile
      >>> file = Path(tempfile.mkdtemp()) / "study.toml"
      >>> save_experiment(Experiment(methods=("er",), lr=0.1), file)
      >>> load_experiment(file, seeds=(0, 1)).lr
      0.1
    """
    path = Path(path)
    if not path.is_dir():
        return merge_settings(read_config(path), changes)
    read_manifest(path, "htcl")
    return add_saved_methods(merge_settings(load_saved_settings(path), {"out": path}, changes))


def save_experiment(experiment: Experiment, path: Path | str, **extra_fields: Any) -> None:
    """Writes `methods` and the non-default fields of `experiment` as a TOML file.

    Data and backbone paths are made absolute. Fields that are specific to one invocation (`out`,
    `only`, `devices`, `lanes` and `distributed`) are omitted.

    Args:
      experiment: the settings to write.
      path: the file, which is replaced atomically.
      **extra_fields: additional keys and values to write.
    """
    default_experiment = Experiment()
    values = {f.name: getattr(experiment, f.name) for f in dataclasses.fields(Experiment)}
    if not isinstance(experiment.data, str | Path):
        values["data"] = f"<{type(experiment.data).__name__}>"
    elif experiment.preset(PRESETS) == USER_DATA:
        values["data"] = Path(experiment.data).absolute()
    if experiment.backbone and Path(experiment.backbone).exists():
        values["backbone"] = Path(experiment.backbone).absolute()
    values["data_dir"] = experiment.data_dir and Path(experiment.data_dir).absolute()
    values["order"] = experiment.order and [
        format_order(order) if isinstance(order, tuple | list) else order
        for order in experiment.order
    ]
    # `methods` is always written, because its default may change between library versions.
    lines = [
        f"{name} = {_format_toml_value(value)}\n"
        for name, value in (values | extra_fields).items()
        if name not in _UNSAVED_FIELDS
        and (
            name == "methods"
            or _format_toml_value(value)
            != _format_toml_value(getattr(default_experiment, name, ()))
        )
    ]
    with write_atomically(Path(path)) as temporary_path:
        temporary_path.write_text("".join(lines), encoding="utf-8")


def read_config(path: Path, flags_class: type = Experiment) -> dict[str, Any]:
    """Returns the values in the TOML file `path`, converted to the field types of `flags_class`."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}") from error
    field_types, settings = typing.get_type_hints(flags_class), {}
    for key, value in values.items():
        name, label = key.replace("-", "_"), f"{path}: {key}"
        require_known(f"setting in {path}:", name, field_types.keys() - {"config"})
        require(
            isinstance(value, dict) == (name == "learners"),
            f"{label} has the wrong form: learners, and no other key, takes a table; got {value!r}",
        )
        if name == "learners":
            settings[name] = value
        elif typing.get_origin(get_union_members(field_types[name])[0]) is tuple:
            items = value if isinstance(value, list) else [value]
            settings[name] = convert_value(label, list(map(str, items)), field_types[name])
        else:
            require(not isinstance(value, list), f"{label} takes one value, not a list: {value}")
            settings[name] = convert_value(label, str(value), field_types[name])
    return settings


def load_saved_settings(directory: Path, flags_class: type = Experiment) -> dict[str, Any]:
    """Returns the experiment fields saved in `directory`, or an empty dict if it has no study."""
    if (directory / STUDY_FILE).exists():
        return read_config(directory / STUDY_FILE, flags_class)
    return (
        _infer_settings_from_results(directory) if (directory / MODEL_INDEX_FILE).exists() else {}
    )


def merge_settings(*layers: Mapping[str, Any]) -> Experiment:
    """Returns the experiment with the field values in `layers`; later layers take precedence.

    A layer that sets `order` or `orders` clears the earlier values of both.
    """
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.keys() & {"order", "orders"}:
            values |= {"order": None, "orders": None}
        values |= layer
    for name in ("data", "model", "optimizer"):
        require(
            not (isinstance(values.get(name), str) and values[name].startswith("<")),
            f"this study's {name} was a Python object: pass {name}= to load_experiment",
        )
    return Experiment(**values)


def add_saved_methods(experiment: Experiment) -> Experiment:
    """Returns `experiment` with the methods saved in its `out` directory placed before new ones.

    Nothing is added if `only` is set. A saved method whose code cannot be found is skipped with a
    warning.
    """
    if experiment.only or not experiment.out or not (Path(experiment.out) / MANIFEST_FILE).exists():
        return experiment
    saved_settings, methods = load_saved_settings(Path(experiment.out)), []
    learners = {**saved_settings.get("learners", {}), **experiment.learners}
    for method_name in saved_settings.get("methods", ()):
        try:
            find_learner(get_learner_name(method_name), learners)
            methods.append(method_name)
        except UserError:
            logging.getLogger(__name__).warning(
                "note: the code of %s cannot be found, so it has no row; its results are kept",
                method_name,
            )
    require(
        len(set(experiment.methods)) == len(experiment.methods),
        f"the same method is given twice in methods={experiment.methods}",
    )
    methods += [method_name for method_name in experiment.methods if method_name not in methods]
    return dataclasses.replace(experiment, methods=tuple(methods), learners=learners)


def _infer_settings_from_results(directory: Path) -> dict[str, Any]:
    """Infers the experiment fields of a directory with no `study.toml`, as in format 1."""
    settings = read_manifest(directory, "htcl")["settings"]
    index = model_index.read_index(directory)
    require(
        settings.get("data") != model_index.USER_TASKS,
        f"{directory} holds a run of sweep_orders: choose another --out",
    )
    source = reconstruction.get_data_source({"settings": settings}, index)
    source = {k: v for k, v in source.items() if v not in (None, [])}
    source.setdefault("data", "<arrays>")
    data = settings["data"] if settings["data"] in PRESETS else {}
    defaults = Experiment(
        data, model=settings["model"], backbone=source.get("backbone")
    ).defaults() | {"model": None}
    field_names = {field.name for field in dataclasses.fields(Experiment)}
    inferred = {
        k: v
        for k, v in settings.items()
        if k in field_names and v != _to_json_value(defaults.get(k))
    }
    methods = [name for name in index["methods"] if "@" not in name]
    if (directory / "summary.csv").exists():
        methods = read_table(directory, "summary")["method"].tolist()
    runs = index["methods"][methods[-1]]["runs"]
    order_names = sorted({name for by_order in runs.values() for name in by_order})
    task_count = order_names[0].count("-") + 1
    is_default_sample = order_names == sorted(
        map(format_order, choose_orders(task_count, len(order_names)))
    )
    inferred |= {"orders": len(order_names)} if is_default_sample else {"order": order_names}
    inferred |= source | {"methods": methods, "seeds": list(map(int, runs))}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in inferred.items()}


def _to_json_value(value: Any) -> Any:
    """Converts a tuple to a list, so that `value` compares equal to its JSON round trip."""
    return list(value) if isinstance(value, tuple) else value


def _format_toml_value(value: Any) -> str:
    """Formats `value` as TOML. An arbitrary Python object is written as its name.

    Scalars go through `json.dumps`, since JSON's numbers, strings and booleans are valid TOML.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(
                f"{_format_toml_value(k)} = {_format_toml_value(v)}" for k, v in value.items()
            )
            + "}"
        )
    if type(value) in (tuple, list, range):  # An Optax transformation is a named tuple.
        return "[" + ", ".join(map(_format_toml_value, value)) + "]"
    if not isinstance(value, int | float | None):
        value = str(value) if isinstance(value, Path) else user_code.get_import_path(value)
    return json.dumps(value, ensure_ascii=False).replace(
        "Infinity", "inf", isinstance(value, float)
    )
