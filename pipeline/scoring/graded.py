"""What `predict` answered for some labelled photos, and how often it was right."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipeline.data.manifest import Label, Vocabulary
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.metrics import Metrics, measure
from pipeline.scoring.prediction import Answers, Columns

SHARES = (1.0, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5)
NO_METRICS: Metrics = dict.fromkeys(("seen", "unseen", "hm", "auc", "attr", "obj", "top1", "top5"))


@dataclass(frozen=True)
class Graded(Columns, ABC):
    answers: Answers
    headline: ClassVar[str]
    """The one of its `metrics` that sums it up."""

    @property
    @abstractmethod
    def counts(self) -> list[tuple[Counter[int], Counter[int]]]:
        """The places on the menu of the dishes that were answered for each photo, and of those that it shows."""

    @property
    def right(self) -> np.ndarray:
        return np.array([answered == shown for answered, shown in self.counts], bool)

    @property
    def on_menu(self) -> np.ndarray:
        """[N] whether a right answer can be given for each photo."""
        return np.ones(len(self.answers.unsure), bool)

    @property
    def turned_away(self) -> np.ndarray:
        """[N] whether a photo of one of the menu's dishes was taken for something else."""
        return np.zeros(len(self.answers.unsure), bool)

    @abstractmethod
    def metrics(self, labels: Sequence[Label]) -> Metrics:
        """In percent, for a menu of these `labels`."""

    @abstractmethod
    def intervals(self) -> dict[str, list[float]]: ...

    @abstractmethod
    def details(self, names: Sequence[str]) -> dict[str, Any]:
        """At least `dishes`, with the figures of each."""


@dataclass(frozen=True)
class GradedDishes(Graded):
    headline = "top1"
    candidates: TopCandidates

    @property
    def truth(self) -> np.ndarray:
        """[N] places on the menu, with -1 for a photo of something else."""
        return self.candidates.truth

    @property
    def counts(self) -> list[tuple[Counter[int], Counter[int]]]:
        return [(self.answers.counts(row), Counter([dish])) for row, dish in enumerate(self.truth.tolist())]

    @property
    def right(self) -> np.ndarray:
        return self.answers.choices[:, 0] == self.truth

    @property
    def on_menu(self) -> np.ndarray:
        return self.truth >= 0

    @property
    def turned_away(self) -> np.ndarray:
        return self.answers.off_menu & self.on_menu

    def accuracy(self) -> Metrics:
        """Top-1 and top-5 accuracy in percent, over the photos whose dish is on the menu."""
        hits = (self.answers.choices == self.truth[:, None])[self.truth >= 0]
        return {"top1": percent(hits[:, 0]), "top5": percent(hits.any(1))}

    def metrics(self, labels: Sequence[Label]) -> Metrics:
        """The papers' metrics among the menu's `labels`, then `accuracy`."""
        if not (known := self.truth >= 0).any():
            return dict(NO_METRICS)
        return measure(self.candidates[known], np.array(Vocabulary.of(labels).number(labels))) | self.accuracy()

    def intervals(self) -> dict[str, list[float]]:
        count = int((self.truth >= 0).sum())
        return {"top1": wilson(int(self.right.sum()), count)} if count else {}

    def details(self, names: Sequence[str]) -> dict[str, Any]:
        """Each dish's accuracy, the accuracy of only the surest answers, and how often a photo is turned away."""
        known, others = self[self.truth >= 0], self[self.truth < 0]
        photos, hits = (np.bincount(known.truth, weights, len(names)) for weights in (None, known.right))
        dishes = [
            {"name": names[dish], "photos": int(photos[dish]), "top1": 100 * float(hits[dish] / photos[dish])}
            for dish in np.flatnonzero(photos).tolist()
        ]
        surest = known[np.argsort(-known.answers.probabilities[:, 0], kind="stable")]
        counts = dict.fromkeys(int(np.ceil(share * len(surest.truth))) for share in SHARES)
        coverage = [
            {
                "answered": 100 * count / len(surest.truth),
                "top1": percent(surest.right[:count]),
                "probability": float(surest.answers.probabilities[count - 1, 0]),
            }
            for count in counts
            if count
        ]
        turned_away = {"on_menu": percent(known.answers.off_menu), "others": percent(others.answers.off_menu)}
        return {"dishes": dishes, "coverage": coverage, "turned_away": turned_away}


def wilson(hits: int, count: int, z: float = 1.96) -> list[float]:
    """Wilson's 95% interval, in percent."""
    reach = z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return [100 * (hits + z**2 / 2 + side) / (count + z**2) for side in (-reach, reach)]


def percent(flags: np.ndarray) -> float | None:
    return 100 * float(flags.mean()) if len(flags) else None
