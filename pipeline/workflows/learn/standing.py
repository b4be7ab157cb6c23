"""What the gate is told of a run: its menu, its photos and its held-out answers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.data.images import load_image
from pipeline.data.manifest import Label, Manifest
from pipeline.features.cache import Cache
from pipeline.model.menu import Menu
from pipeline.model.run import Run
from pipeline.scoring.graded_trays import GradedTrays
from pipeline.serving.exported import Exported
from pipeline.workflows.evaluator import Evaluator
from pipeline.workflows.learn.gate import HeldOutAnswer, Standing
from pipeline.workflows.learn.state import Measured, MenuLine, PhotoCounts

ENOUGH_HELD_OUT, MOST_ASKED = 50, 12
FAMILIAR = {"menu.keep": 0.85, "menu.sure": None}
"""Every model is measured at this threshold, so that a change of the user's own cannot trip the gate, or blind it."""


def measure(run: Run, menu: Menu, cache: Cache, compute: Mapping[str, Any]) -> Measured:
    evaluator = Evaluator(run, cache, settings={**compute, **FAMILIAR}, menu=menu)
    manifest = evaluator.manifest
    corrections = set(manifest.corrections)
    photos = Counter((label, row in corrections) for row in manifest.rows("train") for label in manifest.shown(row))
    dishes = [
        MenuLine(
            menu.dishes.ids[each.label], each.name, PhotoCounts(photos[each.label, False], photos[each.label, True])
        )
        for each in menu
    ]
    with cache.reading():
        parts = [found for split in _splits(manifest) if (found := evaluator.graded(split))]
    if not parts:
        return Measured(dishes=dishes, answers={}, not_ours={})
    rows, graded = np.concatenate([rows for rows, _ in parts]), type(parts[0][1]).join([each for _, each in parts])
    # A burst counts once, under its least digest.
    places = list({run.dataset.bursts[rows[place]]: place for place in np.flatnonzero(graded.on_menu)}.values())
    rows, known = rows[places], graded[np.array(places, int)]
    answers = {
        run.dataset.bursts[row]: (sorted(shown.elements()), list(answered.elements()), unfamiliar)
        for row, (answered, shown), unfamiliar in zip(rows, known.counts, known.turned_away.tolist())
    }
    bills = known.metrics() | known.details([each.name for each in menu]) if isinstance(known, GradedTrays) else None
    return Measured(dishes=dishes, answers=answers, not_ours=evaluator.head.look_like_ours(), bills=bills)


def _splits(manifest: Manifest) -> list[str]:
    """Cross-validation stands in for `val` if there is none."""
    tested = len(manifest.rows("test"))
    return ["test"] if tested >= ENOUGH_HELD_OUT else ["val", "test"] if tested else ["val"]


def with_enough_held_out(manifest: Manifest) -> Manifest:
    """A handful of validation photos can judge nothing. They are set aside, so that the run is cross-validated."""
    new_classes = manifest.labels_in("train", "val") != manifest.labels_in("train")
    if new_classes or not manifest.rows("val") or len(manifest.rows("val", "test")) >= ENOUGH_HELD_OUT:
        return manifest
    return replace(manifest, splits=["test" if split == "val" else split for split in manifest.splits])


def standing(measured: Measured, menu: Menu, fit: str = "") -> Standing:
    """Of any model, with every dish under the name that tonight's `menu` gives it."""
    now = {menu.dishes.ids[item.label]: item.name for item in menu}
    taken, removed = set(now.values()), {menu.dishes.ids[label] for label in menu.removed}
    names = [
        now.get(line.dish) or (f"{line.name} (the earlier one)" if line.name in taken else line.name)
        for line in measured.dishes
    ]
    answers = {
        digest: HeldOutAnswer(Counter(names[i] for i in shown), Counter(names[i] for i in answered), unfamiliar)
        for digest, (shown, answered, unfamiliar) in measured.answers.items()
    }
    gone = frozenset(name for name, line in zip(names, measured.dishes) if line.dish in removed)
    return Standing(
        {name: line.photos for name, line in zip(names, measured.dishes)}, answers, gone, fit, measured.not_ours
    )


def mistaken_for(
    exported: Exported, manifest: Manifest, label: Label, served: Mapping[str, str]
) -> tuple[list[set[str]], int]:
    """The dishes that an export surely sees in some photos of a new dish, and that they do not show.

    `served` has tonight's name for each of the export's dishes that is still on the menu.
    """
    rows, about, answers = [r for r in manifest.rows("train") if label in manifest.shown(r)], exported.description, []
    rows = rows[:: -(-len(rows) // MOST_ASKED)] if rows else []
    for row in rows:
        found = exported.answers(about.frame.cut(load_image(manifest.images[row]))[0][None])
        if not (found.unsure[0] or found.off_menu[0]):
            names = (served.get(about.labels[dish]) for dish in found.counts(0))
            answers.append(set(filter(None, names)) - set(map(manifest.spelling, manifest.shown(row))))
    return answers, len(rows)
