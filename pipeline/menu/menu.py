"""The dishes that a run chooses among: those that it was trained on, and the changes made since."""

import base64
import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import BaseModel

from pipeline.data.manifest import MAX_LABEL, Label, as_spelt, spelling_key, tidy
from pipeline.errors import Damaged, PipelineError, some
from pipeline.files import digest_value, locked
from pipeline.formats.tensors import read_additions
from pipeline.runs.run import LOCK, MENU, Run
from pipeline.store.journal import Journal


def pack(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def unpack(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f4").copy()


@dataclass(frozen=True)
class Dish:
    """One line of a menu."""

    name: str
    """As the user spelt it."""
    attribute: str
    """Empty for a plain dish, whose `object` is then its name in lower case."""
    object: str
    photos: int
    """Its training photos, and those added since."""


@dataclass(frozen=True)
class Item:
    """A dish as the classifier needs it."""

    label: Label
    name: str
    trained: int | None = None
    """How many training photos it has; None if training did not know it."""
    examples: tuple[str, ...] = ()
    """The packed pooled vectors of its added photos, each with all backbones side by side."""

    @property
    def dish(self) -> Dish:
        object_ = self.label.object if self.label.composed or self.named_as_labelled else tidy(self.name)
        return Dish(self.name, self.label.attribute, object_, (self.trained or 0) + len(self.examples))

    @property
    def named_as_labelled(self) -> bool:
        return spelling_key(self.name) == spelling_key(self.label.object)


class Change(BaseModel, frozen=True):
    """One entry of the menu's journal."""

    action: Literal["add", "remove", "rename"]
    label: Label
    name: str = ""
    examples: list[str] = []
    texts: list[dict[str, str]] = []
    """For each backbone, the packed texts that adding the dish encoded, so that predicting needs no text tower."""
    backbones: str = ""
    """A digest of the weights that made those vectors."""


class Menu:
    """Changes stay in memory until `save`. Neither making one nor saving it takes longer as the menu grows."""

    def __init__(self, run: Run) -> None:
        self._run, self._journal, words = run, Journal(run.path / MENU), run.record.vocabulary
        self._backbones = digest_value([backbone.weights.digest for backbone in run.record.backbones])
        manifest = run.entries[0].manifest
        counts = Counter(manifest.labels[row] for row in manifest.rows("train"))
        self._trained = {
            label: Item(label, name, counts[label]) for label, name in zip(words.labels, run.record.spellings)
        }
        self._trained_by_name = {spelling_key(item.name): label for label, item in self._trained.items()}
        self._words = [{spelling_key(word): word for word in side} for side in (words.attributes, words.objects)]
        self.items, self._by_name = dict(self._trained), dict(self._trained_by_name)
        self._by_text = {spelling_key(str(label)): label for label in self.items if label.composed}
        self.texts: list[dict[str, str]] = [{} for _ in run.record.backbones]
        self._unsaved: list[Change] = []
        for label, vectors in read_additions(run.path, run.record.backbones[0].weights.digest).items():
            self._apply(Change(action="add", label=label, name=str(label), examples=list(map(pack, vectors))))
        self._catch_up()

    def __iter__(self) -> Iterator[Item]:
        return iter(self.items.values())

    def knows(self, label: Label) -> bool:
        return label in self.items or label in self._trained

    def lookup(self, name: str) -> Item | None:
        """The dish with this name, or else with this composition, however it is spelt."""
        key = spelling_key(name)
        label = (
            self._by_name.get(key)
            or self._by_text.get(key)
            or self._by_text.get(" ".join(key.replace(",", " ").split()))
        )
        return self.items.get(label) if label else None

    def find(self, names: Iterable[str]) -> list[Item]:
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
            item = self.items.get(label) or self._trained.get(label) or self.lookup(name)
            return (item.label, item.name) if item else (label, name)
        if item := self.lookup(name):
            return item.label, item.name
        label = self._trained_by_name.get(spelling_key(name)) or Label("", tidy(name))
        while label in self.items:  # That dish has been renamed, and its old name is free for another.
            label = Label("", tidy(name), f"{label.dish}+")
        return label, name

    def add(
        self, label: Label, name: str, examples: Iterable[np.ndarray], texts: Sequence[Mapping[str, np.ndarray]]
    ) -> None:
        packed = [{key: pack(vector) for key, vector in each.items()} for each in texts]
        self._make(
            Change(
                action="add",
                label=label,
                name=name,
                examples=list(map(pack, examples)),
                texts=packed,
                backbones=self._backbones,
            )
        )

    def remove(self, name: str) -> None:
        (item,) = self.find([name])
        if len(self.items) == 1:
            raise PipelineError(f"{item.name} is the last dish on the menu. Add another before you remove it.")
        self._make(Change(action="remove", label=item.label))

    def rename(self, old: str, new: str) -> None:
        (item,) = self.find([old])
        if not _usable(new):
            raise PipelineError(f"A name needs some letters, and at most {MAX_LABEL} characters.")
        if (other := self.lookup(new)) and other is not item:
            raise PipelineError(f"The menu has {other.name!r} already. Choose another name, or remove that dish first.")
        self._make(Change(action="rename", label=item.label, name=as_spelt(new)))

    def save(self) -> bool:
        """Append this menu's changes to the run's. Returns whether others had saved some, which it now has too."""
        with locked(self._run.path / LOCK):
            if others := self._catch_up():
                for change in self._unsaved:  # In the journal, ours come after theirs.
                    self._apply(change)
            if self._unsaved:
                self._journal.append([change.model_dump(exclude_defaults=True) for change in self._unsaved])
        self._unsaved = []
        return others

    def _make(self, change: Change) -> None:
        self._apply(change)
        self._unsaved.append(change)

    def _catch_up(self) -> bool:
        changes = list(map(Change.model_validate, self._journal.read()))
        for change in changes:
            if change.backbones not in ("", self._backbones):
                raise Damaged(
                    f"{self._journal.path} was made with other backbones. Delete it and add its dishes again."
                )
            self._apply(change)
        return bool(changes)

    def _apply(self, change: Change) -> None:
        label, item = change.label, self.items.get(change.label)
        if item:
            self._by_name.pop(spelling_key(item.name), None)
        if change.action == "remove":
            self.items.pop(label, None)
            return
        if change.action == "add":
            item = item or replace(self._trained.get(label, Item(label, "")), name=change.name)
            item = replace(item, examples=tuple(dict.fromkeys([*item.examples, *change.examples])))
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


def _usable(text: object) -> bool:
    return isinstance(text, str) and len(text) <= MAX_LABEL and bool(spelling_key(text))
