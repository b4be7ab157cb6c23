"""Trays that have only a list of dishes, as corrected ones do. Each listed portion is given a box."""

from collections import Counter
from collections.abc import Iterator, Sequence

import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import NO_DISH, Box, Label, Portion
from pipeline.encoders.description import Frame
from pipeline.features.crops import canvases, find_copies, thumbnails
from pipeline.methods.base import Examples
from pipeline.methods.locate.finder import Known
from pipeline.methods.locate.looks import heaviest_regions
from pipeline.methods.locate.mixture import PatchDishes, affine
from pipeline.methods.locate.odds import MOST_PORTIONS, overlaps
from pipeline.methods.parts import Estimated
from pipeline.scoring.bills import SAME_FOOD, is_food

REGIONS = 4
MISNAMED, RENAMED, MERGED = 0.05, 0.02, 0.03
"""The odds that a listed portion was taken for another dish; for unknown food; and for one with its like beside it."""


def in_regions(portions: Sequence[Portion], dishes: PatchDishes, patches: Tensor) -> Iterator[Portion]:
    """A first guess from a photo's patches [T, D]: each dish's portions are its largest connected regions."""
    counts = Counter(each.label for each in portions)
    weights = dishes.weights()[[*dishes.context.seen_rows(list(counts)).tolist(), -1]]
    maps = affine(patches, weights).softmax(-1).T[:-1].reshape(-1, dishes.grid, dishes.grid) + 1e-30
    regions, boxes = heaviest_regions(maps / maps.amax((1, 2), keepdim=True), maps, REGIONS)
    for (label, count), masses, own in zip(counts.items(), (regions * maps[:, None]).sum((2, 3)), boxes):
        yield from _divided(label, count, own[masses >= masses[0] / (2 * count)][:count])


def matched(portions: Sequence[Portion], named: Sequence[Label | None], found: Tensor, boxes: Tensor) -> list[Portion]:
    """Give each listed portion the candidate that looks most like it. Unknown food that is left comes as `NO_DISH`.

    `found` [K, P + 1] and `boxes` are one photo's, from a finder that has photos of the dishes which are `named`. Any
    other dish looks unknown to it. A further portion of a dish may share a box with the first, and then has half.
    """
    counts, known = Counter(each.label for each in portions), found[:, :-1].sum(1)
    slots, gains = [(label, number) for label, count in counts.items() for number in range(count)], []
    for label, number in slots:
        own = found[:, named.index(label) if label in named else -1]
        gains.append(own + MISNAMED * known + (0 if number else RENAMED * found[:, -1]))
    shared = torch.tensor([MERGED if number else 0 for _, number in slots]).expand(len(slots), -1)
    logs = torch.cat([torch.stack(gains, dim=1).cpu() + 1e-20, shared + 1e-30]).log() if slots else shared
    rows, places = scipy.optimize.linear_sum_assignment(logs.numpy(), maximize=True)
    taken = {row: slots[place][0] for row, place in zip(rows.tolist(), places) if row < len(found)}
    placed: list[Portion] = []
    for label, count in counts.items():
        placed += _divided(label, count, boxes[[row for row in taken if taken[row] == label] or [0]])
    for row in (is_food(found) & (found.argmax(1) == len(named))).nonzero()[:, 0].tolist():
        overlap, within = overlaps(boxes[row : row + 1], boxes[list(taken)])
        is_strange = found[list(taken)].argmax(1) == len(named)
        if not ((overlap > SAME_FOOD) | ((within > SAME_FOOD) & is_strange)).any():
            placed.append(Portion(NO_DISH, tuple(boxes[row].tolist())))
            taken[row] = NO_DISH
    return placed


def _divided(label: Label, count: int, boxes: Tensor) -> Iterator[Portion]:
    """So many portions in some boxes. Where those are too few, the largest are halved."""
    found: list[Box] = [tuple(box) for box in boxes.tolist()]
    while len(found) < count:
        found.sort(key=lambda box: (box[2] - box[0]) * (box[3] - box[1]))
        left, top, right, bottom = found.pop()
        if right - left > bottom - top:
            found += (left, top, middle := (left + right) / 2, bottom), (middle, top, right, bottom)
        else:
            found += (left, top, right, middle := (top + bottom) / 2), (left, middle, right, bottom)
    return (Portion(label, box) for box in found)


class CorrectedTrays(Estimated):
    thumbnails: Tensor
    dishes: Tensor
    """[N, K] places among the trained dishes, -1 where there is no portion, and -2 for unknown food."""
    boxes: Tensor

    def __bool__(self) -> bool:
        return hasattr(self, "thumbnails")

    def fit(self, photos: Examples, placed: Known, seen: Sequence[object], frame: Frame) -> None:
        corrections, place = set(photos.source.dataset.manifest.corrections), {label: i for i, label in enumerate(seen)}
        rows = [row for row, each in enumerate(photos.source.rows) if each in corrections]
        if not (rows := [row for row in reversed(rows) if len(placed[row]) < MOST_PORTIONS]):
            return
        dishes, boxes = torch.full((len(rows), MOST_PORTIONS), -1), torch.zeros(len(rows), MOST_PORTIONS, 4)
        for number, row in enumerate(rows):
            for slot, (label, box) in enumerate(placed[row]):
                dishes[number, slot], boxes[number, slot] = -2 if label == NO_DISH else place[label], torch.tensor(box)
        small = torch.cat([thumbnails(canvases([photos.source.photo(row)], frame)) for row in rows])
        self.keep(thumbnails=small, dishes=dishes, boxes=boxes)

    def forward(self, pixels: Tensor, portions: Tensor, boxes: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """`portions` and `boxes` anew. `columns` has each trained dish's place in the former."""
        nearest, is_copy = find_copies(pixels, self.thumbnails)
        is_copy = is_copy[:, None, None]
        columns = F.pad(F.pad(columns, (1, 0), value=-1), (1, 0), value=int(portions.shape[2]) - 1)
        dishes = columns[self.dishes[nearest] + 2]
        given = dishes[..., None] == torch.arange(int(portions.shape[2]), device=portions.device)
        return torch.where(is_copy, given.float(), portions), torch.where(is_copy, self.boxes[nearest], boxes)
