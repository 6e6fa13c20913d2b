"""The storage methods for task networks, by their names in `--methods`."""

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from casper_jax.baselines import codecs, hnet
from casper_jax.baselines.codecs import Codec, CodecStore
from casper_jax.baselines.one_policy import make_one_policy_baseline
from casper_jax.baselines.shared import make_multi_head_baseline
from casper_jax.baselines.store import Baseline, BaselineStore
from casper_jax.protocols import Context, Store
from casper_jax.store import cascade
from casper_jax.store.cascade import Cascade
from casper_jax.store.settings import Settings
from casper_jax.study.experiment import BRAX
from casper_jax.study.heads import HeadSettings
from casper_jax.study.return_checked_cascade import ReturnCheckedCascade
from continual_jax.errors import require, require_at_least, require_known, require_positive
from continual_jax.learners.table import LEARNERS
from continual_jax.runs.options import convert_options, resolve_options, split_options


class StorageMethod(NamedTuple):
    """A parsed storage method.

    Attributes:
      options: its resolved options.
      head_settings: how its heads are trained, or None for policies.
      module: the module that implements it, whose source is hashed into its version.
      open: `(context, path) -> Store`. Loads the store at `path`, or creates an empty one for None.
      budget_method: the name of the method whose stored size is this one's byte budget, if any.
    """

    options: dict[str, Any]
    head_settings: HeadSettings | None
    module: Any
    open: Callable[[Context, Path | None], Store]
    budget_method: str | None = None

    @property
    def suffix(self) -> str:
        """The file extension of its stores."""
        return ".casper" if self.module is cascade else ".safetensors"


class _MethodSpec(NamedTuple):
    """The argument of a method factory.

    Attributes:
      name: the method's name without options.
      option_strings: the options from the command line, not yet converted.
      settings: the experiment's settings.
      head_settings: how heads are trained, or None for policies.
      first_casper_method: the full name of the experiment's first `casper` method, if any.
    """

    name: str
    option_strings: dict[str, str]
    settings: dict[str, Any]
    head_settings: HeadSettings | None
    first_casper_method: str | None


def parse_methods(
    method_names: tuple[str, ...], settings: dict[str, Any]
) -> dict[str, StorageMethod]:
    """Returns a method for each `NAME[:key=value,...]` in `method_names`, keyed by that string."""
    head_settings, factories = None, _POLICY_FACTORIES
    if settings["data"] != BRAX:
        keys = ("hidden", "head_steps", "head_lr", "head_weight_decay")
        head_settings, factories = HeadSettings(*(settings[key] for key in keys)), _HEAD_FACTORIES
    first_casper_method = next(
        (method_name for method_name in method_names if split_options(method_name)[0] == "casper"),
        None,
    )
    methods = {}
    for method_name in method_names:
        name, option_strings = split_options(method_name)
        require(
            name in factories or name not in _HEAD_FACTORIES,
            f"{name} is a method for classifiers only",
        )
        require_known("method", name, factories)
        methods[method_name] = factories[name](
            _MethodSpec(name, option_strings, settings, head_settings, first_casper_method)
        )
    return methods


def _make_cascade_method(spec: _MethodSpec, flat: bool) -> StorageMethod:
    """Returns `casper`, or `flat`: a cascade whose fan-out fits every task on its first level."""
    types = typing.get_type_hints(Settings)
    for fixed_option in ("seed", "fan_out") if flat else ("seed",):
        del types[fixed_option]
    fan_out = max(spec.settings["tasks"], 2) if flat else spec.settings["fan_out"]
    user_options = convert_options(spec.name, spec.option_strings, types)
    if user_options.get("steps") == 0:
        return _make_store_method(spec, {"fan_out": fan_out} | user_options)
    preset = {"tolerance": _ROOT_TOLERANCE} | spec.settings.get("casper", {})
    return _make_store_method(spec, preset | {"fan_out": fan_out} | user_options)


def _make_auto_method(spec: _MethodSpec) -> StorageMethod:
    """Returns `auto`: a cascade with `steps=0`, which checks policies by their return too."""
    types = {"tolerance": float, "max_bytes": int}
    options = {"steps": 0} | convert_options(spec.name, spec.option_strings, types)
    return _make_store_method(
        spec, options, Cascade if spec.head_settings else ReturnCheckedCascade
    )


def _make_store_method(
    spec: _MethodSpec, overrides: dict[str, Any], store_class: type[Cascade] = Cascade
) -> StorageMethod:
    """Returns a method that opens a `store_class`, with `overrides` applied to the `Settings`."""
    defaults: Any = {"tolerance": _ACTION_TOLERANCE} if spec.head_settings is None else {}
    options = dataclasses.asdict(Settings(**defaults | overrides))
    del options["seed"]

    def open_store(context: Context, path: Path | None) -> Store:
        return store_class(**options, seed=context.seed) if path is None else store_class.load(path)

    return StorageMethod(options, spec.head_settings, cascade, open_store)


def _make_codec_method(spec: _MethodSpec, codec: Codec) -> StorageMethod:
    """Returns a method that encodes each network separately with `codec`. It takes no options."""
    convert_options(spec.name, spec.option_strings, {})
    return StorageMethod(
        {}, spec.head_settings, codecs, lambda c, path: CodecStore(codec, c.starts, path)
    )


def _make_low_rank_method(spec: _MethodSpec) -> StorageMethod:
    """Returns `low-rank`. Without `rank`, its byte budget is that of the first `casper` method."""
    rank = convert_options(spec.name, spec.option_strings, {"rank": int}).get("rank")
    budget_method = spec.first_casper_method if rank is None else None
    require(rank is not None or budget_method, "low-rank needs rank=N, or a casper method to match")
    require_at_least(1, rank=1 if rank is None else rank)

    def open_store(context: Context, path: Path | None) -> Store:
        selected_rank = rank or codecs.find_max_rank(context.budget_bytes, context.starts)
        return CodecStore(codecs.make_low_rank_codec(selected_rank), context.starts, path)

    options = {"rank": rank, "sized_as": budget_method}
    return StorageMethod(options, spec.head_settings, codecs, open_store, budget_method)


def _make_linear_method(spec: _MethodSpec) -> StorageMethod:
    """Returns `linear`: heads with no hidden layers, stored as float32."""
    user_options = convert_options(
        spec.name, spec.option_strings, {"lr": float, "weight_decay": float}
    )
    options = spec.settings["linear"] | user_options
    require_positive(lr=options["lr"])
    require_at_least(0, weight_decay=options["weight_decay"])
    assert spec.head_settings is not None
    float32_method = _make_codec_method(spec._replace(option_strings={}), codecs.FLOAT32)
    return float32_method._replace(
        options=options, head_settings=spec.head_settings._replace(hidden=(), **options)
    )


def _make_baseline_method(
    spec: _MethodSpec,
    options: Any,
    build_baseline: Callable[[Context], Baseline],
    budget_method: str | None = None,
) -> StorageMethod:
    """Returns a method that stores the networks in the baseline from `build_baseline(context)`."""

    def open_store(context: Context, path: Path | None) -> Store:
        return BaselineStore(build_baseline(context), path)

    module = inspect.getmodule(getattr(build_baseline, "func", build_baseline))
    return StorageMethod(options, spec.head_settings, module, open_store, budget_method)


def _make_hnet_method(spec: _MethodSpec, **defaults: Any) -> StorageMethod:
    """Returns `hnet` or `partial`. The default byte budget is that of the first `casper` method."""
    user_options = convert_options(
        spec.name, spec.option_strings, typing.get_type_hints(hnet.Options)
    )
    options = hnet.Options(**defaults | user_options)
    budget_method = None if options.width or options.budget else spec.first_casper_method
    require(
        options.width or options.budget or budget_method,
        f"{spec.name} needs width=N or budget=BYTES, or a casper method to match",
    )
    layer_count = len(spec.settings["hidden"]) + 1
    require(
        options.frozen < layer_count,
        f"frozen must be below a head's {layer_count} layers, not {options.frozen}",
    )
    recorded_options = dataclasses.asdict(options) | {"sized_as": budget_method}
    return _make_baseline_method(
        spec, recorded_options, functools.partial(hnet.make_hnet_baseline, options), budget_method
    )


def _make_learner_method(spec: _MethodSpec, **defaults: Any) -> StorageMethod:
    """Returns a method that trains one network on all tasks with the learner `spec.name`."""
    entry = LEARNERS[spec.name]
    options = resolve_options(
        spec.name, spec.option_strings, entry.options, _LEARNER_DEFAULTS | defaults
    )
    dummy_params = {"params": {"Dense_0": {"kernel": np.zeros((1, 2))}}}
    build_baseline = functools.partial(make_multi_head_baseline, entry, options)
    jax.eval_shape(
        lambda: build_baseline(Context(0, [dummy_params])).initial_state
    )  # Checks the options.
    return _make_baseline_method(spec, options, build_baseline)


def _make_single_policy_method(spec: _MethodSpec) -> StorageMethod:
    """Returns `finetune` for policies: a single policy that is trained on each task in turn."""
    return _make_baseline_method(
        spec, convert_options(spec.name, spec.option_strings, {}), make_one_policy_baseline
    )


# A root network cannot meet the store's default tolerance, so the paper's methods get a looser one.
_ROOT_TOLERANCE = 0.4
_ACTION_TOLERANCE = 0.02  # Actions are continuous, but the return is robust to small errors.
_LEARNER_DEFAULTS = {"epochs": 5, "lr": 0.01}
_COMMON_FACTORIES: dict[str, Callable[[_MethodSpec], StorageMethod]] = {
    "auto": _make_auto_method,
    "casper": functools.partial(_make_cascade_method, flat=False),
    "flat": functools.partial(_make_cascade_method, flat=True),
    "float32": functools.partial(_make_codec_method, codec=codecs.FLOAT32),
    "low-rank": _make_low_rank_method,
}
_HEAD_FACTORIES: dict[str, Callable[[_MethodSpec], StorageMethod]] = _COMMON_FACTORIES | {
    "int8": functools.partial(_make_codec_method, codec=codecs.INT8),
    "linear": _make_linear_method,
    "hnet": _make_hnet_method,
    "partial": functools.partial(_make_hnet_method, frozen=1),
    "finetune": _make_learner_method,
    "ewc": functools.partial(_make_learner_method, strength=1.0),
    "er": functools.partial(_make_learner_method, buffer=500),
    "gem": functools.partial(_make_learner_method, buffer=500),
}
_POLICY_FACTORIES: dict[str, Callable[[_MethodSpec], StorageMethod]] = _COMMON_FACTORIES | {
    "int8": functools.partial(_make_codec_method, codec=codecs.INT8_KERNELS),
    "finetune": _make_single_policy_method,
}
