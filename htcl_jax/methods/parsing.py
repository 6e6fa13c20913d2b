"""Parses `LEARNER[:key=value,...][+WRAPPER[:key=value,...]]` into a `Method`."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from continual_jax.errors import require, require_known
from continual_jax.learners.base import Learner, State
from continual_jax.learners.settings import Replay
from continual_jax.learners.table import LEARNERS, LearnerEntry
from continual_jax.network import Network
from continual_jax.runs import user_code
from continual_jax.runs.options import (
    build_from_options,
    convert_value,
    get_field_options,
    get_keyword_options,
    resolve_options,
    split_options,
)
from continual_jax.stream import Stream
from continual_jax.type_aliases import Params
from htcl_jax.methods.identity import add_code_identity
from htcl_jax.methods.method import Method
from htcl_jax.methods.wrappers import WRAPPERS, BaseLearner, Wrapper

LearnerFactories = Mapping[str, Callable[..., Learner]]

_ADAPTER_DEFAULTS = {
    "optimizer": "adam",
    "lr": 1e-3,
    "weight_decay": 0.0,
    "epochs": 2,
    "batch_size": 16,
}


def parse_method(
    text: str,
    network: Network,
    flags: Mapping[str, Any] | None = None,
    learners: LearnerFactories | None = None,
    preset: Mapping[str, Any] | None = None,
    stream: Stream | None = None,
) -> Method:
    """Parses the method string `text`.

    An option's value comes from, in decreasing priority: `text`, `flags`, the learner's entry in
    `preset`, the learner's published defaults, and the rest of `preset`.

    Args:
      text: a method string, such as `er:buffer=200` or `ser+htcl:levels=3`.
      network: the network to train.
      flags: values for the options that all learners share, such as `lr`.
      learners: user-defined learner factories, by name. An importable factory needs no entry.
      preset: the dataset's defaults. A key that names a learner or a wrapper maps to the defaults
        for that learner or wrapper.
      stream: the tasks, at whose shapes user-defined code is traced.

    Returns:
      The `Method`, with `text` as its name.

    Raises:
      UserError: if a name or an option is invalid, or the learner and wrapper are incompatible.
    """
    learner_text, *wrapper_texts = split_method(text)
    require(len(wrapper_texts) <= 1, f"{text!r} has more than one wrapper")
    name, raw_options = split_options(learner_text)
    lora_rank = convert_value("lora", raw_options.pop("lora", 0), int)
    entry = find_learner(name, learners or {})._replace(lora=lora_rank)
    require(
        not (entry.needs_classes and network.head.regression),
        f"{name} needs classes, and these tasks are regression",
    )
    wrapper, wrapper_options = Wrapper(BaseLearner.make_method), {}
    for wrapper_name, raw_wrapper_options in map(split_options, wrapper_texts):
        require_known("wrapper", wrapper_name, WRAPPERS)
        require(
            not entry.pooled,
            f"{name} trains on all tasks at once, so it cannot be combined with +{wrapper_name}",
        )
        wrapper = WRAPPERS[wrapper_name]
        wrapper_options = resolve_options(
            wrapper_name, raw_wrapper_options, wrapper.options, (preset or {}).get(wrapper_name, {})
        )

    parameters, flags, preset = entry.options, flags or {}, dict(preset or {})
    require(
        not (flags.get("blurry") and (entry.whole_classes or wrapper.whole_classes)),
        f"{text} summarises each class once, in its own task, so it does not suit --blurry",
    )
    if wrapper.needs_buffer:
        parameters.setdefault("buffer", get_field_options(Replay)["buffer"])
    if user_code.is_user_defined(raw_options.get("optimizer", flags.get("optimizer", "sgd"))):
        preset["weight_decay"] = 0.0  # A user-defined optimiser is used unmodified.
    defaults = {
        **preset,
        **(_ADAPTER_DEFAULTS if lora_rank else {}),
        **entry.defaults,
        **(preset.get(name, {}) if name in LEARNERS else {}),
        **flags,
    }
    if name not in LEARNERS:  # A flag does not set a user-defined option of the same name.
        defaults = {
            k: v for k, v in defaults.items() if k not in get_keyword_options(entry.factory)
        }
    options = resolve_options(name, raw_options, parameters, defaults) | (
        {"lora": lora_rank} if lora_rank else {}
    )
    require(
        "momentum" not in raw_options or options.get("optimizer", "sgd") == "sgd",
        f"{text!r} sets momentum, which only the sgd optimizer has",
    )
    base = BaseLearner(name, entry, network, options)
    settings = [
        build_from_options(settings_class, wrapper_options) for settings_class in wrapper.settings
    ]
    factory_options = {key: wrapper_options[key] for key in get_keyword_options(wrapper.factory)}
    with user_code.wrap_user_errors(f"the method {text}"):
        method = add_code_identity(
            wrapper.factory(base, *settings, **factory_options), base, stream
        )
        method = dataclasses.replace(method, name=text)
        require(
            not (wrapper_texts and method.learner.join),
            f"no order changes what {name} learns, so it cannot be combined with a wrapper",
        )
        method.carried_bytes()  # Builds the learner and the levels, which validates options.
        require(
            name in LEARNERS
            or not method.stages
            or _is_prediction_from_weights(method, entry.get_trained_network(network)),
            f"{text} would merge weights that {name} does not predict with. Give the learner a "
            "`refresh` that derives its predictor from `state.weights`, or use no wrapper",
        )
    return method


def _is_prediction_from_weights(method: Method, network: Network) -> bool:
    """Returns whether the parameters that a consolidator sets reach `predict` through `refresh`."""
    learner, state = method.learner, method.state_shapes

    def predict(params: Params, state: State) -> jax.Array:
        examples = network.blank_examples(2)
        state = learner.refresh(state.with_params(params), examples, jax.random.key(0))
        return learner.predict(state, examples.x, examples.task)

    jaxpr = jax.make_jaxpr(predict)(state.weights.params, state).jaxpr
    _, is_used = dce_jaxpr(jaxpr, [True])
    return any(is_used[: len(jax.tree.leaves(state.weights.params))])


def split_method(text: str) -> list[str]:
    """Splits `text` into the learner and any wrappers. The + in `1e+3` is not a separator."""
    return re.split(r"\+(?!\d)", text)


def get_learner_name(text: str) -> str:
    """Returns the learner's name in a method string: `"der"` for `"der:alpha=1+htcl"`."""
    return split_options(split_method(text)[0])[0]


def find_learner(name: str, user_factories: LearnerFactories) -> LearnerEntry:
    """Returns the entry for `name`: a built-in, a key of `user_factories` or an import path."""
    for key in user_factories:
        require(
            key.isidentifier() and key not in LEARNERS,
            f"a user-defined learner cannot be called {key!r}: "
            "the name must be an identifier that no built-in learner has",
        )
    if not user_code.is_user_defined(name):
        require_known("method", name, [*LEARNERS, *user_factories])
    if name in LEARNERS:
        return LEARNERS[name]
    factory = user_code.resolve_object("learner", user_factories.get(name, name))
    require(callable(factory), f"{name} is not a function that makes a learner")
    return LearnerEntry(factory)
