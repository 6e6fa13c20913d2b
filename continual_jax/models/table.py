"""The registry of built-in models by name."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
from flax import nnx

from continual_jax.errors import require, require_between, require_known
from continual_jax.models.bridges import NNXBridge, is_model, to_linen
from continual_jax.models.convnet import ConvNet
from continual_jax.models.gcn import GCN
from continual_jax.models.mlp import MLP
from continual_jax.models.resnet import CifarResNet
from continual_jax.runs import user_code


class ModelEntry(NamedTuple):
    """A constructor `(hidden, outputs) -> module`, and its default `hidden` widths."""

    module: Callable[[tuple[int, ...], int], nn.Module]
    hidden: tuple[int, ...]


MODELS = {
    "mlp": ModelEntry(MLP, (256, 256)),
    "convnet": ModelEntry(ConvNet, (16, 32, 64)),
    "resnet18": ModelEntry(CifarResNet, (64, 128, 256, 512)),
    "gcn": ModelEntry(GCN, (16,)),
}


def build_module(model: Any, hidden: Sequence[int] | None, output_count: int) -> nn.Module:
    """Returns the Flax module that `model` specifies.

    Args:
      model: a key of `MODELS`; or a model that `to_linen` takes, a class or function that builds
        one from `outputs` and for NNX `rngs`, or the import path of any of those.
      hidden: the hidden widths, or None for the model's defaults.
      output_count: the number of outputs.
    """
    if not user_code.is_user_defined(model):
        require_known("model", model, MODELS)
        hidden = tuple(MODELS[model].hidden if hidden is None else hidden)
        for width in hidden:
            require_between(1, 1_000_000, hidden=width)
        return MODELS[model].module(hidden, output_count)
    name, source = user_code.get_import_path(model), user_code.resolve_object("model", model)
    with user_code.wrap_user_errors(f"building the model {name}"):
        is_factory = callable(source) and not is_model(source)
        # The metaclass of an NNX module hides the signature of its constructor.
        factory = source.__init__ if isinstance(source, type(nnx.Module)) else source
        parameter_names = inspect.signature(factory).parameters if is_factory else ()
        require(
            hidden is None or "hidden" in parameter_names,
            f"the model {name} has no `hidden` to set",
        )
        if not is_factory:
            return to_linen(source)
        require(
            "outputs" in parameter_names, f"the model {name} needs a field or argument `outputs`"
        )
        kwargs = {"outputs": output_count, **({} if hidden is None else {"hidden": tuple(hidden)})}
        if "rngs" in parameter_names:
            return NNXBridge(lambda rngs: source(**kwargs, rngs=rngs))
        return to_linen(source(**kwargs))
