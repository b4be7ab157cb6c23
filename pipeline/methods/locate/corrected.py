"""A copy of a corrected tray gets the bill that the cashier gave it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.encoders.description import Frame
from pipeline.features.crops import canvases, find_copies, thumbnails
from pipeline.methods.base import Examples
from pipeline.methods.locate.finder import MOST_PORTIONS, Known
from pipeline.methods.parts import Estimated


class CorrectedTrays(Estimated):
    thumbnails: Tensor
    dishes: Tensor
    """[N, K] places among the trained dishes, and -1 where there is no portion."""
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
                dishes[number, slot], boxes[number, slot] = place[label], torch.tensor(box)
        small = torch.cat([thumbnails(canvases([photos.source.photo(row)], frame)) for row in rows])
        self.keep(thumbnails=small, dishes=dishes, boxes=boxes)

    def forward(self, pixels: Tensor, portions: Tensor, boxes: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """`portions` and `boxes` anew. `columns` has each trained dish's place in the former."""
        nearest, is_copy = find_copies(pixels, self.thumbnails)
        is_copy = is_copy[:, None, None]
        dishes = F.pad(columns, (1, 0), value=-1)[self.dishes[nearest] + 1]
        given = dishes[..., None] == torch.arange(int(portions.shape[2]), device=portions.device)
        return torch.where(is_copy, given.float(), portions), torch.where(is_copy, self.boxes[nearest], boxes)
