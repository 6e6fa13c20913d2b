"""Trains and evaluates the task networks of a classification run: one MLP head for each task."""

import functools
import operator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from casper_jax import seeded
from casper_jax.protocols import Context, LabelledNetwork, Score
from casper_jax.study.tasks import Tasks
from continual_jax.data.split import Split
from continual_jax.errors import require
from continual_jax.models.mlp import MLP
from continual_jax.runs import checkpoints
from continual_jax.runs.identity import hash_source
from continual_jax.runs.run_directory import compute_digest
from continual_jax.type_aliases import Params, PRNGKey

_BATCH_SIZE = 64
_MOMENTUM = 0.9


class HeadSettings(NamedTuple):
    """A head's hidden layer widths and its SGD hyperparameters."""

    hidden: tuple[int, ...]
    steps: int
    lr: float
    weight_decay: float


class Heads:
    """A `Suite` of one seed's heads, each trained only on the data of its task."""

    def __init__(
        self, directory: Path, tasks: Tasks, head_settings: HeadSettings, seed: int
    ) -> None:
        self._tasks = tasks
        self._head_settings = head_settings
        self._task_count = len(tasks.classes)
        self._path = (
            directory
            / "heads"
            / f"seed-{seed}-{compute_digest(head_settings, hash_source(__name__))[:8]}"
        )
        self._model = MLP(head_settings.hidden, max(map(len, tasks.classes)))
        shapes = jax.eval_shape(self._model.init, jax.random.key(0), tasks.train.x[:1])
        # All heads start from a cascade's seeded initial parameters, which no method stores.
        initial_params = seeded.initialise_tree(shapes, seed)
        self.context = Context(seed, [initial_params] * self._task_count)

    @functools.cached_property
    def trained_params(self) -> list[Params]:
        """Each task's trained parameters, checkpointed so that a resumed run reuses them."""
        if self._path.exists():
            stacked_params = checkpoints.load_checkpoint(self._path)
        else:
            stacked_params = jax.tree.map(lambda *leaves: np.stack(leaves), *self.train())
            is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(stacked_params))
            require(
                is_finite,
                f"training the heads diverged at a learning rate of {self._head_settings.lr}",
            )
            checkpoints.save_checkpoint(self._path, stacked_params)
        return [
            jax.tree.map(operator.itemgetter(task), stacked_params)
            for task in range(self._task_count)
        ]

    def train(self) -> list[Params]:
        """Trains every task's head without using the checkpoint, and returns the parameters."""
        tasks, key = self._tasks, jax.random.key(self.context.seed)
        return [
            _train_head(
                self._model,
                self._head_settings,
                initial_params,
                *tasks.get_padded_examples(tasks.train, task),
                key,
                task,
            )
            for task, initial_params in enumerate(self.context.starts)
        ]

    def get_network(self, task: int) -> LabelledNetwork:
        """Returns the trained head of `task`, with the task's training inputs and labels."""
        x, y = self._tasks.get_examples(self._tasks.train, task)
        return LabelledNetwork(
            self.trained_params[task], self._model.apply, x, classifier=True, labels=y
        )

    def score(self, task: int, params: Params) -> Score:
        """Scores `params` on the evaluation data of `task`. Non-finite logits score NaN."""
        (x, y), example_count = self._tasks.get_padded_examples(self._tasks.evaluation, task)
        logits = np.asarray(_compute_logits(self._model, params, x))[:example_count]
        accuracy = (
            np.mean(logits.argmax(axis=1) == y[:example_count])
            if np.isfinite(logits).all()
            else np.nan
        )
        return Score(100 * float(accuracy), logits)

    def compute_task_columns(self, task: int) -> dict[str, Any]:
        """Returns the accuracy of always predicting the most frequent training class of `task`."""
        tasks = self._tasks
        train_labels, evaluation_labels = (
            tasks.get_examples(split, task).y for split in (tasks.train, tasks.evaluation)
        )
        return {
            "majority_accuracy": 100
            * np.mean(evaluation_labels == np.bincount(train_labels).argmax())
        }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train_head(
    model: MLP,
    head_settings: HeadSettings,
    params: Params,
    data: Split,
    example_count: int,
    key: PRNGKey,
    task: int,
) -> Params:
    """Returns `params` after SGD on random batches of the first `example_count` rows of `data`."""
    optimizer = optax.chain(
        optax.add_decayed_weights(head_settings.weight_decay),
        optax.sgd(optax.linear_schedule(head_settings.lr, 0, head_settings.steps), _MOMENTUM),
    )

    def loss_fn(params: Params, indices: jax.Array) -> jax.Array:
        logits = jnp.asarray(model.apply(params, data.x[indices]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, data.y[indices]).mean()

    def step(
        carry: tuple[Params, optax.OptState], indices: jax.Array
    ) -> tuple[tuple[Params, optax.OptState], None]:
        params, opt_state = carry
        updates, opt_state = optimizer.update(jax.grad(loss_fn)(params, indices), opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), None

    batch_indices = jax.random.randint(
        jax.random.fold_in(key, task), (head_settings.steps, _BATCH_SIZE), 0, example_count
    )
    return jax.lax.scan(step, (params, optimizer.init(params)), batch_indices)[0][0]


@functools.partial(jax.jit, static_argnums=0)
def _compute_logits(model: MLP, params: Params, x: jax.Array) -> Any:
    return model.apply(params, x)
