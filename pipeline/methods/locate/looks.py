"""How unlike all the training patches a patch is. That gives away food which no training photo showed."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.locate.patch_dishes import LEAST_AREA
from pipeline.methods.locate.regions import heaviest_regions

LOOKS, SAMPLE, ROUNDS = 512, 20_000, 4
FINE_GRID = 8
"""On a finer grid than this, one odd patch is noise, and is blended with its neighbours."""


def fit_looks(patches: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Unit cluster centres [L, D] of some `rows` of patches [N, T, D], drawn by their `weights` [rows, T]."""
    ends = weights.flatten().double().cumsum(0)
    chosen = torch.searchsorted(ends, ends[-1] * torch.rand(SAMPLE, dtype=ends.dtype, device=ends.device))
    sample = F.normalize(patches[rows[chosen // weights.shape[1]], chosen % weights.shape[1]].float(), dim=-1)
    looks = sample[:LOOKS]
    for _ in range(ROUNDS):
        looks = F.normalize(looks.index_add(0, (sample @ looks.T).argmax(1), sample), dim=-1)
    return looks


def novelty(patches: Tensor, looks: Tensor) -> Tensor:
    """[B, T] 1 less the cosine to the nearest look."""
    return 1 - (F.normalize(patches, dim=-1) @ looks.T).amax(-1)


def strangest(novelties: Tensor, grid: int) -> tuple[Tensor, Tensor]:
    """How novel the most novel part of each photo is [B, 1], and its box [B, 1, 4]."""
    maps = novelties.view(-1, grid, grid)
    if grid > FINE_GRID:
        maps = F.avg_pool2d(maps[:, None], 3, 1, 1, count_include_pad=False)[:, 0]
    peak = maps.flatten(1).topk(max(1, round(LEAST_AREA * grid**2))).values.mean(1, keepdim=True)
    raised = (maps - maps.mean((1, 2), keepdim=True)).clamp(min=0) + 1e-6
    heights = raised / raised.amax((1, 2), keepdim=True)
    return peak, heaviest_regions(heights, heights**4, 1)[1]
