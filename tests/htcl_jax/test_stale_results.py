"""Cache keys cover everything that determines a result, and nothing that is machine-specific."""

import dataclasses
import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import continual_jax as cj
from continual_jax.backbones import extraction
from continual_jax.kernels.target import trace_for
from continual_jax.runs import identity
from continual_jax.runs.user_code import fingerprint_program
from htcl_jax import Experiment, RunFolder, dry_run, parse_method, run
from htcl_jax.study import setup
from tests.toys import assert_trees_close, make_blobs

X, Y = make_blobs([30] * 4, seed=1)
SMALL = Experiment({"x": X, "y": Y}, methods=("er",), order=(0, 1), epochs=1)


def make_truncating_learners(count):
    def make_learner(network, training, *, strength=1.0):
        def prepare(start, task):
            return jax.tree.map(lambda column: column[: count if strength > 0 else 1], task)

        return cj.gradient_learner(network, cj.Rule(prepare=prepare), training)

    return {"mine": make_learner}


class Net(nn.Module):
    outputs: int
    slope: float = 0.1

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(
            nn.leaky_relu(nn.Conv(2, (1,))(x[..., None]), self.slope)[..., 0]
        )


def describe_method(**overrides):
    return setup.prepare_experiment(dataclasses.replace(SMALL, **overrides)).methods[0].describe()


@pytest.mark.parametrize(
    ("base_settings", "changed_settings"),
    [
        (
            {"methods": ("mine",), "learners": make_truncating_learners(4)},
            {"learners": make_truncating_learners(20)},
        ),
        ({"model": Net(2)}, {"model": Net(2, slope=0.2)}),
        ({"model": cj.MLP((3,), 2)}, {"model": cj.MLP((4,), 2)}),
        ({"optimizer": optax.sgd(0.1)}, {"optimizer": optax.sgd(0.2)}),
    ],
)
def test_user_code_is_fingerprinted_at_its_actual_shapes(base_settings, changed_settings):
    assert json.dumps(describe_method(**base_settings)) == json.dumps(
        describe_method(**base_settings)
    )
    assert describe_method(**base_settings) != describe_method(**base_settings | changed_settings)


def test_user_code_has_the_same_fingerprint_on_every_platform():
    cpu_description = describe_method(model=Net, precision="float32")
    with trace_for("gpu"):
        assert describe_method(model=Net, precision="bfloat16") == cpu_description


def test_feature_rounding_changes_neither_the_run_directory_nor_the_method_identity(
    backbones, monkeypatch
):
    images, identities = X.reshape(-1, 2, 2, 1).clip(0, 1), []
    overrides = {
        "data": {"x": images, "y": Y},
        "backbone": str(backbones / "vit"),
        "optimizer": optax.adam,
    }
    for rounding in (1, 1.0001):
        monkeypatch.setattr(
            extraction,
            "extract_features",
            lambda _, x, __, r=rounding: r * np.reshape(x, (-1, 4)).repeat(4, 1),
        )
        prepared = setup.prepare_experiment(dataclasses.replace(SMALL, **overrides))
        identities.append((prepared.settings, prepared.directory, prepared.methods[0].describe()))
    assert identities[0] == identities[1]


@pytest.mark.slow
def test_a_run_resumes_in_its_original_precision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(setup, "get_default_precision", lambda: "bfloat16")
    _, directory = run(SMALL, progress=False)
    monkeypatch.setattr(setup, "get_default_precision", lambda: "float32")
    prepared = setup.prepare_experiment(SMALL)
    assert (prepared.directory, prepared.network.precision) == (directory, "bfloat16")
    assert dry_run(SMALL).left == 0


@pytest.mark.slow
def test_only_an_edited_learner_is_recomputed_and_its_earlier_models_are_archived(
    tmp_path, monkeypatch, caplog
):
    experiment = dataclasses.replace(SMALL, methods=("er", "finetune"), out=tmp_path)
    run(experiment, progress=False)
    before = RunFolder(tmp_path).state("er", 0, (0, 1))
    path = identity._ROOT / "continual_jax/learners/er.py"
    monkeypatch.setitem(
        identity._SOURCE_AT_IMPORT, path, path.read_bytes().replace(b"draws=1", b"draws=0")
    )
    assert dry_run(experiment).trainings["left"].tolist() == [2, 0]
    run(experiment, progress=False)
    (line,) = caplog.messages
    assert "computing er again, since this has changed: code." in line
    (archived_name,) = re.findall(r"er@\w+", line)
    assert_trees_close(RunFolder(tmp_path).state(archived_name, 0, (0, 1)), before, 0)


@pytest.mark.parametrize(
    ("flags", "text", "expected"),
    [
        ({"optimizer": "optax.adamw"}, "er", (0.9, 0)),
        ({}, "er:optimizer=optax.adamw", (0.9, 0)),
        ({"optimizer": "optax.adamw"}, "er:optimizer=sgd", (0.9, 1e-4)),
        ({"weight_decay": 0.5}, "er:optimizer=optax.adamw", (0.9, 0.5)),
        ({}, "gem", (0, 0)),
        ({"momentum": 0.9}, "agem", (0.9, 0)),
    ],
)
def test_an_optimiser_has_the_same_defaults_as_a_flag_and_as_an_option(flags, text, expected):
    settings = describe_method(methods=(text,), **flags)
    assert (settings["momentum"], settings["weight_decay"]) == expected


def test_a_learner_that_branches_on_an_option_receives_static_values():
    network = cj.toy_problem()[1]
    assert not parse_method("mine", network, learners=make_truncating_learners(4)).traced
    assert parse_method("er:optimizer=optax.adamw", network).traced


@pytest.mark.parametrize("size", [3, 200_000])
@pytest.mark.parametrize(
    "convert_table",
    [
        np.asarray,
        lambda table: jnp.asarray(table, jnp.bfloat16),
        lambda table: jax.vmap(jax.random.key)(table.astype(int)),
    ],
    ids=["numpy", "bfloat16", "keys"],
)
@pytest.mark.parametrize(
    "wrap_function",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jax.jit(f)(x), x),
        lambda f: lambda x: jax.lax.cond(x > 0, jax.jit(f), jnp.sin, x),
    ],
    ids=["nothing", "jit", "checkpoint", "loop", "branch"],
)
def test_every_captured_value_affects_the_fingerprint(wrap_function, convert_table, size):
    def compute_fingerprint(value):
        table = convert_table(np.where(np.arange(size) == size // 2, value, 1).astype("f"))
        read = jax.random.normal if jnp.issubdtype(table.dtype, jax.dtypes.prng_key) else jnp.sin
        return fingerprint_program(
            wrap_function(lambda x: x * jax.vmap(read)(table).sum()), np.float32(1)
        )

    assert compute_fingerprint(2) == compute_fingerprint(2) != compute_fingerprint(3)


def test_a_function_with_a_callback_never_has_a_stable_fingerprint():
    def call_host(x):
        return jax.pure_callback(np.sin, x, x)

    assert fingerprint_program(call_host, np.ones(3, "f")) != fingerprint_program(
        call_host, np.ones(3, "f")
    )


@pytest.mark.slow
def test_a_user_models_state_without_a_checkpoint_is_recomputed(tmp_path):
    text = "agem:optimizer=optax.adamw"
    experiment = dataclasses.replace(SMALL, methods=(text,), model=Net(2), keep_mb=0, out=tmp_path)
    expected = run(experiment, progress=False)[0].final_state(text, 0, (0, 1)).weights
    actual = RunFolder(tmp_path, data=SMALL.data, model=Net(2)).model(text, 0, (0, 1)).weights
    assert_trees_close(actual, expected, 0)
    with pytest.raises(cj.UserError, match="computes something else"):
        RunFolder(tmp_path, data=SMALL.data, model=Net(2, slope=0.5)).model(text, 0, (0, 1))


@pytest.mark.parametrize(
    ("file", "old", "new", "changes_identity"),
    [
        ("htcl_jax/study/setup.py", "dataset.test_groups,", "None,", True),
        ("htcl_jax/methods/wrappers.py", '"optimizer", "sgd"', '"optimizer", "adam"', True),
        ("htcl_jax/study/setup.py", "give --orders or --order", "pass one flag", False),
        ("continual_jax/runs/terminal.py", "def show_progress", "def draw_progress", False),
        ("continual_jax/learners/der.py", "draws=1", "draws=0", False),
    ],
)
def test_only_an_edit_that_can_change_results_changes_the_identity(
    file, old, new, changes_identity, monkeypatch
):
    original_description, path = describe_method(), identity._ROOT / file
    assert old in path.read_text()
    edited_source = path.read_text().replace(old, new).encode()
    # The file on disk is unchanged, so both versions are hashed unless they are equivalent.
    monkeypatch.setitem(identity._SOURCE_AT_IMPORT, path, edited_source)
    assert (describe_method() != original_description) == changes_identity
