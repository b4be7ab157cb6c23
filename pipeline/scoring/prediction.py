"""What is answered for a photo."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pipeline.scoring.columns import Columns
from pipeline.scoring.regions import LIKELY, find_portions

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
JUST_BELOW = 0.98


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
    """[N] each tray's list of `Found`. None from a run that chooses one dish."""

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
