"""The paper's algorithms and equations, as a researcher would call them."""

import ast
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import casper_jax
from casper_jax import Hypernetwork, Root, learn, regenerate
from casper_jax.algorithm import fit_levelwise
from casper_jax.codes.sensitivity import Sensitivity
from casper_jax.hypernetworks import end_to_end, network, soap, targets
from continual_jax.kernels.target import trace_for

SHAPES = [(4, 8)]
EMPTY_ROOT = Root(Hypernetwork(level=1, width=32, chunk=32, seed=0), fan_out=2)
NETWORKS = 0.1 * np.random.default_rng(0).normal(size=(3, 4, 8)).astype("f4")


def compute_errors(root, slot_count):
    actual = jax.vmap(lambda slot: regenerate(root, slot, SHAPES)[0])(jnp.arange(slot_count))
    return jnp.linalg.norm(actual - NETWORKS[:slot_count], axis=(1, 2)) / np.linalg.norm(
        NETWORKS[0]
    )


@pytest.mark.slow
def test_algorithm_1_retains_an_earlier_task_only_with_replay_and_adds_a_level():
    one_task_root = learn(EMPTY_ROOT, {0: [NETWORKS[0]]}, steps=100)
    assert compute_errors(learn(one_task_root, {1: [NETWORKS[1]]}, steps=100), 2)[0] > 0.5
    two_task_root = learn(one_task_root, {1: [NETWORKS[1]]}, {0: SHAPES}, steps=100)
    assert compute_errors(two_task_root, 2).max() < 0.02
    three_task_root = learn(two_task_root, {2: [NETWORKS[2]]}, {0: SHAPES, 1: SHAPES}, steps=100)
    assert three_task_root.net.level == 2
    assert compute_errors(three_task_root, 3).mean() < 0.8  # Zeros would score 1.


@pytest.mark.slow
def test_algorithm_1_maps_over_learning_rates_under_jit():
    def compute_max_error(lr, networks):
        return compute_errors(
            learn(EMPTY_ROOT, {0: [networks[0]], 1: [networks[1]]}, steps=60, lr=lr), 2
        ).max()

    zero_lr_error, fitted_error = jax.jit(jax.vmap(compute_max_error, (0, None)))(
        jnp.array([0, 0.008]), NETWORKS
    )
    assert zero_lr_error > 0.9 > 0.05 > fitted_error


@pytest.mark.slow
@pytest.mark.parametrize("fit", [end_to_end.fit, fit_levelwise])
def test_on_an_accelerator_each_fit_is_one_program_that_lowers_for_it(fit, monkeypatch):
    new_networks = {slot: [NETWORKS[slot]] for slot in range(3)}
    calls = []
    minimise_fn = soap._minimise_jitted
    monkeypatch.setattr(soap, "_minimise_jitted", lambda *a: calls.append(a) or minimise_fn(*a))
    expected = compute_errors(learn(EMPTY_ROOT, new_networks, steps=10, fit=fit), 3)
    with trace_for("gpu"):
        actual = compute_errors(learn(EMPTY_ROOT, new_networks, steps=10, fit=fit), 3)
        jax.export.export(minimise_fn, platforms=("cuda", "tpu"))(*calls[-1])
    assert len(calls) == (1 if fit is end_to_end.fit else 3)  # One for each hypernetwork.
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_the_batched_gradient_equals_the_gradient_of_the_tree_traversal():
    net = Hypernetwork(level=3, width=8, chunk=32, seed=0)
    fit_targets = [
        targets.Target(network.get_slot_path(slot, 3, 2), [array], [Sensitivity(1.0)], True)
        for slot, array in zip((0, 3, 4, 5), [*NETWORKS, NETWORKS[0, :2]], strict=True)
    ]
    groups, rng = targets.group_siblings(fit_targets, 32, 2), np.random.default_rng(0)
    weights = [0.3 * rng.normal(size=shape).astype("f4") for shape in net.shapes]
    batched_gradient = jax.jit(lambda gradient: gradient(weights, 1))(
        end_to_end._make_batched_gradient_fn(net, groups, 9)
    )
    for actual, expected in zip(
        batched_gradient, end_to_end._backpropagate_groups(weights, net, groups), strict=True
    ):
        assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def test_the_equations_are_unchanged_under_jit_and_vmap():
    def rearrange_kernel(kernel):
        layers = {"Dense_0": {"kernel": kernel}, "Dense_1": {"kernel": kernel.T}}
        return casper_jax.rearrange_nodes(layers, "complementary", 3)["Dense_1"]["kernel"]

    for function, batch in (
        (casper_jax.geometric_sdr, np.array([0, 7, 65534])),
        (casper_jax.average_weighted_sum, NETWORKS),
        (casper_jax.temporal_sdr, NETWORKS[:, None]),
        (rearrange_kernel, NETWORKS),
    ):
        expected = [function(example) for example in batch]
        np.testing.assert_allclose(jax.jit(jax.vmap(function))(batch), expected, atol=1e-6)


def test_subpackages_import_only_from_lower_layers():
    layers = ["seeded", "codes", "hypernetworks", "algorithm", "store", "pretrained", "family"]
    layers += ["protocols", "rl", "baselines", "study", "cli"]
    rank = {name: index for index, name in enumerate(layers)}
    package = Path(casper_jax.__file__).parent
    for path in package.rglob("[!_]*.py"):
        subpackage = path.relative_to(package).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("casper_jax"):
                for name in node.names:
                    imported = f"{node.module}.{name.name}".split(".")[1]
                    assert rank[imported] <= rank[subpackage], f"{path} imports {imported}"
