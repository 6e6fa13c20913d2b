import jax
import numpy as np
import pytest

from casper_jax import Experiment, run
from casper_jax.baselines.store import BaselineStore
from casper_jax.cli import main
from casper_jax.study.heads import Heads
from casper_jax.study.methods import parse_methods
from casper_jax.study.tasks import load_tasks

pytestmark = pytest.mark.slow
SMALL = {"tasks": 3, "batch": 1, "hidden": (8,), "head_steps": 20}
REGULARISED, UNREGULARISED = (f"hnet:budget=20000,steps=80,lr=0.003,beta={beta}" for beta in (1, 0))
METHODS = (REGULARISED, UNREGULARISED, "partial:width=8,steps=80,lr=0.01", "gem:buffer=30")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run(Experiment(**SMALL, methods=METHODS, out=tmp_path_factory.mktemp("baselines")))[0]


@pytest.mark.slow
def test_every_baseline_learns_its_tasks_and_the_hnet_penalty_prevents_forgetting(results):
    initial_accuracy = (
        results.accuracy.query("step == task + 1").groupby("method")["accuracy"].mean()
    )
    assert (initial_accuracy > 80).all()
    final_accuracy = results.summary.set_index("method")["accuracy_final"]
    assert final_accuracy[REGULARISED] > 95 > final_accuracy[UNREGULARISED]


@pytest.mark.slow
def test_hnet_fills_its_byte_budget(results):
    assert 19_000 < results.summary["stored_bytes"][0] <= 20_000


@pytest.mark.slow
def test_a_partial_hypernetwork_freezes_its_first_layer_after_one_task_and_resumes(tmp_path):
    experiment = Experiment(**SMALL)
    settings = experiment.settings()
    (method,) = parse_methods(METHODS[2:3], settings).values()
    suite = Heads(tmp_path, load_tasks(settings, experiment), method.head_settings, 0)
    store, layers = method.open(suite.context, None), []
    for task in range(3):
        layers.append(store.get("0")["params"]["Dense_0"]["kernel"])
        store.save(tmp_path / "before")
        store.add_many({str(task): suite.get_network(task)})
    assert not np.allclose(layers[0], layers[1])
    np.testing.assert_array_equal(layers[1], layers[2])
    resumed = BaselineStore(store._baseline, tmp_path / "before")
    resumed.add_many({"2": suite.get_network(2)})
    jax.tree.map(np.testing.assert_array_equal, resumed.get("2"), store.get("2"))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("hnet", "needs width=N or budget=BYTES"),
        ("hnet:width=4,budget=9", "not both"),
        ("partial:width=4,frozen=2", "frozen must be below"),
        ("ewc:strength=-1", "strength must be at least 0"),
    ],
)
def test_invalid_baseline_options_are_rejected_before_training(method, message, tmp_path, capsys):
    assert main(["run", "--methods", method, "--out", str(tmp_path / "run")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
