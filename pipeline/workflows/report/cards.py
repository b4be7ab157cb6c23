"""What was answered for one photo, set beside what it shows."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pipeline.data.manifest import Box
from pipeline.scoring.bills import Bill
from pipeline.scoring.graded_trays import Shown

SAME_PLACE = 0.5
"""The overlap from which two boxes hold the same portion."""


class Line(NamedTuple):
    kind: Literal["right", "wrong", "invented", "missed", "unknown"]
    dish: int
    probability: float | None = None
    box: Box | None = None


def overlap(one: Box | None, other: Box | None) -> float:
    if not (one and other):
        return 0.0
    boxes = np.array([one, other])
    shared = (boxes[:, 2:].min(0) - boxes[:, :2].max(0)).clip(0).prod()
    return float(shared / ((boxes[:, 2:] - boxes[:, :2]).prod(1).sum() - shared))


def tray_lines(bill: Bill, shown: Sequence[Shown]) -> list[Line]:
    """Each answered portion pairs off with a true one of its dish, those that overlap most first."""
    pairs = [(i, j) for i, found in enumerate(bill.portions) for j, true in enumerate(shown) if found.dish == true.dish]
    paired: dict[int, int] = {}
    for i, j in sorted(pairs, key=lambda pair: -overlap(bill.portions[pair[0]].box, shown[pair[1]].box)):
        if i not in paired and j not in paired.values():
            paired[i] = j
    return [
        *(Line("right" if i in paired else "invented", *found) for i, found in enumerate(bill.portions)),
        *(Line("missed", true.dish, None, true.box) for j, true in enumerate(shown) if j not in paired.values()),
        *(Line("unknown", *found) for found in bill.unknown),
    ]


def confused(lines: Sequence[Line]) -> set[tuple[int, int]]:
    """Each dish that was taken for another on a tray. To be on one tray is not enough: they must be in one place."""
    missed, invented = ([line for line in lines if line.kind == kind] for kind in ("missed", "invented"))
    return {
        (true.dish, found.dish) for true in missed for found in invented if overlap(true.box, found.box) >= SAME_PLACE
    }


def in_words(counts: Counter[int], names: Sequence[str]) -> str:
    dishes = (names[dish] if count == 1 else f"{count} × {names[dish]}" for dish, count in sorted(counts.items()))
    return ", ".join(dishes) or "nothing"
