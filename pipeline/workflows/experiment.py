"""Train and measure the rows of a table."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.config import merge
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.metrics import intervals, measure, paired_difference
from pipeline.utils.errors import choose
from pipeline.utils.files import json_bytes, write_files
from pipeline.utils.outputs import claim
from pipeline.utils.seal import seal
from pipeline.workflows.evaluator import Evaluator, Protocol
from pipeline.workflows.experiment_description import Experiments, Table
from pipeline.workflows.experiment_render import markdown, plot
from pipeline.workflows.experiment_results import MeasuredRow, MeasuredTable, Summary
from pipeline.workflows.train import train

log = logging.getLogger(__name__)


def run_table(
    experiments: Experiments, name: str, settings: Mapping[str, Any], root: Path, runs: Path, out: Path
) -> tuple[MeasuredTable, str]:
    """Runs are shared by content, so rows that have stages in common train them once, across tables too."""
    table, cache = choose("table", name, experiments.tables), Cache(root)
    paths = {kind: out / f"{name}.{kind}" for kind in ("json", "md", "svg")}
    for kind, path in paths.items():
        if not (kind != "json" and _from_unsealed_table(path, paths["json"], table)):
            claim(path, "table")
    measured: list[MeasuredRow] = []
    top_candidates: dict[tuple[str, str], tuple[list[TopCandidates], np.ndarray]] = {}
    with cache.reading():
        entries, config = find_dataset(cache, settings)
        manifest = entries[0].manifest
        worlds = [world for world in table.worlds if world != "real" or manifest.rows("real")]
        for row in table.all_rows:
            own, printed = merge(settings, table.set, row.set), row.printed.get(manifest.name.lower(), {})
            measured.append(result := MeasuredRow.model_validate({"label": row.label, "printed": printed}))
            if lacking := [view for view in own.get("views", ()) if view not in config.views]:
                result.skipped = f"needs the {' and '.join(lacking)} view"
                continue
            log.info("Row: %s", row.label)
            trained = [train(row.stage, merge(own, {"seed": seed}), root, runs) for seed in experiments.seeds]
            distinct = list({run.record.id: run for run in trained}.values())
            result.runs = [str(run.path) for run in distinct]
            for world in (world for world in worlds if world in (row.worlds or worlds)):
                protocol = Protocol.parse({"world": world, **row.protocol.model_dump()}, f"In the row {row.label}")
                evaluators = [Evaluator(run, cache, protocol) for run in distinct]
                words, each = (
                    evaluators[0].top_candidates("test")[0].words,
                    [e.top_candidates("test")[1] for e in evaluators],
                )
                result.worlds[world] = _summarize(each, words, [e.validation_bias() for e in evaluators])
                top_candidates[row.label, world] = each, words
    for result in (result for result in measured if result.label != table.against):
        for measured_in in result.worlds:
            if other := top_candidates.get((table.against or "", measured_in)):
                result.difference[measured_in] = paired_difference(top_candidates[result.label, measured_in][0], *other)
    backbone = "+".join(entry.backbone.name for entry in entries)
    whole = MeasuredTable(title=table.title, dataset=manifest.name, backbone=backbone, rows=measured)
    text = markdown(whole, worlds, table.columns, table.against)
    files = {paths["json"]: json_bytes(whole.model_dump(exclude_defaults=True)), paths["md"]: text.encode()}
    files |= {paths["svg"]: plot(whole, worlds, table.sweep).encode()} if table.sweep else {}
    write_files({path: seal("table", content) for path, content in files.items()})
    return whole, text


def _from_unsealed_table(path: Path, figures: Path, table: Table) -> bool:
    """Whether a file is what an earlier release made of the figures beside it."""
    with suppress(OSError, ValueError):
        old, text = MeasuredTable.model_validate_json(figures.read_bytes()), path.read_text()
        worlds = [world for world in table.worlds if any(world in row.worlds for row in old.rows)]
        return text in (
            markdown(old, worlds, table.columns, table.against),
            table.sweep and plot(old, worlds, table.sweep),
        )
    return False


def _summarize(runs: list[TopCandidates], words: np.ndarray, biases: Sequence[float]) -> dict[str, Summary]:
    each, summary = [measure(run, words, bias=bias) for run, bias in zip(runs, biases)], {}
    for name, interval in intervals(runs, words, list(biases)).items():
        values = np.array([metrics[name] for metrics in each])
        summary[name] = Summary(
            mean=values.mean(), std=values.std(ddof=1) if len(runs) > 1 else None, interval=interval
        )
    return summary
