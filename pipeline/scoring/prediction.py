"""What is answered for a photo. `decide` is the one place that says so, for `predict`, `evaluate` and the service."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Generic, NamedTuple, Self

import numpy as np

from pipeline.data.manifest import Box
from pipeline.scoring.bills import Array, Bill, make_bill, reweighed, todays_weights
from pipeline.scoring.regions import bill_of_maps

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


class Evidence(NamedTuple, Generic[Array]):
    """What a head, or an export of one, finds in some photos, for its whole menu."""

    logs: Array
    """[N, dishes] log-probabilities."""
    off_menu: Array
    unfamiliar: Array | None = None
    """[N] whether a photo of one dish looks too strange for a sure answer."""
    portions: Array | None = None
    """[N, K, dishes + 1] what each candidate on a tray may be."""
    boxes: Array | None = None
    regions: Array | None = None
    """What the first version of `locate` gives in place of those two."""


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


def made_unsure(probabilities: Array, top: Array, unsure_below: float) -> Array:
    """Probabilities [N, P], evened out until their `top` [N, 1] is just unsure. Their order stays as it is.

    So a photo that looks unfamiliar is unsure even to a program that reads only the probabilities.
    They still sum to 1, unless there are so few dishes that even shares would be sure.
    """
    ceiling = JUST_BELOW * unsure_below
    even = min(1 / probabilities.shape[1], 0.9 * ceiling)
    kept = (ceiling - even) / (top.clip(min=ceiling) - even)
    return kept * probabilities + (1 - kept) * even


def decide(
    evidence: Evidence[np.ndarray],
    unsure_below: float,
    top: int = 5,
    only: Sequence[int] = (),
    scaling: tuple[float, float] = (0, 1),
) -> Answers:
    """`only` has the places of today's dishes, if not all are served. `scaling` calibrates a bill's confidence."""
    served = np.array(sorted(set(only)) or range(evidence.logs.shape[1]))
    if evidence.unfamiliar is None:
        probabilities, bills = _bills(evidence, served, scaling)
        unsure = np.array([bill.confidence < unsure_below or bool(bill.unknown) for bill in bills])
        off_menu = np.array([not bill.portions for bill in bills])
    else:
        share = np.logaddexp.reduce(evidence.logs[:, served], axis=1, keepdims=True)
        whole = np.logaddexp.reduce(evidence.logs, axis=1, keepdims=True)
        probabilities, bills = np.exp(evidence.logs[:, served] - share + whole), [None] * len(share)
        off_menu = evidence.off_menu | (np.exp(share - whole)[:, 0] < LIKELY)
        doubted = made_unsure(probabilities, probabilities.max(1, keepdims=True), unsure_below)
        # A photo that more likely shows a dish which is not served must not get a sure answer either.
        is_doubted = evidence.unfamiliar | (off_menu & ~evidence.off_menu)
        probabilities = np.where(is_doubted[:, None], doubted, probabilities)
        unsure = probabilities.max(1) < unsure_below
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :top]
    return Answers(
        served[order], np.take_along_axis(probabilities, order, 1), unsure, off_menu, np.array(bills, object)
    )


def _bills(evidence: Evidence[np.ndarray], served: np.ndarray, scaling: tuple[float, float]) -> tuple[np.ndarray, list]:
    """Each served dish's probability of being there [N, served], and each tray's bill."""
    if evidence.regions is not None:
        probabilities = np.exp(evidence.logs[:, served])
        bills = list(map(bill_of_maps, probabilities, evidence.regions[:, served]))
    else:
        assert evidence.portions is not None and evidence.boxes is not None
        portions, dishes = evidence.portions, evidence.logs.shape[1]
        if len(served) < dishes:
            portions = reweighed(portions, todays_weights(dishes, served.tolist()))
        probabilities = portions[..., :-1].max(1).astype(float)
        bills = [make_bill(*each, *scaling) for each in zip(portions, evidence.boxes)]
    renumbered = ([each._replace(dish=int(served[each.dish])) for each in bill.portions] for bill in bills)
    return probabilities, [replace(bill, portions=own) for bill, own in zip(bills, renumbered)]
