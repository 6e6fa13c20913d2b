"""Renders a table of strings as HTML, Markdown or LaTeX. Its first column labels the rows."""

import functools
import html
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pandas as pd

Cells = Collection[tuple[int, str]]  # (row index, column title) pairs.

_LATEX_SUPPORTED_CHARACTER = re.compile("[ -~±²−À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", "²": r"$^2$", "−": "$-$"}
)


def to_html(table: pd.DataFrame, bold: Cells = ()) -> str:
    """Returns `table` as an HTML `<table>`, with the cells in `bold` emphasised.

    Cells of text columns get the class `words`, which the page's style aligns left.
    """
    text_column_mask = _find_text_columns(table)

    def format_row(tag: str, cells: list[str]) -> str:
        opening_tags = [
            f'<{tag} class="words">' if is_text else f"<{tag}>" for is_text in text_column_mask
        ]
        row_html = "".join(
            f"{opening_tag}{cell}</{tag}>"
            for opening_tag, cell in zip(opening_tags, cells, strict=True)
        )
        return f"<tr>{row_html}</tr>"

    header, *body = _render_cells(table, html.escape, "<strong>{}</strong>", bold)
    return "\n".join(
        [
            "<table>",
            format_row("th", header),
            *(format_row("td", cells) for cells in body),
            "</table>",
        ]
    )


def to_markdown(table: pd.DataFrame, bold: Cells = ()) -> str:
    """Returns `table` as a Markdown pipe table, with the cells in `bold` emphasised."""
    escape = functools.partial(re.sub, r"([\\`*_<>\[\]|&$~])", r"\\\1")
    header, *body = _render_cells(table, escape, "**{}**", bold)
    alignment_row = ["---" if is_text else "---:" for is_text in _find_text_columns(table)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, alignment_row, *body))


def to_latex(table: pd.DataFrame, bold: Cells = ()) -> str:
    """Returns `table` as a LaTeX `tabular` for booktabs, with the cells in `bold` emphasised."""
    rows = _render_cells(table, _escape_latex, r"\textbf{{{}}}", bold)
    header, *body = (" & ".join(cells) + r" \\" for cells in rows)
    begin_line = (
        rf"\begin{{tabular}}{{{''.join('rl'[is_text] for is_text in _find_text_columns(table))}}}"
    )
    lines = [begin_line, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def format_columns(
    table: pd.DataFrame,
    columns: dict[str, tuple[str, str]],
    extra_rows: Sequence[Mapping[str, Any]] = (),
) -> pd.DataFrame:
    """Returns selected columns of `table` as strings. A NaN or missing value becomes `-`.

    Args:
      table: the values.
      columns: maps each column to include to its title and its format specification.
      extra_rows: rows to append, as mappings from column name to value.
    """
    rows: list[Any] = [*table.to_dict("records"), *extra_rows]
    return pd.DataFrame(
        {
            title: [
                "-" if pd.isna(row.get(name)) else format(row[name], format_spec) for row in rows
            ]
            for name, (title, format_spec) in columns.items()
        },
        dtype=str,
    )


def _find_text_columns(table: pd.DataFrame) -> list[bool]:
    """Returns whether each column is text: the first, or any with two adjacent letters."""
    value_columns = (column for _, column in table.iloc[:, 1:].items())
    return [True, *(bool(column.str.contains("[A-Za-z]{2}").any()) for column in value_columns)]


def _escape_latex(text: str) -> str:
    """Returns `text` escaped for LaTeX.

    pdfLaTeX fails on a character that its fonts lack, so such a character becomes `(U+XXXX)`.
    """
    characters = (c if _LATEX_SUPPORTED_CHARACTER.match(c) else f"(U+{ord(c):04X})" for c in text)
    return "".join(characters).translate(_LATEX_ESCAPES)


def _render_cells(
    table: pd.DataFrame, escape: Callable[[str], str], bold_template: str, bold: Cells
) -> list[list[str]]:
    """Returns the header and rows of `table` as escaped strings, with `bold` cells formatted."""
    rows = [
        [escape(" ".join(str(cell).split())) for cell in values]
        for values in (table.columns, *table.to_numpy())
    ]
    for row_index, title in bold:
        column_index = table.columns.tolist().index(title)
        rows[row_index + 1][column_index] = bold_template.format(rows[row_index + 1][column_index])
    return rows
