"""Runs a plan from start to end: selects its checkpoints, checks free space, and executes it."""

from collections.abc import Mapping
from typing import Any

from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.hosts import ProcessGroup
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import Plan

_DEFAULT_CHECKPOINT_BUDGET_BYTES = 2000e6  # Limits the groups' winner and level states.


def select_checkpoints(plan: Plan, journal: Journal, keep_mb: float | None) -> Plan:
    """Returns `plan` with `checkpoint_nodes` reduced to those that will be added to `journal`.

    If not all states fit, no finished node is recomputed for the sake of an optional checkpoint.

    Args:
      plan: its `checkpoint_nodes` are the candidates, in descending priority.
      journal: its existing checkpoints count towards the limit.
      keep_mb: the maximum total size of the checkpoints, in MB. With None, every final model is
        checkpointed, and other states while the total is within a default budget.
    """
    final_nodes = {run.group_nodes[-1].deployed for run in plan.runs} if keep_mb is None else set()
    free_bytes = _DEFAULT_CHECKPOINT_BUDGET_BYTES if keep_mb is None else keep_mb * 1e6
    free_bytes -= journal.count_checkpoint_bytes()
    missing_nodes = [node for node in plan.checkpoint_nodes if node.key not in journal]
    has_space_for_all = sum(node.operation.nbytes for node in missing_nodes) <= free_bytes
    selected_nodes = []
    for node in missing_nodes:
        if node in final_nodes or has_space_for_all or node.key not in journal.records:
            free_bytes -= node.operation.nbytes
            if node in final_nodes or free_bytes >= 0:
                selected_nodes.append(node)
    return plan._replace(checkpoint_nodes=dict.fromkeys(selected_nodes))


def execute_plan(
    executor: Executor,
    plan: Plan,
    journal: Journal,
    keep_mb: float | None,
    progress: bool,
    process_group: ProcessGroup | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Computes the nodes of `plan` that `journal` lacks.

    Args:
      executor: has the workload and this process's devices.
      plan: the nodes to compute.
      journal: has the results so far, and receives the new ones.
      keep_mb: as for `select_checkpoints`.
      progress: whether to show a progress bar.
      process_group: the processes of a distributed sweep, or None for a single process.
      settings: values that must be equal in all of those processes.

    Raises:
      UserError: before any training, if the checkpoints would not fit on disk or in memory.
    """
    plan = select_checkpoints(plan, journal, keep_mb)
    if process_group is None or process_group.is_primary:
        live_bytes = journal.is_persistent and executor.estimate_live_bytes(plan, journal)
        # A commit writes the new frontier before it removes the old one.
        journal.require_space(
            sum(node.operation.nbytes for node in plan.checkpoint_nodes) + 2 * live_bytes
        )
    if process_group is None:
        executor.run(plan, journal, progress)
    else:
        process_group.run(executor, plan, settings or {}, journal, progress)
