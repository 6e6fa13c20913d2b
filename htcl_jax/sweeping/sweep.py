"""The `Sweep` class, which runs every method on every task order with every seed."""

from collections.abc import Mapping, Sequence
from typing import Any

from continual_jax.errors import (
    require,
    require_at_least,
    require_between,
    require_distinct,
    require_seeds,
)
from continual_jax.runs.devices import choose_devices
from continual_jax.stream import Stream
from htcl_jax.methods.method import Method
from htcl_jax.orders import Order, format_order, require_orders
from htcl_jax.study.results import Results, tabulate_results
from htcl_jax.study.scores import get_metric_names, require_metric
from htcl_jax.sweeping.estimate import Estimate, estimate_cost
from htcl_jax.sweeping.execution import execute_plan, select_checkpoints
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.hosts import ProcessGroup
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import make_plan
from htcl_jax.sweeping.supervised import SupervisedWorkload

_MAX_EVALUATIONS_PER_TASK = 100


class Sweep:
    """A validated and planned sweep. Nothing is trained until `run` is called.

    Args:
      stream: the tasks.
      methods: the methods to compare, all built on one network.
      orders: permutations of the task ids.
      seeds: each determines the initial weights, the shuffles and the replay buffer's sampling.
      devices: the number of accelerators, or CPU cores, that train in parallel. By default all.
      lanes: the maximum `vmap` width on each device. By default 1 on a CPU, where more is slower,
        and otherwise as many nodes as are ready and fit in memory.
      keep_mb: the maximum total size of the checkpoints in MB, with priority to final models. By
        default every final model is checkpointed.
      metric: the metric whose standard deviation over orders is the summary's `order_std`.
      anytime: the number of evaluations during each task, for single-epoch methods.

    Attributes:
      plan: the graph of nodes to compute.
      executor: computes the nodes, and caches the compiled programs.

    Raises:
      UserError: if an argument is invalid.
    """

    def __init__(
        self,
        stream: Stream,
        methods: Sequence[Method],
        orders: Sequence[Order],
        seeds: Sequence[int] = (0,),
        devices: int | None = None,
        lanes: int | None = None,
        keep_mb: float | None = None,
        metric: str = "accuracy",
        anytime: int = 1,
    ) -> None:
        orders = [tuple(map(int, order)) for order in orders]
        _validate_arguments(stream, methods, orders, seeds)
        require_metric(metric, get_metric_names(stream.head.regression))
        require_at_least(1, lanes=1 if lanes is None else lanes)
        require_at_least(0, keep_mb=keep_mb)
        require_between(1, _MAX_EVALUATIONS_PER_TASK, anytime=anytime)
        for method in methods if anytime > 1 else ():
            required_settings = {"epochs": 1, "schedule": "constant"}
            has_required_settings = all(
                method.settings.get(name, value) == value
                for name, value in required_settings.items()
            )
            require(
                has_required_settings and max(method.groups) == 1 and not method.stages,
                f"--anytime follows one pass over one task at a time, at a constant rate, and "
                f"{method.name} does not: give --epochs 1 and no wrapper",
            )
        self.plan = make_plan(methods, orders, list(map(int, seeds)), anytime)
        self._stream, self._methods, self._metric, self._keep_mb = stream, methods, metric, keep_mb
        self.executor = Executor(SupervisedWorkload(stream), choose_devices(devices), lanes)

    def run(
        self,
        journal: Journal | None = None,
        progress: bool = False,
        team: ProcessGroup | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Results:
        """Computes the nodes that `journal` lacks, and returns the result tables.

        Args:
          journal: has the results so far, and receives the new ones. By default, records and
            checkpoints are stored in memory.
          progress: whether to show a progress bar.
          team: the processes of a distributed sweep. All call this method and get the tables, but
            only process 0 stores the states.
          settings: values that must be equal in all processes of `team`.
        """
        journal = Journal() if journal is None else journal
        execute_plan(self.executor, self.plan, journal, self._keep_mb, progress, team, settings)
        return tabulate_results(
            self._methods, self._stream, self.plan, journal, self.executor, self._metric
        )

    def estimate(self, journal: Journal | None = None) -> Estimate:
        """Returns the training count, memory and disk space that `run(journal)` would need."""
        journal = Journal() if journal is None else journal
        plan = select_checkpoints(self.plan, journal, self._keep_mb)
        return estimate_cost(self._methods, plan, self.executor, journal)


def _validate_arguments(
    stream: Stream, methods: Sequence[Method], orders: Sequence[Order], seeds: Sequence[int]
) -> None:
    """Raises `UserError` unless `methods`, `orders` and `seeds` are valid for `stream`."""
    require_distinct("method", [method.name for method in methods])
    require_orders(orders, stream.tasks)
    require_seeds(seeds)
    for order in orders:
        require(
            not stream.head.fixed_first or order[0] == 0,
            f"the order {format_order(order)} must start with task 0, the --first-task",
        )
    require_validation_data(stream, methods)


def require_validation_data(stream: Stream, methods: Sequence[Method]) -> None:
    """Raises `UserError` if a method searches orderings and a task has no validation data."""
    for method in methods:
        is_searched = method.search and max(method.groups) > 1
        require(
            not is_searched or all(len(split.y) for split in stream.validation),
            f"{method.name} picks orderings on validation data, so validation must be above 0",
        )
