"""Stores the records and states of a sweep's finished nodes, in memory or in a run directory."""

import collections
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from continual_jax.errors import require
from continual_jax.runs import checkpoints
from continual_jax.runs.checkpoints import Arrays
from continual_jax.runs.run_directory import read_json, write_json

Record = dict[str, Any]
States = Mapping[str, Arrays]


class _Location(NamedTuple):
    """The position of a saved state: one row of one stack in an Orbax checkpoint."""

    directory: str  # Of an Orbax checkpoint, relative to the run directory.
    stack: str
    row: int


class Journal:
    """The records and saved states of finished nodes, by node key.

    A state is saved either as a checkpoint, which is permanent, or in the frontier, which has the
    states that pending nodes will read, so that an interrupted sweep can resume.

    With a directory, commit `n` writes `checkpoints/n` and `frontier/n`, and then `results/n.json`,
    which makes the commit valid. Only frontier directories are ever removed. A checkpoint that the
    user has deleted is treated as never saved, so its states are recomputed when they are needed.

    One thread may `commit` while another reads.

    Args:
      directory: the run directory, whose existing commits are loaded. With None, results are
        stored in memory.

    Attributes:
      records: the JSON values that each node reported.
      inexact_keys: the nodes whose checkpoint was recomputed, and has another checksum than
        their record.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self.records: dict[str, Record] = {}
        self.inexact_keys: set[str] = set()
        self._directory = directory
        self._in_memory_states: dict[str, Arrays] = {}
        self._checkpoint_locations: dict[str, _Location] = {}
        self._frontier_locations: dict[str, _Location] = {}
        self._last_commit_number = 0
        self._cached_checkpoint: tuple[str, dict[str, Any]] = ("", {})
        for path in sorted(directory.glob("results/*.json")) if directory else ():
            self._index_commit(path.stem, read_json(path))

    def __contains__(self, key: str) -> bool:
        """Returns whether the node `key` has a checkpoint. The frontier does not count."""
        return key in self._checkpoint_locations or key in self._in_memory_states

    @property
    def is_persistent(self) -> bool:
        """Whether the journal is on disk, so that a later process can resume from it."""
        return self._directory is not None

    @property
    def frontier_keys(self) -> Collection[str]:
        """The keys of the nodes whose states are saved only until their consumers have finished."""
        return self._frontier_locations.keys()

    def load_state(self, key: str) -> Arrays:
        """Returns the arrays of the node `key`, from its checkpoint or from the frontier."""
        if key in self._in_memory_states:
            return self._in_memory_states[key]
        assert self._directory is not None
        directory, stack, row = self._checkpoint_locations.get(key) or self._frontier_locations[key]
        if self._cached_checkpoint[0] != directory:
            self._cached_checkpoint = (
                directory,
                checkpoints.load_checkpoint(self._directory / directory),
            )
        return {
            name: np.array(rows[row]) for name, rows in self._cached_checkpoint[1][stack].items()
        }

    def count_checkpoint_bytes(self) -> int:
        """Returns the total size in bytes of the checkpoints, excluding the frontier."""
        if self._directory is None:
            return sum(
                array.nbytes
                for arrays in self._in_memory_states.values()
                for array in arrays.values()
            )
        return sum(path.stat().st_size for path in (self._directory / "checkpoints").rglob("*"))

    def require_space(self, byte_count: int) -> None:
        """Raises `UserError` unless `byte_count` bytes of disk or memory are free."""
        if self._directory is None:
            free_bytes, medium = psutil.virtual_memory().available, "memory"
        else:
            free_bytes = shutil.disk_usage(self._directory).free
            medium = f"disk in {self._directory}"
        require(
            byte_count <= free_bytes,
            f"this sweep's checkpoints need {byte_count / 1e6:,.0f} MB of {medium}, and "
            f"{free_bytes / 1e6:,.0f} MB is free: free some space, or limit them with --keep-mb",
        )

    def commit(
        self,
        records: Mapping[str, Record],
        checkpoint_states: States,
        frontier_states: States,
        retained_keys: Collection[str] | None = None,
    ) -> None:
        """Adds records and states atomically. An existing record is never overwritten.

        Args:
          records: the new records, by node key.
          checkpoint_states: the states to save permanently.
          frontier_states: the states to add to the frontier. An in-memory journal ignores them.
          retained_keys: the existing frontier keys that stay in the frontier. By default all do.
        """
        inexact_checksums = {
            key: records[key].get("checksum")
            for key in checkpoint_states.keys() & records.keys() & self.records.keys()
            if records[key].get("checksum") != self.records[key].get("checksum")
        }
        records = {key: record for key, record in records.items() if key not in self.records}
        if self._directory is None:
            self.records |= records
            self._in_memory_states |= checkpoint_states
            self.inexact_keys.update(inexact_checksums)
            return
        commit_name = f"{self._last_commit_number + 1:06}"
        entry = {
            "records": records,
            "checkpoints": _write_states(
                self._directory / "checkpoints" / commit_name, checkpoint_states
            ),
            "frontier": _write_states(self._directory / "frontier" / commit_name, frontier_states),
            "earlier_frontier": {
                key: location
                for key, location in self._frontier_locations.items()
                if retained_keys is None or key in retained_keys
            },
            "inexact": inexact_checksums,
        }
        (self._directory / "results").mkdir(exist_ok=True)
        write_json(self._directory / "results" / f"{commit_name}.json", entry)
        self._index_commit(commit_name, entry)
        referenced_directories = {
            self._directory / location.directory for location in self._frontier_locations.values()
        }
        for path in set(self._directory.glob("frontier/*")) - referenced_directories:
            shutil.rmtree(path)

    def _index_commit(self, commit_name: str, entry: dict[str, Any]) -> None:
        """Updates the in-memory indices with `entry`, the content of `results/COMMIT_NAME.json`."""

        def find_locations(kind: str, earlier_locations: Mapping[str, Any]) -> dict[str, _Location]:
            assert self._directory is not None
            locations = {key: _Location(*location) for key, location in earlier_locations.items()}
            locations |= {
                key: _Location(f"{kind}/{commit_name}", *position)
                for key, position in entry[kind].items()
            }
            directories = {location.directory for location in locations.values()}
            existing_directories = {
                directory for directory in directories if (self._directory / directory).exists()
            }
            return {
                key: location
                for key, location in locations.items()
                if location.directory in existing_directories
            }

        self.records |= entry["records"]
        self._checkpoint_locations |= find_locations("checkpoints", {})
        self._frontier_locations = find_locations("frontier", entry.get("earlier_frontier", {}))
        self.inexact_keys -= entry["checkpoints"].keys()
        self.inexact_keys.update(entry.get("inexact", ()))
        self._last_commit_number = int(commit_name)


def _write_states(path: Path, states: States) -> dict[str, list[Any]]:
    """Saves `states` as one checkpoint at `path`, and returns `[stack name, row]` for each key.

    States with equal shapes and dtypes are stacked, since Orbax's overhead is per array.
    """
    keys_by_shape = collections.defaultdict(list)
    for key, arrays in states.items():
        keys_by_shape[tuple((name, a.shape, a.dtype) for name, a in arrays.items())].append(key)
    stacks = {}
    locations: dict[str, list[Any]] = {}
    for stack_index, keys in enumerate(keys_by_shape.values()):
        stack_name = f"stack{stack_index}"
        # Orbax cannot save arrays with no elements.
        names = [name for name, array in states[keys[0]].items() if array.size]
        stacks[stack_name] = {name: np.stack([states[key][name] for key in keys]) for name in names}
        locations |= {key: [stack_name, row] for row, key in enumerate(keys)}
    shutil.rmtree(path, ignore_errors=True)  # An interrupted commit may have created it.
    if stacks:
        checkpoints.save_checkpoint(path, stacks)
    return locations
