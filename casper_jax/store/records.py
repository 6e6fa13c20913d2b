"""The records of a store. They are immutable: an addition creates new ones."""

import hashlib
import json
from collections.abc import Mapping
from typing import Literal, NamedTuple

from casper_jax.codes.coding import CodedArrays
from casper_jax.hypernetworks.network import Hypernetwork
from casper_jax.store.references import Reference
from casper_jax.store.settings import Settings
from casper_jax.store.tree_spec import TreeSpec

SEEDED_START = "seeded"
MAX_SUPERSEDED = 256  # A file lists only the latest versions, to bound its size.
# Multipliers of a sketched error, by measure. The root is fitted to the same estimate of output
# error that checks it, so each refit moves some error into directions that it underestimates.
ERROR_SAFETY_FACTORS = {"outputs": 2, "weights": 1}

Measure = Literal["weights", "outputs", "each output", "decisions", "metric"]


class RootPayload(NamedTuple):
    """The data stored for a network that the root generates. Field names are keys in the file."""

    slot: int
    scales: tuple[float, ...]  # The multiplier of each generated array.
    orders: CodedArrays  # The order of each hidden layer's nodes, if they were rearranged.
    sensitivities: CodedArrays
    sketch: CodedArrays  # The count sketch of the original network.


class Record(NamedTuple):
    """One network: `shrinks` times its start, plus the root's output or a residual.

    The field names other than `tree_spec` and `payload` are keys in the file's header.
    """

    tree_spec: TreeSpec
    start: str  # `SEEDED_START`, or a key of `StoreState.starts`.
    shrinks: tuple[float, ...]  # The multiplier of each lossy leaf's start.
    measure: Measure
    tolerance: float
    error: float  # As last measured or estimated, against the original network.
    payload: RootPayload | CodedArrays  # The data for the root to generate it, or its residual.
    dithered: bool = False  # Whether the residual is in format 1's code.
    exact: tuple[str, ...] = ()  # The caller's patterns, which `replace` preserves.
    metadata: str = "null"  # JSON.
    basis: str = ""  # A key of `StoreState.bases`, if the residual is coded in one.
    files: tuple[tuple[str, bytes], ...] = ()  # Relative paths, and `coding.compress_file` blobs.
    relative: tuple[int, ...] = ()  # The exact leaves that hold `references.subtract_bits`.

    @property
    def code(self) -> str:
        """The kind of code: `root`, `basis`, `low-rank` (for any array), `rounded` or `exact`."""
        if isinstance(self.payload, RootPayload):
            return "root"
        if self.basis:
            return "basis"
        if not self.dithered and any(len(shape) == 2 for shape in self.payload.shapes):
            return "low-rank"
        return "rounded" if self.payload.shapes else "exact"

    @property
    def blobs(self) -> list[bytes]:
        """The byte strings that the file holds for this network, outside the header."""
        coded_fields = self.payload[2:] if isinstance(self.payload, RootPayload) else [self.payload]
        leaf_blobs = [leaf.exact or leaf.zeros or b"" for leaf in self.tree_spec.leaves]
        return leaf_blobs + [part.data for part in coded_fields] + [data for _, data in self.files]


def digest_version(name: str, record: Record) -> str:
    """Returns a short hash that identifies one version of the network `name`."""
    fields = (name, record.tree_spec.nodes, record.metadata, record.start, record.shrinks)
    steps = (
        record.payload.scales if isinstance(record.payload, RootPayload) else record.payload.steps
    )
    leaves = [leaf[:4] for leaf in record.tree_spec.leaves]
    sha = hashlib.sha256(json.dumps([fields, steps, leaves]).encode())
    for blob in record.blobs:
        sha.update(blob)
    return sha.hexdigest()[:12]


class StoreState(NamedTuple):
    """The complete state of a store.

    Attributes:
      settings: the settings that the store was created with.
      levels: the level of the root, or 0 if there is none.
      root: the root's difference from its seeded initial weights.
      starts: the embedded and the referenced starts, by hash.
      entries: the record of each network, by name.
      bases: the shared bases, by hash.
      superseded: the `digest_version` of each removed or replaced network, oldest first.
    """

    settings: Settings
    levels: int
    root: CodedArrays | None
    starts: dict[str, CodedArrays | Reference]
    entries: dict[str, Record]
    bases: Mapping[str, CodedArrays] = {}
    superseded: tuple[str, ...] = ()

    @property
    def net(self) -> Hypernetwork:
        """The root's architecture."""
        settings = self.settings
        return Hypernetwork(self.levels or 1, settings.width, settings.chunk, settings.seed)

    @property
    def root_payloads(self) -> dict[str, RootPayload]:
        """The payloads of the networks that the root generates, by name."""
        return {
            name: e.payload
            for name, e in self.entries.items()
            if isinstance(e.payload, RootPayload)
        }

    def record_superseded(self, previous_entries: Mapping[str, Record]) -> StoreState:
        """Returns a copy with the removed or replaced `previous_entries` marked as superseded."""
        versions = [
            version
            for name, old_record in previous_entries.items()
            if (new_record := self.entries.get(name)) != old_record
            and (version := digest_version(name, old_record))
            != (new_record and digest_version(name, new_record))
        ]
        if not versions:
            return self
        latest_first = dict.fromkeys(reversed([*self.superseded, *versions]))
        return self._replace(superseded=tuple(reversed(latest_first)))

    def drop_unused_data(self) -> StoreState:
        """Returns a copy without any root, start or basis that no network uses."""
        used_keys = {key for entry in self.entries.values() for key in (entry.start, entry.basis)}
        state = self._replace(
            starts={key: start for key, start in self.starts.items() if key in used_keys},
            bases={key: basis for key, basis in self.bases.items() if key in used_keys},
        )
        return state if state.root_payloads else state._replace(root=None, levels=0)
