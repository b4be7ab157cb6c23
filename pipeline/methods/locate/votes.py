"""Where the portions are, whatever their dishes. Each patch votes for the box of the portion that it belongs to."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Box
from pipeline.methods.locate.finder import MOST_PORTIONS
from pipeline.methods.steps import minimize

WIDTH, DILATIONS, BATCH, RATE, DROPOUT = 48, (1, 2, 4), 8, 0.01, 0.2
REACH = 0.35
"""Votes are for one portion if their centres lie within this share of its size."""
OFFSET_UNIT, SIZE_UNIT, USUAL_SIZE = 0.1, 0.3, 0.3


class Votes(nn.Module):
    """A vote is a patch's centredness, the way from it to its portion's centre, and the log of the portion's size."""

    centres: Tensor

    def __init__(self, width: int, grid: int) -> None:
        super().__init__()
        self.grid, self.first, self.last = grid, nn.Linear(width, WIDTH), nn.Linear(WIDTH, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, 1, step, step, WIDTH), nn.Conv2d(WIDTH, WIDTH, 1), nn.ReLU())
            for step in DILATIONS
        )
        along = (torch.arange(grid) + 0.5) / grid
        centres = torch.stack(torch.meshgrid(along, along, indexing="xy"), dim=-1).flatten(0, 1)
        self.register_buffer("centres", centres, persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        """[B, T, 5] from patches [B, T, D]. The centredness is a logit."""
        hidden = self.first(patches).relu().view(-1, self.grid, self.grid, WIDTH).permute(0, 3, 1, 2)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        centred, offsets, sizes = self.last(hidden.flatten(2).transpose(1, 2)).split([1, 2, 2], dim=-1)
        return torch.cat([centred, OFFSET_UNIT * offsets, SIZE_UNIT * sizes + math.log(USUAL_SIZE)], dim=-1)

    def targets(self, boxes: Sequence[Box]) -> Tensor:
        """[T, 5]. Centredness falls from 1 at a box's centre to 0 on the ellipse that the box holds."""
        if not boxes:
            return self.centres.new_zeros(self.grid**2, 5)
        corners, ends = self.centres.new_tensor(boxes).split(2, dim=1)
        middles, sizes = (corners + ends) / 2, (ends - corners).clamp(min=1e-3)
        centred, nearest = (1 - (2 * (self.centres[:, None] - middles) / sizes).square().sum(-1)).max(1)
        return torch.cat([centred.clamp(min=0)[:, None], middles[nearest] - self.centres, sizes[nearest].log()], dim=1)

    def fit(self, patches: Tensor, targets: Tensor, rows: Tensor, steps: int) -> None:
        def loss(batch: Tensor) -> Tensor:
            given, wanted = self._mirrored(patches[rows[batch]].float(), targets[rows[batch]])
            votes, weights = self(given * F.dropout(torch.ones_like(given[:, :1]), DROPOUT)), wanted[..., 0].sqrt()
            misses = (votes - wanted).abs()
            boxes = (misses[..., 1:3] / wanted[..., 3:].exp() + misses[..., 3:] / 2).sum(-1)
            centred = F.binary_cross_entropy_with_logits(votes[..., 0], wanted[..., 0])
            return centred + (weights * boxes).sum() / weights.sum().clamp(min=1)

        minimize(self.parameters(), loss, len(rows), steps, RATE, BATCH)

    def _mirrored(self, patches: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """At random, along either axis."""
        patches, targets = (each.unflatten(1, (self.grid, self.grid)) for each in (patches, targets))
        for axis, offset in ((2, 1), (1, 2)):
            if torch.rand(()) < 0.5:
                patches, targets = patches.flip(axis), targets.flip(axis)
                targets[..., offset] *= -1
        return patches.flatten(1, 2), targets.flatten(1, 2)

    def gather(self, votes: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [B, K, 4], and how full of votes each is [B, K], the fullest first. A whole portion has about 1.

        The strongest vote takes all that agree with it, and their weighted mean is one box. Then the rest go on.
        """
        left, centres, sizes = votes[..., 0].sigmoid(), self.centres + votes[..., 1:3], votes[..., 3:].exp()
        both, means, totals = torch.cat([centres, sizes], dim=-1), [], []
        for _ in range(MOST_PORTIONS):
            centre, size = both.gather(1, left.argmax(1)[:, None, None].expand(-1, 1, 4)).split(2, dim=-1)
            taken = left * (((centres - centre) / size).square().sum(-1) < REACH**2)
            means.append(F.normalize(taken.square(), 1, 1)[:, None] @ both)
            totals.append(taken.sum(1))
            left = left - taken
        centre, size = torch.cat(means, dim=1).split(2, dim=-1)
        # Over a whole box, the mean of the targets is π / 8.
        expected = (size[..., 0] * size[..., 1] * self.grid**2 * math.pi / 8).clamp(min=0.5)
        fill, order = (torch.stack(totals, dim=1) / expected).topk(MOST_PORTIONS)
        boxes = torch.cat([centre - size / 2, centre + size / 2], dim=-1)
        return boxes.gather(1, order[..., None].expand(-1, -1, 4)), fill
