"""From probabilities, and for trays maps of the dishes, to what is answered for a photo."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

LIKELY = 0.5
"""A calibrated probability from which a portion is answered, and the share of a map's peak at which a region ends."""
CORE = 8
"""A region's strength is the evidence in this many of its patches."""

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
JUST_BELOW = 0.98


@dataclass(frozen=True)
class Columns:
    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*(each[0].join(each) if isinstance(each[0], Columns) else np.concatenate(each) for each in columns))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


class FoundPortion(NamedTuple):
    dish: int
    probability: float
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, as shares of the photo's sides."""


def find_portions(probabilities: np.ndarray, maps: np.ndarray) -> list[FoundPortion]:
    """The likeliest first, from one photo's probabilities [P] and maps [P, 2, G, G]: outline and evidence.

    A dish's strongest region has the dish's probability, and each other one has less in proportion. That drops
    the faint echoes of a dish that a transformer leaves on a bare tray.
    """
    found = []
    for dish in np.flatnonzero(probabilities >= LIKELY).tolist():
        heights, evidence = maps[dish].astype(float) + 1e-30
        heights /= heights.max()
        regions = list(_connected(heights >= LIKELY))
        strengths = np.array([np.sort(evidence[region])[-CORE:].sum() for region in regions])
        for region, probability in zip(regions, (probabilities[dish] * strengths / strengths.max()).tolist()):
            if probability >= LIKELY:
                (left, right), (top, bottom) = (_extent((heights * _grown(region)).max(axis)) for axis in (0, 1))
                found.append(FoundPortion(dish, probability, (left, top, right, bottom)))
    return sorted(found, key=lambda each: -each.probability)


def _grown(region: np.ndarray) -> np.ndarray:
    padded = np.pad(region, 1)
    return region | padded[2:, 1:-1] | padded[:-2, 1:-1] | padded[1:-1, 2:] | padded[1:-1, :-2]


def _connected(cells: np.ndarray) -> Iterator[np.ndarray]:
    while cells.any():
        region = np.arange(cells.size).reshape(cells.shape) == cells.argmax()
        while ((larger := _grown(region) & cells) != region).any():
            region = larger
        yield region
        cells = cells & ~region


def _extent(profile: np.ndarray) -> tuple[float, float]:
    """Where the line through the patches' centres crosses `LIKELY`. That is finer than a patch."""

    def start(values: np.ndarray) -> float:
        if not (first := int((values >= LIKELY).argmax())):
            return float(1 - values[0] / values.max()) / len(values)
        return float(first + 0.5 - (values[first] - LIKELY) / (values[first] - values[first - 1])) / len(values)

    return start(profile), 1 - start(profile[::-1])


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
class Guess:
    attribute: str
    object: str
    probability: float
    name: str = ""


@dataclass(frozen=True)
class Item:
    """One portion on a tray."""

    name: str
    probability: float
    box: list[int]
    """Left, top, right and bottom, in the upright photo's pixels."""


@dataclass(frozen=True)
class Prediction:
    image: str
    top: list[Guess]
    """The likeliest first; empty if the photo could not be read."""
    unsure: bool
    error: str | None = None
    off_menu: bool = False
    """Whether the photo seems to show none of the dishes. `top` then holds the least unlike."""
    items: list[Item] | None = None
    """From a run of `locate`: what is on the tray, the likeliest first."""

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class Answers(Columns):
    choices: np.ndarray
    """[N, top] the likeliest dishes, by their place on the menu."""
    probabilities: np.ndarray
    """[N, top]"""
    unsure: np.ndarray
    off_menu: np.ndarray
    portions: np.ndarray
    """[N] each tray's list of `FoundPortion`. None from a run that chooses one dish."""

    @classmethod
    def of(
        cls,
        probabilities: np.ndarray,
        off_menu: np.ndarray,
        regions: np.ndarray | None = None,
        *,
        unsure_below: float,
        top: int = 5,
    ) -> "Answers":
        """From an export's outputs, or the same from a run."""
        choices = np.argsort(-probabilities, axis=1, kind="stable")[:, :top].copy()
        kept, portions = np.take_along_axis(probabilities, choices, 1), np.full(len(choices), None)
        if regions is None:
            return cls(choices, kept, kept[:, 0] < unsure_below, off_menu, portions)
        portions = np.fromiter(map(find_portions, probabilities, regions), object)
        return cls(choices, kept, tray_confidence(probabilities) < unsure_below, kept[:, 0] < LIKELY, portions)

    def named(self, row: int) -> set[int]:
        """The dishes that are answered for a photo."""
        return {int(self.choices[row, 0])} if self.portions[row] is None else {each.dish for each in self.portions[row]}

    def prediction(self, row: int, image: str, dishes: Sequence[Dish], size: tuple[int, int] = (0, 0)) -> Prediction:
        """A tray needs the upright photo's `size`."""
        ranked = zip((dishes[choice] for choice in self.choices[row]), self.probabilities[row].tolist())
        top = [Guess(dish.attribute, dish.object, probability, dish.name) for dish, probability in ranked]
        items = self.portions[row] and [
            Item(dishes[dish].name, probability, _in_pixels(np.multiply(box, size * 2)))
            for dish, probability, box in self.portions[row]
        ]
        return Prediction(image, top, bool(self.unsure[row]), None, bool(self.off_menu[row]), items)


def _in_pixels(box: np.ndarray) -> list[int]:
    return np.r_[np.floor(box[:2]), np.ceil(box[2:])].astype(int).tolist()


def tray_confidence(probabilities: np.ndarray) -> np.ndarray:
    """[N] how sure it is of the dish that it is least sure about, whether that is there or not."""
    return np.maximum(probabilities, 1 - probabilities).min(1)


def made_unsure(probabilities: Array, top: Array, unsure_below: float) -> Array:
    """Probabilities [N, P], evened out until their `top` [N, 1] is just unsure. Their order stays as it is.

    That is how a photo that looks unfamiliar becomes unsure, for any program that reads an export's probabilities.
    They still sum to 1, unless there are so few dishes that even shares would be sure.
    """
    ceiling = JUST_BELOW * unsure_below
    even = min(1 / probabilities.shape[1], 0.9 * ceiling)
    kept = (ceiling - even) / (top.clip(min=ceiling) - even)
    return kept * probabilities + (1 - kept) * even


def among(outputs: Sequence[np.ndarray], places: Sequence[int], unsure_below: float) -> list[np.ndarray]:
    """An export's outputs, for only some dishes. A photo that more likely shows another is off their menu."""
    probabilities, off_menu, *regions = outputs
    if regions:
        return [probabilities[:, places].astype(float), off_menu, regions[0][:, places]]
    doubted = np.isclose(probabilities.max(1, keepdims=True), JUST_BELOW * unsure_below, rtol=1e-5)
    probabilities = probabilities.astype(float) - doubted * probabilities.min(1, keepdims=True) + 1e-60
    share = probabilities[:, places].sum(1, keepdims=True)
    kept = probabilities[:, places] / share
    kept = np.where(doubted, made_unsure(kept, kept.max(1, keepdims=True), unsure_below), kept)
    return [kept, off_menu | (share[:, 0] < LIKELY * probabilities.sum(1))]
