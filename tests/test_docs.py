"""Runs every code block of every page, in order, in an empty directory for each page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if any(language != "text" for language, _ in BLOCK.findall(page.read_text(encoding="utf-8")))
    # Separate tests run the Python blocks of these two pages.
    and page.name not in ("library.md", "README.md")
]
# `make` uses this environment as it is, and only prints the command that would run these tests.
MAKE = f"""
make() {{
    command make --file '{ROOT}/Makefile' VENV='{sys.prefix}' --old-file install \\
        $([ "$1" = test ] && echo --dry-run) "$@"
}}
"""


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_runs(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if file := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file[1]).write_text(code, encoding="utf-8")
        elif language != "text":
            command = {"python": [sys.executable, "-c", code], "sh": ["bash", "-ec", MAKE + code]}
            done = subprocess.run(
                command[language],
                cwd=tmp_path,
                env=os.environ | {"PATH": path},
                capture_output=True,
                text=True,
            )
            print(done.stdout)
            assert done.returncode == 0, f"{code}\n{done.stderr}"


def test_relative_links_resolve():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
