"""`pipeline experiment`: train and measure the rows of a table that a YAML file describes, and write it out."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, JsonValue, model_validator

from pipeline.config import Count, Section, Seed, merge, read_settings
from pipeline.data.manifest import Manifest
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.methods.parts import tensor_bytes
from pipeline.methods.registry import check_settings, resolve_stage
from pipeline.model.run import Run
from pipeline.scoring.candidates import EvaluationSet, evaluation_set
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.metrics import auc_or_accuracy, intervals, measure, paired_difference
from pipeline.scoring.score_file import NotScored, read_candidates
from pipeline.utils.checksums import check_overwrite, with_digest_comment
from pipeline.utils.digests import digest_bytes
from pipeline.utils.errors import PipelineError, choose
from pipeline.utils.files import json_bytes, write_files
from pipeline.utils.process import in_project
from pipeline.workflows.evaluator import Evaluator, Protocol
from pipeline.workflows.tables import MeasuredRow, MeasuredTable, Summary, latex, markdown, plot
from pipeline.workflows.train import train

World = Literal["closed", "real", "open"]
Column = Literal["seen", "unseen", "hm", "hm_fixed", "auc", "attr", "obj"]

log = logging.getLogger(__name__)


class Options(Section):
    """Those of `evaluate`."""

    names: bool = False
    transductive: bool = False
    feasibility: bool = False
    shortlist: Count | Literal[0] | None = None


class TableRow(Section):
    label: str
    stage: str = ""
    scores: str = ""
    """In place of a stage, a file of anyone's scores. With `{seed}` in its name, there is one for each seed."""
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
        if len({row.label for row in self.all_rows}) < len(self.all_rows):
            raise ValueError("two rows have the same label")
        for row in self.all_rows:
            if bool(row.stage) == bool(row.scores):
                raise ValueError(f"the row {row.label!r} needs either a stage or scores")
            if row.stage:
                resolve_stage(row.stage)
        for row in self.all_rows:
            check_settings(merge(self.set, row.set))
        return self


class Experiments(Section):
    seeds: Annotated[list[Seed], Field(min_length=1)]
    tables: dict[str, Table]


def read_experiments(path: Path) -> Experiments:
    return Experiments.parse(read_settings([path]), f"{path}, at")


class Scored(NamedTuple):
    """One row in one world, with an entry for each distinct run or file."""

    photos: EvaluationSet
    test: list[TopCandidates]
    val: list[TopCandidates]
    """Empty if there are no validation photos, or no scores for them."""


def run_table(
    experiments: Experiments, name: str, settings: Mapping[str, Any], root: Path, runs: Path, out: Path
) -> tuple[MeasuredTable, str]:
    """Runs are shared by content, so rows that have stages in common train them once, across tables too."""
    table, cache = choose("table", name, experiments.tables), Cache(root)
    paths = {kind: out / f"{name}.{kind}" for kind in ("json", "md", "tex", "svg")}
    for path in paths.values():
        check_overwrite(path, "table")
    measured, scored, weights = list[MeasuredRow](), dict[tuple[str, str], Scored](), set[tuple[str, ...]]()
    with cache.reading():
        dataset, config = find_dataset(cache, settings)
        manifest = dataset.manifest
        worlds = [world for world in table.worlds if world != "real" or manifest.rows("real")]
        twins = has_twin(manifest, pattern) if (pattern := table.twins.get(manifest.name.lower())) else None
        for row in (row for row in table.all_rows if row.scores):  # So that a bad file is named before any training.
            for world in (world for world in worlds if world in (row.worlds or worlds)):
                scored[row.label, world] = _from_files(row, experiments.seeds, manifest, world)
        for row in table.all_rows:
            own, printed = merge(settings, table.set, row.set), row.printed.get(manifest.name.lower(), {})
            result = MeasuredRow.model_validate({"label": row.label, "printed": printed, "encoder": row.encoder})
            measured.append(result)
            if lacking := [view for view in own.get("views", ()) if view not in config.views]:
                result.skipped = f"needs the {' and '.join(lacking)} view"
            elif row.stage:
                log.info("Row: %s", row.label)
                trained = [train(row.stage, merge(own, {"seed": seed}), root, runs) for seed in experiments.seeds]
                distinct = list({run.about.id: run for run in trained}.values())
                result.runs = [str(run.path) for run in distinct]
                weights.add(tuple(digest_bytes(tensor_bytes(run.tensors("method"))) for run in distinct))
                for world in (world for world in worlds if world in (row.worlds or worlds)):
                    scored[row.label, world] = _from_runs(row, distinct, cache, world)
            for world in (world for world in worlds if (row.label, world) in scored):
                val = evaluation_set(manifest, world, "val") if manifest.rows("val") else None
                _fill(result, world, scored[row.label, world], twins, val)
    for result in (result for result in measured if result.label != table.against):
        for measured_in in result.worlds:
            if other := scored.get((table.against or "", measured_in)):
                own_test = scored[result.label, measured_in].test
                result.difference[measured_in] = paired_difference(own_test, other.test, other.photos.words)
    backbone = "+".join(features.backbone.name for features in dataset)
    whole = MeasuredTable(title=table.title, dataset=manifest.name, backbone=backbone, rows=measured)
    if table.sweep:
        _conclude(whole, table.sweep, same_weights=len(weights) == 1)
    text = markdown(whole, worlds, table.columns, table.against)
    pages = {"md": text, "tex": latex(whole, worlds, table.columns)}
    pages |= {"svg": plot(whole, worlds, table.sweep.setting, table.sweep.log)} if table.sweep else {}
    files = {paths[kind]: with_digest_comment("table", page.encode()) for kind, page in pages.items()}
    write_files(files | {paths["json"]: json_bytes(whole.model_dump(exclude_defaults=True))})
    return whole, text


def _from_runs(row: TableRow, runs: Sequence[Run], cache: Cache, world: str) -> Scored:
    protocol = Protocol.parse({"world": world, **row.protocol.model_dump()}, f"In the row {row.label}")
    evaluators = [Evaluator(run, cache, protocol) for run in runs]
    test = [each.top_candidates("test") for each in evaluators]
    val = [each.top_candidates("val")[1] for each in evaluators if each.manifest.rows("val")]
    return Scored(test[0][0], [candidates for _, candidates in test], val)


def _from_files(row: TableRow, seeds: Sequence[int], manifest: Manifest, world: str) -> Scored:
    paths = list(dict.fromkeys(in_project(row.scores.replace("{seed}", str(seed))) for seed in seeds))

    def read(photos: EvaluationSet) -> list[TopCandidates]:
        return [read_candidates(path, photos, [manifest.images[each] for each in photos.rows]) for path in paths]

    try:
        scored = Scored(photos := evaluation_set(manifest, world, "test"), read(photos), [])
    except NotScored as error:
        raise PipelineError(f"{error} That is in the {world} world; the row's `worlds` can leave one out.") from error
    with suppress(NotScored):
        scored.val.extend(read(evaluation_set(manifest, world, "val")) if manifest.rows("val") else ())
    return scored


def _fill(result: MeasuredRow, world: str, scored: Scored, twins: np.ndarray | None, val: EvaluationSet | None) -> None:
    """`hm_fixed` needs the bias that validation chose, so a row with no validation scores has none."""
    biases, words = [each.best_bias() for each in scored.val] or [0.0] * len(scored.test), scored.photos.words
    result.worlds[world] = _summarize(scored.test, words, biases)
    if val and scored.val:
        result.validation[world] = _summarize(scored.val, val.words, biases)
    elif val:
        result.worlds[world].pop("hm_fixed", None)
    if twins is not None:
        alone = _summarize([each[~twins[scored.photos.rows]] for each in scored.test], words, biases)
        result.without_twins |= {world: alone["auc"]} if "auc" in alone else {}


def _conclude(table: MeasuredTable, sweep: Sweep, same_weights: bool) -> None:
    """Choose a sweep's value on validation, in the first world."""
    rows = [row for row in table.rows if row.validation]
    if len(rows) > 1 and same_weights and all(row.validation == rows[0].validation for row in rows):
        table.conclusion = f"{sweep.setting} changes nothing here: every value gave the same weights and figures."
        table.conclusion += " It weighs foreground against depth, and needs both views." * (
            sweep.setting == "fusion.alpha"
        )
    elif rows:
        means = ({name: each.mean for name, each in next(iter(row.validation.values())).items()} for row in rows)
        table.chosen = rows[int(np.argmax(list(map(auc_or_accuracy, means))))].label
        table.conclusion = f"Validation chooses {sweep.setting}={table.chosen}."
    else:
        table.conclusion = "There are no validation photos, so nothing is chosen or plotted."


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
