"""`pipeline experiment`: train and measure the rows of a table that a YAML file describes, and write it out."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, JsonValue, model_validator

from pipeline.config import Count, Section, Seed, merge, read_settings
from pipeline.data.manifest import Manifest
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.methods.registry import STAGES, check_settings
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.metrics import intervals, measure, paired_difference
from pipeline.utils.checksums import check_overwrite, with_digest_comment
from pipeline.utils.errors import PipelineError, choose
from pipeline.utils.files import json_bytes, write_files
from pipeline.workflows.evaluator import Evaluator, Protocol
from pipeline.workflows.report.plots import COLOURS, Line, chart
from pipeline.workflows.train import train

World = Literal["closed", "real", "open"]
Column = Literal["seen", "unseen", "hm", "hm_fixed", "auc", "attr", "obj"]

log = logging.getLogger(__name__)

TITLES = {"seen": "S", "unseen": "U", "hm": "HM", "hm_fixed": "HM fixed", "auc": "AUC"}


class Options(Section):
    """Those of `evaluate`."""

    names: bool = False
    transductive: bool = False
    feasibility: bool = False
    shortlist: Count | Literal[0] | None = None


class TableRow(Section):
    label: str
    stage: str
    set: dict[str, JsonValue] = {}
    worlds: list[World] | None = None
    """Of the table's worlds, those that this row is measured in."""
    protocol: Options = Options()
    printed: dict[str, dict[World, dict[Column, float]]] = {}
    """A paper's figures for this row, by dataset and world."""
    encoder: Literal["frozen", "tuned", "perhaps tuned"] | None = None
    """What the paper did with its image encoder."""


class Sweep(Section):
    stage: str
    setting: str
    values: Annotated[list[int | float], Field(min_length=1)]
    log: bool = False


class Table(Section):
    title: str
    worlds: list[World] = ["closed", "real"]
    columns: list[Column] = ["seen", "unseen", "hm", "hm_fixed", "auc"]
    set: dict[str, JsonValue] = {}
    rows: list[TableRow] = []
    sweep: Sweep | None = None
    against: str | None = None
    """The label of the row that the others are compared with, on the same resampled photos."""
    twins: dict[str, re.Pattern[str]] = {}
    """By dataset, the part of a photo's file name that its twins share. The AUC is then also given without them."""

    @property
    def all_rows(self) -> list[TableRow]:
        if not (sweep := self.sweep):
            return self.rows
        return [TableRow(label=f"{value:g}", stage=sweep.stage, set={sweep.setting: value}) for value in sweep.values]

    @model_validator(mode="after")
    def _runnable(self) -> "Table":
        """Every row is checked before any is trained."""
        if self.against and self.against not in [row.label for row in self.all_rows]:
            raise ValueError(f"against names {self.against!r}, which is no row's label")
        for row in self.all_rows:
            choose("stage", row.stage, STAGES)
            check_settings(merge(self.set, row.set))
        return self


class Experiments(Section):
    seeds: Annotated[list[Seed], Field(min_length=1)]
    tables: dict[str, Table]


def read_experiments(path: Path) -> Experiments:
    return Experiments.parse(read_settings([path]), f"{path}, at")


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


def run_table(
    experiments: Experiments, name: str, settings: Mapping[str, Any], root: Path, runs: Path, out: Path
) -> tuple[MeasuredTable, str]:
    """Runs are shared by content, so rows that have stages in common train them once, across tables too."""
    table, cache = choose("table", name, experiments.tables), Cache(root)
    paths = {kind: out / f"{name}.{kind}" for kind in ("json", "md", "svg")}
    for path in paths.values():
        check_overwrite(path, "table")
    measured: list[MeasuredRow] = []
    top_candidates: dict[tuple[str, str], tuple[list[TopCandidates], np.ndarray]] = {}
    with cache.reading():
        dataset, config = find_dataset(cache, settings)
        manifest = dataset.manifest
        worlds = [world for world in table.worlds if world != "real" or manifest.rows("real")]
        twins = has_twin(manifest, pattern) if (pattern := table.twins.get(manifest.name.lower())) else None
        for row in table.all_rows:
            own, printed = merge(settings, table.set, row.set), row.printed.get(manifest.name.lower(), {})
            result = MeasuredRow.model_validate({"label": row.label, "printed": printed, "encoder": row.encoder})
            measured.append(result)
            if lacking := [view for view in own.get("views", ()) if view not in config.views]:
                result.skipped = f"needs the {' and '.join(lacking)} view"
                continue
            log.info("Row: %s", row.label)
            trained = [train(row.stage, merge(own, {"seed": seed}), root, runs) for seed in experiments.seeds]
            distinct = list({run.about.id: run for run in trained}.values())
            result.runs = [str(run.path) for run in distinct]
            for world in (world for world in worlds if world in (row.worlds or worlds)):
                protocol = Protocol.parse({"world": world, **row.protocol.model_dump()}, f"In the row {row.label}")
                evaluators = [Evaluator(run, cache, protocol) for run in distinct]
                photos = evaluators[0].top_candidates("test")[0]
                each = [evaluator.top_candidates("test")[1] for evaluator in evaluators]
                biases = [evaluator.validation_bias() for evaluator in evaluators]
                result.worlds[world] = _summarize(each, photos.words, biases)
                top_candidates[row.label, world] = each, photos.words
                if twins is not None:
                    alone = _summarize([run[~twins[photos.rows]] for run in each], photos.words, biases)
                    result.without_twins |= {world: alone["auc"]} if "auc" in alone else {}
    for result in (result for result in measured if result.label != table.against):
        for measured_in in result.worlds:
            if other := top_candidates.get((table.against or "", measured_in)):
                result.difference[measured_in] = paired_difference(top_candidates[result.label, measured_in][0], *other)
    backbone = "+".join(features.backbone.name for features in dataset)
    whole = MeasuredTable(title=table.title, dataset=manifest.name, backbone=backbone, rows=measured)
    text = markdown(whole, worlds, table.columns, table.against)
    pages = {"md": text} | ({"svg": plot(whole, worlds, table.sweep)} if table.sweep else {})
    files = {paths[kind]: with_digest_comment("table", page.encode()) for kind, page in pages.items()}
    write_files(files | {paths["json"]: json_bytes(whole.model_dump(exclude_defaults=True))})
    return whole, text


def has_twin(manifest: Manifest, pattern: re.Pattern[str]) -> np.ndarray:
    """For each photo, whether `pattern` finds the same text in its file name as in a training photo's."""
    shared = []
    for image in manifest.images:
        if not (found := pattern.search(Path(image).name)):
            raise PipelineError(f"The table's twins pattern, {pattern.pattern}, finds nothing in the name of {image}.")
        shared.append(found[0])
    return np.isin(shared, [shared[row] for row in manifest.rows("train")])


def _summarize(runs: list[TopCandidates], words: np.ndarray, biases: Sequence[float]) -> dict[str, Summary]:
    each, summary = [measure(run, words, bias=bias) for run, bias in zip(runs, biases)], {}
    for name, interval in intervals(runs, words, list(biases)).items():
        values = np.array([metrics[name] for metrics in each])
        summary[name] = Summary(
            mean=values.mean(), std=values.std(ddof=1) if len(runs) > 1 else None, interval=interval
        )
    return summary


def markdown(table: MeasuredTable, worlds: Sequence[str], columns: Sequence[str], against: str | None) -> str:
    header = ["", "world", *(TITLES.get(column, column) for column in columns), "AUC, 95% interval"]
    twins = any(row.without_twins for row in table.rows)
    header += ["AUC without twins"] if twins else []
    header += [f"AUC less that of {_text(against)}, paired"] if against else []
    rows = [header, ["---"] * len(header)]
    for world, row in ((world, row) for world in worlds for row in table.rows):
        if metrics := row.worlds.get(world):
            interval = "{:.1f}–{:.1f}".format(*metrics["auc"].interval) if "auc" in metrics else "–"
            rows.append([_text(row.label), world, *(_cell(metrics.get(column)) for column in columns), interval])
            if twins:
                rows[-1].append(_cell(row.without_twins.get(world)))
            if against:
                rows[-1].append("{:+.1f} ({:+.1f} to {:+.1f})".format(*d) if (d := row.difference.get(world)) else "")
        if printed := row.printed.get(world):
            label = f"{_text(row.label)}, as printed" + (f" (encoder {row.encoder})" if row.encoder else "")
            cells = [label, world, *(str(printed.get(column, "–")) for column in columns)]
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
    return chart(lines, sweep.setting, "%", log_x=sweep.log and bool(lines))
