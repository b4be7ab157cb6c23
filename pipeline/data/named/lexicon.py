"""Read a cooking method and the ingredients out of a dish's English name."""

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
COMMON = 0.2
"""The share of a dish's photos from which an ingredient is one of the dish's own."""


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


def usual_method(name: str) -> str | None:
    """For a name that states and implies none: how its ingredient is most often cooked."""
    if not (ingredient := find_ingredient(name)):
        return None
    usual = _lexicon()["usual"]
    named = [usual[phrase] for phrase in usual if len(phrase) > 1 and " ".join(phrase) in " ".join(_words(name)[0])]
    return named[0] if named else usual.get(tuple(_split(ingredient)), "stir-fried")


def find_ingredients(name: str) -> list[str]:
    """In the order named, except that minor ones come last, and that "egg fried rice" is first of all rice."""
    (words, head), lexicon = _words(name), _lexicon()
    minor = set(lexicon["minor"].values())
    found = [hit for hit in _labels(words, lexicon["seasonings"] | lexicon["minor"] | lexicon["ingredients"]) if hit[2]]
    staples = [label for _, end, label in found if end == head and label in ("rice", "noodle", "dumpling", "bun")]
    return list(dict.fromkeys([*staples, *sorted((label for *_, label in found), key=minor.__contains__)]))


@cache
def find_ingredient(name: str) -> str | None:
    return next(iter(find_ingredients(name)), None)


def find_parts(name: str) -> list[str]:
    """What else tells a dish from others of its ingredient, such as "wing" or "shredded"."""
    return [label for *_, label in _labels(_words(name)[0], _lexicon()["parts"])]


def labelled_ingredients(shares: Mapping[str, float]) -> list[str]:
    """From the share of a dish's photos that has each ingredient label. The commonest comes first."""
    totals, minor = dict[str, float](), set(_lexicon()["minor"].values())
    for label, share in shares.items():
        if share and (name := find_ingredient(label)):
            totals[name] = totals.get(name, 0) + share * (0.5 if name in minor else 1)
    ranked = sorted(totals, key=lambda name: -totals[name])
    return ranked[:1] + [name for name in ranked[1:] if totals[name] >= COMMON]
