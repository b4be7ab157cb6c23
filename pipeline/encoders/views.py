"""The foreground and depth views of SalientFusion's Eq. 5, and smaller forms of a view's tokens.

Masks and depth maps cover the whole photo, squeezed to a square, so every backbone can take its own crop of them.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MAP_SIZE = 224
LEAST_FOREGROUND, NEARLY_ALL = 0.05, 0.95


def pack_mask(masks: Tensor) -> Tensor:
    """Booleans [B, H, W] to bytes [B, H, W/8], as `numpy.packbits` does."""
    return (masks.unflatten(-1, (-1, 8)) * _bits(masks)).sum(-1, dtype=torch.uint8)


def unpack_mask(packed: Tensor) -> Tensor:
    return (packed[..., None] & _bits(packed)).flatten(-2) > 0


def foreground_view(pixels: Tensor, boxes: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Pixels [B, S, S, 3] on white, and which photos were kept whole because the mask left almost nothing."""
    kept = _cut(masks, boxes, pixels.shape[1]) > 0.5
    whole = kept.float().mean((1, 2)) < LEAST_FOREGROUND
    return torch.where((kept | whole[:, None, None])[..., None], pixels, 255), whole


def depth_view(boxes: Tensor, depth: Tensor, size: int) -> Tensor:
    """Maps in 0..255 as pixels [B, S, S, 3] in the jet colours: blue is far and red is near."""
    level = _cut(depth, boxes, size)[..., None] / 255
    peaks = torch.arange(3, 0, -1, device=depth.device)
    return (255 * (1.5 - (4 * level - peaks).abs()).clamp(0, 1)).round().to(torch.uint8)


def _cut(maps: Tensor, boxes: Tensor, size: int) -> Tensor:
    steps = (torch.arange(size, device=maps.device) + 0.5) / size
    x, y = (2 * torch.lerp(boxes[:, axis, None], boxes[:, axis + 2, None], steps) - 1 for axis in (0, 1))
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    return F.grid_sample(maps[:, None].float(), grid, padding_mode="border", align_corners=False)[:, 0]


def _bits(like: Tensor) -> Tensor:
    return (2 ** torch.arange(7, -1, -1, device=like.device)).to(torch.uint8)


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
