"""Runs the scripts of experiments/ in this process."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import pandas as pd

EXPERIMENTS = Path(__file__).resolve().parents[1] / "experiments"


def run_script(name, *flags):
    with mock.patch.object(sys, "argv", [name, *map(str, flags)]):
        runpy.run_path(str(EXPERIMENTS / f"{name}.py"), run_name="__main__")


def run_tiny(name, output_directory):
    """Runs the script `name` at the tiny scale, checks its plot, and returns its table."""
    run_script(name, "--scale", "tiny", "--out", output_directory)
    paper, _, part = name.partition("_")
    assert (output_directory / f"{paper}-tiny" / f"{part}.png").read_bytes().startswith(b"\x89PNG")
    return pd.read_csv(output_directory / f"{paper}-tiny" / f"{part}.csv")
