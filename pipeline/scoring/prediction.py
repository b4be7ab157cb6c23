"""From a head's outputs to what is answered for a photo."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from pipeline.data.manifest import Box
from pipeline.scoring.bills import Bill, make_bill, todays_weights
from pipeline.scoring.regions import bill_of_maps

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
LIKELY, JUST_BELOW = 0.5, 0.98


@dataclass(frozen=True)
class Columns:
    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = ([getattr(part, field.name) for part in parts] for field in fields(cls))
        return cls(*(each[0].join(each) if isinstance(each[0], Columns) else np.concatenate(each) for each in columns))

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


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
class Unknown:
    """Food on a tray that is not on the menu."""

    probability: float
    box: list[int]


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
    """From a run of `locate`, as are the rest: each portion on the tray, the likeliest first."""
    counts: dict[str, int] | None = None
    """The bill: each dish's portions."""
    confidence: float | None = None
    """The probability that the whole bill is right."""
    unknown: list[Unknown] | None = None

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
    bills: np.ndarray
    """[N] each tray's `Bill`. None from a run that chooses one dish."""

    @classmethod
    def of(
        cls,
        probabilities: np.ndarray,
        off_menu: np.ndarray,
        *trays: np.ndarray,
        unsure_below: float,
        top: int = 5,
        scaling: tuple[float, float] = (0, 1),
    ) -> "Answers":
        """From an export's outputs, or the same from a run. `scaling` is the bias and temperature of a bill."""
        choices = np.argsort(-probabilities, axis=1, kind="stable")[:, :top].copy()
        kept = np.take_along_axis(probabilities, choices, 1)
        match trays:
            case (portions, boxes):
                bills = [make_bill(*each, *scaling) for each in zip(portions, boxes)]
            case (regions,):
                bills = list(map(bill_of_maps, probabilities, regions))
            case _:
                return cls(choices, kept, kept[:, 0] < unsure_below, off_menu, np.full(len(choices), None))
        unsure = np.array([bill.confidence < unsure_below or bool(bill.unknown) for bill in bills])
        return cls(choices, kept, unsure, np.array([not bill.portions for bill in bills]), np.array(bills, object))

    def counts(self, row: int) -> Counter[int]:
        """The dishes that are answered for a photo."""
        return self.bills[row].counts if self.bills[row] else Counter([int(self.choices[row, 0])])

    def prediction(self, row: int, image: str, dishes: Sequence[Dish], size: tuple[int, int] = (0, 0)) -> Prediction:
        """A tray needs the upright photo's `size`."""
        ranked = zip((dishes[choice] for choice in self.choices[row]), self.probabilities[row].tolist())
        top = [Guess(dish.attribute, dish.object, probability, dish.name) for dish, probability in ranked]
        prediction = Prediction(image, top, bool(self.unsure[row]), None, bool(self.off_menu[row]))
        bill: Bill | None = self.bills[row]
        if not bill:
            return prediction
        return replace(
            prediction,
            items=[
                Item(dishes[each.dish].name, each.probability, _in_pixels(each.box, size)) for each in bill.portions
            ],
            counts={dishes[dish].name: count for dish, count in bill.counts.items()},
            confidence=bill.confidence,
            unknown=[Unknown(each.probability, _in_pixels(each.box, size)) for each in bill.unknown],
        )


def _in_pixels(box: Box, size: tuple[int, int]) -> list[int]:
    sides = np.multiply(box, size * 2).round(3)
    return np.r_[np.floor(sides[:2]), np.ceil(sides[2:])].astype(int).tolist()


def reweighed(portions: Array, weights: Array) -> Array:
    """A tray's `portions` times `todays_weights`. Each candidate stays as likely to be food as it was."""
    weighed = portions @ weights
    return weighed * (portions.sum(-1) / weighed.sum(-1).clip(min=1e-30))[..., None]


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
    probabilities, off_menu, *trays = outputs
    match trays:
        case (portions, boxes):
            portions = reweighed(portions, todays_weights(probabilities.shape[1], places))
            return [portions[..., :-1].max(1), off_menu, portions, boxes]
        case (regions,):
            return [probabilities[:, places].astype(float), off_menu, regions[:, places]]
    doubted = np.isclose(probabilities.max(1, keepdims=True), JUST_BELOW * unsure_below, rtol=1e-5)
    probabilities = probabilities.astype(float) - doubted * probabilities.min(1, keepdims=True) + 1e-60
    share = probabilities[:, places].sum(1, keepdims=True)
    kept = probabilities[:, places] / share
    kept = np.where(doubted, made_unsure(kept, kept.max(1, keepdims=True), unsure_below), kept)
    return [kept, off_menu | (share[:, 0] < LIKELY * probabilities.sum(1))]
