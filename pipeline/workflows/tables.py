"""An experiment's measured table, as Markdown, LaTeX and a plot."""

import re
from collections.abc import Sequence

from pydantic import BaseModel

from pipeline.workflows.report.plots import COLOURS, Line, chart

TITLES = {"seen": "S", "unseen": "U", "hm": "HM", "hm_fixed": "HM fixed", "auc": "AUC"}
LATEX_SIGNS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}
LATEX_SIGNS |= {"[": "lbrack", "*": "textasteriskcentered"}


class Summary(BaseModel):
    """One metric over the seeds."""

    mean: float
    std: float | None
    interval: list[float]
    """The 95% bootstrap interval of the mean, over photos."""


class MeasuredRow(BaseModel):
    label: str
    skipped: str = ""
    runs: list[str] = []
    worlds: dict[str, dict[str, Summary]] = {}
    """On the test photos."""
    validation: dict[str, dict[str, Summary]] = {}
    difference: dict[str, list[float]] = {}
    """For each world, its AUC less that of the row that the table compares with, then the 95% interval of that."""
    without_twins: dict[str, Summary] = {}
    """For each world, the AUC on the test photos that have no twin in training."""
    printed: dict[str, dict[str, float]] = {}
    encoder: str | None = None


class MeasuredTable(BaseModel):
    title: str
    dataset: str
    backbone: str
    rows: list[MeasuredRow]
    chosen: str = ""
    """The label of a sweep's best row on validation."""
    conclusion: str = ""


def markdown(table: MeasuredTable, worlds: Sequence[str], columns: Sequence[str], against: str | None) -> str:
    header = ["", "world", *(f"test {TITLES.get(column, column)}" for column in columns), "test AUC, 95% interval"]
    twins = any(row.without_twins for row in table.rows)
    header += ["AUC without twins"] if twins else []
    header += [f"AUC less that of {_text(against)}, paired"] if against else []
    header += ["validation HM", "validation AUC"]
    rows = [header, ["---"] * len(header)]
    for world, row in ((world, row) for world in worlds for row in table.rows):
        if metrics := row.worlds.get(world):
            interval = "{:.1f}–{:.1f}".format(*metrics["auc"].interval) if "auc" in metrics else "–"
            rows.append([_text(row.label), world, *(_cell(metrics.get(column)) for column in columns), interval])
            if twins:
                rows[-1].append(_cell(row.without_twins.get(world)))
            if against:
                rows[-1].append("{:+.1f} ({:+.1f} to {:+.1f})".format(*d) if (d := row.difference.get(world)) else "")
            rows[-1] += [_cell(row.validation.get(world, {}).get(name)) for name in ("hm", "auc")]
        if printed := row.printed.get(world):
            label = f"{_text(row.label)}, as printed" + (f" (encoder {row.encoder})" if row.encoder else "")
            cells = [label, world, *(str(printed.get(column, "–")) for column in columns)]
            rows.append(cells + [""] * (len(header) - len(cells)))
    lines = [f"### {_text(table.title)}: {_text(table.dataset)}", ""]
    lines += [f"| {' | '.join(row)} |" for row in rows] if len(rows) > 2 else []
    if skipped := [f"{_text(row.label)} ({row.skipped})" for row in table.rows if row.skipped]:
        lines += ["", f"Not run: {'; '.join(skipped)}."]
    return "\n".join([*lines, *(["", _text(table.conclusion)] if table.conclusion else [])]) + "\n"


def latex(table: MeasuredTable, worlds: Sequence[str], columns: Sequence[str]) -> str:
    """The test figures, with the worlds side by side and each column's best in bold. It needs booktabs."""
    cells, width = [(world, column) for world in worlds for column in columns], len(columns)

    def figure(row: MeasuredRow, world: str, column: str) -> str:
        if not (own := row.worlds.get(world, {}).get(column)):
            return "--"
        best = max(other.worlds[world][column].mean for other in table.rows if column in other.worlds.get(world, {}))
        mean = rf"\textbf{{{own.mean:.1f}}}" if f"{own.mean:.1f}" == f"{best:.1f}" else f"{own.mean:.1f}"
        return mean if own.std is None else rf"{mean} {{\scriptsize$\pm$ {own.std:.1f}}}"

    def line(first: str, rest: Sequence[str]) -> str:
        return " & ".join([_latex_text(first), *rest]) + r" \\"

    body = []
    for row in table.rows:
        body += [line(row.label, [figure(row, *cell) for cell in cells])] if row.worlds else []
        if row.printed:
            printed = [str(row.printed.get(world, {}).get(column, "--")) for world, column in cells]
            body.append(line(f"{row.label}, as printed", printed))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex_text(f'{table.title}: {table.dataset}')}. Test figures in percent, as means over seeds.}}",
        rf"\begin{{tabular}}{{l{'c' * len(cells)}}}",
        r"\toprule",
        line("", [rf"\multicolumn{{{width}}}{{c}}{{{world} world}}" for world in worlds]),
        " ".join(rf"\cmidrule(lr){{{2 + n * width}-{1 + (n + 1) * width}}}" for n in range(len(worlds))),
        line("", [TITLES.get(column, column) for _, column in cells]),
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
        "%",
    ]
    return "\n".join(lines)


def _latex_text(text: str) -> str:
    signs = {sign: rf"\{name}{{}}" for sign, name in LATEX_SIGNS.items()} | {sign: rf"\{sign}" for sign in "&%$#_{}"}
    return "".join(signs.get(sign, sign) for sign in " ".join(text.split()))


def _text(text: str) -> str:
    return re.sub(r"([|<>\[\]*`\\])", r"\\\1", text)


def _cell(metric: Summary | None) -> str:
    return "–" if not metric else f"{metric.mean:.1f}" + ("" if metric.std is None else f" ± {metric.std:.1f}")


def plot(table: MeasuredTable, worlds: Sequence[str], setting: str, log_x: bool) -> str:
    """On validation, so that nobody chooses a value by its test figure."""
    lines: list[Line] = []
    for world, name in ((world, name) for world in worlds for name in ("auc", "hm")):
        rows = (row for row in table.rows if name in row.validation.get(world, {}))
        if points := [(float(row.label), row.validation[world][name]) for row in rows]:
            x, metrics = zip(*points)
            y, spread = [metric.mean for metric in metrics], [metric.std or 0 for metric in metrics]
            lines.append(Line(f"{TITLES[name]}, {world}", x, y, COLOURS[1 + len(lines)], spread))
    return chart(lines, setting, "validation (%)", log_x=log_x and bool(lines))
