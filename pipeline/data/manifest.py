"""A dataset as rows of (image, label, split)."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from pipeline.utils.errors import PipelineError

SPLITS = ("train", "val", "test", "real")
OFF_MENU = "off-menu"
"""The label of photos that show none of our dishes, and the split of their rows."""
MAX_PAIRS = 1_000_000
MAX_CLASSES = 50_000
MAX_LABEL = 200
MAX_QUERY = 1000


class Label(NamedTuple):
    """A class. A plain dish, which has no composition, has an empty `attribute` and its name as the `object`."""

    attribute: str
    object: str
    dish: str = ""
    """The dish's name, only where several dishes share one composition."""

    def __str__(self) -> str:
        return " ".join(filter(None, self))

    @property
    def composed(self) -> bool:
        return bool(self.attribute)


NO_DISH = Label("", "")
"""Of an empty tray, or a photo that is off the menu."""
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the upright photo's sides."""


class Portion(NamedTuple):
    """One dish among those of a photo."""

    label: Label
    box: Box | None = None


@dataclass(frozen=True, eq=False)
class Correction:
    """One note of the service: all that it knows of a correction."""

    id: int
    file: str
    """The photo's name, which is the same in the folder of each of its dishes."""
    dishes: list[str]
    """One for each portion."""
    time: float
    last_saved: float
    """It tells this save from any other. It is 0 for a photo that lay in the folder without a note."""
    ids: dict[str, str] = field(default_factory=dict)
    """The id of each dish that the served menu had under that name."""
    withdrawn: bool = False


class Problem(NamedTuple):
    """Something to know about a dataset. A `note` is normal; anything else deserves a fix."""

    kind: str
    message: str
    note: bool = False


class Shape(NamedTuple):
    """A row of SalientFusion's Table 1: of `pairs`, `seen` train, and `held` go to each of validation and test."""

    pairs: int
    seen: int
    held: int


class Draw(NamedTuple):
    """How to draw a split. With a `shape`, the pairs left over form the real-world test; without, they are all seen."""

    base: str
    shape: Shape | None = None


class BadRows(PipelineError):
    """Rows that cannot be understood, all of them."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        more = [f"... and {len(problems) - 20} more; `pipeline check` lists all."] if len(problems) > 20 else []
        super().__init__("\n".join([problem.message for problem in problems[:20]] + more))
        self.problems = list(problems)


def as_spelt(text: str) -> str:
    """A name as it is shown: as the user wrote it, less invisible characters and stray spaces."""
    text = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\ufeff]", "", text)
    return " ".join(unicodedata.normalize("NFC", text).split())


def misread_utf_8(text: str) -> str | None:
    """What was meant, if a text is UTF-8 that some program took for Windows' Western encoding, as "CrÃ¨me" is."""
    with suppress(UnicodeError):
        if not text.isascii():
            return b"".join(each.encode("latin-1" if each < "\u0100" else "cp1252") for each in text).decode()
    return None


def tidy(word: str) -> str:
    """An attribute or an object as a `Label` holds it: in lower case, with spaces for underscores."""
    return " ".join(unicodedata.normalize("NFKC", as_spelt(word)).replace("_", " ").lower().split())


def spelling_key(label: str) -> str:
    """Equal for spellings of one label: "Stir fry ", "stir-fry" and "stir_fry".

    Only a mark that joins two words counts as a space. A sign, or a mark within a number, tells labels apart.
    """
    return re.sub(r"(?<=[^\W\d])(?:[-‐–.] ?| [-‐–] )(?=\w)|(?<=\d)[-‐–.] ?(?=[^\W\d])", " ", tidy(label)).replace(
        "‐", "-"
    )


def check_query(text: str, top: int) -> None:
    if len(text) > MAX_QUERY:
        raise PipelineError(f"The text has {len(text):,} characters, which is past the limit of {MAX_QUERY:,}.")
    if not re.search(r"\w", tidy(text)) or top < 1:
        raise PipelineError("Give some words to search for, and ask for at least one photo.")


def check_size(attributes: int, objects: int, plain: int = 0) -> None:
    if attributes * objects > MAX_PAIRS or plain > MAX_CLASSES:
        size = f"{plain:,} plain dishes is past the limit of {MAX_CLASSES:,}"
        if attributes * objects > MAX_PAIRS:
            size = f"{attributes:,} attributes × {objects:,} objects is past the limit of {MAX_PAIRS:,} pairs"
        raise PipelineError(f"{size}. Check that those columns hold labels, not file names or ids.")


@dataclass(frozen=True)
class Vocabulary:
    """The words of a dataset, the classes that it trains on, and every class that it knows. All are sorted."""

    attributes: list[str]
    objects: list[str]
    seen: list[Label]
    labels: list[Label]

    @classmethod
    def of(cls, seen: Iterable[Label], others: Iterable[Label] = ()) -> "Vocabulary":
        seen = sorted(set(seen))
        labels = sorted({*seen, *others})
        attributes, objects = (sorted({label[side] for label in labels}) for side in (0, 1))
        return cls(attributes, objects, seen, labels)

    def extended(self, labels: Sequence[Label]) -> "Vocabulary":
        """For `labels`: these attributes and objects in their places, followed by any new ones."""
        attributes = dict.fromkeys([*self.attributes, *(label.attribute for label in labels)])
        objects = dict.fromkeys([*self.objects, *(label.object for label in labels)])
        return Vocabulary(list(attributes), list(objects), self.seen, list(labels))

    def number(self, labels: Iterable[Label]) -> list[tuple[int, int]]:
        """Each label's place in `attributes` and in `objects`."""
        attributes, objects = ({word: i for i, word in enumerate(words)} for words in (self.attributes, self.objects))
        return [(attributes[label.attribute], objects[label.object]) for label in labels]

    @property
    def is_plain(self) -> bool:
        return not any(label.composed for label in self.labels)

    @property
    def pair_words(self) -> tuple[list[str], list[str]]:
        """The attributes and the objects that occur in compositions."""
        composed = Vocabulary.of(label for label in self.labels if label.composed)
        return composed.attributes, composed.objects

    def open_world(self) -> list[Label]:
        """Every known class, and every other attribute × object."""
        known = {label[:2] for label in self.labels}
        return sorted([*self.labels, *(Label(*pair) for pair in product(*self.pair_words) if pair not in known)])


BY_ROW = ("images", "labels", "splits", "lines", "groups", "bursts", "corrected", "portions")


@dataclass(frozen=True)
class Manifest:
    """Row i is the photo at the absolute path `images[i]`, showing `labels[i]`, in `splits[i]`."""

    name: str = field(compare=False)
    images: list[str] = field(compare=False)
    labels: list[Label]
    splits: list[str]
    table: str | None = field(default=None, compare=False)
    lines: list[int] | None = field(default=None, compare=False)
    """Where each row stands in `table`."""
    listed: dict[str, list[Label]] = field(default_factory=dict)
    """Pairs that a benchmark lists for a split, whether or not they have an image."""
    names: dict[Label, str] = field(default_factory=dict)
    """What compositions are also called. That is extra knowledge, which only `--names` uses."""
    problems: list[Problem] = field(default_factory=list, compare=False)
    spellings: dict[Label, str] = field(default_factory=dict)
    """How the user wrote each class."""
    groups: list[str] | None = None
    """Rows with the same non-empty group stay on one side of any split that is drawn."""
    bursts: list[str] | None = field(default=None, compare=False)
    """Equal for frames of one scene. None if there are no such frames, or if none were looked for."""
    corrected: list[bool] | None = None
    """Whether each row is a correction, which the run must never get wrong again."""
    portions: list[list[Portion]] | None = None
    """Where photos show several dishes: all of each row's. `labels` then holds one of them."""
    notes: dict[str, Correction] = field(default_factory=dict, compare=False)
    """For each photo that the service stored, by its path."""
    layout: str = field(default="", compare=False)
    """How the dataset was read, in words."""
    draw: Draw | None = field(default=None, compare=False)
    """Set by a reader that leaves the split to `read_dataset`."""

    def __len__(self) -> int:
        return len(self.images)

    @property
    def labelling(self) -> list[object]:
        """All that the manifest says of its photos, whatever they and it are called, as JSON can hold it."""
        values = (getattr(self, each.name) for each in fields(self) if each.compare)
        said = [sorted(value.items()) if isinstance(value, dict) else value for value in values]
        return [*said, self.bursts] if self.bursts else said

    def where(self, row: int) -> str:
        return f"{self.table} row {self.lines[row]} ({self.images[row]})" if self.lines else self.images[row]

    def spelling(self, label: Label) -> str:
        return self.spellings.get(label) or self.names.get(label) or str(label)

    def rows(self, *splits: str) -> list[int]:
        return [row for row, split in enumerate(self.splits) if split in splits]

    def portions_of(self, row: int) -> list[Portion]:
        if self.portions:
            return self.portions[row]
        return [] if self.labels[row] == NO_DISH else [Portion(self.labels[row])]

    def shown(self, row: int) -> list[Label]:
        """The dishes in a photo."""
        return list(dict.fromkeys(portion.label for portion in self.portions_of(row)))

    def counts(self, row: int) -> Counter[Label]:
        """How many portions of each dish a photo shows."""
        return Counter(portion.label for portion in self.portions_of(row))

    @property
    def corrections(self) -> list[int]:
        """The rows that are corrections, the latest last."""
        return [row for row, corrected in enumerate(self.corrected or ()) if corrected]

    @cached_property
    def has_trays(self) -> bool:
        """Whether some photos show several dishes or none, so that one answer a photo will not do."""
        return bool(self.portions) and any(len(self.shown(row)) != 1 for row in range(len(self)))

    def photos_by_name(self) -> dict[str, int]:
        counts = Counter(label for row in range(len(self)) for label in self.shown(row))
        return {self.spelling(label): counts[label] for label in self.vocabulary.labels}

    def labels_in(self, *splits: str) -> list[Label]:
        return sorted({label for split in splits for label in self._labels_by_split[split]})

    @cached_property
    def _labels_by_split(self) -> dict[str, set[Label]]:
        found = {split: set(self.listed.get(split, ())) for split in (*SPLITS, OFF_MENU)}
        for row, split in enumerate(self.splits):
            found[split].update(self.shown(row))
        return found

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.labels_in("train"), self.labels_in(*SPLITS))

    def keep(self, rows: Sequence[int]) -> "Manifest":
        columns: dict[str, Any] = {
            name: [values[row] for row in rows] for name in BY_ROW if (values := getattr(self, name))
        }
        return replace(self, **columns)

    def noting(self, *problems: Problem) -> "Manifest":
        return replace(self, problems=[*self.problems, *problems])
