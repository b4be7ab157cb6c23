"""What the gate is told of a run: its menu, its photos and its held-out answers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.data.manifest import Label, Manifest
from pipeline.features.cache import Cache
from pipeline.model.inheritance import renamed_between, same_dish
from pipeline.model.menu import Menu
from pipeline.model.run import Run
from pipeline.scoring.graded_trays import GradedTrays
from pipeline.workflows.evaluator import Evaluator
from pipeline.workflows.learn.folder import Kept
from pipeline.workflows.learn.gate import PhotoCounts, Standing
from pipeline.workflows.learn.state import Measured, MenuLine

ENOUGH_HELD_OUT = 50
FAMILIAR = {"menu.keep": 0.85, "menu.sure": None}
"""Every model is measured at this threshold, so that a change of the user's own cannot trip the gate, or blind it."""


def measure(run: Run, menu: Menu, cache: Cache, compute: Mapping[str, Any]) -> Measured:
    evaluator = Evaluator(run, cache, settings={**compute, **FAMILIAR}, menu=menu)
    manifest, digests = evaluator.manifest, run.dataset.digests
    corrections = set(manifest.corrections)
    photos = Counter((label, row in corrections) for row in manifest.rows("train") for label in manifest.shown(row))
    dishes = [
        MenuLine(each.label, each.name, PhotoCounts(photos[each.label, False], photos[each.label, True]))
        for each in menu
    ]
    with cache.reading():
        parts = [found for split in _splits(manifest) if (found := evaluator.graded(split))]
    if not parts:
        return Measured(dishes=dishes, answers={}, not_ours={})
    rows, graded = np.concatenate([rows for rows, _ in parts]), type(parts[0][1]).join([each for _, each in parts])
    rows, known = rows[graded.on_menu], graded[graded.on_menu]
    answers = {
        digests[row]: (sorted(shown.elements()), sorted(answered.elements()), unfamiliar)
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


def standings(live: Kept, before: Measured, run: Run, menu: Menu, after: Measured) -> tuple[Standing, Standing]:
    """Of the live model and of a new one, with every dish under the name that the new one's menu gives it."""
    renamed, taken = renamed_between(live.run, run), {line.name for line in after.dishes}

    def later(line: MenuLine) -> Label:
        return same_dish(line.label, live.menu, menu, renamed)

    def name(line: MenuLine) -> str:
        if item := menu.items.get(later(line)):
            return item.name
        return f"{line.name} (the earlier one)" if line.name in taken else line.name

    def was_removed(line: MenuLine) -> bool:
        return later(line) not in menu.items and (menu.knows(later(line)) or line.label not in live.menu.items)

    removed = frozenset(map(name, filter(was_removed, before.dishes)))
    return before.standing(name, live.served.identity), after.standing(lambda line: line.name, run.about.id, removed)
