"""`casper watch`: renders an episode of a stored policy in Brax's viewer."""

from pathlib import Path

import jax

from casper_jax.rl.environments import load_environment
from casper_jax.rl.episodes import record_trajectory
from casper_jax.rl.suite import PolicySuite
from casper_jax.rl.tasks import TASKS
from casper_jax.study.methods import parse_methods
from continual_jax.errors import require, require_known
from continual_jax.runs import versions
from continual_jax.runs.run_directory import read_manifest, write_atomically


def write_policy_page(
    folder: Path | str, task: int = 0, method: str | None = None, seed: int = 0
) -> Path:
    """Writes an HTML page that plays one episode of a policy loaded from its store.

    Args:
      folder: a run directory of `--data brax`.
      task: the task's index in tasks.csv.
      method: the method whose store is read. By default the first.
      seed: the seed of that store, which also seeds the episode.

    Returns:
      The path of the page, which is beside the store.
    """
    folder = Path(folder)
    manifest = read_manifest(folder, "casper")
    settings, method_names = manifest["settings"], tuple(manifest["methods"])
    require(settings["data"] == "brax", f"{folder} holds no policies: run with --data brax")
    method_name = method_names[0] if method is None else method
    require_known("method", method_name, method_names)
    storage_method = parse_methods(tuple(n for n in method_names if "@" not in n), settings)[
        method_name.partition("@")[0]
    ]
    path = (
        versions.get_method_directory(folder / "stores", method_name)
        / f"seed-{seed}{storage_method.suffix}"
    )
    require(path.exists(), f"{folder} has no store of {method_name} with seed {seed}")
    store = storage_method.open(PolicySuite(folder, settings, seed).context, path)
    require(0 <= task < len(store), f"the store has tasks 0 to {len(store) - 1}, and not {task}")
    environment, policy = load_environment(TASKS[task].environment_name), store.get(str(task))
    trajectory = jax.device_get(
        record_trajectory(environment, TASKS[task].physics, policy, jax.random.key(seed))
    )
    frame_indices = range(min((~trajectory.terminated).sum() + 1, len(trajectory.terminated)))
    page_path = path.with_name(f"{path.stem}-task-{task}.html")
    with write_atomically(page_path) as temporary_path:
        frames = [
            jax.tree.map(lambda column, time=time: column[time], trajectory)
            for time in frame_indices
        ]
        temporary_path.write_text(environment.render_html(frames), encoding="utf-8")
    return page_path
