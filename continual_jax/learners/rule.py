"""`Rule`, the hooks that define a gradient-based learner, and their composition."""

from collections.abc import Callable
from typing import NamedTuple

import optax
from jax import Array

from continual_jax.errors import require
from continual_jax.examples import Examples
from continual_jax.learners.base import State
from continual_jax.learners.losses import Scored, cross_entropy
from continual_jax.network import Weights
from continual_jax.type_aliases import Params, PRNGKey, PyTree, Scalar


class Step(NamedTuple):
    """The context of one training step, as passed to a rule's `transform` and `track`.

    Attributes:
      start: the state at the start of the task.
      state: the state before this step.
      batches: the current batch, followed by the replay batches.
      key: a PRNG key for this step.
      gradient: the gradient of the objective, excluding any penalty.
      updates: the parameter updates of this step. None in `transform`, which precedes them.
    """

    start: State
    state: State
    batches: list[Examples]
    key: PRNGKey
    gradient: optax.Updates
    updates: optax.Updates | None = None


def _compute_default_objective(start: State, *batches: Scored) -> Array:
    return cross_entropy(*batches)


class Rule(NamedTuple):
    """The hooks that define a gradient-based learner. Each is optional.

    Attributes:
      objective: `(start, current batch, *replay batches) -> loss`. `start` is the state at the
        start of the task, and each batch is `Scored`. By default the mean cross-entropy over all.
      draws: the number of replay batches sampled from the buffer at each step.
      keeps_logits: whether the buffer stores each example's logits at insertion.
      prepare: `(start, task) -> task` before training, to attach the objective's targets.
      penalty: `(start, params) -> loss`, added to the objective.
      transform: `(gradient, step) -> gradient`, applied to the objective's gradient.
      empty_memory: `weights -> memory`, the initial `state.memory`, a pytree of constant shapes.
      track: `(state, step) -> state`, called after each step.
      remember: `(state, task, key) -> memory`, called after each task.
    """

    objective: Callable[..., Array] = _compute_default_objective
    draws: int = 0
    keeps_logits: bool = False
    prepare: Callable[[State, Examples], Examples] | None = None
    penalty: Callable[[State, Params], Scalar] | None = None
    transform: Callable[[optax.Updates, Step], optax.Updates] | None = None
    empty_memory: Callable[[Weights], PyTree] | None = None
    track: Callable[[State, Step], State] | None = None
    remember: Callable[[State, Examples, PRNGKey], PyTree] | None = None


def combine(first: Rule, *others: Rule) -> Rule:
    """Returns a rule with the objective of `first`, and the other hooks of all the rules.

    Penalties are summed, and transforms are applied in order. The memory is a tuple with one entry
    per rule, and each rule receives only its entry.

    Args:
      first: the rule that provides `objective`, `draws`, `keeps_logits` and `prepare`.
      *others: rules in which those four fields have their defaults.

    Raises:
      UserError: if a rule in `others` sets one of those fields.

    >>> import optax, continual_jax as cj
      >>> stream, network = cj.toy_problem()
      >>> rule = cj.combine(cj.derpp_loss(alpha=0.2, beta=1), cj.ewc_penalty(network, 100))
      >>> learner = cj.gradient_learner(network, rule, optax.sgd(0.01), replay=50)
    """
    require(
        all(rule[:4] == Rule()[:4] for rule in others),
        "only the first of the rules that are combined can have an objective, draws or `prepare`",
    )
    rules = dict(enumerate((first, *others)))

    def select_state(i: int, state: State) -> State:
        progress = state.progress and state.progress._replace(
            start=select_state(i, state.progress.start)
        )
        return state._replace(memory=state.memory[i], progress=progress)

    def select_step(i: int, step: Step) -> Step:
        return step._replace(start=select_state(i, step.start), state=select_state(i, step.state))

    def compute_objective(start: State, *batches: Scored) -> Array:
        return first.objective(select_state(0, start), *batches)

    def prepare_task(start: State, task: Examples) -> Examples:
        return first.prepare(select_state(0, start), task) if first.prepare else task

    def compute_penalty(start: State, params: Params) -> Scalar:
        return sum(
            (r.penalty(select_state(i, start), params) for i, r in rules.items() if r.penalty), 0.0
        )

    def transform_gradient(gradient: optax.Updates, step: Step) -> optax.Updates:
        for i, rule in rules.items():
            gradient = (
                rule.transform(gradient, select_step(i, step)) if rule.transform else gradient
            )
        return gradient

    def init_memory(weights: Weights) -> tuple[PyTree, ...]:
        return tuple(rule.empty_memory and rule.empty_memory(weights) for rule in rules.values())

    def track_step(state: State, step: Step) -> State:
        for i, rule in rules.items():
            if rule.track:
                new_state = rule.track(select_state(i, state), select_step(i, step))
                memory = (*state.memory[:i], new_state.memory, *state.memory[i + 1 :])
                state = new_state._replace(memory=memory, progress=state.progress)
        return state

    def update_memory(state: State, task: Examples, key: PRNGKey) -> tuple[PyTree, ...]:
        return tuple(
            rule.remember(select_state(i, state), task, key) if rule.remember else state.memory[i]
            for i, rule in rules.items()
        )

    hooks = (
        prepare_task,
        compute_penalty,
        transform_gradient,
        init_memory,
        track_step,
        update_memory,
    )
    return Rule(compute_objective, first.draws, first.keeps_logits, *hooks)
