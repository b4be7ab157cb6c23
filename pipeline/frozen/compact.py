"""Smaller forms of a view's tokens."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def pool_grid(tokens: Tensor, grid: int) -> Tensor:
    """Tokens [B, 1 + G², D] with the patches averaged down to `grid` × `grid`."""
    side = math.isqrt(tokens.shape[1] - 1)
    patches = tokens[:, 1:].float().transpose(1, 2).unflatten(2, (side, side))
    return torch.cat([tokens[:, :1].float(), F.adaptive_avg_pool2d(patches, grid).flatten(2).transpose(1, 2)], dim=1)


def quantize(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 [B, T, D], and the fp32 scale [B, T] that multiplies each token back."""
    scale = tokens.float().abs().amax(-1).clamp(min=1e-12) / 127
    return (tokens.float() / scale[..., None]).round().to(torch.int8), scale


def dequantize(tokens: Tensor, scale: Tensor) -> Tensor:
    return tokens * scale[..., None]
