"""What the gate is told of a run: its menu, its photos and its held-out answers."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from pipeline.assessment.evaluator import Evaluator
from pipeline.data.manifest import Label
from pipeline.evaluation.graded import Graded
from pipeline.learning.folder import Kept
from pipeline.learning.gate import Photos, Standing
from pipeline.learning.state import Line, Measured
from pipeline.menu.menu import Menu
from pipeline.recognition.takeover import renamed_between, same_dish
from pipeline.runs.run import Run
from pipeline.store.cache import Cache

FAMILIAR = {"menu.keep": 0.85, "menu.sure": None}
"""Every model is measured at this threshold, so that a change of the user's own cannot trip the gate, or blind it."""


def measure(run: Run, menu: Menu, cache: Cache, compute: Mapping[str, Any]) -> Measured:
    evaluator = Evaluator(run, cache, settings={**compute, **FAMILIAR}, menu=menu)
    manifest, digests = evaluator.manifest, run.entries[0].digests
    corrections = set(manifest.corrections)
    photos = Counter((label, row in corrections) for row in manifest.rows("train") for label in manifest.shown(row))
    dishes = [Line(each.label, each.name, Photos(photos[each.label, False], photos[each.label, True])) for each in menu]
    with cache.reading():
        if not (found := evaluator.graded(evaluator.fairest_split)):
            return Measured(dishes=dishes, answers={})
    rows, graded = found
    one_dish = isinstance(graded, Graded)
    answers = {
        digests[row]: (sorted(shown), sorted(answered), one_dish and bool(off_menu))
        for row, (answered, shown), off_menu in zip(rows, graded.lists, graded.answers.off_menu)
        if -1 not in shown
    }
    return Measured(dishes=dishes, answers=answers)


def standings(live: Kept, before: Measured, run: Run, menu: Menu, after: Measured) -> tuple[Standing, Standing]:
    """Of the live model and of a new one, with every dish under the name that the new one's menu gives it."""
    renamed, taken = renamed_between(live.run, run), {line.name for line in after.dishes}

    def later(line: Line) -> Label:
        return same_dish(line.label, live.menu, menu, renamed)

    def name(line: Line) -> str:
        if item := menu.items.get(later(line)):
            return item.name
        return f"{line.name} (the earlier one)" if line.name in taken else line.name

    def was_removed(line: Line) -> bool:
        return later(line) not in menu.items and (menu.knows(later(line)) or line.label not in live.menu.items)

    removed = frozenset(map(name, filter(was_removed, before.dishes)))
    return before.standing(name, live.served.identity), after.standing(lambda line: line.name, run.record.id, removed)
