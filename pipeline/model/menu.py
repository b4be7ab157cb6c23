"""The dishes that a run chooses among: those that it was trained on, and the changes made since."""

import difflib
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from pipeline.data.manifest import MAX_LABEL, NO_DISH, OFF_MENU, Label, as_spelt, spelling_key, tidy
from pipeline.model.item import CORRECTIONS, CorrectedPhoto, MenuItem, pack, trained_corrections, trained_items
from pipeline.model.run import LOCK, MENU, PHOTOS, RUN_FILE, Run
from pipeline.model.upgrade import read_additions
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import Damaged, PipelineError, some
from pipeline.utils.files import link_or_copy, locked, write_bytes
from pipeline.utils.journal import Journal


class Change(BaseModel, frozen=True):
    """One entry of the menu's journal."""

    action: Literal["add", "remove", "rename", "off-menu", "withdraw"]
    label: Label
    name: str = ""
    id: str = ""
    """Empty in a journal of format 1."""
    photos: list[str] = []
    """The digests of the `examples`. Format 1 has none, and tells them apart by their vectors."""
    examples: list[str] = []
    texts: list[dict[str, str]] = []
    """For each backbone, the packed texts that adding the dish encoded, so that predicting needs no text tower."""
    backbones: str = ""
    """A digest of the weights that made those vectors."""
    waiting: bool = False
    """It came from an earlier run and does not fit this one. It is kept, since it may fit a later one."""
    time: float = 0.0
    """When it was made. Formats 1 and 2 do not say."""


class Menu:
    """Changes stay in memory until `save`. Neither making one nor saving it takes longer as the menu grows."""

    def __init__(self, run: Run, changes: int | None = None) -> None:
        """With `changes`, the menu as it was after that many. That is only for reading."""
        self._run, self._journal = run, Journal(run.path / MENU)
        self.backbones = digest_value([backbone.weights.digest for backbone in run.about.backbones])
        first = read_additions(run.path, run.about.backbones[0].weights.digest)
        self._saved = [
            Change(action="add", label=label, name=str(label), examples=list(map(pack, vectors)))
            for label, vectors in first.items()
        ] + self._read()
        self._saved = self._saved[:changes]
        self._photos: dict[str, bytes | Path] = {}
        self._replay()

    def _replay(self) -> None:
        """Become the menu as it is saved."""
        words = self._run.about.vocabulary
        self._words = [{spelling_key(word): word for word in side} for side in (words.attributes, words.objects)]
        self._trained = {item.label: item for item in trained_items(self._run.dataset)}
        self.items, self._removed = dict(self._trained), dict[Label, MenuItem]()
        self._by_name = {spelling_key(item.name): item.label for item in self}
        self._trained_by_name = dict(self._by_name)
        self._by_text = {spelling_key(str(label)): label for label in self.items if label.composed}
        self.texts: list[dict[str, str]] = [{} for _ in self._run.about.backbones]
        self._unsaved: list[Change] = []
        vectors = map(np.asarray, self._run.tensors(CORRECTIONS).get("vectors", ()))
        self._trained_corrections = trained_corrections(self._run.dataset, vectors)
        self.corrections = dict(self._trained_corrections)
        self.given: dict[str, Change] = {}
        """For each photo that was given to the menu, by its digest, the latest change that names it."""
        for change in self._saved:
            self._apply(change)

    def __iter__(self) -> Iterator[MenuItem]:
        return iter(self.items.values())

    @property
    def history(self) -> list[Change]:
        """Every change, oldest first, each with an id that it keeps from run to run."""
        changes = [*self._saved, *self._unsaved]
        return [change if change.id else _with_id(change, place) for place, change in enumerate(changes)]

    @property
    def removed_names(self) -> list[str]:
        return [item.name for item in self._removed.values() if not self.lookup(item.name)]

    def last_name(self, label: Label) -> str:
        return item.name if (item := self.items.get(label) or self._removed.get(label)) else ""

    def first_name(self, label: Label) -> str:
        """What a dish was called before any change."""
        added = (change.name for change in self.history if change.label == label and change.action == "add")
        return self._trained[label].name if label in self._trained else next(added, str(label))

    def once_called(self, name: str) -> Label | None:
        """The last dish that had a name, even if it has since been renamed or removed."""
        named = (change for change in reversed(self.history) if not change.waiting and self.knows(change.label))
        found = (change.label for change in named if spelling_key(change.name) == spelling_key(name))
        return next(found, None) or self._trained_by_name.get(spelling_key(name))

    def knows(self, label: Label) -> bool:
        return label in self.items or label in self._removed

    def lookup(self, name: str) -> MenuItem | None:
        """The dish with this name, or else with this composition, however it is spelt."""
        key = spelling_key(name)
        label = (
            self._by_name.get(key)
            or self._by_text.get(key)
            or self._by_text.get(" ".join(key.replace(",", " ").split()))
        )
        return self.items.get(label) if label else None

    def find(self, names: Iterable[str]) -> list[MenuItem]:
        found = {name: self.lookup(name) for name in names}
        if absent := [name for name, item in found.items() if not item]:
            near = difflib.get_close_matches(absent[0], [item.name for item in self], 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise PipelineError(f"Not on the menu: {some(map(repr, absent), 20)}.{hint} `pipeline menu list` shows it.")
        return list({item.label: item for item in found.values() if item}.values())

    def identify(self, dish: tuple[str, str] | str) -> tuple[Label, str]:
        """The label and name that adding a dish would give it, in the spelling of any word that is already known."""
        words = [dish] if isinstance(dish, str) else list(dish)
        if len(words) != (1 if isinstance(dish, str) else 2) or not all(map(_usable, words)):
            raise PipelineError(
                f"Cannot add {dish!r}: give an attribute and an object, or a name, in up to {MAX_LABEL} characters."
            )
        name = as_spelt(" ".join(words))
        if not isinstance(dish, str):
            label = Label(*(side.get(spelling_key(word), tidy(word)) for side, word in zip(self._words, words)))
            item = self.items.get(label) or self.lookup(name) or self._removed.get(label)
            return (item.label, item.name) if item else (label, name)
        if item := self.lookup(name):
            return item.label, item.name
        removed = (item.label for item in self._removed.values() if spelling_key(item.name) == spelling_key(name))
        label = next(removed, None) or self._trained_by_name.get(spelling_key(name)) or Label("", tidy(name))
        while label in self.items:  # That dish has been renamed, and its old name is free for another.
            label = Label("", tidy(name), f"{label.dish}+")
        return label, name

    def keep_photo(self, digest: str, content: bytes | Path) -> None:
        """Have `save` store a photo that a change names, so that a later run can encode it again."""
        self._photos[digest] = content

    def remove(self, name: str) -> None:
        (item,) = self.find([name])
        self.make(Change(action="remove", label=item.label, name=item.name))

    def rename(self, old: str, new: str) -> None:
        (item,) = self.find([old])
        if not _usable(new):
            raise PipelineError(f"A name needs some letters, and at most {MAX_LABEL} characters.")
        self.make(Change(action="rename", label=item.label, name=as_spelt(new)))

    def withdraw(self, digests: Iterable[str]) -> None:
        """Take back photos that were given to a dish, or as not ours."""
        self.make(Change(action="withdraw", label=NO_DISH, photos=list(digests)))

    def given_to(self, name: str) -> list[str]:
        """The digests of the photos that were given to a dish, or to `off-menu`."""
        label = NO_DISH if spelling_key(name) == spelling_key(OFF_MENU) else self.find([name])[0].label
        return [digest for digest, change in self.given.items() if change.label == label]

    def save(self) -> None:
        """Append this menu's changes to the run's, checking each against what others have saved meanwhile."""
        conflicts = []
        self._check_run_is_there()
        with locked(self._run.path / LOCK):
            self._check_run_is_there()  # `learn` deletes a run under this lock.
            if others := self._read():
                ours = self._unsaved
                self._saved += others
                self._replay()
                for change in ours:
                    try:
                        self.make(change)
                    except PipelineError as error:
                        conflicts.append(str(error))
            for digest, content in self._photos.items():
                if isinstance(content, Path):
                    link_or_copy(content, self._run.path / PHOTOS / digest)
                else:
                    write_bytes(self._run.path / PHOTOS / digest, content)
            if self._unsaved:
                self._journal.append([change.model_dump(exclude_defaults=True) for change in self._unsaved])
        self._saved += self._unsaved
        self._unsaved, self._photos = [], {}
        if conflicts:
            raise PipelineError(f"Another command changed the menu first. {' '.join(conflicts)}")

    def _check_run_is_there(self) -> None:
        if not (self._run.path / RUN_FILE).is_file():
            raise PipelineError(
                f"{self._run.path} is gone, so nothing was saved. Load the model again, and change that."
            )

    def _read(self) -> list[Change]:
        changes = list(map(Change.model_validate, self._journal.read()))
        if any(change.backbones not in ("", self.backbones) for change in changes):
            raise Damaged(f"{self._journal.path} was made with other backbones. Delete it and add its dishes again.")
        return changes

    def make(self, change: Change) -> None:
        """Check a change against the menu as it is now, and apply it."""
        if change.waiting:
            return self._unsaved.append(change)
        if change.action in ("add", "rename") and spelling_key(change.name) == spelling_key(OFF_MENU):
            raise PipelineError(f"{OFF_MENU} is no dish. `pipeline menu off-menu` takes photos of what is not ours.")
        item, namesake = self.items.get(change.label), self.lookup(change.name)
        if change.action == "remove" and item and len(self.items) == 1:
            raise PipelineError(f"{item.name} is the last dish on the menu. Add another before you remove it.")
        if change.action == "rename" and not item:
            raise PipelineError(f"The dish that was to be called {change.name!r} is no longer on the menu.")
        if change.action == "rename" and namesake and namesake is not item:
            raise PipelineError(
                f"The menu has {namesake.name!r} already. Choose another name, or remove that dish first."
            )
        label = namesake.label if change.action == "add" and namesake and not item else change.label
        own = {
            "label": label,
            "id": change.id or uuid.uuid4().hex,
            "time": change.time if change.id else time.time(),
            "backbones": self.backbones if change.examples or change.texts else "",
        }
        self._apply(change := change.model_copy(update=own))
        return self._unsaved.append(change)

    def _apply(self, change: Change) -> None:
        if change.waiting:
            return
        for digest in change.photos:
            self._forget_photo(digest)
        for digest, vector in zip(change.photos, change.examples):
            self.corrections[digest], self.given[digest] = CorrectedPhoto(change.label, vector), change
        if change.action in ("add", "remove", "rename"):
            self._apply_to_dish(change)

    def _forget_photo(self, digest: str) -> None:
        """Undo what earlier changes said of a photo."""
        if not (change := self.given.pop(digest, None)):
            return
        del self.corrections[digest]
        if digest in self._trained_corrections:
            self.corrections[digest] = self._trained_corrections[digest]
        for dishes in (self.items, self._removed):
            if item := dishes.get(change.label):
                examples = {other: vector for other, vector in item.examples.items() if other != digest}
                dishes[change.label] = replace(item, examples=examples)

    def _apply_to_dish(self, change: Change) -> None:
        label, item = change.label, self.items.get(change.label)
        if item and self._by_name.get(spelling_key(item.name)) == label:
            del self._by_name[spelling_key(item.name)]
        if change.action == "remove":
            self._removed |= {label: self.items.pop(label)} if item else {}
            return
        if change.action == "add":
            removed = self._removed.pop(label, None)
            earlier = (removed if change.id else None) or self._trained.get(label) or MenuItem(label, "")
            item = item or replace(earlier, name=change.name)
            item = replace(
                item, examples={**item.examples, **dict(zip(change.photos or change.examples, change.examples))}
            )
            for known, new in zip(self.texts, change.texts):
                known |= new
            for side, word in zip(self._words, label[:2] if label.composed else ()):
                side.setdefault(spelling_key(word), word)
        elif item:
            item = replace(item, name=change.name)
        if item:
            self.items[label], self._by_name[spelling_key(item.name)] = item, label
            if label.composed:
                self._by_text[spelling_key(str(label))] = label


def _with_id(change: Change, place: int) -> Change:
    return change.model_copy(update={"id": digest_value([place, change.model_dump(exclude={"time"})])})


def _usable(text: object) -> bool:
    return isinstance(text, str) and len(text) <= MAX_LABEL and bool(spelling_key(text).strip("-–. "))
