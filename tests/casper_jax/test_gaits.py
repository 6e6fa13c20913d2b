"""Policies are retrained until their gait is steady, and checked by return. Brax is mocked."""

import numpy as np
import pytest

from casper_jax.protocols import LabelledNetwork
from casper_jax.rl import training
from casper_jax.rl.suite import PolicySuite
from casper_jax.study.return_checked_cascade import ReturnCheckedCascade
from casper_jax.study.trial import compute_output_error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "gaits", "recipes", "expects_warning"),
    [
        ({}, [(1, 980)], [(1, 0)], False),
        ({}, [(0.1, 1000), (1, 300), (1, 980)], [(1, 0), (1, 1), (1.5, 0)], False),
        ({}, [(0.1, 1000)] * 4, [(1, 0), (1, 1), (1, 2), (1, 3)], True),
        ({"rounds": 1}, [(0.1, 1000)], [(1, 0)], False),
    ],
)
def test_retries_raise_the_velocity_reward_if_standing_and_the_horizon_if_falling(
    settings, gaits, recipes, expects_warning, tmp_path, monkeypatch, caplog
):
    remaining_gaits, attempted_recipes = iter(gaits), []

    def fake_train(starts, recipe, seed):
        attempted_recipes.append((1 / (1 - recipe.discount), recipe.velocity_reward_weight))
        return [dict(zip(("speeds", "steps"), map(np.array, next(remaining_gaits)), strict=True))]

    def fake_rollout(self, task, policy, driver, purpose):
        assert purpose == "train"
        return policy

    monkeypatch.setattr(training, "train_policies", fake_train)
    monkeypatch.setattr(PolicySuite, "_get_rollout_summary", fake_rollout)
    (policy,) = PolicySuite(tmp_path, {"tasks": 1, "evaluate": "test"} | settings, 0).trained_params
    assert (policy["speeds"], policy["steps"]) == gaits[-1]
    np.testing.assert_allclose(np.divide(attempted_recipes, (attempted_recipes[0][0], 1)), recipes)
    assert ("found no steady gait" in caplog.text) == expects_warning


@pytest.mark.parametrize(("return_loss", "max_error"), [(0, 0.02), (2, 0.005)])
def test_a_drop_in_return_tightens_the_tolerance_down_to_a_minimum(return_loss, max_error):
    x, kernel = np.random.default_rng(0).normal(size=(2, 400, 400)).astype("f4")
    policy = LabelledNetwork(
        kernel[:, :4], lambda w, x: x @ w, x, return_loss_fn=lambda _: return_loss
    )
    store = ReturnCheckedCascade(tolerance=0.02)
    store.add_many({"policy": policy})
    error = compute_output_error(x @ policy.params, x @ store.get("policy"))
    assert 0.85 * max_error < error <= max_error
