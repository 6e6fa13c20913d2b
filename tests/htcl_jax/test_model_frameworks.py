"""A model gives the same results in Linen, in NNX and as plain functions."""

import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import continual_jax as cj
import htcl_jax
from tests.toys import make_blobs

X, Y = make_blobs([30] * 4, seed=1)
KERNELS = [np.random.default_rng(0).normal(size=s).astype("f") for s in ((4, 5), (5, 2))]
KEY = jax.random.key(0)


class LinenMLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        first, last = (nn.Dense(k.shape[1], kernel_init=lambda *_, k=k: k) for k in KERNELS)
        return last(jnp.tanh(first(x)))


class NNXMLP(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(*k.shape, rngs=nnx.Rngs(0)) for k in KERNELS])
        for layer, kernel in zip(self.layers, KERNELS, strict=True):
            layer.kernel[...] = jnp.asarray(kernel)

    def __call__(self, x):
        return self.layers[1](jnp.tanh(self.layers[0](x)))


FUNCTION_MLP = types.SimpleNamespace(
    init=lambda key, x: [(kernel, jnp.zeros(kernel.shape[1])) for kernel in KERNELS],
    apply=lambda p, x: jnp.tanh(x @ p[0][0] + p[0][1]) @ p[1][0] + p[1][1],
)


class StatefulModel(nnx.Module):
    """A model with BatchNorm, dropout, and a random array of integers that does not train."""

    def __init__(self, outputs, rngs):
        self.permutation = nnx.Variable(jax.random.permutation(rngs.params(), 4))
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.last = nnx.Linear(4, outputs, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(self.norm(x[:, self.permutation[...]] + 5)))


@pytest.mark.slow
def test_the_three_frameworks_give_one_table_from_the_same_weights(tmp_path):
    nnx_model, tables, logits = NNXMLP(), [], []
    for index, model in enumerate((LinenMLP(), nnx_model, FUNCTION_MLP)):
        options = {"methods": ("er",), "order": (1, 0), "epochs": 2, "out": tmp_path / str(index)}
        results, directory = htcl_jax.run(
            htcl_jax.Experiment({"x": X, "y": Y}, model=model, **options), progress=False
        )
        tables.append(results.accuracy)
        logits.append(htcl_jax.restore(directory, "er", 0, (1, 0), model=model).logits(X))
    assert tables[0].equals(tables[1]) and tables[0].equals(tables[2])
    np.testing.assert_allclose(logits[1:], [logits[0]] * 2, atol=1e-5)
    np.testing.assert_array_equal(nnx_model.layers[0].kernel[...], KERNELS[0])


@given(st.integers(0, 99))
@settings(max_examples=3)
def test_an_nnx_model_has_training_and_inference_modes(seed):
    stream, toy_network = cj.toy_problem()
    model = StatefulModel(2, nnx.Rngs(seed))
    network, batch = cj.Network(model, stream.head, toy_network.inputs), stream.task(0).train
    weights, x = network.init(KEY), network.scaled(batch.x)
    logits, stats = network.train_logits(weights, batch, KEY)
    expected_mean = 0.01 * (x.mean(axis=0)[model.permutation[...]] + 5)
    np.testing.assert_allclose(stats["batch_stats"]["norm"]["mean"], expected_mean, rtol=1e-4)
    np.testing.assert_array_equal(network.train_logits(weights, batch, KEY)[0], logits)
    assert not np.allclose(network.train_logits(weights, batch, jax.random.key(1))[0], logits)
    model.eval()
    np.testing.assert_allclose(network.logits(weights, batch.x, batch.task), model(x), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["er+htcl:group_size=1", "er+htcl-mem:group_size=1,steps=50"])
def test_a_saved_nnx_deployment_is_restored_as_an_nnx_module(method, tmp_path):
    deployment = htcl_jax.Deployment(method, [[0, 1], [2, 3]], model=StatefulModel, epochs=300)
    for is_task in (Y < 2, Y >= 2):
        deployment.learn(X[is_task], Y[is_task])
    deployment.save(tmp_path)
    model = htcl_jax.Deployment.load(tmp_path, model=StatefulModel).model
    module = model.to_nnx()
    assert isinstance(module, StatefulModel) and np.mean(model.predict(X) == Y) > 0.6
    x = model.network.scaled(model.network.inputs.conform(X))
    np.testing.assert_allclose(module(x), deployment.model.logits(X), atol=1e-4)


def test_an_apply_function_receives_a_key_and_the_mode():
    def apply(params, x, key, train):
        return x @ params + train * jax.random.normal(key)

    stream, toy_network = cj.toy_problem()
    model = types.SimpleNamespace(init=lambda key, x: jnp.zeros((x.shape[1], 2)), apply=apply)
    network, batch = cj.Network(model, stream.head, toy_network.inputs), stream.task(0).train
    assert not network.logits(network.init(KEY), batch.x, batch.task).any()
    assert network.train_logits(network.init(KEY), batch, KEY)[0].all()
    with pytest.raises(cj.UserError, match="Linen or NNX module or have `init` and `apply`"):
        cj.Network(object(), stream.head, toy_network.inputs)
