"""Gather the figures and fill in the page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pipeline.evaluation.candidates import Trial
from pipeline.files import digest_value, write_bytes
from pipeline.report.gallery import gallery
from pipeline.report.plots import COLOURS, Line, chart
from pipeline.store.cache import Cache
from pipeline.training.evaluate import Judge, Protocol, curve_points
from pipeline.training.runs import Run

GRID_ATTRIBUTES, GRID_OBJECTS, CONFUSIONS = 30, 72, 10


def write_report(runs: Sequence[Run], root: Path, out: Path) -> None:
    """Compare `runs` on their test photos, and look closely at the last."""
    focus = runs[-1]
    manifest = focus.entry.manifest
    worlds = ["closed", "real"] if manifest.rows("real") else ["closed"]
    cache, labels = Cache(root), _labels(runs)
    rows: list[dict[str, Any]] = []
    curves: dict[str, list[Line]] = {world: [] for world in worlds}
    with cache.reading():
        for index, (run, label) in enumerate(zip(runs, labels)):
            row: dict[str, Any] = {"label": label, "run": run, "colour": COLOURS[index % len(COLOURS)], "metrics": {}}
            judge = Judge(run, cache)
            for world in worlds:
                judge = judge.under(Protocol(world))
                row["metrics"][world] = judge.metrics("test")
                points = curve_points(judge.finalists("test")[1])
                curves[world].append(
                    Line(label, [p["unseen"] for p in points], [p["seen"] for p in points], row["colour"])
                )
            rows.append(row | {"comparable": _test_set(run) == _test_set(focus)})
        trial, finalists = judge.finalists("test")
        choices = finalists.choices(focus.fit(names=False)["calibration"]["bias"])
        cards = gallery(judge, trial)

    def history(key: str) -> list[Line]:
        known = [(row, [entry for entry in row["run"].history if entry.get(key) is not None]) for row in rows]
        return [
            Line(row["label"], [e["epoch"] for e in es], [e[key] for e in es], row["colour"]) for row, es in known if es
        ]

    wrong = choices != trial.truth
    mistakes = Counter(zip(trial.truth[wrong].tolist(), choices[wrong].tolist())).most_common(CONFUSIONS)
    photos = np.bincount(trial.truth)
    environment = Environment(loader=PackageLoader("pipeline.report", "."), autoescape=True, undefined=StrictUndefined)
    page = environment.get_template("page.html").render(
        manifest=manifest,
        focus=focus,
        label=labels[-1],
        worlds=worlds,
        rows=rows,
        photos=len(trial.rows),
        curves={
            world: Markup(chart(lines, "unseen accuracy (%)", "seen accuracy (%)")) for world, lines in curves.items()
        },
        training={
            title: Markup(chart(lines, "epoch", title))
            for title, key in (("training loss", "loss"), ("validation AUC", "auc"))
            if (lines := history(key))
        },
        grid=_grid(focus, trial, choices),
        confusions=[
            (trial.pairs[truth], trial.pairs[guess], count, int(photos[truth])) for (truth, guess), count in mistakes
        ],
        gallery=cards,
    )
    write_bytes(out, page.encode(errors="replace"))


def _labels(runs: Sequence[Run]) -> list[str]:
    stages = Counter(run.stage for run in runs)
    return [run.stage if stages[run.stage] == 1 else f"{run.stage} {run.id[:6]}" for run in runs]


def _test_set(run: Run) -> str:
    manifest = run.entry.manifest
    keys = run.entry.keys["tokens-original"]
    return digest_value(sorted((keys[row], manifest.pairs[row]) for row in manifest.rows("test", "real")))


def _grid(run: Run, trial: Trial, choices: np.ndarray) -> dict[str, Any]:
    """Accuracy for each pair with test photos. Of a large vocabulary, the words with the most photos."""
    photos = np.bincount(trial.truth, minlength=len(trial.pairs))
    right = np.bincount(trial.truth, choices == trial.truth, minlength=len(trial.pairs))
    cells = {
        pair: {"photos": int(count), "accuracy": hits / count if count else None, "unseen": not seen}
        for pair, count, hits, seen in zip(trial.pairs, photos, right, trial.seen)
    }
    shown = []
    for side, (words, limit) in enumerate(
        ((run.vocabulary.attributes, GRID_ATTRIBUTES), (run.vocabulary.objects, GRID_OBJECTS))
    ):
        counts = np.bincount(trial.words[:, side], photos, minlength=len(words))
        shown.append(sorted(words[index] for index in np.argsort(-counts, kind="stable")[:limit]))
    whole = shown == [run.vocabulary.attributes, run.vocabulary.objects]
    return {"attributes": shown[0], "objects": shown[1], "cells": cells, "whole": whole}
