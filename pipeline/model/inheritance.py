"""A new run inherits the changes that were made to the menus of earlier runs, even if a dish has another label now."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pipeline.data.manifest import Label, Manifest
from pipeline.model.editor import Editor
from pipeline.model.menu import Change, Menu
from pipeline.model.model import Model
from pipeline.model.run import PHOTOS, Run, has_menu
from pipeline.utils.errors import PipelineError, some

log = logging.getLogger(__name__)

KINDS = {
    "add": "additions",
    "remove": "removals",
    "rename": "new names",
    "off-menu": "sets of photos that are not ours",
    "withdraw": "withdrawals of photos",
}

Shown = Mapping[str, Collection[Label]]
"""The dishes of each photo, by its digest."""


def inherit_menu(
    run: Run, earlier_runs: Iterable[Run], settings: Mapping[str, Any], undone: Collection[str] = ()
) -> None:
    """Each change is taken once, however often this is called. Those whose ids are `undone` are never taken."""
    for earlier in (each for each in earlier_runs if has_menu(each.path) and each.path.resolve() != run.path.resolve()):
        old, had = Menu(earlier), {*undone, *(change.id for change in Menu(run).history)}
        if changes := [change for change in old.history if change.id not in had]:
            editor, taken = Editor(run, Model.load(run, settings, keep_texts=True)), Counter[str]()
            renamed = renamed_between(earlier, run)
            labels = {change.label: same_dish(change.label, old, editor.menu, renamed) for change in changes}
            for change in changes:
                for conflict in _take(change, labels[change.label], earlier, old, editor):
                    log.warning("The menu conflicts with the dataset: %s", conflict)
                taken[KINDS[change.action]] += not editor.menu.history[-1].waiting
            editor.menu.save()
            log.info(
                "Inherited the menu of %s: %s",
                earlier.path,
                some(f"{n} {kind}" for kind, n in (+taken).items()) or "nothing fits",
            )


def renamed_between(earlier: Run, later: Run) -> dict[Label, Label]:
    """The dishes that the dataset has since given another label."""
    return renamed_labels(*(shown_by_photo(run.dataset.manifest, run.dataset.digests) for run in (earlier, later)))


def same_dish(label: Label, old: Menu, new: Menu, renamed: Mapping[Label, Label]) -> Label:
    """The label that a dish of one run's menu has in a later one's: by its photos, its label, or else its name."""
    if label in renamed or new.knows(label):
        return renamed.get(label, label)
    namesake = new.lookup(old.last_name(label))
    return namesake.label if namesake and not old.knows(namesake.label) else label


def _take(change: Change, label: Label, earlier: Run, old: Menu, editor: Editor) -> Iterator[str]:
    """Make one change, to the dish that has `label` now, and say where it conflicts.

    One that cannot be made is kept for later runs.
    """
    menu, was_waiting = editor.menu, change.waiting
    last_name = old.last_name(change.label) or change.name
    item = menu.items.get(label)
    photos = [earlier.path / PHOTOS / digest for digest in change.photos]
    change, corrections = change.model_copy(update={"label": label, "waiting": False, "texts": []}), change.photos
    try:
        if change.examples and (was_waiting or earlier.encoding != editor.run.encoding):
            if photos and all(path.is_file() for path in photos):
                change = editor.with_photos(change, photos)
            elif was_waiting or [each[0] for each in earlier.encoding] != [each[0] for each in editor.run.encoding]:
                raise PipelineError(f"The photos that were added to {last_name!r} were not kept. Add them again.")
        if change.action == "rename" and not item:
            raise PipelineError(f"{str(change.label)!r} was renamed {change.name!r}, and the dataset no longer has it.")
        editor.make(change)
    except PipelineError as error:
        menu.make(change.model_copy(update={"waiting": True, "backbones": ""}))
        yield from [] if was_waiting else [f"{change.action} {change.name!r} was not carried over. {error}"]
    for digest, path in zip(corrections, photos):
        if path.is_file():
            menu.keep_photo(digest, path)
    removed = item and change.action == "remove" and not old.lookup(last_name)
    if item and removed and (new := set(item.trained or ()) - set(earlier.dataset.digests)):
        yield f"{item.name!r} stays removed, though it has {len(new)} new photos. `pipeline menu add` brings it back"
    standing = {digest for digest in corrections if digest in old.given and old.given[digest].id == change.id}
    for other in menu if standing else ():
        if other.label != label and (both := standing.intersection(other.trained or ())):
            yield f"{len(both)} photos of {other.name!r} were given to {last_name or 'off-menu'!r}, and stay with it"


def shown_by_photo(manifest: Manifest, digests: Sequence[str], corrections: bool = True) -> Shown:
    left_out = set() if corrections else set(manifest.corrections)
    return {digest: manifest.shown(row) for row, digest in enumerate(digests) if row not in left_out}


def renamed_labels(before: Shown, now: Shown) -> dict[Label, Label]:
    """The new label of each dish that has one.

    The two labels must share most of their photos, among those of both days. The new one must be free: two folders
    that swapped their names, or one that was emptied into another, are more likely a mistake.
    """
    common = before.keys() & now.keys()
    old, new = (Counter(label for digest in common for label in side[digest]) for side in (before, now))
    both = Counter((one, other) for digest in common for one in before[digest] for other in now[digest])
    overlap = {(one, other): count / (old[one] + new[other] - count) for (one, other), count in both.items()}
    best = {one: other for one, other in sorted(overlap, key=overlap.__getitem__) if overlap[one, other] > 0.5}
    best |= {one: other for one, other in both if one == other and overlap[one, other] > 0.5}
    taken, renamed = {label for labels in before.values() for label in labels}, dict[Label, Label]()
    while free := next((one for one, other in best.items() if one not in renamed and other not in taken), None):
        renamed[free] = best[free]
        taken = taken - {free} | {best[free]}
    return renamed
