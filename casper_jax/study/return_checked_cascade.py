"""A store that checks each policy by its return, as well as by its actions."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from casper_jax.store.cascade import Cascade
from casper_jax.study.trial import compute_output_error
from continual_jax.type_aliases import Params

_MAX_RETURN_LOSS = 1.0  # In points of normalised return.
# Any change to a policy changes which episodes end in a fall. A loss of return that remains when
# the action error is this many times below its tolerance is noise, which more bits cannot remove.
_MAX_TIGHTENING_FACTOR = 4


class ReturnCheckedCascade(Cascade):
    """A `Cascade` that limits both the action error and the loss of return of each policy.

    It gives each `LabelledNetwork` a `metric` that is 1 when either limit is reached.
    """

    def add_many(self, networks: Mapping[str, Any], progress: bool = False) -> None:
        """Calls `Cascade.add_many` with each policy's `metric` and `tolerance` replaced."""

        def compute_limit_fraction(policy: Any, params: Params) -> float:
            """Returns the error of `params` as a fraction of the action or the return limit."""
            actions = (np.asarray(policy.apply(p, policy.inputs)) for p in (policy.params, params))
            action_fraction = compute_output_error(*actions) / (self.settings.tolerance or 1)
            if not 1 / _MAX_TIGHTENING_FACTOR < action_fraction <= 1:
                return action_fraction
            return max(
                action_fraction,
                min(
                    policy.return_loss_fn(params) / _MAX_RETURN_LOSS,
                    _MAX_TIGHTENING_FACTOR * action_fraction,
                ),
            )

        checked_networks = {
            name: dataclasses.replace(
                policy, metric=functools.partial(compute_limit_fraction, policy), tolerance=1.0
            )
            for name, policy in networks.items()
        }
        super().add_many(checked_networks, progress)
