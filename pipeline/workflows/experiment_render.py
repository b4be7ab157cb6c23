"""A measured table as Markdown, and a sweep as a plot."""

import re
from collections.abc import Sequence

from pipeline.workflows.experiment_description import Sweep
from pipeline.workflows.experiment_results import MeasuredTable, Summary
from pipeline.workflows.report.plots import COLOURS, Line, chart

TITLES = {"seen": "S", "unseen": "U", "hm": "HM", "hm_fixed": "HM fixed", "auc": "AUC"}


def markdown(table: MeasuredTable, worlds: Sequence[str], columns: Sequence[str], against: str | None) -> str:
    header = ["", "world", *(TITLES.get(column, column) for column in columns), "AUC, 95% interval"]
    header += [f"AUC less that of {_text(against)}, paired"] if against else []
    rows = [header, ["---"] * len(header)]
    for world, row in ((world, row) for world in worlds for row in table.rows):
        if metrics := row.worlds.get(world):
            interval = "{:.1f}–{:.1f}".format(*metrics["auc"].interval) if "auc" in metrics else "–"
            rows.append([_text(row.label), world, *(_cell(metrics.get(column)) for column in columns), interval])
            if against:
                rows[-1].append("{:+.1f} ({:+.1f} to {:+.1f})".format(*d) if (d := row.difference.get(world)) else "")
        if printed := row.printed.get(world):
            cells = [f"{_text(row.label)}, as printed", world, *(str(printed.get(column, "–")) for column in columns)]
            rows.append(cells + [""] * (len(header) - len(cells)))
    lines = [f"### {_text(table.title)}: {_text(table.dataset)}", ""]
    lines += [f"| {' | '.join(row)} |" for row in rows] if len(rows) > 2 else []
    if skipped := [f"{_text(row.label)} ({row.skipped})" for row in table.rows if row.skipped]:
        lines += ["", f"Not run: {'; '.join(skipped)}."]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return re.sub(r"([|<>\[\]*`\\])", r"\\\1", text)


def _cell(metric: Summary | None) -> str:
    return "–" if not metric else f"{metric.mean:.1f}" + ("" if metric.std is None else f" ± {metric.std:.1f}")


def plot(table: MeasuredTable, worlds: Sequence[str], sweep: Sweep) -> str:
    lines: list[Line] = []
    for world, name in ((world, name) for world in worlds for name in ("auc", "hm")):
        if points := [(float(r.label), r.worlds[world][name]) for r in table.rows if name in r.worlds.get(world, {})]:
            x, metrics = zip(*points)
            y, spread = [metric.mean for metric in metrics], [metric.std or 0 for metric in metrics]
            lines.append(Line(f"{TITLES[name]}, {world}", x, y, COLOURS[1 + len(lines)], spread))
    return chart(lines, sweep.setting, "%", legend=bool(lines), log_x=sweep.log and bool(lines))
