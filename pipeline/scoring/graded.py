"""What `predict` answered for some labelled photos or trays, and how often it was right."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from pipeline.data.manifest import Box, Label, Vocabulary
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
    def lists(self) -> list[tuple[set[int], set[int]]]:
        """The places on the menu of the dishes that were answered for each photo, and of those that it shows."""

    @property
    def right(self) -> np.ndarray:
        return np.array([answered == shown for answered, shown in self.lists], bool)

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
        """At least `dishes`, with the `headline` figure of each."""


@dataclass(frozen=True)
class GradedDishes(Graded):
    headline = "top1"
    candidates: TopCandidates

    @property
    def truth(self) -> np.ndarray:
        """[N] places on the menu, with -1 for a photo of something else."""
        return self.candidates.truth

    @property
    def lists(self) -> list[tuple[set[int], set[int]]]:
        return [(self.answers.named(row), {dish}) for row, dish in enumerate(self.truth.tolist())]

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
        return {"top1": _percent(hits[:, 0]), "top5": _percent(hits.any(1))}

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
                "top1": _percent(surest.right[:count]),
                "probability": float(surest.answers.probabilities[count - 1, 0]),
            }
            for count in counts
            if count
        ]
        turned_away = {"on_menu": _percent(known.answers.off_menu), "others": _percent(others.answers.off_menu)}
        return {"dishes": dishes, "coverage": coverage, "turned_away": turned_away}


def wilson(hits: int, count: int, z: float = 1.96) -> list[float]:
    """Wilson's 95% interval, in percent."""
    reach = z * (hits * (count - hits) / count + z**2 / 4) ** 0.5
    return [100 * (hits + z**2 / 2 + side) / (count + z**2) for side in (-reach, reach)]


def _percent(flags: np.ndarray) -> float | None:
    return 100 * float(flags.mean()) if len(flags) else None


class Shown(NamedTuple):
    dish: int
    box: Box | None


@dataclass(frozen=True)
class GradedTrays(Graded):
    headline = "f1"
    portions: np.ndarray
    """[N] each photo's true portions of the menu's dishes, as a list of `Shown`."""

    @property
    def lists(self) -> list[tuple[set[int], set[int]]]:
        return [(self.answers.named(row), {each.dish for each in own}) for row, own in enumerate(self.portions)]

    def metrics(self, labels: Sequence[Label] = ()) -> Metrics:
        """In percent. Top-1 is how often the likeliest dish is on the tray, if any is."""
        firsts = [first in shown for first, (_, shown) in zip(self.answers.choices[:, 0], self.lists) if shown]
        found = {
            "top1": 100 * float(np.mean(firsts)) if firsts else None,
            "f1": _f1(self.lists),
            "whole": 100 * float(self.right.mean()),
        }
        boxed = self[np.array([all(each.box for each in own) for own in self.portions])]
        return (
            NO_METRICS
            | found
            | ({"map50": map50(boxed.answers.portions, boxed.portions)} if any(boxed.portions) else {})
        )

    def intervals(self) -> dict[str, list[float]]:
        return {"whole": wilson(int(self.right.sum()), len(self.portions))}

    def details(self, names: Sequence[str]) -> dict[str, Any]:
        dishes, lists = [], self.lists
        for dish in sorted({dish for answered, shown in lists for dish in answered | shown}):
            own = [(answered & {dish}, shown & {dish}) for answered, shown in lists]
            dishes.append({"name": names[dish], "photos": sum(len(shown) for _, shown in own), "f1": _f1(own)})
        return {"dishes": dishes}


def _f1(lists: Sequence[tuple[set[int], set[int]]]) -> float | None:
    total = sum(len(answered) + len(shown) for answered, shown in lists)
    return 200 * sum(len(answered & shown) for answered, shown in lists) / total if total else None


def map50(answered: Any, truth: Any) -> float:
    """COCO's mean average precision at an overlap of 0.5, from each photo's lists of `FoundPortion` and `Shown`."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def as_coco(photos: Sequence[Sequence[Any]]) -> COCO:
        boxes = [
            {
                "image_id": photo,
                "category_id": dish,
                "score": sum(score),
                "bbox": [a, b, c - a, d - b],
                "area": 1,
                "iscrowd": 0,
            }
            for photo, own in enumerate(photos)
            for dish, *score, (a, b, c, d) in own
        ]
        (coco := COCO()).dataset = {
            "images": [{"id": photo} for photo in range(len(photos))],
            "categories": [{"id": dish} for dish in {box["category_id"] for box in boxes}],
            "annotations": [box | {"id": number} for number, box in enumerate(boxes, 1)],
        }
        coco.createIndex()
        return coco

    with redirect_stdout(io.StringIO()):
        judge = COCOeval(as_coco(truth), as_coco(answered), "bbox")
        judge.params.iouThrs, judge.params.areaRng, judge.params.maxDets = np.array([0.5]), [[0, 2]], [100]
        judge.evaluate()
        judge.accumulate()
    return 100 * float(judge.eval["precision"].mean())
