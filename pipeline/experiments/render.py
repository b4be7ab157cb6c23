"""A measured table as Markdown, and a sweep as a plot."""

import re
from collections.abc import Sequence
from typing import Any

from pipeline.report.plots import COLOURS, Line, chart

TITLES = {"seen": "S", "unseen": "U", "hm": "HM", "hm_fixed": "HM fixed", "auc": "AUC"}


def markdown(result: dict[str, Any], worlds: Sequence[str], columns: Sequence[str]) -> str:
    header = ["", "world", *(TITLES.get(column, column) for column in columns), "AUC, 95% interval"]
    rows = [header, ["---"] * len(header)]
    for world in worlds:
        for row in result["rows"]:
            if world in row.get("worlds", ()):
                metrics = row["worlds"][world]
                interval = "{:.1f}–{:.1f}".format(*metrics["auc"]["interval"]) if "auc" in metrics else "–"
                rows.append([_text(row["label"]), world, *(_cell(metrics.get(column)) for column in columns), interval])
    lines = [f"### {_text(result['title'])}: {_text(result['dataset'])}", ""]
    lines += [f"| {' | '.join(row)} |" for row in rows] if len(rows) > 2 else []
    if skipped := [f"{_text(row['label'])} ({row['skipped']})" for row in result["rows"] if "skipped" in row]:
        lines += ["", f"Not run: {'; '.join(skipped)}."]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return re.sub(r"([|<>\[\]*`\\])", r"\\\1", text)


def _cell(metric: dict[str, Any] | None) -> str:
    if not metric:
        return "–"
    return f"{metric['mean']:.1f}" + ("" if metric["std"] is None else f" ± {metric['std']:.1f}")


def plot(result: dict[str, Any], worlds: Sequence[str], setting: str, log: bool) -> str:
    lines: list[Line] = []
    for world in worlds:
        for name in ("auc", "hm"):
            points = [
                (float(r["label"]), r["worlds"][world][name])
                for r in result["rows"]
                if name in r.get("worlds", {}).get(world, {})
            ]
            if points:
                x, metrics = zip(*points)
                y, spread = [m["mean"] for m in metrics], [m["std"] or 0 for m in metrics]
                lines.append(Line(f"{TITLES[name]}, {world}", x, y, COLOURS[1 + len(lines)], spread))
    return chart(lines, setting, "%", legend=bool(lines), log_x=log and bool(lines))
