"""The dishes that a run chooses among: those that it was trained on, and the changes that its record holds."""

import difflib
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from pipeline.data.manifest import MAX_LABEL, NO_DISH, OFF_MENU, Label, as_spelt, spelling_key, tidy
from pipeline.model.dishes import Dishes
from pipeline.model.item import CORRECTIONS, CorrectedPhoto, MenuItem, trained_corrections, trained_items
from pipeline.model.record import Change, Example, KnownDish
from pipeline.model.run import RUN_FILE, Run
from pipeline.model.upgrade_menu import NO_PHOTO, record_of
from pipeline.utils.errors import PipelineError, some


class Menu:
    """Changes stay in memory until `save`."""

    def __init__(self, run: Run, dishes: Dishes | None = None, only: Collection[str] | None = None) -> None:
        """`dishes` have the run's labels tied already. With `only`, it has just those changes, for reading."""
        self.run, self.dishes = run, dishes or Dishes(record_of(run))
        self.record, dataset = self.dishes.record, run.dataset
        if not dishes:
            for label, dish in self.record.runs.get(run.about.id) or ():
                self.dishes.tie(label, dish)
            if not self.dishes.ids:
                self.dishes.match(dataset.manifest, dataset.digests, dataset.manifest.vocabulary.labels)
        saved = self.record.changes.all()
        self._read = list(saved)
        self.changes = {key: each for key, each in saved.items() if (not each.undone if only is None else key in only)}
        """By id, the oldest first."""
        self.examples = self.record.examples.all(run.encoding)
        self._unsaved: list[str] = []
        self._photos: dict[str, bytes] = {}
        self._examples: dict[str, Example] = {}
        self._texts: dict[str, str] = {}
        self.replay()

    def replay(self) -> None:
        words = self.run.about.vocabulary
        self._words = [{spelling_key(word): word for word in side} for side in (words.attributes, words.objects)]
        self._trained = {item.label: item for item in trained_items(self.run.dataset)}
        self.items, self.removed = dict(self._trained), dict[Label, MenuItem]()
        self._trained_by_name = {spelling_key(item.name): item.label for item in self}
        self._by_name = dict[str, Label]()
        self._by_text = {spelling_key(str(label)): label for label in self.items if label.composed}
        self._trained_corrections = trained_corrections(self.run.dataset, self.run.tensors(CORRECTIONS))
        self.corrections = dict(self._trained_corrections)
        self.given: dict[str, Change] = {}
        """For each photo that was given to the menu, by its digest, the latest change that names it."""
        self.conflicts: list[str] = []
        """Where changes that were made to an earlier run do not fit this one. They may fit a later one."""
        for change in self.changes.values():
            self._apply(change)
        self._settle_conflicts()

    def __iter__(self) -> Iterator[MenuItem]:
        return iter(self.items.values())

    @property
    def removed_names(self) -> list[str]:
        return [item.name for item in self.removed.values() if not self.lookup(item.name)]

    def last_name(self, label: Label) -> str:
        return item.name if (item := self.items.get(label) or self.removed.get(label)) else ""

    def knows(self, label: Label) -> bool:
        return label in self.items or label in self.removed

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
            item = self.items.get(label) or self.lookup(name) or self.removed.get(label)
            return (item.label, item.name) if item else (label, name)
        if item := self.lookup(name):
            return item.label, item.name
        removed = (item.label for item in self.removed.values() if spelling_key(item.name) == spelling_key(name))
        label = next(removed, None) or self._trained_by_name.get(spelling_key(name)) or Label("", tidy(name))
        while label in self.items:  # That dish has been renamed, and its old name is free for another.
            label = Label("", tidy(name), f"{label.dish}+")
        return label, name

    def given_to(self, name: str) -> list[str]:
        """The digests of the photos that were given to a dish, or to `off-menu`."""
        dish = "" if spelling_key(name) == spelling_key(OFF_MENU) else self.dishes.ids[self.find([name])[0].label]
        return [digest for digest, change in self.given.items() if change.dish == dish]

    def add(self, label: Label, name: str, photos: Collection[str] = ()) -> None:
        """With `NO_DISH`, the photos are not ours. `keep` must have been given their examples."""
        action = "off-menu" if label == NO_DISH else "add"
        self._make(
            Change(
                action=action, dish="" if label == NO_DISH else self.dishes.id_of(label), name=name, photos=list(photos)
            )
        )

    def remove(self, name: str) -> None:
        (item,) = self.find([name])
        self._make(Change(action="remove", dish=self.dishes.ids[item.label], name=item.name))

    def rename(self, old: str, new: str) -> None:
        (item,) = self.find([old])
        if not _usable(new):
            raise PipelineError(f"A name needs some letters, and at most {MAX_LABEL} characters.")
        self._make(Change(action="rename", dish=self.dishes.ids[item.label], name=as_spelt(new)))

    def withdraw(self, digests: Iterable[str]) -> None:
        """Take back photos that were given to a dish, or as not ours."""
        self._make(Change(action="withdraw", photos=list(digests)))

    def keep(self, photos: Mapping[str, bytes], examples: Mapping[str, Example], texts: Mapping[str, str]) -> None:
        """Have `save` store photos, so that a later run can encode them again, and what was encoded for this one."""
        self._photos |= photos
        self._examples |= examples
        self.examples |= examples
        self._texts |= texts

    def save(self) -> None:
        """Add this menu's changes to the record, checking each against what others have saved meanwhile."""
        if not (self._unsaved or self._examples or self._texts):
            return
        if not (self.record.is_stored or (self.run.path / RUN_FILE).is_file()):
            raise PipelineError(
                f"{self.run.path} is gone, so nothing was saved. Load the model again, and change that."
            )
        record, dataset = self.record, self.run.dataset
        with record.writing():
            conflicts = self._catch_up()
            if not self.dishes.known:
                self.dishes.enter(self.run.about.id, dataset.manifest, dataset.digests)
            ours = {key: self.changes[key] for key in self._unsaved}
            named = (change for change in ours.values() if change.dish and change.dish not in self.dishes.known)
            new = {change.dish: KnownDish(label=self.dishes.labels[change.dish], name=change.name) for change in named}
            record.dishes.update(new)
            record.changes.update(ours)
            record.photos.update({digest: photo for digest, photo in self._photos.items() if digest in self.given})
            encoded = (digest for digest in self._examples if digest in self.given)
            record.examples.update({self.run.encoding + digest: self._examples[digest] for digest in encoded})
            record.texts.update(self._texts)
            if withdrawn := {
                digest for change in ours.values() for digest in change.photos if digest not in self.given
            }:
                record.forget_photos(withdrawn)
        self.dishes.known |= new
        self._read += self._unsaved
        self._unsaved, self._photos, self._examples, self._texts = [], {}, {}, {}
        if conflicts:
            raise PipelineError(f"Another command changed the menu first. {' '.join(conflicts)}")

    def _catch_up(self) -> list[str]:
        """Put this menu's changes after those that others have saved. Returns why some no longer fit."""
        if self.record.changes.keys() == self._read:
            return []
        saved, ours, conflicts = self.record.changes.all(), [self.changes[key] for key in self._unsaved], []
        self.changes, self._read, self._unsaved = (
            {k: each for k, each in saved.items() if not each.undone},
            list(saved),
            [],
        )
        self.dishes.known = self.record.dishes.all()
        self.examples |= self.record.examples.all(self.run.encoding)
        self.replay()
        for change in ours:
            try:
                self._make(change)
            except PipelineError as error:
                conflicts.append(str(error))
        return conflicts

    def _make(self, change: Change) -> None:
        """Check a change against the menu as it is now, and apply it."""
        if change.action in ("add", "rename") and spelling_key(change.name) == spelling_key(OFF_MENU):
            raise PipelineError(f"{OFF_MENU} is no dish. `pipeline menu off-menu` takes photos of what is not ours.")
        item, namesake = self.items.get(self._label(change)), self.lookup(change.name)
        if change.action == "remove" and item and len(self.items) == 1:
            raise PipelineError(f"{item.name} is the last dish on the menu. Add another before you remove it.")
        if change.action == "rename" and not item:
            raise PipelineError(f"The dish that was to be called {change.name!r} is no longer on the menu.")
        if change.action == "rename" and namesake and namesake is not item:
            raise PipelineError(
                f"The menu has {namesake.name!r} already. Choose another name, or remove that dish first."
            )
        dish = self.dishes.ids[namesake.label] if change.action == "add" and namesake and not item else change.dish
        self._unsaved.append(key := uuid.uuid4().hex)
        self.changes[key] = change.model_copy(update={"dish": dish, "time": change.time or time.time()})
        self._apply(self.changes[key])

    def _label(self, change: Change) -> Label:
        return self.dishes.label_of(change.dish) if change.dish else NO_DISH

    def _apply(self, change: Change) -> None:
        for digest in change.photos:
            self._forget_photo(digest)
            if change.action != "withdraw":
                self.given[digest] = change
                if (example := self.examples.get(digest)) and not digest.startswith(NO_PHOTO):
                    self.corrections[digest] = CorrectedPhoto(self._label(change), *example)
        if change.dish:
            self._apply_to_dish(change, self._label(change))

    def _forget_photo(self, digest: str) -> None:
        """Undo what earlier changes said of a photo."""
        if not (change := self.given.pop(digest, None)):
            return
        self.corrections.pop(digest, None)
        if digest in self._trained_corrections:
            self.corrections[digest] = self._trained_corrections[digest]
        for dishes in (self.items, self.removed):
            if item := dishes.get(self._label(change)):
                examples = {other: vector for other, vector in item.examples.items() if other != digest}
                dishes[item.label] = replace(item, examples=examples)

    def _apply_to_dish(self, change: Change, label: Label) -> None:
        item = self.items.get(label)
        if item and self._by_name.get(spelling_key(item.name)) == label:
            del self._by_name[spelling_key(item.name)]
        if change.action == "remove":
            self.removed[label] = (
                self.items.pop(label) if item else self.removed.get(label, MenuItem(label, change.name))
            )
            return
        if change.action == "add":
            item = item or replace(self.removed.pop(label, MenuItem(label, "")), name=change.name)
            vectors = {digest: self.examples[digest].vector for digest in change.photos if digest in self.examples}
            item = replace(item, examples={**item.examples, **vectors})
            for side, word in zip(self._words, label[:2] if label.composed else ()):
                side.setdefault(spelling_key(word), word)
        elif item:
            item = replace(item, name=change.name)
        else:
            self.conflicts.append(f"{str(label)!r} was renamed {change.name!r}, and the dataset no longer has it")
            return
        self.items[label], self._by_name[spelling_key(item.name)] = item, label
        if label.composed:
            self._by_text[spelling_key(str(label))] = label

    def _settle_conflicts(self) -> None:
        """Where two dishes have one name, the one that the dataset calls so keeps it."""
        if not self.items:
            self.conflicts.append("every dish of the dataset was removed, so all are on the menu again")
            self.items, self.removed = dict(self._trained), {}
        self._by_name = {}
        for item in sorted(self, key=lambda item: self._trained_by_name.get(spelling_key(item.name)) != item.label):
            name = item.name
            if other := self._by_name.get(spelling_key(name)):
                name = self._trained[item.label].name if item.label in self._trained else name
                while spelling_key(name) in self._by_name:
                    name += " (earlier)"
                self.conflicts.append(f"it has {self.items[other].name!r} already, so another dish is called {name!r}")
                self.items[item.label] = replace(item, name=name)
            self._by_name[spelling_key(name)] = item.label


def _usable(text: object) -> bool:
    return isinstance(text, str) and len(text) <= MAX_LABEL and bool(spelling_key(text).strip("-–. "))
