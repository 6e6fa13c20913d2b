"""The workload for user-defined `init_state`, `train_task` and `evaluate_task` functions."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.errors import require
from continual_jax.examples import task_key
from continual_jax.runs import user_code
from continual_jax.type_aliases import PRNGKey, PyTree
from htcl_jax.methods.method import Method
from htcl_jax.sweeping.journal import Record
from htcl_jax.sweeping.plan import Node
from htcl_jax.sweeping.task_sets import TaskSet, is_key
from htcl_jax.sweeping.workload import Info, Input, Outputs

type FlatState = dict[str, Any]  # A state's arrays by path, with raw data for random keys.


class TaskFunctions(NamedTuple):
    """The three functions of one method, as `sweep_orders` describes them."""

    init_state: Callable[..., PyTree]
    train_task: Callable[..., PyTree]
    evaluate_task: Callable[..., Mapping[str, Any]]

    def bind_options(self, options: Mapping[str, Any]) -> TaskFunctions:
        """Returns the functions, each with those `options` bound that it has parameters for."""
        bound_functions = [
            functools.partial(
                function, **{name: options[name] for name in names if name in options}
            )
            for function, names in zip(self, self.list_options(), strict=True)
        ]
        return TaskFunctions(*bound_functions)

    def list_options(self) -> list[list[str]]:
        """Returns, for each function, the names of its parameters after the positional ones."""
        return [
            list(inspect.signature(function).parameters)[positional_count:]
            for function, positional_count in zip(self, (1, 3, 2), strict=True)
        ]

    def decode_state(self, flat_state: FlatState) -> PyTree:
        """Returns the user's state pytree with the arrays of `flat_state`. Inverts `encode_state`.

        The structure comes from a new call of `init_state`, because static fields, such as a
        `TrainState`'s optimiser, may close over traced options.
        """

        def decode_leaf(path: jax.tree_util.KeyPath, initial_leaf: Any) -> Any:
            array = flat_state[_format_key_path(path)]
            if is_key(initial_leaf):
                return jax.random.wrap_key_data(array, impl=jax.random.key_impl(initial_leaf))
            return array

        return jax.tree.map_with_path(decode_leaf, self.init_state(jax.random.key(0)))

    def train_flat_state(self, flat_state: FlatState, task: PyTree, key: PRNGKey) -> FlatState:
        """Returns the flat state after `train_task`, which must preserve the state's structure."""
        trained_state = encode_state(self.train_task(self.decode_state(flat_state), task, key))
        require(
            trained_state.keys() == flat_state.keys(),
            "train_task must return a state with the structure of init_state's, and nothing else: "
            f"it adds or removes {', '.join(sorted(trained_state.keys() ^ flat_state.keys())[:5])}",
        )
        return trained_state

    def evaluate_flat_state(self, flat_state: FlatState, task: PyTree) -> dict[str, jax.Array]:
        """Returns the scalar metrics of `evaluate_task` as floats, in their original key order."""
        metrics = self.evaluate_task(self.decode_state(flat_state), task)
        require(
            isinstance(metrics, Mapping) and metrics and all(isinstance(n, str) for n in metrics),
            'evaluate_task must return a dict of scalars by name, such as {"score": score}',
        )
        for name, value in metrics.items():
            shape = jnp.shape(value)
            require(shape == (), f"evaluate_task's {name!r} must be a scalar, not of shape {shape}")
        return collections.OrderedDict({n: jnp.asarray(v, float) for n, v in metrics.items()})


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FunctionMethod(Method):
    """A method whose `build` returns `TaskFunctions`.

    Attributes:
      state_template: the flat state, with `ShapeDtypeStruct`s as values.
      metric_names: the keys of `evaluate_task`'s result.
    """

    state_template: FlatState
    metric_names: tuple[str, ...]

    @property
    def is_order_free(self) -> bool:
        """Always False, since user-defined functions may depend on the task order."""
        return False

    @functools.cached_property
    def state_shapes(self) -> PyTree:
        """The state's shapes and dtypes: `state_template`."""
        return self.state_template


class FunctionWorkload:
    """Implements `Workload` for `FunctionMethod`s.

    Attributes:
      tasks: the arguments of `train_task`.
      evaluation_tasks: the arguments of `evaluate_task`.
    """

    def __init__(self, tasks: TaskSet, evaluation_tasks: TaskSet) -> None:
        self.tasks, self.evaluation_tasks = tasks, evaluation_tasks

    def get_signature(self, node: Node) -> Hashable:
        """Returns the operation's program key and, for a training, its task's stack index."""
        return node.operation.program_key, [*self._locate_task(node), None][0]

    def get_shared(self, node: Node) -> PyTree:
        """Returns the stacked tasks that `node` reads, and any frozen weights."""
        stacks = self.evaluation_tasks.stacks if node.operation.kind == "evaluate" else []
        if node.is_training:
            stacks = [self.tasks.stacks[self._locate_task(node)[0]]]
        return stacks, node.operation.method.frozen

    def get_arguments(self, node: Node) -> dict[str, Any]:
        """Returns the traced options, the seed, and any task's id and row in its stack."""
        return {
            "options": node.operation.traced_hyperparameters,
            "seed": np.int32(node.seed),
            "tasks": np.array(node.tasks, np.int32),
            "rows": np.array(self._locate_task(node)[1:], np.int32),
        }

    def get_inputs(self, node: Node) -> list[Input]:
        """Returns the state of the parent, if there is one."""
        return [Input(parent) for parent in node.parents]

    def compute(
        self, node: Node, shared: PyTree, arguments: PyTree, inputs: list[PyTree]
    ) -> tuple[Outputs, Info]:
        """Calls the user's function for the kind of `node`. See `Workload.compute`.

        A training diverges if an element of the state changes from finite to non-finite.
        """
        (stacks, frozen), key = shared, jax.random.key(arguments["seed"])
        functions: Any = node.operation.build_components(arguments["options"], frozen)[0]
        if node.operation.kind == "init":
            state = encode_state(functions.init_state(task_key(key, "init")))
            return {"state": state}, {"finite": jnp.array(True)}
        if node.operation.kind == "evaluate":
            evaluate_fn = functools.partial(functions.evaluate_flat_state, inputs[0])
            metrics_by_stack = [jax.lax.map(evaluate_fn, stack) for stack in stacks]
            metrics_by_name = jax.tree.map(lambda *parts: jnp.concatenate(parts), *metrics_by_stack)
            metrics = jnp.stack([metrics_by_name[name] for name in sorted(metrics_by_name)])
            return {}, {"metrics": metrics, "finite": jnp.array(True)}
        task = jax.tree.map(lambda leaf: leaf[arguments["rows"][0]], stacks[0])
        state = functions.train_flat_state(
            inputs[0], task, task_key(key, "train", arguments["tasks"])
        )
        # An initial state may contain infinities, such as a running minimum of the loss.
        is_finite = [
            (jnp.isfinite(state[path]) | ~jnp.isfinite(inputs[0][path])).all() for path in state
        ]
        return {"state": state}, {"finite": jnp.array(is_finite).all()}

    def make_record(self, node: Node, info: Mapping[str, np.ndarray]) -> Record:
        """Returns an evaluation's `metrics` as lists by task id, and `{}` for other nodes."""
        method = node.operation.method
        if node.operation.kind != "evaluate" or not isinstance(method, FunctionMethod):
            return {}
        values_by_metric = info["metrics"][:, self.evaluation_tasks.concatenated_indices].tolist()
        return {"metrics": dict(zip(sorted(method.metric_names), values_by_metric, strict=True))}

    def _locate_task(self, node: Node) -> tuple[int, ...]:
        """Returns (stack index, row) of the task that `node` trains on, or else `()`."""
        return self.tasks.locations[node.tasks[0]] if node.is_training else ()


def make_function_method(
    name: str,
    functions: TaskFunctions,
    options: Mapping[str, Any],
    frozen: PyTree,
    workload: FunctionWorkload,
    traced: bool = True,
) -> FunctionMethod:
    """Validates `functions` by tracing them, and returns their method.

    Args:
      name: the method's name in the tables.
      functions: the user-defined functions.
      options: one value for each option of the grid.
      frozen: the frozen weights, which are common to all lanes.
      workload: supplies the tasks.
      traced: whether float options are traced. If tracing with them fails, they are made static.

    Returns:
      A method whose settings are `options` and, as `program`, a hash of the lowered functions.
    """
    method = FunctionMethod(
        name,
        functions.bind_options,  # type: ignore[arg-type]
        options,
        groups=(1,) * len(workload.tasks.locations),
        traced=traced,
        frozen=frozen,
        state_template={},
        metric_names=(),
    )
    hyperparameters = method.get_traced_hyperparameters(options)
    metric_names = list[str]()
    template = dict[str, Any]()

    def call_functions(
        hyperparameters: PyTree,
        frozen: PyTree,
        key: PRNGKey,
        tasks: PyTree,
        evaluation_tasks: PyTree,
    ) -> PyTree:
        bound_functions = functions.bind_options({**options, **hyperparameters, "frozen": frozen})
        state = encode_state(bound_functions.init_state(key))
        trained_states = [bound_functions.train_flat_state(state, task, key) for task in tasks]
        for path, leaf in state.items():
            # A Python scalar takes the dtype that training gives it, as in `lax.scan`.
            is_weak = jax.typeof(leaf).weak_type
            dtype = jnp.result_type(leaf, *[trained_states[0][path]] * is_weak)
            template[path] = jax.ShapeDtypeStruct(jnp.shape(leaf), dtype)
        metrics = [
            bound_functions.evaluate_flat_state(trained_states[0], task)
            for task in evaluation_tasks
        ]
        metric_names[:] = metrics[0]
        return state, trained_states, metrics

    abstract_tasks = (
        workload.tasks.get_abstract_tasks(),
        workload.evaluation_tasks.get_abstract_tasks(),
    )
    try:
        with user_code.wrap_user_errors(f"the method {name}"):
            key = jax.eval_shape(jax.random.key, 0)
            fingerprint = user_code.fingerprint_program(
                call_functions, hyperparameters, frozen, key, *abstract_tasks
            )
    except ValueError:
        if not hyperparameters:
            raise
        # The functions may need concrete Python floats, as in `if strength > 0`.
        return make_function_method(name, functions, options, frozen, workload, traced=False)
    require(template, "init_state must return a pytree with at least one array")
    return dataclasses.replace(
        method,
        settings={**options, "program": fingerprint},
        state_template=template,
        metric_names=tuple(metric_names),
    )


def encode_state(state: PyTree) -> FlatState:
    """Returns the arrays of `state` by path, with typed PRNG keys converted to their raw data."""
    flat_state = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        name = _format_key_path(path)
        require(name not in flat_state, f"two arrays of the state have the path {name!r}")
        flat_state[name] = jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf)
    return flat_state


def _format_key_path(path: jax.tree_util.KeyPath) -> str:
    """Returns a pytree key path as a slash-separated string, or `value` for the root."""
    return jax.tree_util.keystr(path, simple=True, separator="/") or "value"
