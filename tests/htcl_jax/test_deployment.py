import subprocess
import sys

import numpy as np
import pytest

from continual_jax.errors import UserError
from continual_jax.network import Inputs
from htcl_jax import Deployment, Sweep, parse_method
from tests.toys import FLAGS, assert_trees_close, make_toy_network, make_toy_stream

METHOD, ORDER = "er+fedavg:group_size=2,search=true", (3, 0, 4, 2, 1)
STREAM = make_toy_stream(5, "class")
NETWORK = make_toy_network(STREAM)

RESUME_SCRIPT = """
import sys, numpy as np
from htcl_jax import Deployment
deployment, task = Deployment.load(sys.argv[1]), np.load(sys.argv[2])
deployment.learn(task["x"], task["y"], 2, (task["validation_x"], task["validation_y"]))
deployment.save(sys.argv[1])
"""


@pytest.mark.slow
def test_incremental_learning_across_processes_matches_the_sweep(tmp_path):
    results = Sweep(STREAM, [parse_method(METHOD, NETWORK, FLAGS)], [ORDER], [7]).run()
    deployment = Deployment(
        METHOD, STREAM.head.classes, seed=7, inputs=NETWORK.inputs, hidden=(5,), **FLAGS
    )
    for task in ORDER[:3]:
        deployment.learn(*STREAM.train[task], task, STREAM.validation[task])
    # Task 4 is in an incomplete group, and predictions already include its classes.
    assert {8, 9} & set(deployment.predict(STREAM.evaluation[4].x))
    deployment.save(tmp_path / "live")

    (x, y), (validation_x, validation_y) = STREAM.train[2], STREAM.validation[2]
    np.savez(tmp_path / "task.npz", x=x, y=y, validation_x=validation_x, validation_y=validation_y)
    subprocess.run(
        [sys.executable, "-c", RESUME_SCRIPT, tmp_path / "live", tmp_path / "task.npz"], check=True
    )
    with pytest.raises(UserError, match="holds tasks that this deployment has not learned"):
        deployment.save(tmp_path / "live")

    deployment = Deployment.load(tmp_path / "live")
    deployment.learn(*STREAM.train[1], validation=STREAM.validation[1])
    assert deployment.order == ORDER
    assert_trees_close(
        deployment.model.weights, results.final_state(METHOD, 7, ORDER).weights, 1e-5
    )


@pytest.mark.slow
def test_invalid_input_or_divergence_raises_and_leaves_the_model_unchanged():
    deployment = Deployment(
        "finetune", [["no", "yes"]] * 2, inputs=Inputs((1,), "float32"), hidden=(3,)
    )
    x = np.linspace(-1, 1, 40)[:, None]
    y = np.where(x[:, 0] > 0, "yes", "no")
    with pytest.raises(UserError, match="nothing has been learned"):
        deployment.predict(x)
    deployment.learn(x, y)
    before = deployment.model.weights
    for arguments, message in [
        ((x, np.where(y == "no", "maybe", y)), r"and not \['maybe'\]"),
        ((x, y[:3]), "one label for each of 40"),
        ((x.repeat(2, axis=1), y), "expected inputs"),
        ((x * np.nan, y), "input 0 has a missing"),
        ((x, y, 0), "still to come"),
        ((x * 1e37, y[::-1]), "non-finite loss while training on task 1"),
    ]:
        with pytest.raises(UserError, match=message):
            deployment.learn(*arguments)
    assert deployment.order == (0,)
    assert_trees_close(deployment.model.weights, before, 0)
    assert deployment.predict([[-1], [1]]).tolist() == ["no", "yes"]
