"""Read a cooking method and a main ingredient out of a dish's English name."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path

import yaml

Phrases = dict[tuple[str, ...], str]

# "Pickled cabbage" in a side clause is an ingredient, not the way that the dish is cooked.
CLAUSES = {"with", "in", "on", "over"}


def _singular(word: str) -> str:
    return re.sub(r"(?<=o|h)es$|(?<=[^su])s$", "", word) if word != "fries" else word


def _split(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", text.replace("&", " and ")).encode("ascii", "ignore").decode()
    return [_singular(word) for word in re.findall(r"[a-z]+", plain.lower())]


@cache
def _lexicon() -> dict[str, Phrases]:
    sections = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    sections["seasonings"] = {"": sections["seasonings"]}
    return {
        section: {
            tuple(_split(phrase)): label
            for label, others in entries.items()
            for phrase in (label, *(others or "").split(","))
            if phrase.strip()
        }
        for section, entries in sections.items()
    }


@cache
def _correct(word: str) -> str:
    """Mend a slip of the pen, such as "spainch". Short words are too easily taken for one another."""
    known = sorted({part for phrases in _lexicon().values() for phrase in phrases for part in phrase})
    if word in known or len(word) < 6:
        return word
    alike = [other for other in known if other[0] == word[0] and abs(len(other) - len(word)) <= 1]
    return next(iter(get_close_matches(word, alike, 1, 0.83)), word)


def _labels(words: list[str], phrases: Phrases) -> Iterator[tuple[int, int, str]]:
    """Where phrases start and end, from left to right, the longest first."""
    start = 0
    while start < len(words):
        end = next((end for end in range(len(words), start, -1) if tuple(words[start:end]) in phrases), None)
        if end:
            yield start, end, phrases[tuple(words[start:end])]
        start = end or start + 1


def _words(name: str) -> tuple[list[str], int]:
    """A name's words, and how many come before its first side clause."""
    words = [_correct(word) for word in _split(name)]
    return words, next((index for index, word in enumerate(words) if index and word in CLAUSES), len(words))


def find_method(name: str) -> str | None:
    """The first method stated; failing that, the one that the kind of dish implies."""
    (words, head), lexicon = _words(name), _lexicon()
    stated = [label for start, _, label in _labels(words, lexicon["methods"]) if start < head or label != "marinated"]
    if cooked := [label for label in stated if label != "marinated"]:
        return cooked[0]
    # The kind of dish comes last in a noun phrase: "cold noodle soup" is a soup.
    implied = [label for part in (words[head:], words[:head]) for *_, label in _labels(part, lexicon["implied"])]
    return implied[-1] if implied else next(iter(stated), None)


def find_ingredient(name: str) -> str | None:
    """The first ingredient named, except that "egg fried rice" is rice and "beef noodles" are noodles."""
    (words, head), lexicon = _words(name), _lexicon()
    minor = set(lexicon["minor"].values())
    found = [hit for hit in _labels(words, lexicon["seasonings"] | lexicon["minor"] | lexicon["ingredients"]) if hit[2]]
    found = [hit for hit in found if hit[2] not in minor] or found
    staples = [label for _, end, label in found if end == head and label in ("rice", "noodle", "dumpling", "bun")]
    return staples[0] if staples else next((label for *_, label in found), None)


def main_ingredient(counts: Mapping[str, float]) -> str | None:
    """Of the ingredient labels of a dish's photos, the commonest that is not a seasoning."""
    totals: dict[str, float] = {}
    seasonings, minor = _lexicon()["seasonings"], set(_lexicon()["minor"].values())
    for label, count in counts.items():
        words = _words(label)[0]
        name = find_ingredient(label) or (None if any(_labels(words, seasonings)) else label.lower())
        if name and count:
            totals[name] = totals.get(name, 0) + count * (0.5 if name in minor else 1)
    return max(totals, key=totals.__getitem__, default=None)
