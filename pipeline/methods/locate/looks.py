"""What no training photo showed: an empty dish, and food whose patches are unlike all the training patches."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.base import Context
from pipeline.methods.locate.mixture import LEAST_AREA
from pipeline.methods.parts import Estimated

EMPTY = (*(f"a photo of an empty {thing}" for thing in ("tray", "plate", "bowl", "table")), "a blank image")
FOOD = ("a photo of food", "a photo of a meal on a tray")
LEAST_EMPTINESS, EMPTINESS_SLOPE = 0.03, 200.0
LOOKS, ROUNDS = 512, 4
NEARNESS, LEAST_FOOD = 10.0, 0.4
FINE_GRID = 8
"""On a finer grid than this, one odd patch is noise, and is blended with its neighbours."""


class Emptiness(Estimated):
    """Training may hold no empty tray, so the backbone's text tower is asked what one looks like."""

    texts: Tensor
    cut: Tensor

    def fit(self, context: Context, pooled: Tensor) -> None:
        """The cut lies well above what the `pooled` vectors [N, D] of the training food reach."""
        if context.backbone.has_text and len(pooled):
            self.keep(texts=context.text.embed([*EMPTY, *FOOD]))
            usual, high = self._emptiness(pooled).quantile(context.numbers([0.5, 0.99]))
            self.keep(cut=(2 * high - usual).clamp(min=LEAST_EMPTINESS))

    def forward(self, pooled: Tensor) -> Tensor:
        """[N] the probability that there is food."""
        if not hasattr(self, "cut"):
            return torch.ones_like(pooled[:, 0])
        return (EMPTINESS_SLOPE * (self.cut - self._emptiness(pooled))).sigmoid()

    def _emptiness(self, pooled: Tensor) -> Tensor:
        cosines = F.normalize(pooled, dim=-1) @ self.texts.T
        return cosines[:, : len(EMPTY)].amax(1) - cosines[:, len(EMPTY) :].amax(1)


class Looks(Estimated):
    looks: Tensor
    """[L, D] unit cluster centres of centred tokens. The short patch vectors have lost what no training photo had."""
    food: Tensor
    """[L] how often each look is food."""

    def learn_looks(self, sample: Tensor, food: Tensor) -> None:
        sample = F.normalize(sample, dim=-1)
        looks = sample[:LOOKS]
        for _ in range(ROUNDS):
            looks = F.normalize(looks.index_add(0, (sample @ looks.T).argmax(1), sample), dim=-1)
        nearest = (sample @ looks.T).argmax(1)
        sums = food.new_zeros(len(looks)).index_add_(0, nearest, food)
        self.keep(looks=looks, food=sums / nearest.bincount(minlength=len(looks)).clamp(min=1))

    def extended(self, dishes: Sequence[Tensor], strangers: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """`looks` and `food`, with the tokens [N, D] of added dishes and of what is not ours."""
        looks = torch.cat([self.looks, *map(F.normalize, (*dishes, *strangers))])
        return looks, F.pad(F.pad(self.food, (0, sum(map(len, dishes))), value=1), (0, len(strangers)))

    @staticmethod
    def novelty(tokens: Tensor, extended: tuple[Tensor, Tensor]) -> Tensor:
        """[B, T] 1 less the cosine to the nearest look, or 0 if the near looks are seldom food. A hand is no dish."""
        cosines = F.normalize(tokens, dim=-1) @ extended[0].T
        return (1 - cosines.amax(-1)) * ((NEARNESS * cosines).softmax(-1) @ extended[1] > LEAST_FOOD)


def strangest(novelties: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """How novel the most novel part of each photo is [B, 1], and its box [B, 1, 4]."""
    maps = novelties.view(-1, grid, grid)
    if grid > FINE_GRID:
        maps = F.avg_pool2d(maps[:, None], 3, 1, 1, count_include_pad=False)[:, 0]
    peak = maps.flatten(1).topk(max(1, round(LEAST_AREA * grid**2))).values.mean(1, keepdim=True)
    raised = (maps - maps.mean((1, 2), keepdim=True)).clamp(min=0) + 1e-6
    heights = raised / raised.amax((1, 2), keepdim=True)
    return peak, heaviest_regions(heights, heights**4, 1)[1]


EDGE = 0.5
"""The share of a map's peak at which a region ends."""


def heaviest_regions(heights: Tensor, mass: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Of maps [N, G, G] that peak at 1: the regions [N, count, G, G] that hold most `mass`, and their boxes.

    If a map has fewer regions, the rest are empty.
    """
    inside = (heights >= EDGE).float()
    numbers = _numbered(inside)
    masses = torch.zeros_like(F.pad(mass.flatten(1), (1, 0))).scatter_add(1, numbers, (mass * inside).flatten(1))
    chosen = masses[:, 1:].topk(count).indices + 1
    regions = (numbers[:, None] == chosen[..., None]).float().unflatten(2, tuple(inside.shape[1:]))
    near = heights[:, None] * _spread(regions)
    (left, right), (top, bottom) = (_extent(regions.amax(axis), near.amax(axis)) for axis in (2, 3))
    return regions, torch.stack([left, top, right, bottom], dim=-1)


def _spread(maps: Tensor) -> Tensor:
    """The highest of each cell and its four neighbours."""
    return torch.maximum(F.max_pool2d(maps, (3, 1), 1, (1, 0)), F.max_pool2d(maps, (1, 3), 1, (0, 1)))


def _numbered(inside: Tensor) -> Tensor:
    """[N, T] a number from 1 for each cell's region, and 0 outside them.

    Each cell takes its neighbours' highest number, and then the number of the cell which that one points to.
    """
    grid, inside = int(inside.shape[1]), inside[:, None]
    numbers = inside * torch.arange(1, grid**2 + 1, device=inside.device).view(grid, grid)
    for _ in range(grid + 8):
        flat = (_spread(numbers) * inside).flatten(1)
        numbers = F.pad(flat, (1, 0)).gather(1, flat.long()).view(-1, 1, grid, grid)
    return numbers.flatten(1).long()


def _extent(covered: Tensor, heights: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis [..., G]. A height is read as the share of its patch that is covered, which is finer."""
    so_far = covered.cumsum(-1)
    leading, trailing = so_far - covered == 0, so_far == so_far[..., -1:]
    return ((1 - heights) * leading).mean(-1), 1 - ((1 - heights) * trailing).mean(-1)
