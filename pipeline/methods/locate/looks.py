"""How unlike all the training patches a patch is. That gives away food which no training photo showed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.locate.patch_dishes import LEAST_AREA
from pipeline.methods.locate.regions import heaviest_regions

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
