"""Restores the state of a finished node, or recomputes and verifies it if it has no checkpoint."""

import logging

import numpy as np

from continual_jax.errors import require
from continual_jax.runs.checkpoints import Arrays
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import GroupNodes, Node, Plan, Run, find_ancestors

_LOSS_TOLERANCE = 1e-4  # Relative, for records that have no checksum.


def load_checkpointed_state(journal: Journal, key: str, allow_inexact: bool) -> Arrays:
    """Returns the checkpoint of the node `key`.

    Raises:
      UserError: if its checksum is not the recorded one, unless `allow_inexact` is true.
    """
    _require_exact(key not in journal.inexact_keys, allow_inexact)
    return journal.load_state(key)


def recover_state(
    plan: Plan,
    executor: Executor,
    journal: Journal,
    run: Run,
    group_nodes: GroupNodes,
    node: Node,
    allow_inexact: bool = False,
) -> Arrays:
    """Returns the state of `node`, from its checkpoint or recomputed from the nearest earlier ones.

    Args:
      plan: contains the nodes of `run`.
      executor: recomputes nodes.
      journal: has their records, and any checkpoints.
      run: the run that `node` belongs to.
      group_nodes: the group of `run` that `node` belongs to.
      node: one of `group_nodes.states`.
      allow_inexact: whether to return, with a warning, a state that differs from the recorded one.

    Raises:
      UserError: if the run diverged or is unfinished, or if the state differs from the recorded
        one and `allow_inexact` is false.
    """
    evaluation = journal.records.get(group_nodes.evaluation.key, {})
    require("diverged" not in evaluation, f"this run diverged while {evaluation.get('diverged')}")
    require(evaluation, "this run has not finished: run the command again")
    if node.key in journal:
        return load_checkpointed_state(journal, node.key, allow_inexact)
    checksum = journal.records[node.key].get("checksum")
    # Without a checksum, the whole group is recomputed, so its accuracies verify the state.
    target_nodes = (node, group_nodes.evaluation) if checksum is None else (node,)
    earlier_groups = run.group_nodes[: run.group_nodes.index(group_nodes)]
    checkpointed_nodes = {
        n for group in earlier_groups for n in (group.winner, *group.levels) if n.key in journal
    }
    required_nodes = find_ancestors(target_nodes, checkpointed_nodes.__contains__)
    scratch_journal = Journal()
    states = {n.key: journal.load_state(n.key) for n in required_nodes & checkpointed_nodes}
    scratch_journal.commit({key: {} for key in states}, states, {})
    # The same width on the same kind of device reproduces the floating-point rounding.
    records = {n: journal.records.get(n.key, {}) for n in required_nodes}
    device_kind = executor.devices[0].device_kind
    widths = {
        n: record["width"] if record.get("device") == device_kind else 0
        for n, record in records.items()
    }
    executor.run(
        Plan([], [n for n in plan.nodes if n in required_nodes], {node: None}),
        scratch_journal,
        widths={n: max(width, 1) for n, width in widths.items()} if any(widths.values()) else None,
    )
    require(
        node.key in scratch_journal,
        f"node {node.key} has no checkpoint, and recomputing it diverged",
    )
    if checksum is None:
        _require_exact(_has_recorded_metrics(scratch_journal, journal), allow_inexact)
    else:
        _require_exact(scratch_journal.records[node.key]["checksum"] == checksum, allow_inexact)
    return scratch_journal.load_state(node.key)


def _has_recorded_metrics(scratch_journal: Journal, journal: Journal) -> bool:
    """Returns whether each `loss` and `correct` in `scratch_journal` matches that in `journal`."""
    return all(
        np.allclose(record[name], journal.records[key].get(name, np.nan), tolerance, 1e-7)
        for key, record in scratch_journal.records.items()
        for name, tolerance in (("loss", _LOSS_TOLERANCE), ("correct", 1e-6))
        if name in record
    )


def _require_exact(is_exact: bool, allow_inexact: bool) -> None:
    """Raises `UserError` if not `is_exact`, or only logs a warning if `allow_inexact` is true."""
    message = (
        "this state had no checkpoint, and recomputing it gave other weights than were recorded"
    )
    require(
        is_exact or allow_inexact,
        f"{message}: use the code, hardware and libraries in run.json, or pass allow_inexact=True",
    )
    if not is_exact:
        logging.getLogger(__name__).warning("note: %s", message)
