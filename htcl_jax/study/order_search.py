"""`htcl search` and `search_orders`: the best and the worst task order, within a budget."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from continual_jax.errors import require, require_known
from continual_jax.runs.devices import choose_devices
from continual_jax.runs.run_directory import SEARCH, open_run, require_run_directory, write_json
from continual_jax.runs.tables import read_table, write_tables
from continual_jax.type_aliases import PyTree
from htcl_jax.methods.method import Method
from htcl_jax.searching import rounds
from htcl_jax.searching.proposals import Trial
from htcl_jax.searching.rounds import Outcome, SearchProblem
from htcl_jax.study import class_orders as classes
from htcl_jax.study import setup
from htcl_jax.study.experiment import Experiment
from htcl_jax.study.function_results import tabulate_functions
from htcl_jax.study.function_sweep import FunctionByMethod, prepare_functions
from htcl_jax.study.results import tabulate_results
from htcl_jax.study.scores import LOWER_IS_BETTER, get_metric_names, require_metric
from htcl_jax.sweeping.execution import execute_plan
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import Plan, plan_runs
from htcl_jax.sweeping.supervised import SupervisedWorkload
from htcl_jax.sweeping.sweep import require_validation_data

# Takes "validation" or "test", and yields each method's problem on that data, and the metric.
type OpenProblems = Callable[
    [str], contextlib.AbstractContextManager[tuple[list[SearchProblem], str]]
]


def search_orders(*arguments: Any, **options: Any) -> pd.DataFrame:
    """Finds each method's best and worst order, and confirms them on new seeds and test data.

    Args:
      *arguments: the positional arguments of `search_experiment` if the first is an `Experiment`,
        and otherwise those of `search_functions`.
      **options: the keyword arguments of the same function.

    Returns:
      The table of search.csv, with a row for each method and `goal`.
    """
    first_argument = arguments[0] if arguments else options.get("experiment")
    search_fn: Any = (
        search_experiment if isinstance(first_argument, Experiment) else search_functions
    )
    return search_fn(*arguments, **options)


def search_functions(
    init_state: FunctionByMethod,
    train_task: FunctionByMethod,
    evaluate_task: FunctionByMethod,
    tasks: PyTree,
    evaluation_tasks: PyTree = None,
    *,
    budget: int,
    validation_tasks: PyTree = None,
    seed: int = 0,
    output_directory: Path | str | None = None,
    metric: str | None = None,
    lower_is_better: Sequence[str] = LOWER_IS_BETTER,
    devices: int | None = None,
    lanes: int | None = None,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Runs `search_orders` with user-defined functions, like those of `sweep_orders`.

    Args:
      init_state: `(key) -> state`, as for `sweep_orders`.
      train_task: `(state, task, key) -> state`, as for `sweep_orders`.
      evaluate_task: `(state, task) -> {name: scalar}`, as for `sweep_orders`.
      tasks: the training tasks, as for `sweep_orders`.
      evaluation_tasks: the data on which the selected orders are confirmed. By default `tasks`.
      budget: the maximum number of task trainings for each method, including the confirmation.
      validation_tasks: the data on which orders are scored during the search. By default `tasks`.
      seed: determines the search's random choices and the seeds that it runs.
      output_directory: the directory for search.csv and the journals. Calling again resumes.
      metric: the metric to search by. By default the first.
      lower_is_better: the metrics to minimise.
      devices: the number of accelerators or CPU cores that train in parallel. By default all.
      lanes: the maximum number of nodes that a device computes under `vmap`.
      progress: whether to show progress bars.
      **options: `grid` and `frozen`, as for `sweep_orders`.

    Returns:
      The table of search.csv, with a row for each method and `goal`.
    """
    for name in options:
        require_known("argument", name, ("grid", "frozen"))
    directory = Path(output_directory) if output_directory else None
    functions = (init_state, train_task, evaluate_task)

    @contextlib.contextmanager
    def open_problems(data: str) -> Iterator[tuple[list[SearchProblem], str]]:
        scoring_tasks = validation_tasks if data == "validation" else evaluation_tasks
        study = prepare_functions(
            functions, tasks, scoring_tasks, metric, lower_is_better, **options
        )
        executor = Executor(study.workload, choose_devices(devices), lanes)
        task_names = list(map(str, range(len(study.workload.tasks.locations))))

        def read_outcome(plan: Plan, journal: Journal) -> Outcome:
            results = tabulate_functions(
                plan, journal, executor, study.metrics, study.metric, task_names, None
            )
            return Outcome(results.runs, results.scores.assign(score=results.scores[study.metric]))

        settings = study.describe_data() if directory else {}
        with _open_journal(
            directory and directory / SEARCH / data, settings, study.methods
        ) as journal:
            run_trials = functools.partial(_run_trials, executor, journal, read_outcome, progress)
            yield [_make_problem(method, 0, run_trials) for method in study.methods], study.metric

    return _search_and_confirm(open_problems, budget, seed, directory)


def search_experiment(
    experiment: Experiment, budget: int, class_orders: bool = False, progress: bool = True
) -> pd.DataFrame:
    """Runs `search_orders` for an `Experiment`.

    Args:
      experiment: the settings. `seeds` must have one seed, which seeds the search, and `orders`,
        `order` and `distributed` must be unset.
      budget: the maximum number of task trainings for each method, including the confirmation.
      class_orders: whether to search over orders of classes instead of orders of tasks.
      progress: whether to show progress bars.

    Returns:
      The table of search.csv, with a row for each method and `goal`.
    """
    for name in ("orders", "order", "distributed", *["class_order"] * class_orders):
        flag = name.replace("_", "-")
        require(not getattr(experiment, name), f"--{flag} does not apply to a search")
    require(
        len(experiment.seeds) == 1,
        f"a search generates its seeds from one: give one in --seeds, not {len(experiment.seeds)}",
    )
    directory = get_search_directory(experiment)

    @contextlib.contextmanager
    def open_problems(data: str) -> Iterator[tuple[list[SearchProblem], str]]:
        evaluate = experiment.evaluate if data == "test" else "validation"
        split_experiment = dataclasses.replace(experiment, evaluate=evaluate, orders=1, out=None)
        prepared = setup.prepare_experiment(split_experiment)
        journal_directory = directory / SEARCH / data
        require_metric(experiment.metric, get_metric_names(prepared.stream.head.regression))
        require_validation_data(prepared.stream, prepared.methods)
        with _open_journal(journal_directory, prepared.settings, prepared.methods) as journal:
            if class_orders:
                make_runner = functools.partial(_make_runner, split_experiment, progress)
                problems = classes.make_problems(
                    split_experiment, prepared, journal_directory, make_runner
                )
            else:
                run_trials = _make_runner(split_experiment, progress, prepared, journal)
                fixed_first = prepared.stream.head.fixed_first
                problems = [
                    _make_problem(method, fixed_first, run_trials) for method in prepared.methods
                ]
            yield problems, experiment.metric

    return _search_and_confirm(open_problems, budget, experiment.seeds[0], directory)


def get_search_directory(experiment: Experiment) -> Path:
    """Returns `experiment.out`, or else a directory name derived from the settings."""
    settings = {name: str(value) for name, value in experiment.settings().items()}
    return experiment.folder(settings, prefix="search-")


def _search_and_confirm(
    open_problems: OpenProblems, budget: int, seed: int, directory: Path | None
) -> pd.DataFrame:
    """Searches on validation data, then confirms the selected orders on test data.

    The orders of all methods are selected before the test data is loaded. In search.csv, the rows
    of methods outside this search are preserved.
    """
    if directory:
        require_run_directory(directory)
    with open_problems("validation") as (problems, metric):
        for problem in problems:
            rounds.count_confirmation_seeds(problem, budget)
        selected_orders = {
            p.method: rounds.search_extremes(p, budget, metric, seed) for p in problems
        }
        if directory:
            write_json(
                directory / SEARCH / "picks.json",
                {m: p._asdict() for m, p in selected_orders.items()},
            )
    with open_problems("test") as (problems, metric):
        rows = [rounds.confirm_orders(p, selected_orders[p.method], metric, seed) for p in problems]
        table = pd.DataFrame(itertools.chain(*rows))
        if directory:
            previous_table = (
                read_table(directory, SEARCH) if (directory / "search.csv").exists() else table
            )
            other_method_rows = previous_table[~previous_table["method"].isin(selected_orders)]
            write_tables(directory, {SEARCH: pd.concat([*filter(len, [other_method_rows]), table])})
    return table


@contextlib.contextmanager
def _open_journal(
    directory: Path | None, settings: dict[str, Any], methods: Sequence[Method]
) -> Iterator[Journal]:
    """Yields the journal of the run directory `directory`, or an in-memory one for None."""
    descriptions = {method.name: method.describe() for method in methods}
    with (
        open_run(directory, SEARCH, settings, descriptions)
        if directory
        else contextlib.nullcontext()
    ):
        yield Journal(directory)


def _make_runner(
    experiment: Experiment, progress: bool, prepared: setup.PreparedExperiment, journal: Journal
) -> Callable[[Method, Sequence[Trial]], Outcome]:
    """Returns `(method, trials) -> Outcome`, which runs trials on `prepared.stream`."""
    devices = choose_devices(experiment.devices)
    executor = Executor(SupervisedWorkload(prepared.stream), devices, experiment.lanes)

    def read_outcome(plan: Plan, journal: Journal) -> Outcome:
        results = tabulate_results([plan.runs[0].method], prepared.stream, plan, journal, executor)
        return Outcome(
            results.runs, results.accuracy.assign(score=results.accuracy["accuracy"]), results.folds
        )

    return functools.partial(_run_trials, executor, journal, read_outcome, progress)


def _run_trials(
    executor: Executor,
    journal: Journal,
    read_outcome: Callable[[Plan, Journal], Outcome],
    progress: bool,
    method: Method,
    trials: Sequence[Trial],
) -> Outcome:
    """Runs `method` on each `(seed, order)` in `trials`, with no final checkpoints."""
    plan = plan_runs((method, *trial) for trial in sorted(trials))
    execute_plan(executor, plan, journal, 0, progress)
    return read_outcome(plan, journal)


def _make_problem(
    method: Method, fixed_count: int, run_trials: Callable[[Method, Sequence[Trial]], Outcome]
) -> SearchProblem:
    """Returns the search problem of `method`, whose first `fixed_count` tasks do not move."""

    def count_trainings(trials: Sequence[Trial]) -> int:
        return plan_runs((method, *trial) for trial in trials).training_count

    steps = tuple(itertools.accumulate(method.groups))
    is_order_free = method.is_order_free or method.pooled
    return SearchProblem(
        method.name,
        steps,
        int(fixed_count),
        is_order_free,
        count_trainings,
        functools.partial(run_trials, method),
    )
