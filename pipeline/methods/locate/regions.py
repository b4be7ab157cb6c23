"""Connected regions of a map, and their boxes. They are found with tensors, so that an export can hold it all."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
