"""Line charts as SVG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import matplotlib
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOURS = ("#8a8178", "#2f7f9e", "#d9822b", "#b5402f", "#3c8a5a", "#7c5aa6", "#b8a02e", "#c2608f", "#37474f", "#5bb5b0")
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pipeline",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b9b0a5",
    "axes.grid": True,
    "grid.color": "#eee9e2",
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Line:
    label: str
    x: Sequence[Any]
    y: Sequence[Any]
    colour: str
    spread: Sequence[float] | None = None


def chart(lines: Sequence[Line], x_label: str, y_label: str, log_x: bool = False) -> str:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.2, 3.3), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label, xscale="log" if log_x else "linear")
        for line in lines:
            axes.errorbar(
                line.x, line.y, line.spread, color=line.colour, label=line.label, marker="o", ms=3, lw=1.8, capsize=3
            )
        if log_x:
            axes.set_xticks(lines[0].x, [f"{x:g}" for x in lines[0].x])
            axes.minorticks_off()
        elif all(isinstance(x, int) for line in lines for x in line.x):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        elif isinstance(lines[0].x[0], date):
            axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
        if lines:
            axes.legend()
        figure.savefig(
            out := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return out.getvalue()[out.getvalue().index("<svg") :]
