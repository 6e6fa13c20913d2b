"""Plots a grid of panels from one long-format table."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_MARKERS = "os^vDPX*<>"


def plot_panels(
    table: pd.DataFrame,
    x: str,
    ys: Mapping[str, str],
    series: str | None = None,
    columns: str | None = None,
    kind: Literal["line", "dot", "box"] = "line",
) -> Figure:
    """Returns a figure that plots each of `ys` against `x`, with one colour for each series.

    Args:
      table: contains all the columns that the other arguments name.
      x: the column on the horizontal axis. It must be numeric if `kind` is `line`.
      ys: maps each column to plot to its axis label.
      series: the column whose values are distinguished by colour within a panel.
      columns: the column whose values each get a column of panels, with one row for each of `ys`.
        Without it, the panels of `ys` form one row.
      kind: `line` joins the means at each `x`, `dot` draws only the means, and `box` draws box
        plots of all rows.
    """
    facets = list(table.groupby(columns, sort=False)) if columns else [("", table)]
    grid_shape = (len(ys), len(facets)) if columns else (1, len(ys))
    figure = Figure(
        figsize=(2 + 3.1 * grid_shape[1], 0.6 + 2.8 * grid_shape[0]), layout="constrained"
    )
    panels = iter(figure.subplots(*grid_shape, squeeze=False).ravel())
    series_names, legend_handles = list(table[series].unique()) if series else [""], {}
    for y, label in ys.items():
        for title, facet in facets:
            axes, x_values = next(panels), list(facet[x].unique())
            for series_index, series_name in enumerate(series_names):
                rows = (facet[facet[series] == series_name] if series else facet).dropna(subset=y)
                offset = 0.8 * ((series_index + 0.5) / len(series_names) - 0.5)
                x_positions = {value: x_index + offset for x_index, value in enumerate(x_values)}
                if len(rows):
                    legend_handles[series_name] = _draw_series(
                        axes, rows.groupby(x)[y], kind, x_positions, series_index, len(series_names)
                    )
            if kind != "line":
                tick_label_style = (
                    {"rotation": 40, "ha": "right"} if len("".join(map(str, x_values))) > 20 else {}
                )
                axes.set_xticks(range(len(x_values)), map(str, x_values), **tick_label_style)
                axes.set_xlim(-0.5, len(x_values) - 0.5)
            elif len(x_values) <= 10:
                axes.set_xticks(x_values)
            axes.set(xlabel=x.replace("_", " "), ylabel=label, title=title)
            axes.grid(alpha=0.3)
    if series:
        figure.legend(
            legend_handles.values(), legend_handles, loc="outside right center", frameon=False
        )
    return figure


def _draw_series(
    axes: Axes,
    groups: Any,
    kind: str,
    x_positions: Mapping[Any, float],
    series_index: int,
    series_count: int,
) -> Artist:
    """Draws one series on `axes`, and returns its legend handle.

    Args:
      axes: the panel.
      groups: the series' y values, grouped by x value.
      kind: as for `plot_panels`.
      x_positions: the horizontal position of each x value, for dots and boxes.
      series_index: selects the colour and the marker.
      series_count: the number of series in the panel, which sets the width of a box.
    """
    color = f"C{series_index % 10}"
    if kind == "box":
        values, positions = zip(
            *((rows, x_positions[value]) for value, rows in groups), strict=True
        )
        style: dict[str, Any] = {
            "boxprops": {"facecolor": color},
            "medianprops": {"color": "black"},
        }
        artists = axes.boxplot(
            values,
            positions=positions,
            widths=0.7 / series_count,
            whis=(0, 100),
            patch_artist=True,
            **style,
        )
        return artists["boxes"][0]
    means = groups.mean()
    xs = means.index if kind == "line" else np.array([x_positions[value] for value in means.index])
    marker, line_style = _MARKERS[series_index % len(_MARKERS)], "-" if kind == "line" else "none"
    return axes.plot(xs, means, color=color, marker=marker, linestyle=line_style, ms=5, lw=1.2)[0]
