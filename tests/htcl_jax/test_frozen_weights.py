"""Weights frozen by the model, optimiser or network are unchanged by weight decay and wrappers."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import continual_jax as cj
from htcl_jax import Sweep, parse_method
from tests.toys import FLAGS, make_toy_network, make_toy_stream

STREAM = make_toy_stream(2)


class Net(nn.Module):
    stops_gradient: bool = False

    @nn.compact
    def __call__(self, x, stages=False):
        x = nn.Dense(4, name="first")(x)
        x = jax.lax.stop_gradient(x) if self.stops_gradient else x
        return [x] if stages else nn.Dense(2)(x)


def make_masked_optimizer(lr):
    def label_params(params):
        return jax.tree.map_with_path(lambda path, _: "first" in str(path), params)

    return optax.multi_transform({True: optax.sgd(0.0), False: optax.adamw(lr)}, label_params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "module", "optimizer"),
    [
        (
            "sr:strength=1+htcl-mem:group_size=1,layers=true,memory=exemplars,steps=2",
            Net(stops_gradient=True),
            "adam",
        ),
        ("er:weight_decay=0.1+fedprox", Net(stops_gradient=True), optax.adamw),
        ("er+htcl:group_size=1,levels=3,curvature=none,catch_up=1", Net(), make_masked_optimizer),
        (
            "dualnet:slow_lr=0.1+htcl-mem:group_size=1,memory=exemplars,steps=2",
            Net(),
            make_masked_optimizer,
        ),
    ],
)
def test_a_frozen_layer_is_unchanged_by_training(text, module, optimizer):
    method = parse_method(text, make_toy_network(STREAM, module), FLAGS | {"optimizer": optimizer})
    end = Sweep(STREAM, [method], [(1, 0)]).run().final_state(text, 0, (1, 0)).weights.params
    start = jax.jit(method.learner.init)(cj.task_key(jax.random.key(0), "init")).weights.params
    start, end = (params.get("slow", {}) | params for params in (start, end))
    np.testing.assert_array_equal(end["first"]["kernel"], start["first"]["kernel"])
    assert not np.allclose(end["Dense_0"]["kernel"], start["Dense_0"]["kernel"])


def test_weights_that_the_network_freezes_are_used_and_are_in_no_state():
    unfrozen_network, key, x = make_toy_network(STREAM, Net()), jax.random.key(0), STREAM.train[0].x
    weights = unfrozen_network.init(key)
    network = dataclasses.replace(unfrozen_network, frozen={"first": weights.params["first"]})
    state = cj.ewc(network, optax.sgd(0.1)).init(key)
    assert list(state.weights.params) == list(state.memory.fisher) == ["Dense_0"]
    np.testing.assert_allclose(
        network.logits(state.weights, x, 0), unfrozen_network.logits(weights, x, 0)
    )
