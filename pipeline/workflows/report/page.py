"""Gather the figures and fill in the page."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import cycle
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pipeline.data.manifest import Manifest
from pipeline.features.cache import Cache
from pipeline.methods.registry import stage_name
from pipeline.model.last import KEPT, live_run, others_of_stage
from pipeline.model.menu import Menu
from pipeline.model.run import Run
from pipeline.scoring.metrics import FIGURES, main_figures
from pipeline.serving.log import Day, by_day
from pipeline.utils.checksums import with_digest_comment
from pipeline.utils.errors import PipelineError, some
from pipeline.utils.files import write_bytes
from pipeline.workflows.collection import restore_features
from pipeline.workflows.evaluate import compare_on, in_words
from pipeline.workflows.evaluator import Evaluator, Report, curve_points
from pipeline.workflows.learn.folder import open_record
from pipeline.workflows.learn.state import Nights
from pipeline.workflows.report.gallery import Gallery
from pipeline.workflows.report.plots import COLOURS, Line, chart
from pipeline.workflows.report.verdict import verdict_of, when

log = logging.getLogger(__name__)

GRID_ATTRIBUTES, GRID_OBJECTS, DAYS_IN_A_TABLE = 30, 72, 14


@dataclass
class Compared:
    """One line of the table of runs."""

    label: str
    run: Run
    date: str
    colour: str
    metrics: dict[str, Report]
    """For each world. Empty if the run was measured on other photos than the last."""
    against: str = ""


def write_report(
    runs: Sequence[Run], root: Path, out: Path, model: Path | None = None, logs: Sequence[Path] = ()
) -> None:
    """Look closely at the last run, on photos that it was not trained on, and compare the others with it.

    The runs of a `model` folder follow those given, each with the menu that it served. `logs` are the service's.
    """
    verdict, days, roles = model and verdict_of(model), by_day(*logs) if logs else None, dict[Path, str]()
    served = dict[Path, list[str]]()
    if model:
        state = Nights(open_record(model)).state
        if state.previous and state.live and state.previous.run != state.live.run:
            roles[model / KEPT / state.previous.run] = "rolled back" if state.rolled_back else "before"
        roles[live_run(model)] = "live"
        served = {model / KEPT / each.run: each.changes for each in (state.previous, state.live) if each}
    runs = list(_usable([*runs, *roles], cache := Cache(root)))
    with cache.reading():
        evaluators = [Evaluator(run, cache, menu=Menu(run, only=served.get(run.path))) for run in runs]
        focus = evaluators[-1]
        manifest, split, ranks = focus.manifest, focus.fairest_split, focus.head.ranks_classes
        words, worlds = manifest.vocabulary, ["closed", "real"] if manifest.rows("real") and ranks else ["closed"]
        if not (found := focus.in_world(worlds[-1]).graded(split)):
            raise PipelineError("This run has too few photos to be judged, so there is nothing to report yet.")
        known = found[1].on_menu
        photos, graded, dishes = found[0][known], found[1][known], focus.head.dishes
        if not len(photos):
            raise PipelineError("No dish on the menu has a photo to be judged on, so there is nothing to report yet.")
        composed = ranks and not (words.is_plain or focus.cross_validated(split)) and words.seen != words.labels
        rows, curves = _compare(evaluators, worlds, composed, roles if verdict else {})
        details, gallery = graded.details([dish.name for dish in dishes]), Gallery(focus, photos, graded)
        hidden = {"attr", "obj"} | ({"top5"} if composed or len(dishes) <= 5 else set())
        keys = [key for key in main_figures(rows[-1].metrics["closed"], not composed) if key not in hidden]
        measured = {dish["name"] for dish in details["dishes"]}
        environment = Environment(
            loader=PackageLoader("pipeline.workflows.report", "."), autoescape=True, undefined=StrictUndefined
        )
        page = environment.get_template("page.html").render(
            manifest=manifest,
            verdict=verdict,
            days=days,
            worst_day=max(days or (), key=lambda day: (day.corrected_share, day.corrected), default=None),
            day_chart=days and len(days) > DAYS_IN_A_TABLE and _day_chart(days),
            listed_days=DAYS_IN_A_TABLE,
            nouns=focus.nouns,
            when=when,
            trays=not ranks,
            title_of={key: figure.title for key, figure in FIGURES.items()},
            date=when(time.time()),
            composed=composed,
            measured_on="cross-validated" if focus.cross_validated(split) else {"val": "validation"}.get(split, split),
            figures={key: FIGURES[key] for key in keys},
            worlds=worlds,
            rows=rows,
            photos=len(photos),
            charts=_charts(rows, curves, details),
            grid=_grid(manifest, photos, graded.right) if composed else None,
            dishes=sorted(details["dishes"], key=lambda dish: -dish.get("missed", 0) - dish.get("invented", 0)),
            menu=dishes,
            unmeasured=[dish.name for dish in dishes if dish.name not in measured],
            gallery=gallery,
        )
    write_bytes(out, with_digest_comment("report", page.encode(errors="replace")))


def forerunner(run: Run) -> Run | None:
    """The last run of its stage and dataset before it. Runs hold their own times, which copying does not change."""
    others = (Run.open(path) for path in others_of_stage(run.path))
    earlier = [other for other in others if _written(other) < _written(run) and run.same_dataset(other)]
    return max(earlier, key=_written, default=None)


def _written(run: Run) -> float:
    return run.dataset.main.header.written


def _usable(runs: Sequence[Run | Path], cache: Cache) -> Iterator[Run]:
    """An earlier model's photos, weights or code may be gone. The report on the last one is then written without it."""
    for each in runs:
        try:
            (run := each if isinstance(each, Run) else Run.open(each)).check_source()
            yield restore_features(run, cache, {})
        except PipelineError as error:
            if each is runs[-1]:
                raise
            log.warning("An earlier model is left out. %s", error)


def _label(run: Run, runs: Sequence[Run]) -> str:
    """Its stage, and among runs of one stage, what sets it apart."""
    stage = stage_name(run.about.stage)
    alike = [other for other in runs if stage_name(other.about.stage) == stage]
    settings = {other.about.id: dict(_flat(other.about.settings.model_dump(exclude={"compute"}))) for other in alike}
    own = settings[run.about.id]
    differing = {key for key in own if any(other.get(key, own[key]) != own[key] for other in settings.values())}
    words = [some((f"{key}={own[key]}" for key in sorted(differing)), 3)] if differing else []
    return " ".join([stage, *words, *([run.about.id[:6]] if list(settings.values()).count(own) > 1 else [])])


def _flat(settings: Mapping[str, object], within: str = "") -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        yield from _flat(value, f"{within}{key}.") if isinstance(value, dict) else [(within + key, value)]


def _compare(
    evaluators: Sequence[Evaluator], worlds: Sequence[str], composed: bool, roles: Mapping[Path, str]
) -> tuple[list[Compared], dict[str, list[Line]]]:
    """Figures from different photos never stand side by side. Such a run is put to the same photos instead.

    That is left out for the runs that have `roles` in a model folder, since the verdict compares those.
    """
    rows, curves, focus, runs = [], defaultdict(list), evaluators[-1], [each.run for each in evaluators]
    photos = _measured_on(focus)
    for place, (evaluator, run, colour) in enumerate(zip(evaluators, runs, cycle(COLOURS)), 1):
        label = f"{roles[run.path]} {run.about.id[:6]}" if run.path in roles else _label(run, runs)
        rows.append(row := Compared(label, run, when(_written(run)), colour, {}))
        alike = _measured_on(evaluator) == photos
        for world in worlds if alike else ():
            row.metrics[world] = (own := evaluator.in_world(world)).metrics(split := focus.fairest_split)
            if composed:
                points = curve_points(own.top_candidates(split)[1])
                curves[world].append(Line(label, [p["unseen"] for p in points], [p["seen"] for p in points], colour))
        if evaluator is not focus and run.path not in roles and (not alike or place == len(runs) - 1):
            row.against = in_words(compare_on(focus, evaluator, focus, focus.fairest_split), label)
    return rows, curves


def _measured_on(evaluator: Evaluator) -> object:
    manifest, digests, split = evaluator.manifest, evaluator.run.dataset.digests, evaluator.fairest_split
    rows, menu = manifest.rows(split, "real") or manifest.rows("train"), evaluator.menu.items.keys()
    return sorted(
        (digests[row], manifest.shown(row)) for row in rows if menu >= set(manifest.shown(row))
    ), evaluator.head.headline


def _charts(rows: Sequence[Compared], curves: Mapping[str, list[Line]], details: Report) -> dict[str, Markup]:
    charts = {
        f"{world} world": chart(lines, "unseen accuracy (%)", "seen accuracy (%)") for world, lines in curves.items()
    }
    if points := details.get("coverage"):
        line = Line(rows[-1].label, [p["answered"] for p in points], [p["top1"] for p in points], rows[-1].colour)
        charts["answering only the surest photos"] = chart([line], "photos answered (%)", "top-1 (%)")
    for title, key in (("training loss", "loss"), ("validation AUC", "auc")):
        known = [(row, [e for e in row.run.about.history if e.get(key) is not None]) for row in rows if row.metrics]
        lines = [Line(row.label, [e["epoch"] for e in es], [e[key] for e in es], row.colour) for row, es in known if es]
        charts |= {title: chart(lines, "epoch", title)} if lines else {}
    return {title: Markup(svg) for title, svg in charts.items()}


def _day_chart(days: Sequence[Day]) -> Markup:
    dates = [date.fromisoformat(day.date) for day in days]
    shares = {"unsure": [day.unsure_share for day in days], "corrected": [day.corrected_share for day in days]}
    lines = [Line(label, dates, own, colour) for (label, own), colour in zip(shares.items(), COLOURS[1:])]
    return Markup(chart(lines, "day", "answers (%)"))


def _grid(manifest: Manifest, rows: np.ndarray, hits: np.ndarray) -> dict[str, object]:
    """Accuracy for each pair with test photos. Of a large vocabulary, the words with the most photos."""
    pairs, seen = [manifest.labels[row][:2] for row in rows], {label[:2] for label in manifest.vocabulary.seen}
    photos, right = Counter(pairs), Counter(pair for pair, hit in zip(pairs, hits) if hit)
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
