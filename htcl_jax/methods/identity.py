"""Adds to a method's settings a hash of all the code that determines its results."""

import dataclasses
from typing import Any

import jax
from jax import Array

from continual_jax.errors import require
from continual_jax.examples import Examples
from continual_jax.learners.table import LEARNERS
from continual_jax.models.table import MODELS
from continual_jax.runs import user_code
from continual_jax.runs.identity import hash_source
from continual_jax.runs.run_directory import compute_digest
from continual_jax.stream import Stream
from htcl_jax.methods.method import Method
from htcl_jax.methods.wrappers import BaseLearner

_CORE_MODULES = (
    "htcl_jax.algorithm",
    "htcl_jax.sweeping.supervised",
    "continual_jax.learners.loop",
    "continual_jax.data.loading",
    "continual_jax.backbones.adapters",
)
# These split the data and assemble a method. They import every learner, and most do not matter.
_ASSEMBLY_MODULES = (
    "continual_jax.models.table",
    "continual_jax.runs.options",
    "htcl_jax.methods.wrappers",
    "htcl_jax.study.setup",
)


def add_code_identity(method: Method, base: BaseLearner, stream: Stream | None) -> Method:
    """Returns `method` with JSON-compatible settings that also identify its code.

    The setting `code` is a hash of the library's source. If the learner, model or optimiser is
    user-defined, `program` is a hash of the program that JAX traces from it at the shapes of
    `stream`. Neither depends on the machine.
    """
    module_type = type(base.network.module)
    modules = (
        *_CORE_MODULES,
        module_type.__module__,
        getattr(base.entry.factory, "__module__", ""),
    )
    is_built_in_model = any(module_type is model.module for model in MODELS.values())
    model_description = is_built_in_model and repr(base.network.module)
    is_x64 = jax.config.read("jax_enable_x64")
    source_hash = hash_source(*modules, without_imports=_ASSEMBLY_MODULES)
    code = {"code": compute_digest(source_hash, model_description, is_x64)}
    has_user_optimizer = user_code.is_user_defined(method.settings.get("optimizer", "sgd"))
    if has_user_optimizer or not is_built_in_model or base.name not in LEARNERS:
        try:
            code["program"] = _fingerprint_learner(method, base, stream)
        except Exception:  # It may need plain numbers, as for `if strength > 0`.
            method = dataclasses.replace(method, traced=False)
            code["program"] = _fingerprint_learner(method, base, stream)
    json_settings = dict(method.settings)
    for name, value in json_settings.items():
        if name == "optimizer" or not isinstance(value, int | float | tuple | None):
            json_settings[name] = user_code.get_import_path(value)
    return dataclasses.replace(method, settings=json_settings | code)


def _fingerprint_learner(method: Method, base: BaseLearner, stream: Stream | None) -> str:
    """Returns a hash of the traced program of every function of the learner."""
    # A machine chooses the precision, and rounds the scaling of frozen features in its own way.
    inputs = base.network.inputs._replace(shift=(0.0,), scale=(1.0,))
    network = dataclasses.replace(base.network, inputs=inputs, precision="float32")

    def call_learner(hyperparameters: Any, key: Array, task: Examples, *held_out: Examples) -> Any:
        learner = base._replace(network=network).build({**method.settings, **hyperparameters})
        initial_state = learner.init(key)
        state, loss = learner.learn(initial_state, task, key)
        initial_shapes, final_shapes = (
            jax.tree.map(jax.numpy.shape, s) for s in (initial_state, state)
        )
        require(
            initial_shapes == final_shapes,
            "a learner's state must keep the shapes that it starts with, and `learn` changed them "
            f"from {initial_shapes} to {final_shapes}",
        )
        outputs: list[Any] = [learner.predict(state, rows.x, rows.task) for rows in held_out]
        outputs += [learner.join(initial_state, state)] if learner.join else []
        return state, learner.refresh(state, task, key), loss, learner.loss(state, task), outputs

    rows = [2, 2]
    if stream:
        train, validation = ([len(s.y) for s in part] for part in (stream.train, stream.validation))
        rows = [sum(train) if method.pooled else max(train), max(*validation, 1)]
        rows.append(sum(len(split.y) for split in stream.evaluation))
    examples = jax.eval_shape(
        lambda: list(map(base.entry.get_trained_network(network).blank_examples, rows))
    )
    key = jax.eval_shape(jax.random.key, 0)
    # A backbone's weights are in the hash of the data.
    frozen = {"frozen": method.frozen} if "lora" in method.settings else {}
    return user_code.fingerprint_program(
        call_learner, method.get_traced_hyperparameters(method.settings) | frozen, key, *examples
    )
