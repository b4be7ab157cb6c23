"""A dataset as rows of (image, pair, split)."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from pipeline.errors import PipelineError

SPLITS = ("train", "val", "test", "real")
MAX_PAIRS = 1_000_000
MAX_LABEL = 200


class Pair(NamedTuple):
    attribute: str
    object: str

    def __str__(self) -> str:
        return f"{self.attribute} {self.object}".strip()


class Problem(NamedTuple):
    """Something to know about a dataset. A `note` is normal; anything else deserves a fix."""

    kind: str
    message: str
    note: bool = False


class BadRows(PipelineError):
    """Rows that cannot be understood, all of them."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        more = [f"... and {len(problems) - 20} more; `pipeline check` lists all."] if len(problems) > 20 else []
        super().__init__("\n".join([problem.message for problem in problems[:20]] + more))
        self.problems = list(problems)


def tidy(label: str) -> str:
    """A label as it is shown: lower case, with single spaces and no invisible characters."""
    label = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u200e\u200f\ufeff]", "", label)
    return " ".join(unicodedata.normalize("NFKC", label).replace("_", " ").lower().split())


def spelling_key(label: str) -> str:
    """Equal for spellings of one label: "Stir fry ", "stir-fry" and "stir_fry"."""
    return " ".join(re.sub(r"[-‐–.]", " ", tidy(label)).split())


def unify_pairs(pairs: Sequence[tuple[str, str]]) -> list[Pair]:
    """The pairs with each label in its commonest spelling, whatever the order of the rows."""
    counts, spellings = Counter(pairs), []
    for side in range(2):
        tidied = {label: tidy(label) for label in {pair[side] for pair in counts}}
        uses = Counter[str]()
        for pair, count in counts.items():
            uses[tidied[pair[side]]] += count
        chosen = {spelling_key(label): label for _, label in sorted(zip(uses.values(), uses))}
        spellings.append({label: chosen[spelling_key(label)] for label in tidied})
    unified = {pair: Pair(spellings[0][pair[0]], spellings[1][pair[1]]) for pair in counts}
    return [unified[pair] for pair in pairs]


@dataclass(frozen=True)
class Vocabulary:
    """The words of a dataset, the pairs it trains on, and every pair it knows. All are sorted."""

    attributes: list[str]
    objects: list[str]
    seen: list[Pair]
    pairs: list[Pair]

    @classmethod
    def of(cls, seen: Iterable[Pair], others: Iterable[Pair]) -> "Vocabulary":
        seen = sorted(set(seen))
        pairs = sorted({*seen, *others})
        return cls(sorted({pair.attribute for pair in pairs}), sorted({pair.object for pair in pairs}), seen, pairs)

    def number(self, pairs: Iterable[Pair]) -> list[tuple[int, int]]:
        """Each pair's place in `attributes` and in `objects`."""
        attributes, objects = ({word: i for i, word in enumerate(words)} for words in (self.attributes, self.objects))
        return [(attributes[pair.attribute], objects[pair.object]) for pair in pairs]

    def check_size(self) -> None:
        if len(self.attributes) * len(self.objects) > MAX_PAIRS:
            raise PipelineError(
                f"{len(self.attributes):,} attributes × {len(self.objects):,} objects is past the limit of "
                f"{MAX_PAIRS:,} pairs. Check that those columns hold labels, not file names or ids."
            )


@dataclass(frozen=True)
class Manifest:
    """Row i is the photo at the absolute path `images[i]`, showing `pairs[i]`, in `splits[i]`."""

    name: str
    images: list[str]
    pairs: list[Pair]
    splits: list[str]
    table: str | None = None
    lines: list[int] | None = None
    """Where each row stands in `table`."""
    listed: dict[str, list[Pair]] = field(default_factory=dict)
    """Pairs that a benchmark lists for a split, whether or not they have an image."""
    names: dict[Pair, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.images)

    def where(self, row: int) -> str:
        return f"{self.table} row {self.lines[row]} ({self.images[row]})" if self.lines else self.images[row]

    def rows(self, *splits: str) -> list[int]:
        return [row for row, split in enumerate(self.splits) if split in splits]

    def pairs_in(self, *splits: str) -> list[Pair]:
        return sorted({pair for split in splits for pair in self._pairs_by_split[split]})

    @cached_property
    def _pairs_by_split(self) -> dict[str, set[Pair]]:
        found = {split: set(self.listed.get(split, ())) for split in SPLITS}
        for split, pair in set(zip(self.splits, self.pairs)):
            found[split].add(pair)
        return found

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.pairs_in("train"), self.pairs_in(*SPLITS))

    def keep(self, rows: Sequence[int]) -> "Manifest":
        return replace(
            self,
            images=[self.images[row] for row in rows],
            pairs=[self.pairs[row] for row in rows],
            splits=[self.splits[row] for row in rows],
            lines=self.lines and [self.lines[row] for row in rows],
        )
