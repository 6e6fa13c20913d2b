"""A cascade's memory use, according to the paper's Eqs. 2 and 4 and as measured in its file."""

from casper_jax.codes.coding import CodedArrays
from casper_jax.store import file
from casper_jax.store.records import StoreState

_FLOAT32_BYTES = 4


def replay_buffer_bytes(fan_out: int, child_bytes: int) -> int:
    """Returns the size in bytes of the replay buffer, (N_n + 3) · mem(Hᴺ⁻¹) (Eq. 2).

    Args:
      fan_out: N_n, the number of children of each hypernetwork.
      child_bytes: mem(Hᴺ⁻¹), the size of a child of the root.

    >>> replay_buffer_bytes(5, 1000)
    8000
    """
    return (fan_out + 3) * child_bytes


def total_bytes(fan_out: int, root_bytes: int, child_bytes: int, base_model_bytes: int = 0) -> int:
    """Returns the total memory in bytes, mem(Hᴺ) + (N_n + 2) · mem(Hᴺ⁻¹) plus the base (Eq. 4).

    Args:
      fan_out: N_n, the number of children of each hypernetwork.
      root_bytes: mem(Hᴺ), the size of the root.
      child_bytes: mem(Hᴺ⁻¹), the size of a child of the root.
      base_model_bytes: the size of the frozen base model.

    >>> total_bytes(5, 2000, 1000)
    9000
    """
    return root_bytes + (fan_out + 2) * child_bytes + base_model_bytes


def count_file_bytes(state: StoreState) -> dict[str, int]:
    """Returns the bytes of each kind of blob in the file, in which equal blobs are stored once."""
    blobs_by_kind = {
        "codes": [blob for entry in state.entries.values() for blob in entry.blobs],
        "configs, tokenizers and other files": [
            b for e in state.entries.values() for _, b in e.files
        ],
        "embedded starts": [
            start.data for start in state.starts.values() if isinstance(start, CodedArrays)
        ],
        "bases": [basis.data for basis in state.bases.values()],
        "root": [state.root.data] if state.root else [],
    }
    kind_by_blob = {blob: kind for kind, blobs in blobs_by_kind.items() for blob in blobs}
    return {
        kind: sum(len(b) for b, blob_kind in kind_by_blob.items() if blob_kind == kind)
        for kind in blobs_by_kind
    }


def compute_footprint(state: StoreState, base_model_bytes: int = 0) -> dict[str, int]:
    """Returns sizes in bytes by row label: the file and its parts, then float32 weights in RAM.

    The last two rows are Eqs. 2 and 4, of which Eq. 4 includes `base_model_bytes`.
    """
    weight_counts = [entry.tree_spec.size for entry in state.entries.values()]
    root_float32_bytes = _FLOAT32_BYTES * state.net.size if state.levels else 0
    child_float32_bytes = _FLOAT32_BYTES * (
        state.net.child.size if state.levels > 1 else max(weight_counts, default=0)
    )
    fan_out = state.settings.fan_out
    file_bytes = len(file.serialise(state))
    root_bytes = len(state.root.data) if state.root else 0
    check_bytes = sum(
        len(h.sensitivities.data) + len(h.sketch.data) for h in state.root_payloads.values()
    )
    residual_entries = [
        entry for entry in state.entries.values() if isinstance(entry.payload, CodedArrays)
    ]
    code_bytes = sum(map(len, {blob for entry in residual_entries for blob in entry.blobs}))
    code_bytes += sum(len(basis.data) for basis in state.bases.values())
    return {
        "the file": file_bytes,
        "  root": root_bytes,
        "  checks": check_bytes,
        "  codes": code_bytes,
        "  starts, names and shapes": file_bytes - root_bytes - check_bytes - code_bytes,
        "the networks in float32": _FLOAT32_BYTES * sum(weight_counts),
        "replay buffer by Eq. 2": replay_buffer_bytes(fan_out, child_float32_bytes),
        "total by Eq. 4, with any backbone": total_bytes(
            fan_out, root_float32_bytes, child_float32_bytes, base_model_bytes
        ),
    }
