"""From what each candidate portion on a tray may be, to a bill and how far it can be trusted."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from pipeline.data.manifest import Box

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")
UNKNOWN = -1
"""In place of a dish, for food that is not on the menu. It is the last column of a tray's `portions`."""
LEFT_OUT = 0.05
"""The odds that a dish which is not served today turns up all the same, against one that is served."""
SAME_FOOD = 0.7
"""Two boxes of one dish hold the same food if they share this much of the smaller one."""
SUREST = 1 - 1e-4


class FoundPortion(NamedTuple):
    dish: int
    probability: float
    box: Box


@dataclass(frozen=True)
class Bill:
    portions: list[FoundPortion]
    """Of the menu's dishes, the likeliest first."""
    unknown: list[FoundPortion]
    confidence: float
    """The probability that every count is right."""

    @property
    def counts(self) -> Counter[int]:
        return Counter(portion.dish for portion in self.portions)


def is_food(portions: Array) -> Array:
    """[..., K] whether each candidate is more likely its likeliest dish, or unknown food, than no food."""
    return (portions >= 1 - portions.sum(-1)[..., None]).sum(-1) > 0


def make_bill(portions: np.ndarray, boxes: np.ndarray, bias: float = 0.0, temperature: float = 1.0) -> Bill:
    """From one tray's probabilities [K, dishes + 1] and boxes [K, 4]. What a row lacks of 1 is that of no food.

    Each candidate is taken for what it most likely is. The product of those probabilities is then calibrated.
    """
    options = np.c_[portions.astype(float), (1 - portions.sum(1)).clip(0)]
    food, dishes = is_food(portions), portions.shape[1] - 1
    found: list[FoundPortion] = []
    for row in np.argsort(-options.max(1), kind="stable"):
        if food[row]:
            dish = int(portions[row].argmax())
            portion = FoundPortion(
                dish if dish < dishes else UNKNOWN, float(options[row].max()), tuple(boxes[row].tolist())
            )
            if not any(_repeats(portion, other) for other in found):
                found.append(portion)
    # With no candidate to spare, more portions may lie there than can be found.
    product = 0.0 if food.all() else np.delete(options, dishes, axis=1).max(1).prod()
    confidence = 1 / (1 + math.exp(-(log_odds(product) + bias) / temperature)) if product else 0.0
    known, unknown = ([each for each in found if (each.dish == UNKNOWN) == side] for side in (False, True))
    return Bill(known, unknown, confidence)


def log_odds(probability: float) -> float:
    bounded = min(max(probability, 1 - SUREST), SUREST)
    return math.log(bounded / (1 - bounded))


def _repeats(portion: FoundPortion, likelier: FoundPortion) -> bool:
    """The portions of a corrected tray are all certain, so none of them repeats another."""
    if portion.dish != likelier.dish or portion.probability == likelier.probability:
        return False
    boxes = np.array([portion.box, likelier.box])
    shared = (boxes[:, 2:].min(0) - boxes[:, :2].max(0)).clip(0).prod()
    return bool(shared >= SAME_FOOD * (boxes[:, 2:] - boxes[:, :2]).prod(1).min())


def todays_weights(dishes: int, served: Sequence[int]) -> np.ndarray:
    """[dishes + 1, served + 1] to multiply `portions` by, when only some of the dishes are `served`.

    The others count a little for unknown food. So a portion goes to a look-alike, and is unknown if it has none.
    """
    weights = np.zeros((dishes + 1, len(served) + 1), np.float32)
    weights[:, UNKNOWN] = LEFT_OUT
    weights[[*served, dishes]] = np.eye(len(served) + 1)
    return weights


def reweighed(portions: Array, weights: Array) -> Array:
    """A tray's `portions` times `todays_weights`. Each candidate stays as likely to be food as it was."""
    weighed = portions @ weights
    return weighed * (portions.sum(-1) / weighed.sum(-1).clip(min=1e-30))[..., None]
