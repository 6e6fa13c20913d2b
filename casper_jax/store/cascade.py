"""The Python API: a store of named networks."""

import contextlib
import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from casper_jax import seeded
from casper_jax.codes import coding
from casper_jax.store import adding, file, merging, root
from casper_jax.store.reading import Reader
from casper_jax.store.records import Record, StoreState
from casper_jax.store.settings import Settings
from casper_jax.store.sources import TaskNetwork
from casper_jax.store.tree_spec import match_leaves, stack_leaves
from continual_jax.errors import UserError, require, require_known
from continual_jax.runs import terminal
from continual_jax.runs.locks import hold_lock
from continual_jax.runs.run_directory import write_atomically
from continual_jax.type_aliases import Params, PyTree

_MAX_NAME_LENGTH = 1000
_LOCK_TIMEOUT_SECONDS = 600


class LossWarning(UserWarning):
    """Warns that networks exceed their tolerance, in a cascade with `residuals=False`."""


class NetworkSummary(NamedTuple):
    """The code, size and error of one stored network.

    Attributes:
      name: the network's name.
      in_root: whether the root hypernetwork generates it.
      measure: `weights`, `outputs`, `each output`, `decisions` or `metric`.
      error: a conservative estimate of the error in `measure`.
      tolerance: the maximum error allowed in `measure`.
      weights: the number of values in all its leaves.
      code: `exact`, `rounded`, `low-rank`, `basis` or `root`.
      bytes: its stored size, excluding the header and shared starts, bases and root.
      metadata: the metadata that it was added with.
      raw_bytes: the size of its leaves in their original dtypes.
    """

    name: str
    in_root: bool
    measure: str
    error: float
    tolerance: float
    weights: int
    code: str
    bytes: int
    metadata: Any
    raw_bytes: int

    @property
    def ratio(self) -> float:
        """The compression ratio, `raw_bytes` / `bytes`."""
        return self.raw_bytes / max(self.bytes, 1)


class Cascade:
    """A store of named networks, each in the smallest code whose error is within its tolerance.

    An operation that fails leaves the store unchanged.

    Args:
      **settings: fields of `Settings`. Any other than `tolerance`, `max_bytes` and `seed` enables
        a root hypernetwork, as in the paper.

    Examples:
      >>> import numpy as np
      >>> x, params = np.random.default_rng(0).normal(size=(2, 500, 8)).astype("float32")
      >>> store = Cascade()
      >>> store.add("unchecked", params)
      >>> store.add("checked", params[:8], apply=lambda w, x: x @ w, inputs=x)
      >>> [network.code for network in store.describe()]
      ['exact', 'rounded']
      >>> store.get("checked").shape
      (8, 8)
    """

    def __init__(self, **settings: Any) -> None:
        for name in settings:
            require_known("setting", name, Settings.__dataclass_fields__)
        overrides: Any = (
            {} if settings.keys() - {"tolerance", "max_bytes", "seed"} else {"steps": 0}
        )
        self._start: str | Path | None = None
        self._set_state(StoreState(Settings(**settings | overrides), 0, None, {}, {}))
        self._last_synced_states: dict[Path, StoreState] = {}  # By file, as last read or written.

    @classmethod
    def load(cls, path: str | os.PathLike[str], start: str | Path | None = None) -> Cascade:
        """Opens a store and verifies its checksum. Networks are decoded only by `get`.

        Args:
          path: a file that `save` wrote.
          start: a path or hub name that overrides the location of a start stored by reference.

        Raises:
          UserError: if the file is missing, damaged or of a newer format.
        """
        cascade = cls()
        cascade._start = start
        cascade._set_state(file.read_store(Path(path)))
        cascade._last_synced_states[Path(path).resolve()] = cascade.state
        return cascade

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes the store to one file atomically, preserving an existing file's permissions.

        The store is merged with the file: networks that other handles saved there are preserved and
        added to this handle, and those that this handle removed are removed from the file.

        Args:
          path: the file to write.
          overwrite: whether to replace the file's contents instead of merging.

        Raises:
          UserError: if the merge conflicts, as when both sides changed one network, if `path` is
            not a store, or if the result exceeds `max_bytes`.
        """
        path, state = Path(path).resolve(), self._reader.state
        require(not path.is_dir(), f"{path} is a directory: give the name of a file")
        path.parent.mkdir(parents=True, exist_ok=True)
        message = f"another process has been writing {path} for {_LOCK_TIMEOUT_SECONDS} seconds"
        with hold_lock(path.with_name(f".{path.name}.lock"), _LOCK_TIMEOUT_SECONDS, message):
            if path.exists() and path.stat().st_size:
                require(file.is_store(path), f"{path} is not a Casper store: choose another name")
                if overwrite:
                    with contextlib.suppress(UserError):  # A damaged file has nothing to record.
                        state = merging.overwrite_state(state, file.read_store(path))
                else:
                    state = merging.merge_states(
                        self._last_synced_states.get(path), state, file.read_store(path), str(path)
                    )
            data = file.serialise(state)
            if state.entries != self._reader.state.entries:
                _require_within_max_bytes(len(data), self.settings)
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(data)
        self._set_state(state)
        self._last_synced_states[path] = self.state

    def add(self, name: str, params: Params, **options: Any) -> None:
        """Stores `params` under the unused `name`. `options` are fields of `TaskNetwork`."""
        self.add_many({name: TaskNetwork(params, **options)})

    def add_many(
        self, networks: Mapping[str, TaskNetwork | Params], progress: bool = False
    ) -> None:
        """Stores several networks, with a single refit of the root if there is one.

        Args:
          networks: a `TaskNetwork` or a pytree of parameters for each unused name.
          progress: whether to show a progress bar.
        """
        for name in networks:
            self._require_unused_name(name)
        task_networks = {
            n: v if isinstance(v, TaskNetwork) else TaskNetwork(v) for n, v in networks.items()
        }
        self._store_networks(task_networks, progress)

    def replace(self, name: str, params: Params, **options: Any) -> None:
        """Replaces the network `name` with retrained `params` of the same shapes (Appendix A.7).

        `options` are fields of `TaskNetwork`. The tolerance, `exact` patterns, metadata and files
        default to those of the replaced network.
        """
        self._require_existing_name(name)
        match_leaves(self._reader.state.entries[name].tree_spec, params, f"the new {name!r}")
        self._store_networks({name: TaskNetwork(params, **options)})

    def remove(self, name: str) -> None:
        """Removes the network `name`, and any start, basis or root that no other network uses."""
        self._require_existing_name(name)
        self._set_entries({key: e for key, e in self._reader.state.entries.items() if key != name})

    def rename(self, name: str, new_name: str) -> None:
        """Renames the network `name` to `new_name`, without recoding it."""
        self._require_existing_name(name)
        self._require_unused_name(new_name)
        self._set_entries(
            {new_name if k == name else k: e for k, e in self._reader.state.entries.items()}
        )

    def get(self, name: str, like: PyTree = None) -> Params:
        """Returns the network `name`, with its original structure, shapes and dtypes.

        Args:
          name: the name of a stored network.
          like: a pytree of the same structure. After `load`, it is required for containers other
            than dicts, lists, tuples, named tuples and Flax's `FrozenDict`.
        """
        self._require_existing_name(name)
        with jax.ensure_compile_time_eval():  # Under the caller's `jit` it is a constant.
            return self._reader.rebuild_tree(name, like)

    def get_many(self, names: Iterable[str], like: PyTree = None) -> Params:
        """Returns the networks `names`, stacked along a new leading axis for `vmap`.

        They must have the same structure, and `like` is as in `get`. A 64-bit leaf is a NumPy array
        unless `jax_enable_x64` is set, since JAX would narrow it.
        """
        names = list(names)
        require(names, "give at least one name")
        params_by_name = {name: self.get(name, like) for name in dict.fromkeys(names)}
        for name, params in params_by_name.items():
            match_leaves(
                self._reader.state.entries[names[0]].tree_spec, params, f"network {name!r}"
            )
        return jax.tree.map_with_path(stack_leaves, *map(params_by_name.get, names))

    def metadata(self, name: str) -> Any:
        """Returns the metadata that the network `name` was added with, or None."""
        self._require_existing_name(name)
        return json.loads(self._reader.state.entries[name].metadata)

    def get_files(self, name: str) -> dict[str, bytes]:
        """Returns the `files` that the network was added with, by relative path."""
        self._require_existing_name(name)
        files = self._reader.state.entries[name].files
        return {path: coding.decompress(data) for path, data in files}

    def initial(self, params: Params) -> Params:
        """Returns `params` with its kernels reinitialised from the store's seed, at LeCun scale.

        Networks trained from these weights compress well, and this start takes no bytes.
        """
        return seeded.initialise_tree(params, self.settings.seed)

    def describe(self) -> list[NetworkSummary]:
        """Returns a summary of each network.

        The error of a network in the root is re-estimated from its sketch.
        """
        summaries = []
        for name, entry in self._reader.state.entries.items():
            in_root, error = entry.code == "root", entry.error
            if in_root:
                error = root.estimate_error_from_sketch(
                    self._reader.state, entry, self._reader.decode_arrays(name)
                )
            error_fields = (entry.measure, error, entry.tolerance)
            size_fields = (entry.tree_spec.size, entry.code, sum(map(len, entry.blobs)))
            summaries.append(
                NetworkSummary(
                    name,
                    in_root,
                    *error_fields,
                    *size_fields,
                    self.metadata(name),
                    entry.tree_spec.raw_bytes,
                )
            )
        return summaries

    @property
    def state(self) -> StoreState:
        """The records, for analysis. Later changes to the store do not affect them."""
        self._is_state_shared = True
        return self._reader.state

    @property
    def settings(self) -> Settings:
        """The settings that the store was created with."""
        return self._reader.state.settings

    @property
    def levels(self) -> int:
        """The number of levels of hypernetworks, or 0 if there is no root."""
        return self._reader.state.levels

    @property
    def stored_bytes(self) -> int:
        """The size of the file that `save` would write."""
        return len(file.serialise(self._reader.state))

    def __len__(self) -> int:
        return len(self._reader.state.entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._reader.state.entries)

    def __contains__(self, name: object) -> bool:
        return name in self._reader.state.entries

    def _require_existing_name(self, name: str) -> None:
        require(isinstance(name, str), f"a name must be text, not {name!r:.60}")
        require_known("network", name, self._reader.state.entries)

    def _require_unused_name(self, name: str) -> None:
        require(
            isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH,
            f"a name must be text of 1 to {_MAX_NAME_LENGTH} characters, not {name!r:.60}",
        )
        require(name not in self, f"there is already a network {name!r}: use replace")

    def _set_state(self, state: StoreState, size_bound: float = math.inf) -> None:
        """Replaces the current state. `size_bound` is an upper bound on its file size in bytes."""
        self._reader = Reader(state, self._start)
        self._size_bound = size_bound
        self._is_state_shared = False

    def _set_entries(self, entries: dict[str, Record]) -> None:
        """Replaces the entries, recording superseded versions and dropping unused shared data."""
        state = self._reader.state
        self._set_state(
            state._replace(entries=entries).record_superseded(state.entries).drop_unused_data()
        )

    def _store_networks(self, networks: Mapping[str, TaskNetwork], progress: bool = False) -> None:
        """Adds or replaces `networks`, and rolls the entries back on any exception."""
        initial_state = self._reader.state
        entries = dict(initial_state.entries) if self._is_state_shared else initial_state.entries
        previous_entries = {name: entries.get(name) for name in networks}
        try:
            with terminal.show_progress(
                "adding", 100 * len(networks) * progress
            ) as advance_progress:
                state = adding.add_networks(
                    initial_state._replace(entries=entries), networks, advance_progress
                )
            size_bound = self._check_size(state, networks, is_in_place=state.entries is entries)
            _warn_if_beyond_tolerance(state)
        except BaseException:
            for name, record in previous_entries.items():
                if record is None:
                    entries.pop(name, None)
                else:
                    entries[name] = record
            raise
        self._set_state(state, size_bound)

    def _check_size(self, state: StoreState, names: Iterable[str], is_in_place: bool) -> float:
        """Checks `state` against `max_bytes`, and returns an upper bound on its file's size.

        The whole store is serialised only if the bound exceeds the limit, or shared parts changed.
        """
        if (max_bytes := self.settings.max_bytes) is None:
            return math.inf
        initial_state = self._reader.state
        added_state = StoreState(
            self.settings, 0, None, {}, {name: state.entries[name] for name in names}
        )
        size = self._size_bound + len(file.serialise(added_state))
        has_same_parts = state.starts is initial_state.starts and state.bases is initial_state.bases
        if size > max_bytes or not (is_in_place and has_same_parts):
            size = len(file.serialise(state))
            _require_within_max_bytes(size, self.settings)
        return size


def _require_within_max_bytes(file_bytes: float, settings: Settings) -> None:
    max_bytes = settings.max_bytes or math.inf
    message = f"the store would grow to {file_bytes:,} bytes, past max_bytes = {max_bytes:,}"
    require(file_bytes <= max_bytes, f"{message}: nothing was changed")


def _warn_if_beyond_tolerance(state: StoreState) -> None:
    if state.settings.residuals:
        return
    if degraded_names := [name for name, e in state.entries.items() if e.error > e.tolerance]:
        warnings.warn(
            f"{len(degraded_names)} of {len(state.entries)} networks, such as "
            f"{degraded_names[0]!r}, are beyond their tolerance, as residuals are off",
            LossWarning,
            stacklevel=4,
        )
