"""Train and measure the rows of a table that a YAML file describes."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.catalog import find_entry
from pipeline.config import merge, read_settings
from pipeline.errors import PipelineError, choose, first_line
from pipeline.evaluation.metrics import intervals, measure
from pipeline.experiments.render import markdown, plot
from pipeline.files import write_bytes, write_json
from pipeline.outputs import claim, json_with
from pipeline.store.cache import Cache
from pipeline.training.evaluate import Judge, Protocol
from pipeline.training.train import train

log = logging.getLogger(__name__)


@dataclass
class Row:
    label: str = MISSING
    stage: str = MISSING
    set: dict[str, Any] = field(default_factory=dict)
    worlds: list[str] | None = None
    """Of the table's worlds, those that this row is measured in."""
    protocol: dict[str, Any] = field(default_factory=dict)
    """Options of `evaluate`: names, transductive, feasibility, shortlist."""


@dataclass
class Sweep:
    stage: str = MISSING
    setting: str = MISSING
    values: list[float] = MISSING
    log: bool = False


@dataclass
class Table:
    title: str = MISSING
    worlds: list[str] = field(default_factory=lambda: ["closed", "real"])
    columns: list[str] = field(default_factory=lambda: ["seen", "unseen", "hm", "hm_fixed", "auc"])
    set: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    sweep: Sweep | None = None


@dataclass
class Experiments:
    seeds: list[int] = MISSING
    tables: dict[str, Table] = MISSING


def read_experiments(path: Path) -> Experiments:
    try:
        return OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Experiments), read_settings([path])))  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise PipelineError(f"{path}, at {error.full_key}: {first_line(error)}") from error


def run_table(
    file: Path, name: str, settings: Mapping[str, Any], root: Path, runs: Path, out: Path
) -> tuple[dict[str, Any], str]:
    """Runs are shared by content, so rows that have stages in common train them once, across tables too."""
    experiments, cache = read_experiments(file), Cache(root)
    table = choose("table", name, experiments.tables)
    claim(
        out / f"{name}.json",
        json_with("title", "dataset", "backbone", "rows"),
        [out / f"{name}.md", out / f"{name}.svg"],
    )
    sweep = table.sweep
    rows = [Row(f"{value:g}", sweep.stage, {sweep.setting: value}) for value in sweep.values] if sweep else table.rows
    with cache.reading():
        entry, config = find_entry(cache, settings)
        worlds = [world for world in table.worlds if world != "real" or entry.manifest.rows("real")]
        measured: list[dict[str, Any]] = []
        for row in rows:
            own = merge(settings, table.set, row.set)
            if lacking := [view for view in own.get("views", ()) if view not in config.views]:
                measured.append({"label": row.label, "skipped": f"needs the {' and '.join(lacking)} view"})
                continue
            log.info("Row: %s", row.label)
            trained = [train(row.stage, merge(own, {"seed": seed}), root, runs) for seed in experiments.seeds]
            judges = [Judge(run, cache) for run in {run.id: run for run in trained}.values()]
            scores = {
                world: _summarize([j.under(Protocol(world, **row.protocol)) for j in judges])
                for world in worlds
                if world in (row.worlds or worlds)
            }
            measured.append({"label": row.label, "runs": [str(judge.run.path) for judge in judges], "worlds": scores})
    result = {"title": table.title, "dataset": entry.manifest.name, "backbone": entry.backbone.name, "rows": measured}
    text = markdown(result, worlds, table.columns)
    write_json(out / f"{name}.json", result)
    write_bytes(out / f"{name}.md", text.encode())
    if sweep:
        write_bytes(out / f"{name}.svg", plot(result, worlds, sweep.setting, sweep.log).encode())
    return result, text


def _summarize(judges: list[Judge]) -> dict[str, Any]:
    """Each metric's mean and standard deviation over the runs, and a bootstrap interval of that mean over photos."""
    trial = judges[0].finalists("test")[0]
    finalists, biases = [judge.finalists("test")[1] for judge in judges], [judge.validation_bias() for judge in judges]
    each = [measure(run, trial.words, bias=bias) for run, bias in zip(finalists, biases)]
    summary = {}
    for name, interval in intervals(finalists, trial.words, biases).items():
        values = np.array([metrics[name] for metrics in each])
        summary[name] = {
            "mean": values.mean(),
            "std": values.std(ddof=1) if len(values) > 1 else None,
            "interval": interval,
        }
    return summary
