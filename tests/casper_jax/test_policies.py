"""Control tasks. Brax compiles slowly, so every test that steps an environment is here."""

import base64
import json
import re
import zlib

import jax
import numpy as np
import pandas as pd
import pytest

from casper_jax import Cascade, Experiment, report, run
from casper_jax.baselines import codecs
from casper_jax.baselines.one_policy import make_one_policy_baseline
from casper_jax.cli import main
from casper_jax.hypernetworks.automaton import Recogniser
from casper_jax.protocols import Context, LabelledNetwork
from casper_jax.rl import policy, ppo, training
from casper_jax.rl.environments import Physics, load_environment
from casper_jax.rl.episodes import EPISODE_STEPS, ActionMixture, run_rollouts
from casper_jax.rl.tasks import PPO_SETTINGS, TASKS
from casper_jax.study import results
from tests.scripts import run_tiny
from tests.toys import assert_trees_close

EPISODE_COUNT, KEY = 4, jax.random.key(0)
CASPER = "casper:steps=1,width=8,chunk=64"


def run_episodes(task, driver, params=None, key=KEY):
    body = load_environment(task.environment_name)
    params = params or policy.init_policy(body.observation_size, body.action_size, 0)
    return jax.device_get(
        run_rollouts(body, EPISODE_COUNT, task.physics, jax.device_get(params), driver, key)
    )


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTINUAL_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.mark.parametrize("task", [t for t in TASKS if t.physics != Physics()], ids=lambda t: t.name)
@pytest.mark.slow
def test_each_variation_changes_the_dynamics(task):
    default_observations, repeated_observations, varied_observations = (
        run_episodes(t, ActionMixture(probe=0.5)).observations[:16]
        for t in (task._replace(physics=Physics()), task._replace(physics=Physics()), task)
    )
    np.testing.assert_array_equal(default_observations, repeated_observations)
    assert np.abs(varied_observations - default_observations).max() > 0.1


@pytest.mark.slow
def test_a_return_is_the_sum_of_brax_rewards_until_termination():
    task = TASKS[0]
    random_rollouts = run_episodes(task, ActionMixture(noise=1.0))
    # Each step earns one for staying up, plus the forward speed, less at most 0.003 for effort.
    np.testing.assert_allclose(
        random_rollouts.returns, random_rollouts.steps * (1 + random_rollouts.speeds), rtol=0.01
    )
    assert (random_rollouts.steps < EPISODE_STEPS).all()
    np.testing.assert_array_equal(
        random_rollouts.alive.sum(axis=0), (random_rollouts.steps - 1) // 4
    )


def test_advantages_do_not_bootstrap_past_termination():
    recipe = ppo.PPOSettings(1, discount=0.5, gae_lambda=0.5)
    rewards, values = np.array([1.0, 2, 3]), np.array([1.0, 2, 4, 8])
    actual = ppo.compute_gae(rewards, values, np.array([False, True, False]), recipe)
    np.testing.assert_allclose(actual, [1 + 0.25 * 0, 2 - 2, 3 + 4 - 4])
    actual = ppo.compute_gae(rewards, values, np.zeros(3, bool), recipe)
    np.testing.assert_allclose(actual, [1 + 0.25 * (2 + 0.25 * 3), 2 + 0.25 * 3, 3])


@pytest.fixture(scope="module")
def completed_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("figure")
    assert run_tiny("casper_figure2c", output_directory)["method"].tolist() == ["casper"]
    (directory,) = output_directory.glob("casper-tiny/brax-*")
    methods = (CASPER, "float32", "finetune")
    experiment = Experiment(
        "brax", tasks=2, rounds=1, episodes=EPISODE_COUNT, methods=methods, out=directory
    )
    return run(experiment)


@pytest.mark.slow
def test_scores_are_the_saved_stores_returns_between_random_and_trained(completed_run):
    tables, directory = completed_run
    (path,) = directory.glob("stores/casper*/seed-0.casper")
    row = tables.tasks.query("method == @CASPER").iloc[1]
    stored = Cascade.load(path).get("1")
    assert set(stored) == {"params", "normaliser"}
    returns = run_episodes(
        TASKS[1], ActionMixture(policy=1.0), stored, jax.random.fold_in(KEY, 5)
    ).returns
    span = row["return"] - row["random_return"]
    assert row["accuracy_final"] == pytest.approx(
        100 * (returns.mean() - row["random_return"]) / span, rel=1e-4
    )
    summary = tables.summary.set_index("method")
    assert summary.loc["float32", ["loss_low", "loss_high", "kept"]].tolist() == [0, 0, 100]
    assert summary.loc["float32", "raw_bytes"] == 2 * 4 * (2 * 11 + 12 * 64 + 65 * 64 + 65 * 3)
    assert "Loss of normalised return" in report(directory).read_text()
    assert (tables.tasks["recognised"] == 100).all()
    sequences = run_episodes(TASKS[1], ActionMixture(probe=0.5)).observations[:16].swapaxes(0, 1)
    (saved,) = directory.glob("policies/recogniser*")
    assert Recogniser(saved).identify(sequences) == ["1"] * EPISODE_COUNT


@pytest.mark.slow
def test_interrupted_training_resumes_from_its_last_round(completed_run, monkeypatch):
    task, start = TASKS[0], policy.init_policy(11, 3, 0)
    recipe = PPO_SETTINGS["hopper"]._replace(round_count=2)
    round_states = []
    original_round = training._compile_round("hopper")

    def record_round(recipe, lanes, width):
        round_states.append(jax.device_get(lanes[0][-1]))
        if len(round_states) == 2:
            raise KeyboardInterrupt
        return original_round(recipe, lanes, width)

    monkeypatch.setattr(training, "_compile_round", lambda body: record_round)
    with pytest.raises(KeyboardInterrupt):
        training.train_policies({task: start}, recipe, 0)
    (trained_policy,) = training.train_policies({task: start}, recipe, 0)
    assert_trees_close(training.train_policies({task: start}, recipe, 0), [trained_policy], 0)
    assert len(round_states) == 3
    assert_trees_close(round_states[2], round_states[1], 0)
    policy_rollouts = run_episodes(task, ActionMixture(policy=1.0), trained_policy)
    random_rollouts = run_episodes(task, ActionMixture(noise=1.0))
    assert policy_rollouts.returns.mean() > 1.5 * random_rollouts.returns.mean()


@pytest.mark.slow
def test_batched_training_of_tasks_equals_unbatched_training(tmp_path, monkeypatch):
    def train_round(body, recipe, physics, key, state):
        step = physics.gravity + physics.friction * jax.random.uniform(key)
        return state._replace(policy=jax.tree.map(lambda a: a + step, state.policy))

    monkeypatch.setattr(ppo, "train_round", train_round)
    monkeypatch.setattr(training, "_compile_round", training._compile_round.__wrapped__)
    starts = dict.fromkeys(TASKS[:3], policy.init_policy(11, 3, 0))
    recipe = PPO_SETTINGS["hopper"]._replace(round_count=2)

    def train_with_lanes(lanes):
        monkeypatch.setenv("CONTINUAL_JAX_CACHE", str(tmp_path / str(lanes)))
        return training.train_policies(starts, recipe, 0, lanes)

    assert_trees_close(batched_policies := train_with_lanes(2), train_with_lanes(1), 1e-6)
    assert (
        len({float(trained_policy["normaliser"]["mean"][0]) for trained_policy in batched_policies})
        == 3
    )


@pytest.mark.slow
def test_watch_writes_the_viewer_with_a_moving_body(completed_run, capsys):
    _, directory = completed_run
    assert main(["watch", str(directory), "--task", "2"]) == 2
    assert "tasks 0 to 1" in capsys.readouterr().err
    assert main(["watch", str(directory), "--task", "1", "--method", CASPER]) == 0
    (page,) = directory.glob("stores/*/seed-0-task-1.html")
    encoded_system = re.search(r'var system = "(.*)"', page.read_text())[1]
    system = json.loads(zlib.decompress(base64.b64decode(encoded_system)))
    assert system["opt"]["timestep"] == pytest.approx(0.032)
    torso = np.array([state["pos"][0] for state in system["states"]["x"]])
    assert torso[0, 2] == pytest.approx(1.25, abs=0.05)
    assert np.abs(torso[-1] - torso[0]).max() > 0.01


def make_starts():
    return [policy.init_policy(*sizes, 0) for sizes in ((3, 2), (5, 4), (3, 2))]


def test_the_fine_tuned_policy_shares_its_weights_between_bodies():
    def fake_train(task, start):
        return jax.tree.map(lambda array: np.full_like(array, task + 1), start)

    baseline = make_one_policy_baseline(Context(0, make_starts(), train_policy=fake_train))
    state = baseline.learn(
        baseline.learn(baseline.learn(baseline.initial_state, 0, None, None), 1, None, None),
        2,
        None,
        None,
    )
    larger_policy = baseline.get_params(state, 1)
    assert larger_policy["params"]["Dense_0"]["kernel"][:, 0].tolist() == [3, 3, 3, 2, 2]
    assert larger_policy["normaliser"]["mean"].tolist() == [2] * 5


def test_a_codec_store_holds_networks_of_several_shapes(tmp_path):
    networks = [
        jax.tree.map(lambda a, n=n: np.asarray(a) + n, s) for n, s in enumerate(make_starts())
    ]
    for task, network in enumerate(networks):
        path = tmp_path / "store"
        store = codecs.CodecStore(codecs.INT8_KERNELS, make_starts(), path if task else None)
        store.add_many({str(task): LabelledNetwork(network)})
        store.save(path)
    for task, network in enumerate(networks):
        assert_trees_close(store.get(str(task)), network, 0.02)


def test_the_loss_interval_has_95_percent_coverage():
    rng, intervals = np.random.default_rng(0), []
    for _ in range(400):
        before = rng.normal(100, 20, (3, 16))
        after = before - rng.normal([[0], [1], [5]], [[1], [4], [2]], (3, 16))
        intervals.append(results.estimate_mean_loss(before - after))
    table = pd.DataFrame(intervals)
    assert 0.92 < np.mean((table["loss_low"] < 2) & (table["loss_high"] > 2)) < 0.99


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data brax --tasks 11", "at most 10"),
        ("--data brax --hidden 8", "--hidden does not apply to brax"),
        ("--data brax --data-dir .", "--data-dir does not apply to brax"),
        ("--data brax --methods hnet", "hnet is a method for classifiers only"),
        ("--data brax --episodes 1", "episodes must be from 2"),
        ("--rounds 3", "--rounds is only for brax"),
    ],
)
def test_an_inapplicable_flag_is_rejected(flags, message, tmp_path, capsys):
    assert main(["run", *flags.split(), "--out", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
