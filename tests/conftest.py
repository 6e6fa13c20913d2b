import functools
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25)
settings.load_profile("seeded")

gc.set_threshold(200_000)  # Tracing makes many objects and few cycles.

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """Returns a function from a dataset's name to a `--data-dir` that holds it."""

    @functools.cache
    def unpack_dataset(name):
        if not SHARED_DATA.is_dir():
            pytest.skip(f"needs the real {name} files, and {SHARED_DATA} is absent")
        directory = tmp_path_factory.mktemp(name)
        subprocess.run([sys.executable, SHARED_DATA / "unpack", directory, name], check=True)
        return directory

    return unpack_dataset


def set_jax_option(name, value):
    jax.config.update(f"jax_{name}", value)
    os.environ[f"JAX_{name.upper()}"] = str(value)  # For the commands that tests start.


@pytest.fixture(scope="session", autouse=True)
def fast_compilation(tmp_path_factory):
    """Caches compilations and disables XLA optimisations, which take longer than most tests."""
    set_jax_option("compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    set_jax_option("persistent_cache_min_compile_time_secs", 0.1)
    set_jax_option("disable_most_optimizations", True)


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache of downloads and features."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("CONTINUAL_JAX_CACHE", str(directory))
    return directory


@pytest.fixture
def backbones(tmp_path_factory, cache):
    """A directory with the tiny models `vit`, `dinov2` and `bert`, and their `features.npz`."""
    directory = tmp_path_factory.mktemp("backbones")
    shutil.unpack_archive(Path(__file__).with_name("backbones.zip"), directory)
    return directory


@pytest.fixture
def optimised():
    """Enables XLA optimisations, for long trainings and for checks of the optimised code."""
    set_jax_option("disable_most_optimizations", False)
    yield
    set_jax_option("disable_most_optimizations", True)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
