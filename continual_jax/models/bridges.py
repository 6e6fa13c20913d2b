"""Linen modules that wrap an NNX model or a pair of functions, so that `Network` can train them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax import Array

from continual_jax.errors import require
from continual_jax.type_aliases import Params, PRNGKey, PyTree

# The conventional mode arguments of a model, and their values in training mode.
_TRAIN_MODE_KWARGS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_Path = tuple[str, ...]  # A Linen collection, and then an array's path within it.


def get_mode_kwargs(function: Callable[..., Any], train: bool) -> dict[str, Any]:
    """Returns the keyword arguments of `function` that select training or inference mode."""
    parameters = inspect.signature(function).parameters
    return {k: train == value for k, value in _TRAIN_MODE_KWARGS.items() if k in parameters}


def is_model(value: Any) -> bool:
    """Returns whether `value` is a model that `to_linen` takes, and not a class or factory."""
    has_functions = all(callable(getattr(value, name, None)) for name in ("init", "apply"))
    return isinstance(value, nnx.Module) or (has_functions and not isinstance(value, type))


def to_linen(model: Any) -> nn.Module:
    """Returns a Linen module for `model`: one itself, an NNX module, or any `init` and `apply`.

    An NNX module starts from its own weights, whatever the seed, and is never modified.
    """
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, nnx.Module):
        return NNXBridge(lambda _: model)
    require(
        is_model(model),
        f"a model must be a Linen or NNX module or have `init` and `apply`, and this is a "
        f"{type(model).__name__}",
    )
    return FunctionBridge(model.init, model.apply)


class FunctionBridge(nn.Module):
    """A model of two pure functions. Its parameters are `{"model": init_fn(key, x)}`.

    Attributes:
      init_fn: `(key, x) -> params`, any pytree of float arrays.
      apply_fn: `(params, x) -> outputs`. It is also passed `key` and a mode argument such as
        `train`, if it has parameters of those names.
    """

    init_fn: Callable[[PRNGKey, Array], Params]
    apply_fn: Callable[..., Array]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        params = self.variable("params", "model", lambda: self.init_fn(self.make_rng(), x)).value
        kwargs = get_mode_kwargs(self.apply_fn, train)
        if "key" in inspect.signature(self.apply_fn).parameters:
            kwargs["key"] = self.make_rng("dropout") if train else jax.random.key(0)
        return self.apply_fn(params, x, **kwargs)


class NNXBridge(nn.Module):
    """An NNX model, whose variables are the collections `params`, `batch_stats` and `nnx`.

    Its random streams are not state: each call reseeds them from that step's key. So dropout
    depends on the seed and the task alone, and states can be averaged.

    Attributes:
      build: returns the model, initialised from the `nnx.Rngs` that it is passed.
    """

    build: Callable[[nnx.Rngs], nnx.Module]

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        if self.is_initializing():
            self._put_arrays(_read_arrays(self.build(nnx.Rngs(self.make_rng()))))
        key = self.make_rng("dropout") if train else jax.random.key(0)
        model: Any = restore_nnx_model(self.build, self.variables, key)
        (model.train if train else model.eval)()
        outputs = model(x, **get_mode_kwargs(model.__call__, train))
        new_arrays = _read_arrays(model)
        self._put_arrays(
            {
                path: jnp.asarray(new_arrays[path], array.dtype)
                for path, array in traverse_util.flatten_dict(self.variables).items()
                if train and path[0] != "params" and self.is_mutable_collection(path[0])
            }
        )
        return outputs

    @nn.nowrap
    def _put_arrays(self, arrays: dict[_Path, Array]) -> None:
        for collection, trees in traverse_util.unflatten_dict(arrays).items():
            for name, tree in trees.items():
                self.put_variable(collection, name, tree)


def restore_nnx_model(
    build: Callable[[nnx.Rngs], nnx.Module], variables: Mapping[str, PyTree], key: PRNGKey
) -> nnx.Module:
    """Returns a model from `build` with an `NNXBridge`'s `variables`, and streams from `key`."""
    graph, templates = nnx.split(nnx.eval_shape(lambda: nnx.clone(build(nnx.Rngs(0)))))
    arrays, entries = traverse_util.flatten_dict(variables), []
    for index, (path, template) in enumerate(nnx.to_flat_state(templates)):
        (abstract_array,), structure = jax.tree.flatten(template)
        if isinstance(template, nnx.RngKey):
            array = jax.random.split(jax.random.fold_in(key, index), abstract_array.shape)
        elif isinstance(template, nnx.RngState):
            array = jnp.zeros_like(abstract_array)
        else:
            array = jnp.asarray(arrays[_get_linen_path(path, template)])
            if not jnp.issubdtype(abstract_array.dtype, jnp.inexact):  # `Weights` hold only floats.
                array = array.astype(abstract_array.dtype)
        entries.append((path, jax.tree.unflatten(structure, [array])))
    return nnx.merge(graph, nnx.from_flat_state(entries))


def _read_arrays(model: nnx.Module) -> dict[_Path, Array]:
    """Returns the arrays of `model`, except for its random streams."""
    return {
        _get_linen_path(path, variable): jax.tree.leaves(variable)[0]
        for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
    }


def _get_linen_path(path: tuple[Any, ...], variable: Any) -> _Path:
    if isinstance(variable, nnx.Param):
        return "params", *map(str, path)
    return "batch_stats" if isinstance(variable, nnx.BatchStat) else "nnx", *map(str, path)
