"""`sweep_orders`: sweeps over task orders with user-defined training functions."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from continual_jax.errors import require, require_at_least, require_known, require_seeds
from continual_jax.runs.devices import choose_devices
from continual_jax.runs.run_directory import open_run, write_atomically
from continual_jax.runs.tables import write_tables
from continual_jax.type_aliases import PyTree
from htcl_jax.orders import choose_orders, parse_order_flag, require_orders
from htcl_jax.study import model_index
from htcl_jax.study.function_results import RESERVED_COLUMNS, OrderResults, tabulate_functions
from htcl_jax.study.scores import LOWER_IS_BETTER, UserMetric
from htcl_jax.sweeping import hosts
from htcl_jax.sweeping.execution import execute_plan
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.functions import (
    FunctionMethod,
    FunctionWorkload,
    TaskFunctions,
    make_function_method,
)
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import make_plan
from htcl_jax.sweeping.task_sets import digest_tree, make_task_set

type FunctionByMethod = Callable[..., Any] | Mapping[str, Callable[..., Any]]

_RESERVED_OPTIONS = ("frozen", "program", "groups", "search", "levels")


def sweep_orders(
    init_state: FunctionByMethod,
    train_task: FunctionByMethod,
    evaluate_task: FunctionByMethod,
    tasks: PyTree,
    evaluation_tasks: PyTree = None,
    orders: Literal["all"] | int | Sequence[Any] = "all",
    seeds: Sequence[int] = (0, 1, 2),
    output_directory: Path | str | None = None,
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    frozen: PyTree = None,
    metric: str | None = None,
    lower_is_better: Collection[str] = LOWER_IS_BETTER,
    task_names: Sequence[str] | None = None,
    devices: int | None = None,
    lanes: int | None = None,
    distributed: bool = False,
    keep_mb: float | None = None,
    progress: bool = True,
) -> OrderResults:
    """Trains on the tasks in many orders, and evaluates on every task after each training.

    The functions must be pure, and work under `jit` and `vmap`. Orders with a common prefix share
    its trainings. With `key = jax.random.key(seed)`, `init_state` gets `task_key(key, "init")` and
    `train_task` gets `task_key(key, "train", [task_id])`. To compare several methods, pass any of
    the functions as a dict keyed by method name.

    Args:
      init_state: `(key) -> state`, which is any pytree of arrays.
      train_task: `(state, task, key) -> state`, with the same structure, shapes and dtypes.
      evaluate_task: `(state, task) -> {name: scalar}`.
      tasks: a pytree whose arrays have a leading task axis, or a list with one pytree for each
        task. Those in a list may differ in size, and each distinct size is compiled once.
      evaluation_tasks: the inputs of `evaluate_task`, in either form. By default `tasks`.
      orders: "all", a number of random ones, or a list of orders such as `(2, 0, 1)` or "2-0-1".
        A listed order may omit or repeat tasks.
      seeds: the random seeds. Every order is run with every seed.
      output_directory: the run directory. Calling again resumes it, and computes only what is new
        or has changed. With None, results and final states stay in memory.
      grid: values for keyword parameters of the functions. Each combination is a method. Floats
        are traced, so methods that differ only in those share a program and a `vmap`.
      frozen: a pytree for functions with a parameter `frozen`. Each device has one copy.
      metric: the metric used for `order_std`, forgetting and the report. By default the first.
      lower_is_better: the metrics to minimise. All others are maximised.
      task_names: the name of each task in the report. By default the task ids.
      devices: the number of accelerators or CPU cores that train in parallel. By default all.
      lanes: the maximum number of nodes that a device computes under `vmap`, as for `Sweep`.
      distributed: whether to distribute the sweep over the processes started by srun or mpirun.
      keep_mb: the checkpoint size limit in megabytes. By default every final state is checkpointed.
      progress: whether to show a progress bar.

    Returns:
      The tables, with methods that restore states, compare methods and write the report.

    Examples:
      >>> import jax.numpy as jnp
      >>> results = sweep_orders(
      ...     lambda key: jnp.zeros(()),
      ...     lambda state, task, key: (state + task) / 2,
      ...     lambda state, task: {"error": abs(state - task)},
      ...     tasks=jnp.array([4.0, 16.0]),
      ...     seeds=[0],
      ...     progress=False,
      ... )
      >>> results.runs["order"].tolist(), float(results.restore_state(order="1-0"))
      (['0-1', '1-0'], 6.0)
    """
    require_seeds(seeds)
    require_at_least(1, lanes=lanes)
    require_at_least(0, keep_mb=keep_mb)
    with hosts.init_distributed() if distributed else contextlib.nullcontext() as process_group:
        functions = (init_state, train_task, evaluate_task)
        study = prepare_functions(
            functions, tasks, evaluation_tasks, metric, lower_is_better, grid, frozen
        )
        workload, methods, metrics, primary_metric, _ = study
        task_count = len(workload.tasks.locations)
        names = list(map(str, range(task_count) if task_names is None else task_names))
        require(
            len(names) == task_count, f"task_names has {len(names)} names for {task_count} tasks"
        )
        if isinstance(orders, int | np.integer):
            selected_orders = choose_orders(task_count, int(orders))
        elif isinstance(orders, str) and orders == "all":
            selected_orders = choose_orders(task_count, "all")
        else:
            selected_orders = parse_order_flag(
                [orders] if isinstance(orders, str) else orders, task_count
            )
        require_orders(selected_orders, task_count)

        plan = make_plan(methods, selected_orders, list(map(operator.index, seeds)))
        executor = Executor(workload, choose_devices(devices), lanes)
        directory = (
            Path(output_directory)
            if output_directory and (not process_group or process_group.is_primary)
            else None
        )
        settings = study.describe_data() if output_directory or process_group else {}
        with contextlib.ExitStack() as stack:
            if directory:
                descriptions = {method.name: method.describe() for method in methods}
                stack.enter_context(open_run(directory, "htcl", settings, descriptions))
                model_index.add_function_runs(directory, plan, metrics.values())
            journal = Journal(directory)
            execute_plan(executor, plan, journal, keep_mb, progress, process_group, settings)
            sources = (plan, journal, executor)
            results = tabulate_functions(*sources, metrics, primary_metric, names, directory)
            if directory:
                _write_results(directory, results)
    return results


class FunctionStudy(NamedTuple):
    """The validated arguments of `sweep_orders`. `metric` is the primary one of `metrics`."""

    workload: FunctionWorkload
    methods: list[FunctionMethod]
    metrics: dict[str, UserMetric]
    metric: UserMetric
    frozen: PyTree

    def describe_data(self) -> dict[str, Any]:
        """Returns the run directory's settings, including a hash of the tasks and `frozen`."""
        tasks, evaluation_tasks = self.workload.tasks, self.workload.evaluation_tasks
        data_hash = digest_tree((tasks, evaluation_tasks, self.frozen))
        return {
            "data": model_index.USER_TASKS,
            "tasks": len(tasks.locations),
            "data_hash": data_hash,
        }


def prepare_functions(
    functions: Sequence[FunctionByMethod],
    tasks: PyTree,
    evaluation_tasks: PyTree,
    metric: str | None,
    lower_is_better: Collection[str],
    grid: Mapping[str, Sequence[Any]] | None = None,
    frozen: PyTree = None,
) -> FunctionStudy:
    """Validates and traces `functions`, which are `(init_state, train_task, evaluate_task)`.

    The other arguments are those of `sweep_orders`.
    """
    workload, frozen = _make_workload(tasks, evaluation_tasks), jax.tree.map(np.asarray, frozen)
    methods = _make_methods(functions, grid or {}, frozen, workload)
    metrics = _describe_metrics(methods, lower_is_better)
    metric_name = next(iter(metrics)) if metric is None else metric
    require_known("metric", metric_name, metrics)
    return FunctionStudy(workload, methods, metrics, metrics[metric_name], frozen)


def _make_workload(tasks: PyTree, evaluation_tasks: PyTree) -> FunctionWorkload:
    """Returns the training and evaluation task sets, after checking their task counts."""
    training_set = evaluation_set = make_task_set("tasks", tasks)
    if evaluation_tasks is not None:
        evaluation_set = make_task_set("evaluation_tasks", evaluation_tasks)
    task_count, evaluation_count = len(training_set.locations), len(evaluation_set.locations)
    require(task_count >= 2, f"an order needs at least 2 tasks, and tasks has {task_count}")
    require(
        evaluation_count == task_count,
        f"evaluation_tasks has {evaluation_count} tasks, not {task_count}",
    )
    return FunctionWorkload(training_set, evaluation_set)


def _make_methods(
    functions: Sequence[FunctionByMethod],
    grid: Mapping[str, Sequence[Any]],
    frozen: PyTree,
    workload: FunctionWorkload,
) -> list[FunctionMethod]:
    """Returns a method for each method name and each combination of the options that it accepts."""
    name_lists = [list(function) for function in functions if isinstance(function, Mapping)]
    names = name_lists[0] if name_lists else [getattr(functions[1], "__name__", "<>")]
    require(
        names and all(set(name_list) == set(names) for name_list in name_lists),
        f"functions that are given by method must have the same names, not {name_lists}",
    )
    methods, parameters = list[FunctionMethod](), set[str]()
    for name in names:
        task_functions = TaskFunctions(
            *(f[name] if isinstance(f, Mapping) else f for f in functions)
        )
        accepted_options = set(itertools.chain(*task_functions.list_options()))
        parameters |= accepted_options
        axes = {
            option: _list_values(option, grid[option])
            for option in grid
            if option in accepted_options
        }
        for values in itertools.product(*axes.values()):
            options = dict(zip(axes, values, strict=True))
            title = str(name) if name_lists or name.isidentifier() else "train_task"
            title += ":" * bool(options) + ",".join(f"{k}={v}" for k, v in options.items())
            methods.append(make_function_method(title, task_functions, options, frozen, workload))
    for option in (*grid, *["frozen"] * (frozen is not None)):
        require(option in parameters, f"{option} is given, and no function has that parameter")
    return methods


def _list_values(option: str, values: Any) -> list[Any]:
    """Returns the grid's values for `option`, as Python scalars."""
    require(option not in _RESERVED_OPTIONS, f"a grid's option cannot be called {option!r}")
    require(np.ndim(values) == 1 and len(values), f"grid[{option!r}] must be a list of values")
    scalars = [value.item() if hasattr(value, "item") else value for value in values]
    require(
        all(isinstance(value, int | float | str | None) for value in scalars)
        and len(set(map(str, scalars))) == len(scalars),
        f"grid[{option!r}] must hold distinct numbers, booleans, strings or None, not {scalars}",
    )
    return scalars


def _describe_metrics(
    methods: Sequence[FunctionMethod], lower_is_better: Collection[str]
) -> dict[str, UserMetric]:
    """Returns the signed metrics by name, after checking that all methods have the same ones."""
    names = methods[0].metric_names
    for method in methods:
        require(
            set(method.metric_names) == set(names),
            f"{method.name} has the metrics {method.metric_names}, and {methods[0].name} {names}",
        )
    for name in names:
        require(name not in RESERVED_COLUMNS, f"a metric cannot be called {name!r}: tables use it")
    minimised_names = [lower_is_better] if isinstance(lower_is_better, str) else lower_is_better
    for name in () if lower_is_better is LOWER_IS_BETTER else minimised_names:
        require_known("lower_is_better metric", name, names)
    return {name: UserMetric(name, -1 if name in minimised_names else 1) for name in names}


def _write_results(directory: Path, results: OrderResults) -> None:
    """Writes the tables of `results` as CSV files, and `orders.png`, to `directory`."""
    from htcl_jax.reports.plots import plot_orders

    write_tables(directory, results.get_tables())
    with write_atomically(directory / "orders.png") as path:
        figure = plot_orders(results.summary, results.runs, "", "mean")
        figure.savefig(path, format="png", dpi=150)
