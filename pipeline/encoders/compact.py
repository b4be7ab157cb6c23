"""Smaller forms of a view's tokens."""

import math

import numpy as np
import torch
from torch import Tensor


def pool_grid(tokens: Tensor, grid: int) -> Tensor:
    """Tokens [B, 1 + G², D] with the patches averaged down to `grid` × `grid`."""
    # As one matrix product it exports to ONNX, which adaptive pooling with uneven windows does not.
    pooling = torch.from_numpy(_pooling(math.isqrt(int(tokens.shape[1]) - 1), grid)).to(tokens.device)
    with torch.autocast(tokens.device.type, enabled=False):
        return torch.cat([tokens[:, :1].float(), pooling @ tokens[:, 1:].float()], dim=1)


def _pooling(side: int, grid: int) -> np.ndarray:
    """[grid², side²], with the windows of torch's adaptive average pooling."""
    rows = np.zeros((grid, side), np.float32)
    for index, row in enumerate(rows):
        start, end = index * side // grid, -(-(index + 1) * side // grid)
        row[start:end] = 1 / (end - start)
    return np.kron(rows, rows)


def quantize(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 [B, T, D], and the fp32 scale [B, T] that multiplies each token back."""
    scale = tokens.float().abs().amax(-1).clamp(min=1e-12) / 127
    return (tokens.float() / scale[..., None]).round().to(torch.int8), scale


def dequantize(tokens: Tensor, scale: Tensor) -> Tensor:
    return tokens * scale[..., None]
