"""Gather the figures and fill in the page."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pipeline.assessment.evaluator import Evaluator, Report, curve_points
from pipeline.data.manifest import Manifest
from pipeline.digests import digest_value
from pipeline.errors import PipelineError
from pipeline.evaluation.graded import Graded
from pipeline.files import write_bytes
from pipeline.report.gallery import gallery
from pipeline.report.plots import COLOURS, Line, chart
from pipeline.runs.run import Run
from pipeline.seal import seal
from pipeline.store.cache import Cache

GRID_ATTRIBUTES, GRID_OBJECTS, CONFUSIONS, DISHES = 30, 72, 10, 100


@dataclass
class Compared:
    """One line of the table of runs."""

    label: str
    run: Run
    colour: str
    comparable: bool
    metrics: dict[str, Report]


def write_report(runs: Sequence[Run], root: Path, out: Path) -> None:
    """Compare `runs` on photos that they were not trained on, and look closely at the last."""
    manifest, stages = runs[-1].entries[0].manifest, Counter(run.record.stage for run in runs)
    compositional = len(manifest.vocabulary.seen) < len(manifest.vocabulary.labels) and bool(manifest.rows("test"))
    worlds = ["closed", "real"] if manifest.rows("real") else ["closed"]
    curves: dict[str, list[Line]] = {world: [] for world in worlds if compositional}
    rows = []
    with (cache := Cache(root)).reading():
        for run, colour in zip(runs, cycle(COLOURS)):
            label = run.record.stage + ("" if stages[run.record.stage] == 1 else f" {run.record.id[:6]}")
            rows.append(row := Compared(label, run, colour, _test_set(run) == _test_set(runs[-1]), {}))
            evaluator = Evaluator(run, cache)
            split = "val" if evaluator.manifest.rows("val") and not evaluator.manifest.rows("test") else "test"
            for world in worlds:
                evaluator = evaluator.in_world(world)
                row.metrics[world] = evaluator.metrics(split)
                if compositional and not evaluator.cross_validated(split):
                    points = curve_points(evaluator.top_candidates(split)[1])
                    curves[world].append(
                        Line(label, [p["unseen"] for p in points], [p["seen"] for p in points], colour)
                    )
        if not (found := evaluator.graded(split)):
            raise PipelineError("This run has too few photos to be judged, so there is nothing to report yet.")
        photos, answers = found[0][found[1].truth >= 0], found[1][found[1].truth >= 0]
        names = [dish.name for dish in evaluator.classifier.dishes]
        cards = gallery(evaluator, photos, names, answers)

    def history(key: str) -> list[Line]:
        known = [(row, [epoch for epoch in row.run.record.history if epoch.get(key) is not None]) for row in rows]
        return [Line(row.label, [e["epoch"] for e in es], [e[key] for e in es], row.colour) for row, es in known if es]

    details, counts = answers.details(names), np.bincount(answers.truth)
    mistakes = Counter(zip(answers.truth[~answers.right].tolist(), answers.answers.choices[~answers.right, 0].tolist()))
    coverage = [[point[key] for point in details["coverage"]] for key in ("answered", "top1")]
    charts = {
        f"{world} world": chart(lines, "unseen accuracy (%)", "seen accuracy (%)") for world, lines in curves.items()
    }
    charts["answering only the surest photos"] = chart(
        [Line("", coverage[0], coverage[1], rows[-1].colour)], "photos answered (%)", "top-1 (%)"
    )
    for title, key in (("training loss", "loss"), ("validation AUC", "auc")):
        charts |= {title: chart(lines, "epoch", title)} if (lines := history(key)) else {}
    environment = Environment(loader=PackageLoader("pipeline.report", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("page.html").render(
        manifest=manifest,
        focus=rows[-1],
        compositional=compositional,
        measured_on="cross-validated" if evaluator.cross_validated(split) else split,
        worlds=worlds,
        rows=rows,
        photos=len(photos),
        charts={title: Markup(svg) for title, svg in charts.items()},
        grid=_grid(manifest, photos, answers) if compositional else None,
        dishes=sorted(details["dishes"], key=lambda dish: dish["top1"])[:DISHES],
        confusions=[(names[a], names[b], n, int(counts[a])) for (a, b), n in mistakes.most_common(CONFUSIONS)],
        gallery=cards,
    )
    write_bytes(out, seal("report", page.encode(errors="replace")))


def _test_set(run: Run) -> str:
    manifest, keys = run.entries[0].manifest, run.entries[0].digests
    return digest_value(sorted((keys[row], manifest.labels[row]) for row in manifest.rows("test", "real")))


def _grid(manifest: Manifest, rows: np.ndarray, answers: Graded) -> dict[str, object]:
    """Accuracy for each pair with test photos. Of a large vocabulary, the words with the most photos."""
    pairs, seen = [manifest.labels[row][:2] for row in rows], {label[:2] for label in manifest.vocabulary.seen}
    photos, right = Counter(pairs), Counter(pair for pair, hit in zip(pairs, answers.right) if hit)
    cells = {
        pair: {
            "photos": photos[pair],
            "accuracy": right[pair] / photos[pair] if photos[pair] else None,
            "unseen": pair not in seen,
        }
        for pair in {*photos, *seen}
    }
    shown, every = [], [manifest.vocabulary.attributes, manifest.vocabulary.objects]
    for side, limit in enumerate((GRID_ATTRIBUTES, GRID_OBJECTS)):
        counts = Counter(pair[side] for pair in pairs)
        shown.append(sorted(sorted(every[side], key=counts.__getitem__, reverse=True)[:limit]))
    return {"attributes": shown[0], "objects": shown[1], "cells": cells, "whole": shown == every}
