"""The foreground and depth images of SalientFusion's Eq. 5, cut like the original.

Masks and depth maps cover the whole photo, squeezed to a square, so every backbone can take its own crop of them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MAP_SIZE = 224
LEAST_FOREGROUND = 0.05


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
