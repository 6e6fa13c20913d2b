"""One hypernetwork for a family of related networks, which it generates from their descriptors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from casper_jax import seeded
from casper_jax.codes import sensitivity
from casper_jax.hypernetworks import network, sdr, soap
from casper_jax.hypernetworks.chunks import Layout
from casper_jax.hypernetworks.network import Hypernetwork, Weights
from casper_jax.store.check_inputs import select_distinct_inputs
from casper_jax.store.measures import ApplyOutputCheck
from casper_jax.store.sources import TaskNetwork
from continual_jax.errors import require
from continual_jax.type_aliases import AnyArray, Params, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Family:
    """A pytree that maps a task's descriptor to its network, also under `jit` and `vmap`.

    Attributes:
      mean: the mean parameters of the networks that it was fitted to.
      weights: the weights of the hypernetwork, which generates a network's difference from `mean`.
      projection: an affine map `[d + 1, 36]`. The sines of a projected descriptor replace the SDR
        as the hypernetwork's input.
      chunk: the number of weights generated at a time.
    """

    mean: Params
    weights: Weights
    projection: AnyArray
    chunk: int = dataclasses.field(metadata={"static": True})

    def __call__(self, descriptor: ArrayLike) -> Params:
        """Returns the parameters for `descriptor` `[d]`, which need not be a fitted descriptor."""
        means, treedef = jax.tree.flatten(self.mean)
        embedding = jnp.sin(jnp.append(jnp.asarray(descriptor, float), 1) @ self.projection) / 2
        layout = Layout(tuple(mean.shape for mean in means), self.chunk)
        differences = network.generate_arrays(self.weights, embedding, layout)
        return jax.tree.unflatten(treedef, map(jnp.add, means, differences, strict=True))


def fit_family(
    networks: Sequence[TaskNetwork],
    descriptors: ArrayLike,
    width: int = 64,
    chunk: int = 256,
    steps: int = 1000,
    lr: float = 0.008,
) -> Family:
    """Fits a level-1 hypernetwork to `networks`, minimising the estimated error of their outputs.

    Args:
      networks: float pytrees of one structure, each with its `apply` and `inputs`. They should have
        been trained from the same initial weights.
      descriptors: numbers `[N]` or `[N, d]` that identify each task, such as an angle.
      width: the number of units in each hidden layer of the hypernetwork, as in `Settings`.
      chunk: the number of weights generated at a time.
      steps: the number of optimiser steps.
      lr: the peak learning rate.

    Returns:
      A `Family`, which maps a descriptor to parameters.

    Examples:
      >>> x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
      >>> gains = [TaskNetwork(np.full((4, 2), g, "f"), lambda w, x: x @ w, x) for g in (1, 2, 4)]
      >>> round(float(fit_family(gains, [1, 2, 4], width=16, chunk=8, steps=150)([3]).mean()))
      3
    """
    require(len(networks) > 1, f"a family needs two or more networks, not {len(networks)}")
    require(
        np.shape(descriptors)[:1] == (len(networks),),
        f"give one descriptor for each network: descriptors has shape {np.shape(descriptors)}, "
        f"and there are {len(networks)} networks",
    )
    points = np.reshape(descriptors, (len(networks), -1)).astype(float)
    require(
        np.isfinite(points).all() and np.ptp(points, axis=0).any(),
        "the descriptors must differ and be finite",
    )
    shapes = [jax.tree.map(np.shape, member.params) for member in networks]
    require(all(s == shapes[0] for s in shapes), "a family's networks must have the same shapes")
    slopes = (
        seeded.uniform((points.shape[1], sdr.BIT_COUNT), "descriptor") * 2 / points.shape[1] ** 0.5
    )
    slopes /= np.where(points.std(axis=0) > 0, points.std(axis=0), np.inf)[:, None]
    phases = np.pi * seeded.uniform((sdr.BIT_COUNT,), "phase") - points.mean(axis=0) @ slopes
    stacked_params = jax.tree.map(lambda *a: np.stack(a), *(member.params for member in networks))
    initial_weights = network.get_initial_weights(Hypernetwork(1, width, chunk, 0))
    mean = jax.tree.map(lambda a: a.mean(axis=0), stacked_params)
    family = Family(mean, initial_weights, np.vstack([slopes, phases]).astype(np.float32), chunk)
    sensitivities = jax.tree.map(lambda *a: np.stack(a), *map(_estimate_sensitivities, networks))
    gradient_fn = jax.tree_util.Partial(
        _compute_gradient, family, *jax.device_put((points, stacked_params, sensitivities))
    )
    weights = soap.minimise(gradient_fn, initial_weights, steps, lr)
    return dataclasses.replace(family, weights=weights)


def _estimate_sensitivities(member: TaskNetwork) -> list[sensitivity.Sensitivity]:
    """Returns the sensitivity of the outputs of `member` to each of its arrays."""
    require(member.apply and member.inputs is not None, "each network needs apply and inputs")
    assert member.apply
    inputs = select_distinct_inputs(member.inputs, label := "a family's network")
    output_check = ApplyOutputCheck(member.apply, inputs, member.params, "outputs", label)
    samples = output_check.sample_gradients(dict(enumerate(jax.tree.leaves(member.params))))
    require(all(left.any() for left, _ in samples), "every array must affect the outputs")
    return [sensitivity.estimate_sensitivity(*pair) for pair in samples]


@jax.jit
def _compute_gradient(
    family: Family,
    points: jax.Array,
    target_params: Params,
    sensitivities: PyTree,
    weights: Weights,
    step: int | jax.Array,
) -> Weights:
    """Returns the gradient in `weights` of the weighted squared error, summed over the networks.

    `points`, `target_params` and `sensitivities` have a leading axis of networks. `step` is unused.
    """

    def compute_squared_error(
        weights: Weights, point: jax.Array, params: Params, sensitivities: PyTree
    ) -> Any:
        generated = dataclasses.replace(family, weights=weights)(point)
        triples = zip(
            jax.tree.leaves(generated), jax.tree.leaves(params), sensitivities, strict=True
        )
        return sum(
            jnp.sum(sensitivity.apply_sensitivity(a - b, array_sensitivity) ** 2)
            for a, b, array_sensitivity in triples
        )

    compute_errors = jax.vmap(compute_squared_error, (None, 0, 0, 0))
    return jax.grad(
        lambda weights: compute_errors(weights, points, target_params, sensitivities).sum()
    )(weights)
