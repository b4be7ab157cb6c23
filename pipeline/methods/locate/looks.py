"""How unlike all the training patches a patch is. That gives away food which no training photo showed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.locate.patch_dishes import LEAST_AREA

LOOKS, SAMPLE, ROUNDS = 512, 20_000, 4
NEARNESS, LEAST_FOOD = 10.0, 0.4
FINE_GRID = 8
"""On a finer grid than this, one odd patch is noise, and is blended with its neighbours."""


def drawn(weights: Tensor) -> tuple[Tensor, Tensor]:
    """The photos and places of a sample of patches, drawn by their weights [N, T]."""
    ends = weights.flatten().double().cumsum(0)
    chosen = torch.searchsorted(ends, ends[-1] * torch.rand(SAMPLE, dtype=ends.dtype, device=ends.device))
    return chosen // weights.shape[1], chosen % weights.shape[1]


def fit_looks(sample: Tensor) -> Tensor:
    """Unit cluster centres [L, D] of some patches [N, D]."""
    sample = F.normalize(sample.float(), dim=-1)
    looks = sample[:LOOKS]
    for _ in range(ROUNDS):
        looks = F.normalize(looks.index_add(0, (sample @ looks.T).argmax(1), sample), dim=-1)
    return looks


def novelty(patches: Tensor, looks: Tensor) -> Tensor:
    """[B, T] 1 less the cosine to the nearest look."""
    return 1 - (F.normalize(patches, dim=-1) @ looks.T).amax(-1)


def food_shares(sample: Tensor, food: Tensor, looks: Tensor) -> Tensor:
    """[L] the mean of `food` [N] over the patches that are nearest to each look."""
    nearest = (sample @ looks.T).argmax(1)
    return food.new_zeros(len(looks)).index_add_(0, nearest, food) / nearest.bincount(minlength=len(looks)).clamp(min=1)


def food_novelty(patches: Tensor, looks: Tensor, shares: Tensor) -> Tensor:
    """As `novelty`, but 0 for a patch whose near looks are seldom food. A new table or a hand is no dish."""
    cosines = F.normalize(patches, dim=-1) @ looks.T
    return (1 - cosines.amax(-1)) * ((NEARNESS * cosines).softmax(-1) @ shares > LEAST_FOOD)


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
