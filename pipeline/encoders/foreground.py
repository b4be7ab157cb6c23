"""T_s of SalientFusion's Eq. 5: decide which of SAM's regions are the subject."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.encoders.views import MAP_SIZE

WORKING_SIZE = 56
SHARPNESS = 100.0
OWN_VOTE = 2.0


def relevance(patches: Tensor, foreground: Tensor, background: Tensor) -> Tensor:
    """[B, 1, G, G] the probability that each of `patches` [B, G², D] shows a foreground word, from unit words."""
    logits = SHARPNESS * F.normalize(patches.float(), dim=-1) @ torch.cat([foreground, background]).T
    side = math.isqrt(patches.shape[1])
    return logits.float().softmax(-1)[..., : len(foreground)].sum(-1).view(-1, 1, side, side)


def select(logits: Tensor, quality: Tensor, relevant: Tensor, threshold: float) -> Tensor:
    """A mask [B, MAP_SIZE, MAP_SIZE] from region logits [B, R, h, w], their quality [B, R] and `relevance`.

    Each region votes its mean relevance onto its pixels. Small confident regions weigh most, so a dish outvotes
    the plate that contains it, and a pixel in no region keeps its own relevance. The cut is relative to the
    picture's most relevant tenth: a close-up that is all food stays whole.
    """
    relevant = F.interpolate(relevant, WORKING_SIZE, mode="bilinear")
    regions = _blur(F.interpolate(logits, WORKING_SIZE, mode="area"), 3).sigmoid()
    area = regions.sum((2, 3), keepdim=True) + 1
    votes = (regions * relevant).sum((2, 3), keepdim=True) / area
    weights = regions * quality.clamp(0, 1)[..., None, None] ** 4 / (area / WORKING_SIZE**2).clamp(min=0.02)
    total = (weights * votes).sum(1, keepdim=True) + OWN_VOTE * _blur(relevant, 5)
    score = _blur(total / (weights.sum(1, keepdim=True) + OWN_VOTE), 3)
    top = score.flatten(1).sort().values[:, WORKING_SIZE**2 * 9 // 10]
    kept = (score > threshold * top.view(-1, 1, 1, 1)).float()
    closed = -F.max_pool2d(-F.max_pool2d(kept, 5, 1, 2), 5, 1, 2)
    return F.interpolate(_blur(closed, 3), MAP_SIZE, mode="bilinear")[:, 0] > 0.5


def _blur(maps: Tensor, size: int) -> Tensor:
    return F.avg_pool2d(maps, size, 1, size // 2, count_include_pad=False)
