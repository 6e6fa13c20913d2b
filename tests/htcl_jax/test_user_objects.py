"""User-defined models, learners and optimisers are trained, wrapped and resumed, or rejected."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import continual_jax as cj
import htcl_jax

KEY = jax.random.key(0)


def test_a_bridged_nnx_model_trains_in_training_mode():
    class NormalisedMLP(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.last = nnx.BatchNorm(4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

        def __call__(self, x, train=False):
            x = self.norm(x + 5, use_running_average=not train)
            return self.last(self.dropout(x, deterministic=not train))

    stream, toy_network = cj.toy_problem()
    network = cj.Network(nnx.bridge.to_linen(NormalisedMLP), stream.head, toy_network.inputs)
    batch = stream.task(0).train
    _, stats = network.train_logits(network.init(KEY), batch, KEY)
    expected = 0.01 * (network.scaled(batch.x).mean(axis=0) + 5)
    np.testing.assert_allclose(stats["batch_stats"]["norm"]["mean"], expected, rtol=1e-4)


@pytest.mark.parametrize("has_refresh", [False, True])
def test_a_wrapper_requires_refresh_if_the_learner_has_a_custom_predictor(has_refresh):
    def make_averaged_learner(network, training, replay):
        rule = cj.Rule(draws=1, empty_memory=lambda weights: weights)
        learner = cj.gradient_learner(network, rule, training, replay)
        learner = learner._replace(predict=lambda s, x, task: network.logits(s.memory, x, task))
        return learner._replace(refresh=refresh) if has_refresh else learner

    def refresh(state, examples, key):
        return state._replace(memory=state.weights)

    arguments = ("averaged+fedavg", cj.toy_problem()[1], {}, {"averaged": make_averaged_learner})
    if has_refresh:
        assert len(htcl_jax.parse_method(*arguments).stages) == 1
    else:
        with pytest.raises(cj.UserError, match="weights that averaged does not predict with"):
            htcl_jax.parse_method(*arguments)


@pytest.mark.slow
def test_a_run_with_user_objects_resumes_without_training(tmp_path):
    experiment = htcl_jax.Experiment(
        methods=("mine",),
        learners={"mine": lambda network, training: cj.finetune(network, training)},
        model=cj.MLP((4,), 2),
        optimizer=optax.adamw(1e-3),
        **{"tasks": 2, "epochs": 1, "out": tmp_path},
    )
    first_summary, second_summary = (
        htcl_jax.run(experiment, progress=False)[0].summary for _ in range(2)
    )
    assert first_summary.equals(second_summary) and len(list(tmp_path.glob("results/*"))) == 1


@pytest.mark.slow
def test_every_public_name_imports_on_first_use():
    code = """
import casper_jax, continual_jax, htcl_jax, sys
for package in (continual_jax, htcl_jax, casper_jax):
    for name in sorted(package.__all__, key=lambda n: n not in ("buffer", "losses", "curvature")):
        getattr(package, name)
        if name in ("buffer", "losses"):  # No earlier import may provide the next one.
            for module in [m for m in sys.modules if m.startswith("continual_jax.learners")]:
                del sys.modules[module]
"""
    subprocess.run([sys.executable, "-c", code], check=True)
