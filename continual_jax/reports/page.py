"""Writes a report as one self-contained HTML page of tables and plots."""

import base64
import html
import io
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from continual_jax.reports import formats
from continual_jax.runs.run_directory import write_atomically

_STYLESHEET = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: white;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 2.2rem 0 0.3rem; font-size: 1.2rem; }
p { max-width: 48rem; margin: 0.3rem 0 0.8rem; color: #44505f; }
li { max-width: 52rem; margin: 0.25rem 0; overflow-wrap: anywhere; }
.wide { overflow-x: auto; margin-bottom: 1rem; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: 0.2rem 0.6rem; text-align: right; vertical-align: bottom; }
td { white-space: nowrap; vertical-align: top; }
th { border-bottom: 1px solid #1c2430; }
tr:nth-child(odd) td { background: #f3f5f8; }
.words { text-align: left; }
td.words:last-child { white-space: normal; }
img { max-width: 100%; }
pre { background: #f3f5f8; padding: 0.7rem; overflow-x: auto; font-size: 13px; }
summary { cursor: pointer; }
"""


class Section(NamedTuple):
    """One section of a report.

    Attributes:
      title: the heading.
      text: a paragraph that explains how to read the table and the figure.
      table: a table of strings, if any.
      figure: a plot, if any.
      bold: the cells of `table` to set in bold.
      findings: sentences that are listed before `text`.
    """

    title: str
    text: str
    table: pd.DataFrame | None = None
    figure: Figure | None = None
    bold: formats.Cells = ()
    findings: Sequence[str] = ()


def write_report(
    directory: Path, title: str, sections: Sequence[Section], manifest: Mapping[str, Any]
) -> Path:
    """Writes `report.html`, its first table as `table.md` and `table.tex`, and `figures/*.pdf`.

    Args:
      directory: the output directory.
      title: the page's title.
      sections: the page's content. At least one must have a table.
      manifest: the run's settings and library versions, which are appended as JSON.

    Returns:
      The path of `report.html`.
    """
    main_table = next(
        (section.table, section.bold) for section in sections if section.table is not None
    )
    table_files = {
        "table.md": formats.to_markdown(*main_table),
        "table.tex": formats.to_latex(*main_table),
    }
    collapsible_blocks = {
        "The first table in Markdown": table_files["table.md"],
        "The first table in LaTeX, for booktabs": table_files["table.tex"],
        "Settings and library versions": json.dumps(manifest, indent=2, ensure_ascii=False),
    }
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{html.escape(title)}</title><style>{_STYLESHEET}</style><h1>{html.escape(title)}</h1>",
        *(_render_section(section, directory) for section in sections),
        "<h2>For your paper</h2>",
        *(
            f"<details><summary>{name}</summary><pre>{html.escape(text)}</pre></details>"
            for name, text in collapsible_blocks.items()
        ),
        "</html>\n",
    ]
    for name, text in (table_files | {"report.html": "\n".join(parts)}).items():
        with write_atomically(directory / name) as path:
            path.write_text(text, encoding="utf-8")
    return directory / "report.html"


def _render_section(section: Section, directory: Path) -> str:
    """Returns the HTML of `section`, and saves its figure as a PDF in `directory/figures`."""
    title = html.escape(section.title)
    findings = "".join(f"<li>{html.escape(finding)}</li>" for finding in section.findings)
    parts = [f"<h2>{title}</h2>", f"<ul>{findings}</ul>" * bool(findings)]
    parts.append(f"<p>{html.escape(section.text)}</p>")
    if section.table is not None:
        parts.append(f'<div class="wide">{formats.to_html(section.table, section.bold)}</div>')
    if section.figure is not None:
        svg, file_stem = io.BytesIO(), re.sub(r"\W+", "-", section.title.lower())
        (directory / "figures").mkdir(exist_ok=True)
        # The browser draws the text, so it does not matter which glyphs Matplotlib's font lacks.
        # Publishers reject Matplotlib's default Type 3 fonts.
        font_settings: Any = {"svg.fonttype": "none", "pdf.fonttype": 42}
        with matplotlib.rc_context(font_settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            section.figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
            section.figure.set_layout_engine("none")  # Reuse the layout, which is slow to compute.
            with write_atomically(directory / "figures" / f"{file_stem}.pdf") as path:
                section.figure.savefig(path, format="pdf", dpi=300, metadata={"CreationDate": None})
        data_uri = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
        parts.append(f'<img alt="Plot: {title}" src="{data_uri}">')
    return "\n".join(parts)
