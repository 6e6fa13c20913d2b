"""Prints a store's contents in the terminal."""

from collections.abc import Sequence
from pathlib import Path

from casper_jax.store.cascade import Cascade, NetworkSummary
from casper_jax.store.footprint import compute_footprint, count_file_bytes
from casper_jax.store.references import Reference
from continual_jax.errors import require
from continual_jax.runs.run_directory import read_manifest
from continual_jax.runs.terminal import print_table

_RESNET18_BYTES = 4 * 11_176_512  # Without its classifier.
_COLUMN_FORMATS = {
    "code": "",
    "weights": ",",
    "bytes": ",",
    "ratio": ".1f",
    "measure": "",
    "error": ".3g",
    "tolerance": "g",
}


def print_networks(networks: Sequence[NetworkSummary]) -> None:
    """Prints a row for each network."""
    rows = [
        [n.name if n.name.isprintable() else ascii(n.name)]
        + [format(getattr(n, column), spec) for column, spec in _COLUMN_FORMATS.items()]
        for n in networks
    ]
    print_table(["name", *_COLUMN_FORMATS], rows)


def print_store(path: Path) -> None:
    """Prints each network of the store at `path`, and a breakdown of the file's size."""
    store = Cascade.load(path)
    print_networks(networks := store.describe())
    sizes, raw_bytes = count_file_bytes(store.state), sum(network.raw_bytes for network in networks)
    file_bytes = path.stat().st_size
    sizes["names, shapes and checksum"] = file_bytes - sum(sizes.values())
    rows = [[name, f"{size:,}"] for name, size in sizes.items() if size]
    print()
    print_table(["the file", f"{file_bytes:,}"], rows)
    print(
        f"The networks' own arrays take {raw_bytes:,} bytes, "
        f"{raw_bytes / file_bytes:.1f} times as many."
    )
    for source in dict.fromkeys(
        s.source for s in store.state.starts.values() if isinstance(s, Reference)
    ):
        print(f"It needs the start {source}, which it does not contain.")


def inspect_path(path: Path) -> bool:
    """Prints a report of the store at `path`, or of each store in a run directory.

    Returns:
      Whether every network is within its tolerance.
    """
    if not path.is_dir():
        return _inspect_store(path, 0, list_networks=True)
    backbone_bytes = _RESNET18_BYTES * ("backbone" in read_manifest(path, "casper")["settings"])
    store_paths = sorted((path / "stores").glob("*/*.casper"))
    require(store_paths, f"{path} holds no cascade yet")
    is_within_tolerance = [
        _inspect_store(store_path, backbone_bytes, list_networks=False)
        for store_path in store_paths
    ]
    print("Inspect one of these files to list its networks.")
    return all(is_within_tolerance)


def _inspect_store(path: Path, backbone_bytes: int, list_networks: bool) -> bool:
    """Prints one store's footprint, and returns whether every network is within its tolerance."""
    cascade = Cascade.load(path)
    networks, sizes = cascade.describe(), compute_footprint(cascade.state, backbone_bytes)
    in_root_count = sum(network.in_root for network in networks)
    degraded_count = sum(not network.error <= network.tolerance for network in networks)
    print(path)
    print(
        f"networks: {len(networks)} ({in_root_count} in the root,"
        f" {len(networks) - in_root_count} coded,"
        f" {degraded_count} beyond tolerance); levels: {cascade.levels}; "
        f"fan-out: {cascade.settings.fan_out}"
    )
    print_table(["", "bytes"], [[name, f"{size:,}"] for name, size in sizes.items()])
    print()
    if list_networks:
        print_networks(networks)
    return not degraded_count
