"""Times every learner, wrapper, model, data source and Casper operation, small and large.

    python benchmarks/every_feature.py --data-dir DIR [--peers-python PATH] [--only TEXT ...]

Each case has one core. It runs through the API with an empty cache, split into start-up,
compilation and steady work, and then as a command with that cache. The ratio is the baseline's
seconds over our steady seconds. The baseline is Avalanche or PyTorch on one order, scaled to all; a
direct call of scikit-learn, pandas or NumPy; or else the time of the matrix products at this
machine's peak rate. docs/performance.md has the results.
"""

import dataclasses
import functools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tyro
from measuring import build_command, make_cache_environment, map_on_pinned_cores, measure_process
from peer_jobs import PEER_NAMES, export_tasks, time_peer
from PIL import Image

from continual_jax.data.sources import SOURCES
from continual_jax.learners.table import LEARNERS
from continual_jax.models.table import MODELS
from continual_jax.runs.terminal import print_table
from htcl_jax import Experiment
from htcl_jax.methods.wrappers import WRAPPERS
from htcl_jax.study.setup import prepare_experiment

AVALANCHE_LEARNERS = ("finetune", "joint", "er", "der", "derpp", "gem", "agem", "ewc", "si", "lwf")
PYTORCH_PEERS = {"htcl": "search", "search": "search", "mlp": "loop", "convnet": "loop"}
USER_DATA_ROW_COUNTS = {"small": 1_000, "large": 30_000}
CASCADES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "small": ({"networks": 5, "inputs": 64}, {"width": 48, "chunk": 64}),
    "large": ({"networks": 25, "inputs": 512}, {"width": 128}),
}


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Times every feature."""

    data_dir: Path | None = None
    """The named datasets' files. Without it they are downloaded."""
    peers_python: Path = Path(sys.executable)
    """A Python that has torch and avalanche-lib."""
    only: tuple[str, ...] = ("",)
    """Runs the cases whose names contain any of these, such as "large learner"."""
    large_orders: int = 1
    """The orders of MNIST in a large case. A small case has all 120 of the digits."""
    large_epochs: int = 2
    """The epochs in a large case."""


class Case(NamedTuple):
    """A benchmark case: `kind` and `settings` for `probe.py`, and an optional PyTorch `peer`."""

    name: str
    kind: str
    settings: dict[str, Any]
    peer: str | None = None


def list_cases(benchmark: Benchmark) -> Iterator[Case]:
    """Yields a case for each registered learner, wrapper, model and source, at both sizes."""
    data_dir = benchmark.data_dir and str(benchmark.data_dir)
    single_run = {"methods": ["er"], "orders": 1, "epochs": 1, "model": "mlp"}
    large = {"data": "mnist", "data_dir": data_dir}
    sweeps: dict[str, dict[str, Any]] = {
        "small": {"replay_batch": 50},
        "large": large | {"orders": benchmark.large_orders, "epochs": benchmark.large_epochs},
    }
    for size, sweep in sweeps.items():
        for name in LEARNERS:
            peer = "avalanche" if name in AVALANCHE_LEARNERS else None
            sparse = {"data": "cora", "data_dir": data_dir, "orders": 6} if name == "bayes" else {}
            yield Case(
                f"{size} learner {name}", "sweep", sweep | sparse | {"methods": [name]}, peer
            )
        for name in WRAPPERS:
            settings = sweep | {"methods": [f"er+{name}"]}
            yield Case(f"{size} wrapper {name}", "sweep", settings, PYTORCH_PEERS.get(name))
        for name in MODELS:
            settings = sweep | {"methods": ["er"], "model": name}
            if name == "gcn":
                settings |= {"data": "cora", "data_dir": data_dir}
            elif name == "resnet18":  # A CPU trains it on a few images a second.
                settings |= single_run | {"model": name, "data": "digits", "data_dir": None}
                settings["tasks"] = 2 if size == "small" else 5
            yield Case(f"{size} model {name}", "sweep", settings, PYTORCH_PEERS.get(name))
        yield Case(
            f"{size} model backbone", "backbone", {"images": USER_DATA_ROW_COUNTS[size] // 4}
        )
        single_order = sweep | {"methods": ["er+htcl"], "orders": 1}
        yield Case(f"{size} deployment", "deployment", single_order, "search")
        for suffix in ("npz", "csv", "mixed.csv", "csv.gz", "xlsx", "parquet", "images"):
            user_data = {"methods": ["ncm"], "orders": 1, "data": f"{size}.{suffix}"}
            yield Case(f"{size} data {suffix}", "data", user_data)
        networks, root = CASCADES[size]
        root = networks | root | {"steps": 100, "tolerance": 0.4}
        yield Case(f"{size} casper auto", "cascade", networks)
        yield Case(f"{size} casper root", "cascade", root)
        yield Case(f"{size} casper levelwise", "cascade", root | {"fit": "levelwise"})
        heads = large | {"tasks": 10} if size == "large" else {}
        yield Case(f"{size} casper run", "study", heads | {"methods": ["auto", "int8"]})
    for name in SOURCES:
        directory = None if name in ("digits", "sine") else data_dir
        yield Case(
            f"named data {name}", "sweep", single_run | {"data": name, "data_dir": directory}
        )


def write_user_data(path: Path) -> Path:
    """Writes random 16×16 images of ten classes. The name of `path` sets the size and format."""
    row_count = USER_DATA_ROW_COUNTS[path.name.partition(".")[0]] // (
        10 if path.suffix == ".xlsx" else 1
    )
    x = np.random.default_rng(0).integers(256, size=(row_count, 16, 16), dtype="u1")
    labels = np.arange(row_count) % 10
    table = pd.DataFrame(x.reshape(row_count, -1)).add_prefix("pixel").assign(label=labels)
    if "mixed" in path.name:  # A quarter of the columns are categories.
        for column in table.columns[:64]:
            table[column] = np.array(["red", "green", "blue", "grey"])[table[column] % 4]
    if path.suffix == ".npz":
        np.savez(path, x=x, y=labels)
    elif path.suffix == ".images":
        for row, (image, label) in enumerate(zip(x, labels, strict=True)):
            (path / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path / str(label) / f"{row}.png")
    else:
        writers: dict[str, Any] = {".xlsx": table.to_excel, ".parquet": table.to_parquet}
        writers.get(path.suffix, table.to_csv)(path, index=False)
    return path


def time_case(benchmark: Benchmark, case: Case, temp_directory: Path) -> Iterator[list[str]]:
    """Yields the table's rows for `case`, one for each timed operation."""
    settings, output_directory = case.settings | {}, temp_directory / "run"
    if case.kind == "data":
        settings["data"] = str(write_user_data(temp_directory / settings["data"]))
    features = {"CONTINUAL_JAX_CACHE": temp_directory} if case.kind == "backbone" else {}
    measure_with_cache = functools.partial(
        measure_process, environment=make_cache_environment(temp_directory) | features
    )
    text = json.dumps(settings | ({"out": str(output_directory)} if case.kind == "study" else {}))
    probe = [sys.executable, Path(__file__).with_name("probe.py"), case.kind, text]
    timings = json.loads(measure_with_cache(probe).line)
    shutil.rmtree(output_directory, ignore_errors=True)
    program = {"sweep": "htcl", "data": "htcl", "study": "casper"}.get(case.kind)
    command = (
        program
        and measure_with_cache(
            build_command(program, "run", settings | {"out": output_directory})
        ).wall
    )
    for operation, timing in timings.items():
        baseline, seconds = timing["rival"], timing["limit"]
        if case.peer:
            prepared = prepare_experiment(Experiment(**settings))
            job, orders = export_tasks(prepared, temp_directory / "tasks.npz"), prepared.orders
            repeat_count = 1 if prepared.methods[0].pooled else len(orders)
            baseline = PEER_NAMES[case.peer]
            seconds = (
                repeat_count * time_peer(benchmark.peers_python, case.peer, job, orders[0])["wall"]
            )
        values = [timing["start_up"], timing["compilation"], timing["steady"], command, seconds]
        values += [seconds / timing["steady"]]
        yield [f"{case.name} {operation}", *(f"{n:.3g}" if n else "" for n in values), baseline]
    for name in ("inspect", "report") if case.kind == "study" else ():
        wall = measure_with_cache([*build_command("casper", name, {}), output_directory]).wall
        import_seconds = measure_with_cache([sys.executable, "-c", "import jax, pandas"]).wall
        values = [wall, import_seconds, import_seconds / wall]
        yield [
            case.name.replace("run", name),
            "",
            "",
            "",
            *(f"{n:.3g}" for n in values),
            "imports",
        ]


def main(benchmark: Benchmark) -> None:
    failures: list[str] = []

    def collect_rows(case: Case) -> list[list[str]]:
        with tempfile.TemporaryDirectory() as temp_directory:
            try:
                rows = list(time_case(benchmark, case, Path(temp_directory)))
            except RuntimeError as error:  # The other cases still run.
                failures.append(f"{case.name}: {error}")
                print(failures[-1], file=sys.stderr)
                return []
        print(*map("  ".join, rows), sep="\n", file=sys.stderr)
        return rows

    selected_cases = [
        c for c in list_cases(benchmark) if any(text in c.name for text in benchmark.only)
    ]
    rows = [
        row for case_rows in map_on_pinned_cores(collect_rows, selected_cases) for row in case_rows
    ]
    header = ["seconds", "start-up", "compilation", "steady", "command", "rival's", "ratio"]
    print_table([*header, "rival"], rows)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main(tyro.cli(Benchmark))
