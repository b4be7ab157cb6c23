"""What `predict` found on some labelled trays, and how much of it was right."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.manifest import Box, Label
from pipeline.scoring.columns import Columns
from pipeline.scoring.graded import NO_METRICS, wilson
from pipeline.scoring.metrics import Metrics
from pipeline.scoring.prediction import Answers


class Shown(NamedTuple):
    dish: int
    box: Box | None


@dataclass(frozen=True)
class GradedTrays(Columns):
    answers: Answers
    portions: np.ndarray
    """[N] each photo's true portions of the menu's dishes, as a list of `Shown`."""

    @property
    def lists(self) -> list[tuple[set[int], set[int]]]:
        """The dishes that were answered for each photo, and those that it shows."""
        return [(self.answers.named(row), {each.dish for each in own}) for row, own in enumerate(self.portions)]

    @property
    def right(self) -> np.ndarray:
        return np.array([answered == shown for answered, shown in self.lists])

    @property
    def headline(self) -> float | None:
        return _f1(self.lists)

    def metrics(self, labels: Sequence[Label] = ()) -> Metrics:
        """In percent. Top-1 is how often the likeliest dish is on the tray, if any is."""
        firsts = [first in shown for first, (_, shown) in zip(self.answers.choices[:, 0], self.lists) if shown]
        found = {
            "top1": 100 * float(np.mean(firsts)) if firsts else None,
            "f1": self.headline,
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
    """COCO's mean average precision at an overlap of 0.5, from each photo's lists of `Found` and `Shown`."""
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
