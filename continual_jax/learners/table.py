"""The registry of learners by name. A new learner needs one file, and one entry in `LEARNERS`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from continual_jax.backbones.adapters import adapt_first, with_adapters
from continual_jax.learners.base import Learner
from continual_jax.learners.bayes import bayes
from continual_jax.learners.bcl import bcl
from continual_jax.learners.der import der, derpp
from continual_jax.learners.dualnet import dualnet, with_fast_path
from continual_jax.learners.er import er
from continual_jax.learners.er_ace import er_ace
from continual_jax.learners.ewc import ewc
from continual_jax.learners.fecam import fecam
from continual_jax.learners.finetune import finetune
from continual_jax.learners.gdumb import gdumb
from continual_jax.learners.gem import agem, gem
from continual_jax.learners.icarl import icarl
from continual_jax.learners.joint import joint
from continual_jax.learners.lwf import lwf
from continual_jax.learners.mer import mer
from continual_jax.learners.mixture import mixture
from continual_jax.learners.ncm import ncm
from continual_jax.learners.ridge import ranpac, ridge
from continual_jax.learners.ser import ser
from continual_jax.learners.settings import Replay, Training
from continual_jax.learners.si import si
from continual_jax.learners.slda import slda
from continual_jax.learners.sr import sr
from continual_jax.network import Network
from continual_jax.runs import user_code
from continual_jax.runs.options import build_from_options, get_field_options, get_keyword_options
from continual_jax.type_aliases import Params


class LearnerEntry(NamedTuple):
    """A learner's factory, and the properties of the learner that a run needs.

    Attributes:
      factory: `(network[, training][, replay], *, options) -> Learner`.
      pooled: whether it receives all tasks as one.
      needs_classes: whether it supports only classification.
      defaults: its authors' values for common options, which override a dataset's defaults.
      wrap_network: `network -> network`, if it trains a larger network than it receives.
      whole_classes: whether all of a class's examples must be in one task.
      has_custom_training: whether it trains its network although it has no `training` parameter.
      lora: the rank of its adapters, or zero for none. A learner that trains no network uses
        adapters trained on the first task.
      legacy_defaults: the values of options for which runs of format 2 stored no value.
      is_scale_invariant: whether its predictions are the same for any scaling of the inputs.
    """

    factory: Callable[..., Learner]
    pooled: bool = False
    needs_classes: bool = False
    defaults: Mapping[str, Any] = {}
    wrap_network: Callable[[Network], Network] = lambda network: network
    whole_classes: bool = False
    has_custom_training: bool = False
    lora: int = 0
    legacy_defaults: Mapping[str, Any] = {}
    is_scale_invariant: bool = False

    @property
    def options(self) -> dict[str, inspect.Parameter]:
        """All of this learner's options, by name."""
        settings_types = (Training,) if self._adapts_first else self._settings_types
        return get_field_options(*settings_types) | get_keyword_options(self.factory)

    def get_trained_network(self, network: Network, frozen: Params | None = None) -> Network:
        """Returns the network of the learner's weights. `frozen` overrides `network.frozen`."""
        return self.wrap_network(self._prepare_network(network, frozen))

    def build(self, network: Network, options: Mapping[str, Any]) -> Learner:
        """Returns the learner for `options`: a value for each option, and optionally `frozen`."""
        network = self._prepare_network(network, options.get("frozen"))
        options = {**self.legacy_defaults, **options}
        if user_code.is_user_defined(options.get("optimizer", "sgd")):
            options = {
                **options,
                "optimizer": user_code.resolve_object("optimizer", options["optimizer"]),
            }
        settings = [
            build_from_options(settings_type, options) for settings_type in self._settings_types
        ]
        factory_options = {name: options[name] for name in get_keyword_options(self.factory)}
        if self._adapts_first:
            training = build_from_options(Training, options)
            return adapt_first(
                network, training, functools.partial(self.factory, **factory_options)
            )
        return self.factory(network, *settings, **factory_options)

    def _prepare_network(self, network: Network, frozen: Params | None) -> Network:
        """Returns `network` with the `frozen` parameters, and with adapters if `lora` is set."""
        if self.lora:
            return with_adapters(network, self.lora, frozen)
        return network if frozen is None else dataclasses.replace(network, frozen=frozen)

    @property
    def _adapts_first(self) -> bool:
        """Whether adapters are trained on the first task, because the learner trains no network."""
        return bool(self.lora) and not self._settings_types and not self.has_custom_training

    @property
    def _settings_types(self) -> tuple[Any, ...]:
        """The settings dataclasses that `factory` takes after `network`."""
        positional_names = inspect.signature(self.factory).parameters.keys() - get_keyword_options(
            self.factory
        )
        return (Training, Replay)[
            : 2 if "replay" in positional_names else len(positional_names) > 1
        ]


_VANILLA_SGD_DEFAULTS = {"momentum": 0.0, "weight_decay": 0.0}
_UNBALANCED_DEFAULTS = {"balance": False}
LEARNERS = {
    "finetune": LearnerEntry(finetune),
    "joint": LearnerEntry(joint, pooled=True),
    "er": LearnerEntry(er),
    "er-ace": LearnerEntry(er_ace, needs_classes=True),
    "gdumb": LearnerEntry(gdumb, needs_classes=True, has_custom_training=True),
    "der": LearnerEntry(der),
    "derpp": LearnerEntry(derpp),
    "ser": LearnerEntry(ser),
    "gem": LearnerEntry(gem, defaults=_VANILLA_SGD_DEFAULTS),
    "agem": LearnerEntry(agem, defaults=_VANILLA_SGD_DEFAULTS),
    "ewc": LearnerEntry(ewc),
    "si": LearnerEntry(si),
    "lwf": LearnerEntry(lwf, needs_classes=True),
    "icarl": LearnerEntry(icarl, needs_classes=True, whole_classes=True),
    "dualnet": LearnerEntry(dualnet, needs_classes=True, wrap_network=with_fast_path),
    "sr": LearnerEntry(sr),
    "mer": LearnerEntry(mer),
    "bcl": LearnerEntry(bcl),
    "ncm": LearnerEntry(ncm, needs_classes=True),
    "bayes": LearnerEntry(bayes, needs_classes=True),
    "slda": LearnerEntry(slda, needs_classes=True),
    "fecam": LearnerEntry(fecam, needs_classes=True),
    "ranpac": LearnerEntry(ranpac, legacy_defaults=_UNBALANCED_DEFAULTS),
    "ridge": LearnerEntry(ridge, legacy_defaults=_UNBALANCED_DEFAULTS),
    "mixture": LearnerEntry(
        mixture,
        needs_classes=True,
        whole_classes=True,
        is_scale_invariant=True,
        legacy_defaults=_UNBALANCED_DEFAULTS | {"adaptive": False},
    ),
}
