"""What is answered for a photo."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from pipeline.answers.columns import Columns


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
class Prediction:
    image: str
    top: list[Guess]
    """The likeliest first; empty if the photo could not be read."""
    unsure: bool
    error: str | None = None
    off_menu: bool = False
    """Whether the photo seems to show none of the dishes. `top` then holds the least unlike."""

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

    @classmethod
    def of(cls, probabilities: np.ndarray, off_menu: np.ndarray, unsure_below: float, top: int = 5) -> "Answers":
        choices = np.argsort(-probabilities, axis=1, kind="stable")[:, :top].copy()
        kept = np.take_along_axis(probabilities, choices, 1)
        return cls(choices, kept, kept[:, 0] < unsure_below, off_menu)

    def prediction(self, row: int, image: str, dishes: Sequence[Dish]) -> Prediction:
        ranked = zip((dishes[choice] for choice in self.choices[row]), self.probabilities[row].tolist())
        top = [Guess(dish.attribute, dish.object, probability, dish.name) for dish, probability in ranked]
        return Prediction(image, top, bool(self.unsure[row]), None, bool(self.off_menu[row]))
