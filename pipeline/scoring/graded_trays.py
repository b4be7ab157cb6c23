"""The bills that `predict` gave for some labelled trays, and how often they were right."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.manifest import Box, Label
from pipeline.scoring.graded import NO_METRICS, Graded, percent, wilson
from pipeline.scoring.metrics import Metrics


class Shown(NamedTuple):
    dish: int
    box: Box | None


@dataclass(frozen=True)
class GradedTrays(Graded):
    headline = "bill"
    portions: np.ndarray
    """[N] each photo's true portions of the menu's dishes, as a list of `Shown`."""
    strange: np.ndarray
    """[N] whether it also shows a dish that the menu lacks."""

    @property
    def counts(self) -> list[tuple[Counter[int], Counter[int]]]:
        return [(self.answers.counts(row), Counter(each.dish for each in own)) for row, own in enumerate(self.portions)]

    @property
    def right(self) -> np.ndarray:
        """Food that the menu lacks must be marked unknown, or it would go free."""
        marked = np.array([bool(bill.unknown) for bill in self.answers.bills], bool)
        return super().right & (marked | ~self.strange)

    def metrics(self, labels: Sequence[Label] = ()) -> Metrics:
        """In percent, but for the taps, each of which adds or removes one portion.

        Top-1 is how often the likeliest dish is on the tray, if any is.
        """
        lists, sure = [(set(answered), set(shown)) for answered, shown in self.counts], ~self.answers.unsure
        firsts = [first in shown for first, (_, shown) in zip(self.answers.choices[:, 0], lists) if shown]
        order = np.argsort([-bill.confidence * (not bill.unknown) for bill in self.answers.bills], kind="stable")
        found = NO_METRICS | {
            "top1": percent(np.array(firsts)),
            "bill": percent(self.right),
            "unattended": percent(sure),
            "unattended_right": percent(self.right[sure]),
            "surest_third": percent(self.right[order[: len(order) // 3]]),
            "f1": _f1(lists),
            "whole": percent(np.array([answered == shown for answered, shown in lists])),
        }
        if counts := self.counts:
            found["taps"] = float(np.mean([((given - true) + (true - given)).total() for given, true in counts]))
            found["taps_to_type"] = float(np.mean([true.total() for _, true in counts]))
        boxed = self[np.array([all(each.box for each in own) for own in self.portions])]
        if any(boxed.portions):
            found["map50"] = map50([bill.portions for bill in boxed.answers.bills], boxed.portions)
        return found

    def intervals(self) -> dict[str, list[float]]:
        whole, sure = np.array([set(answered) == set(shown) for answered, shown in self.counts]), ~self.answers.unsure
        flags = {"bill": self.right, "unattended": sure, "unattended_right": self.right[sure], "whole": whole}
        return {name: wilson(int(each.sum()), len(each)) for name, each in flags.items() if len(each)}

    def details(self, names: Sequence[str]) -> dict[str, Any]:
        """For each dish, its true portions, and how many portions were missed and invented."""
        dishes, counts = [], self.counts
        for dish in sorted({dish for answered, shown in counts for dish in answered | shown}):
            answered, shown = np.array([[side[dish] for side in both] for both in counts]).T
            lists = [({dish} & set(found), {dish} & set(true)) for found, true in counts]
            dishes.append(
                {
                    "name": names[dish],
                    "photos": int((shown > 0).sum()),
                    "portions": int(shown.sum()),
                    "missed": int((shown - answered).clip(0).sum()),
                    "invented": int((answered - shown).clip(0).sum()),
                    "f1": _f1(lists),
                }
            )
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
