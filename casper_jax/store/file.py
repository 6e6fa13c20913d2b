"""The store's file format, specified in docs/casper-format.md. Later releases must read it."""

import dataclasses
import functools
import hashlib
import io
import itertools
import json
import lzma
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from casper_jax import seeded
from casper_jax.codes import coding
from casper_jax.codes.coding import CodedArrays
from casper_jax.hypernetworks import network, sdr
from casper_jax.hypernetworks.chunks import Layout
from casper_jax.hypernetworks.network import Hypernetwork
from casper_jax.store import reading
from casper_jax.store.records import (
    ERROR_SAFETY_FACTORS,
    MAX_SUPERSEDED,
    Record,
    RootPayload,
    StoreState,
)
from casper_jax.store.references import Reference
from casper_jax.store.settings import Settings
from casper_jax.store.tree_spec import LeafSpec, TreeSpec, make_leaves_exact
from continual_jax.errors import require

FORMAT_VERSION = 4
MAGIC = b"CASPER"
_PREFIX = struct.Struct("<6sHI")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_REQUIRED_FIELDS = ("start", "shrinks", "measure", "tolerance", "error")
# The header omits a field of a `Record` that has its default value.
_OPTIONAL_FIELD_DEFAULTS = {
    key: value for key, value in Record._field_defaults.items() if key != "files"
}
_HEADER_FILTERS = [{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 20, "pb": 0}]


def serialise(state: StoreState) -> bytes:
    """Returns the file's bytes: a prefix, a compressed JSON header, the blobs and a checksum."""
    blob_indices: dict[bytes, int] = {}

    def register_blob(data: bytes | None) -> int | None:
        """Returns the length of a new blob `data`, or -1 - i if it duplicates blob number i."""
        if data is None or data in blob_indices:
            return None if data is None else -1 - blob_indices[data]
        blob_indices[data] = len(blob_indices)
        return len(data)

    def to_json(value: Any) -> Any:
        if isinstance(value, CodedArrays):
            return [value.shapes, value.steps, register_blob(value.data)]
        return value.source if isinstance(value, Reference) else value

    def describe_record(name: str, record: Record) -> dict[str, Any]:
        leaves = [
            [*leaf[:4], register_blob(leaf.exact), register_blob(leaf.zeros), leaf.floor]
            for leaf in record.tree_spec.leaves
        ]
        fields = {"name": name, "nodes": json.loads(record.tree_spec.nodes), "leaves": leaves}
        fields |= {field: getattr(record, field) for field in _REQUIRED_FIELDS}
        for field, default in _OPTIONAL_FIELD_DEFAULTS.items():
            if getattr(record, field) != default:
                fields[field] = getattr(record, field)
        if isinstance(record.payload, RootPayload):
            fields["held"] = {
                key: to_json(value) for key, value in record.payload._asdict().items()
            }
        else:
            fields["residual"] = to_json(record.payload)
        if record.files:
            fields["files"] = {path: register_blob(data) for path, data in record.files}
        return fields

    header = {
        "settings": dataclasses.asdict(state.settings),
        "fingerprint": _compute_fingerprint(),
        "levels": state.levels,
        "root": to_json(state.root),
        "starts": {key: to_json(start) for key, start in state.starts.items()},
        "bases": {key: to_json(basis) for key, basis in state.bases.items()},
        "networks": list(itertools.starmap(describe_record, state.entries.items())),
        **({"superseded": state.superseded[-MAX_SUPERSEDED:]} if state.superseded else {}),
    }
    header_bytes = json.dumps(header, separators=(",", ":")).encode()
    header_bytes = lzma.compress(header_bytes, lzma.FORMAT_RAW, filters=_HEADER_FILTERS)
    body = b"".join(
        [_PREFIX.pack(MAGIC, FORMAT_VERSION, len(header_bytes)), header_bytes, *blob_indices]
    )
    return body + hashlib.sha256(body).digest()


def read_store(path: Path) -> StoreState:
    """Reads the store at `path`.

    Raises:
      UserError: if the file is missing, damaged, of a newer format or has another fingerprint.
    """
    require(path.is_file(), f"there is no store at {path}")
    require(is_store(path), f"{path} is not a Casper store, or its beginning is damaged")
    data = path.read_bytes()
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    require(hashlib.sha256(body).digest() == checksum, f"the store {path} is truncated or damaged")
    _, version, header_length = _PREFIX.unpack_from(body)
    require(
        version <= FORMAT_VERSION,
        f"{path} has format {version}, newer than this release's: upgrade",
    )
    header_end = _PREFIX.size + header_length
    header_bytes = body[_PREFIX.size : header_end]
    if version == 1:
        header = json.loads(zlib.decompress(header_bytes))
    else:
        header = json.loads(lzma.decompress(header_bytes, lzma.FORMAT_RAW, filters=_HEADER_FILTERS))
    require(
        header["fingerprint"] == _compute_fingerprint(),
        f"{path} was written with other seeded values than this installation derives",
    )
    state = _parse_state(header, io.BytesIO(body[header_end:]))
    if version == 1:
        return state._replace(
            entries={n: _upgrade_format_1_record(e) for n, e in state.entries.items()}
        )
    return state


def is_store(path: Path) -> bool:
    """Returns whether the file at `path` begins with `MAGIC`."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _parse_state(header: dict[str, Any], blob_stream: io.BytesIO) -> StoreState:
    """Builds the state from `header`, reading `blob_stream` in the order of the header's blobs."""
    blobs: list[bytes] = []

    def read_blob(length: int | None) -> Any:
        if length is None or length < 0:
            return None if length is None else blobs[-1 - length]
        blobs.append(blob_stream.read(length))
        return blobs[-1]

    def read_coded_arrays(value: list[Any]) -> CodedArrays:
        shapes, steps, length = value
        return CodedArrays(tuple(map(tuple, shapes)), tuple(steps), read_blob(length))

    root = header["root"] and read_coded_arrays(header["root"])
    starts = {
        key: Reference(start) if isinstance(start, str) else read_coded_arrays(start)
        for key, start in header["starts"].items()
    }
    bases = {key: read_coded_arrays(basis) for key, basis in header.get("bases", {}).items()}
    entries = {}
    for network_header in header["networks"]:
        leaves = tuple(
            LeafSpec(
                path,
                kind,
                dtype,
                tuple(shape),
                read_blob(exact),
                *map(read_blob, optional_fields[:1]),
                *optional_fields[1:],
            )
            for path, kind, dtype, shape, exact, *optional_fields in network_header["leaves"]
        )
        payload: RootPayload | CodedArrays
        if root_header := network_header.get("held"):
            coded_fields = (
                read_coded_arrays(root_header[key]) for key in ("orders", "sensitivities", "sketch")
            )
            payload = RootPayload(root_header["slot"], tuple(root_header["scales"]), *coded_fields)
        else:
            payload = read_coded_arrays(network_header["residual"])
        fields = {
            key: network_header[key]
            for key in (*_REQUIRED_FIELDS, *_OPTIONAL_FIELD_DEFAULTS)
            if key in network_header
        }
        fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        tree_spec = TreeSpec(json.dumps(network_header["nodes"]), leaves)
        files = tuple(
            (path, read_blob(length)) for path, length in network_header.get("files", {}).items()
        )
        entries[network_header["name"]] = Record(
            tree_spec=tree_spec, payload=payload, files=files, **fields
        )
    settings, superseded = Settings(**header["settings"]), tuple(header.get("superseded", ()))
    return StoreState(settings, header["levels"], root, starts, entries, bases, superseded)


def _upgrade_format_1_record(entry: Record) -> Record:
    """Converts a record of format 1 to the current format.

    Format 1 has exact leaves without byte planes, errors without `ERROR_SAFETY_FACTORS`, and
    dithered residuals.
    """
    leaves = entry.tree_spec.leaves
    values = {
        index: np.frombuffer(coding.decompress(leaf.exact), leaf.dtype)
        for index, leaf in enumerate(leaves)
        if leaf.exact is not None
    }
    return entry._replace(
        tree_spec=make_leaves_exact(entry.tree_spec, values),
        error=ERROR_SAFETY_FACTORS[entry.measure] * entry.error,
        dithered=isinstance(entry.payload, CodedArrays),
    )


@functools.cache
def _compute_fingerprint() -> str:
    """Returns a hash of a sample of each kind of value that is derived from a seed, not stored."""
    net = Hypernetwork(level=1, width=4, chunk=32, seed=0)
    values = [
        *network.get_initial_weights(net),
        network.make_chunk_codes(Layout(net.shapes, net.chunk)),
        *map(sdr.geometric_sdr, range(16)),
        seeded.generate_start((3, 5), 0, 1),
        *reading.generate_dither([(7,)], [0.1]),
    ]
    return hashlib.sha256(b"".join(np.asarray(v, "<f4").tobytes() for v in values)).hexdigest()[:16]
