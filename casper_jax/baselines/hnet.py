"""HNet (von Oswald et al., 2020), and partial hypernetworks (Hemati et al., 2023).

One chunked hypernetwork is trained on each task's loss, with a penalty on changes to the weights
that it generates for earlier tasks. A partial hypernetwork generates only the later layers. The
other layers are trained on the first task and then frozen.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from casper_jax.baselines.store import Baseline, BaselineStore
from casper_jax.hypernetworks.chunks import Layout
from casper_jax.protocols import Context
from continual_jax.data.split import Split
from continual_jax.errors import require, require_at_least, require_positive
from continual_jax.examples import Examples
from continual_jax.models.mlp import MLP
from continual_jax.stream import pool
from continual_jax.type_aliases import Params, PRNGKey, PyTree

MAX_WIDTH = 1024
_EMBEDDING_SIZE = 32
_BATCH_SIZE = 64
_REPLAYED_TASK_COUNT = 10  # Earlier tasks in each step's penalty, as in Hemati et al.


@dataclasses.dataclass(frozen=True)
class Options:
    """Settings of the hypernetwork and its training. Its weights are stored in float16.

    Attributes:
      frozen: the number of the head's leading layers that are not generated.
      width: the width of the two hidden layers. By default the maximum that fits in `budget`.
      budget: the store's maximum size in bytes. By default that of the first `casper` method.
      steps: the number of Adam steps per task.
      lr: the initial learning rate, which decays linearly to zero.
      beta: β, the weight of the squared change in an earlier task's generated weights.
      weight_decay: the L2 penalty on the head's weights, as in separately trained heads.
    """

    frozen: int = 0
    width: int | None = None
    budget: int | None = None
    steps: int = 300
    lr: float = 3e-3
    beta: float = 1.0
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        require(None in (self.width, self.budget), "give a width or a budget, not both")
        require(
            1 <= (self.width or 1) <= MAX_WIDTH,
            f"width must be from 1 to {MAX_WIDTH}, not {self.width}",
        )
        require(1 <= self.steps <= 10**6, f"steps must be from 1 to 1,000,000, not {self.steps}")
        require_at_least(0, frozen=self.frozen, beta=self.beta, weight_decay=self.weight_decay)
        require_positive(lr=self.lr)


def make_hnet_baseline(options: Options, context: Context) -> Baseline:
    """Returns a hypernetwork baseline that generates heads of the shapes in `context`."""
    layers = list(context.starts[0]["params"].items())
    model = MLP(tuple(len(v["bias"]) for _, v in layers[:-1]), len(layers[-1][1]["bias"]))
    arrays, structure = jax.tree.flatten(dict(layers[options.frozen :]))
    layout = Layout(tuple(a.shape for a in arrays), len(layers[options.frozen][1]["kernel"]))
    task_count, key = len(context.starts), jax.random.key(context.seed)

    def init_state(width: int) -> PyTree:
        keys, generator = jax.random.split(key, 3), MLP((width, width), layout.chunk)
        state = {
            "generator": generator.init(keys[0], jnp.zeros((1, 2 * _EMBEDDING_SIZE))),
            "chunks": jax.random.normal(keys[1], (layout.chunk_count, _EMBEDDING_SIZE)),
            "tasks": jax.random.normal(keys[2], (task_count, _EMBEDDING_SIZE)),
            "frozen": dict(layers[: options.frozen]),
        }
        return optax.tree.cast(state, jnp.float16)

    def generate_head(state: PyTree, task: int | Array) -> Params:
        state = optax.tree.cast(state, jnp.float32)
        generated_layers = jax.tree.unflatten(
            structure, layout.unpack(_generate_chunks(state, state["tasks"][task]))
        )
        return {"params": state["frozen"] | generated_layers}

    def compute_task_loss(state: PyTree, task: Array, batch: Examples) -> Array:
        params = generate_head(state, task)
        losses = optax.softmax_cross_entropy_with_integer_labels(
            model.apply(params, batch.x), batch.y
        )
        return losses.mean() + options.weight_decay / 2 * optax.tree.norm(params, squared=True)

    def count_stored_bytes(width: int) -> int:
        shapes = jax.eval_shape(lambda: init_state(width))
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return BaselineStore(Baseline(zeros, learn, generate_head)).stored_bytes

    def learn(state: PyTree, task: int, x: np.ndarray, y: np.ndarray) -> PyTree:
        examples = pool([Split(x, y)], [0], round_up=True)
        return train_task(state, task, examples, jax.random.fold_in(key, task))

    train_task = jax.jit(functools.partial(_train_task, options, compute_task_loss))
    budget = options.budget or context.budget_bytes
    width = options.width or bisect.bisect_right(
        range(1, MAX_WIDTH + 1), budget, key=count_stored_bytes
    )
    return Baseline(init_state(max(width, 1)), learn, jax.jit(generate_head))


def _generate_chunks(state: PyTree, embedding: Array) -> Array:
    """Returns the weight chunks `[rows, chunk]` for `embedding`, initially at about LeCun scale."""
    codes = jnp.concatenate(
        [jnp.broadcast_to(embedding, state["chunks"].shape), state["chunks"]], 1
    )
    width, chunk = state["generator"]["params"]["Dense_2"]["kernel"].shape
    return MLP((width, width), chunk).apply(state["generator"], codes) * 2 / chunk**0.5


def _train_task(
    options: Options,
    task_loss_fn: Callable[[PyTree, Array, Examples], Array],
    state: PyTree,
    task: Array,
    examples: Examples,
    key: PRNGKey,
) -> PyTree:
    """Returns `state` trained on `examples` of `task`, with the penalty for earlier tasks."""
    state = optax.tree.cast(state, jnp.float32)
    embeddings = state["tasks"]
    target_chunks = jax.lax.map(functools.partial(_generate_chunks, state), embeddings)
    optimizer = optax.adam(optax.linear_schedule(options.lr, 0, options.steps))

    def compute_penalty(state: PyTree, replayed_tasks: Array) -> Array:
        chunks = jax.vmap(_generate_chunks, (None, 0))(state, embeddings[replayed_tasks])
        return (
            options.beta
            * (task > 0)
            * jnp.square(chunks - target_chunks[replayed_tasks]).sum()
            / len(replayed_tasks)
        )

    def run_step(carry: PyTree, step_indices: tuple[Array, Array]) -> tuple[PyTree, None]:
        (state, opt_state), (row_indices, replayed_tasks) = carry, step_indices
        gradient = jax.grad(task_loss_fn)(state, task, examples.take(row_indices))
        gradient["frozen"] = optax.tree.scale(task == 0, gradient["frozen"])
        # As in both papers, the penalty is evaluated after a lookahead step on the task loss.
        lookahead_state = optax.apply_updates(state, optimizer.update(gradient, opt_state)[0])
        gradient = optax.tree.add(
            gradient, jax.grad(compute_penalty)(lookahead_state, replayed_tasks)
        )
        updates, opt_state = optimizer.update(gradient, opt_state)
        return (optax.apply_updates(state, updates), opt_state), None

    row_key, task_key = jax.random.split(key)
    row_indices = jax.random.randint(row_key, (options.steps, _BATCH_SIZE), 0, examples.size)
    # Round-robin replay covers the earlier tasks more evenly than random sampling.
    replay_counters = jax.random.randint(task_key, (), 0, 1 << 20) + jnp.arange(
        options.steps * _REPLAYED_TASK_COUNT
    )
    replayed_tasks = replay_counters.reshape(-1, _REPLAYED_TASK_COUNT) % jnp.maximum(task, 1)
    (state, _), _ = jax.lax.scan(
        run_step, (state, optimizer.init(state)), (row_indices, replayed_tasks)
    )
    return optax.tree.cast(state, jnp.float16)
