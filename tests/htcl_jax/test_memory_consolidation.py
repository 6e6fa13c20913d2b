import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest
import scipy.fft

from continual_jax.errors import UserError
from continual_jax.examples import Examples, task_key
from continual_jax.learners.base import State
from continual_jax.models.mlp import MLP
from continual_jax.network import Inputs, Network, Weights
from continual_jax.stream import Head, consecutive_classes
from htcl_jax import Sweep, choose_orders, parse_method
from htcl_jax.consolidation import moments
from htcl_jax.consolidation.base import Group
from htcl_jax.consolidation.exemplar_memory import DctCodec, make_exemplar_memory
from htcl_jax.consolidation.mixture_memory import make_mixture_memory
from htcl_jax.methods.method import count_bytes
from tests.toys import FLAGS, BatchNormMLP, assert_trees_close, make_toy_network, make_toy_stream

KEY = jax.random.key(0)


def make_network(module, width, task_count=4):
    head = Head("domain", consecutive_classes(2 * task_count, 2))
    return Network(module, head, Inputs((width,), "float32"))


@pytest.mark.parametrize(("is_quantised", "tolerance"), [(False, 1e-6), (True, 0.02)])
def test_full_rank_memory_gives_the_joint_least_squares_solution_for_every_order(
    is_quantised, tolerance, float64, monkeypatch
):
    if not is_quantised:
        monkeypatch.setattr(moments, "pack", lambda v: moments.Packed(v, np.ones((len(v), 1))))
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 30, 3)) @ rng.normal(size=(4, 3, 3)) + rng.normal(size=(4, 1, 3))
    rows = np.concatenate([x, np.ones((4, 30, 1))], axis=2)
    y = rows @ rng.normal(size=(4, 4, 2)) + rng.normal(size=(4, 30, 2))
    solutions = [np.linalg.lstsq(*task)[0] for task in zip(rows, y, strict=True)]
    joint = np.linalg.lstsq(rows.reshape(-1, 4), y.reshape(-1, 2))[0]
    assert np.abs(np.mean(solutions, axis=0) - joint).max() > 0.3

    text = "finetune+htcl-mem:layers=true,rank=4,ridge=1e-8,steps=0"
    consolidator = parse_method(text, make_network(nn.Dense(2), 3), FLAGS).consolidators[0]
    merge, zeros = jax.jit(consolidator.merge), np.zeros(30, np.int32)
    local_states = [State(Weights({"kernel": w[:3], "bias": w[3]}, {})) for w in solutions]
    for order in itertools.permutations(range(4)):
        level = consolidator.start(local_states[order[0]])
        for past_count, task in enumerate(order):
            data = Examples(x[task], zeros, zeros + task, zeros == 0)
            level, _ = merge(
                level, local_states[task], Group(data, np.array([task]), None, past_count), KEY
            )
        params = level.state.weights.params
        actual = np.vstack([params["kernel"], params["bias"]])
        np.testing.assert_allclose(actual, joint, atol=tolerance)


def test_an_input_20_000_wide_never_becomes_a_square_matrix():
    method = parse_method(
        "finetune+htcl-mem:layers=true", make_network(MLP((8,), 2), 20_000), FLAGS
    )
    consolidator, state = method.consolidators[0], method.state_shapes
    zeros = np.zeros(64, np.int32)
    data = Examples(np.zeros((64, 20_000), "f"), zeros, zeros, zeros == 0)
    group = Group(data, np.arange(2), None, np.int32(2))
    level = jax.eval_shape(consolidator.start, state)
    program = jax.jit(consolidator.merge).lower(level, state, group, KEY).as_text()
    assert "x20001x" in program
    assert not any(f"{a}x{b}x" in program for a in (20_000, 20_001) for b in (20_000, 20_001))
    # A byte for each entry: 24 directions and a diagonal for the layer, and 25 for each class.
    assert method.carried_bytes() == pytest.approx((25 + 8 * 25) * 20_000, rel=0.03)


@pytest.mark.parametrize(
    ("inputs", "kind"),
    [
        (Inputs((100,), "float32"), "Components"),
        (Inputs((28, 28, 1), "uint8"), "Components"),
        (Inputs((32, 32, 3), "uint8"), "Exemplars"),
        (Inputs((24,), "int32"), "Exemplars"),
        (Inputs((8, 2), "float32", sparse=(50_000,)), "Exemplars"),
    ],
)
def test_the_memory_type_depends_on_the_inputs_and_nearly_fills_its_budget(inputs, kind):
    network = Network(MLP((2,), 2), Head("domain", consecutive_classes(8, 2)), inputs)
    method = parse_method("er:buffer=2+htcl-mem:budget=90000", network, FLAGS)
    summary = jax.eval_shape(method.consolidators[0].start, method.state_shapes).summary
    assert type(summary["classes"]).__name__ == kind
    assert 85_000 < method.carried_bytes() <= 90_000
    with pytest.raises(UserError, match="budget"):
        parse_method("er:buffer=2+htcl-mem:budget=300", network, FLAGS)


def test_draws_from_a_mixture_have_their_classs_mean_and_the_shape_of_its_covariance():
    rng, network = np.random.default_rng(0), make_network(MLP((2,), 2), 4, task_count=2)
    x = (rng.normal(size=(4000, 4)) @ rng.normal(size=(4, 4)) + [5, -3, 0, 9]).astype("f")
    ones = np.ones(len(x), np.int32)
    memory = make_mixture_memory(network, 8000, 14)

    @jax.jit
    def sample_memory(examples):
        summary = memory.remember(memory.empty(), examples, KEY)
        return memory.sampler(summary, KEY)(np.array([3]), 50_000, KEY)

    samples = sample_memory(Examples(x, ones, ones, ones > 0))
    np.testing.assert_allclose(samples.mean(axis=0), x.mean(axis=0), atol=0.06)
    np.testing.assert_allclose(np.corrcoef(samples.T), np.corrcoef(x.T), atol=0.1)
    assert (abs(samples.std(axis=0) / x.std(axis=0) - 1.15) < 0.15).all()  # Wider, by design.


def test_the_image_code_is_the_lowest_dct_coefficients_and_lossless_at_full_length():
    images = np.random.default_rng(0).normal(size=(2, 6, 8, 3)).astype("f")
    full_code, short_code = DctCodec.from_shape((6, 8, 3), 144), DctCodec.from_shape((6, 8, 3), 1)
    np.testing.assert_allclose(full_code.decode(full_code.encode(images)), images, atol=1e-5)
    luminance = scipy.fft.dctn(images.sum(axis=-1) / 3**0.5, axes=(1, 2), norm="ortho")
    np.testing.assert_allclose(short_code.encode(images)[:, 0], luminance[:, 0, 0], atol=1e-5)
    assert np.mean(
        DctCodec.from_shape((32, 32, 3), 192).coefficient_indices % 3 == 0
    ) == pytest.approx(0.75, abs=0.02)


def test_regression_exemplars_store_their_targets_and_exclude_padding():
    head = Head("regression", ((0,), (1,)))
    memory = make_exemplar_memory(Network(MLP((2,), 1), head, Inputs((1,), "float32")), 400)
    x, ones = np.arange(1, 9, dtype="f")[:, None], np.ones(8, np.int32)
    summary = jax.jit(memory.remember)(
        memory.empty(), Examples(x, 3 * x[:, 0], ones, x[:, 0] < 6), KEY
    )
    inputs, targets = memory.sampler(summary, KEY)(np.array([1]), 200, KEY)
    assert set(inputs[:, 0].tolist()) == {1, 2, 3, 4, 5}
    np.testing.assert_array_equal(targets, 3 * inputs[:, 0])


@pytest.mark.slow
def test_htcl_mem_reduces_forgetting_with_batchnorm_and_no_buffer():
    stream = make_toy_stream(scenario="class")
    network = make_toy_network(stream, BatchNormMLP(stream.head.outputs))
    names = ("finetune", "finetune+htcl-mem:group_size=1,rehearsal_lr=0.03,steps=200")
    methods = [parse_method(name, network, FLAGS | {"epochs": 10}) for name in names]
    results = Sweep(stream, methods, choose_orders(3, "all")).run()
    finetune_row, wrapped_row = results.summary.itertuples()
    assert wrapped_row.accuracy > finetune_row.accuracy + 20
    plan, journal, _ = results._sources
    level_state = journal.load_state(plan.runs[-1].group_nodes[-1].deployed.key)
    deployed = results.final_state(names[1], 0, (0, 1, 2)).weights
    assert wrapped_row.carried_bytes == count_bytes(level_state) - count_bytes(deployed)


@pytest.mark.slow
def test_weight_decay_does_not_change_frozen_weights():
    class Frozen(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(jax.lax.stop_gradient(nn.Dense(5, name="frozen")(x)))

    stream = make_toy_stream(task_count=2)
    text = "finetune:weight_decay=0+htcl-mem:steps=20,rehearsal_lr=0.01,search=false"
    method = parse_method(text, make_toy_network(stream, Frozen()), FLAGS)
    final_params = (
        Sweep(stream, [method], [(0, 1)]).run().final_state(text, 0, (0, 1)).weights.params
    )
    initial_params = method.learner.init(task_key(jax.random.key(0), "init")).weights.params
    assert_trees_close(final_params["frozen"], initial_params["frozen"], 1e-6)
    assert (
        np.abs(final_params["Dense_0"]["kernel"] - initial_params["Dense_0"]["kernel"]).max() > 0.01
    )
