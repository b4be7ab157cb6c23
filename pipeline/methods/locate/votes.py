"""Where the portions are, whatever their dishes. Each patch votes for the box of the portion that it belongs to."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.methods.locate.odds import MOST_PORTIONS
from pipeline.methods.steps import minimize

BATCH, RATE, DROPOUT = 8, 0.01, 0.2
REACH = 0.3
"""Votes are for one portion if their centres lie within this share of its size."""
UNLIKE, ALIKE, OUTLYING = 0.1, 0.7, 0.3
"""A patch that is less alike in its dishes than the first never joins a portion. One that is more alike than the second
joins it wherever it lies in the box, if its own centredness is below the third."""
FEW_VOTES = 0.05
ANY_FOOD = 0.3
"""What a patch of food weighs beside its centredness, so that a sliver with no centre is a candidate too."""
OFFSET_UNIT, SIZE_UNIT, USUAL_SIZE = 0.1, 0.3, 0.3


class Gathered(NamedTuple):
    weights: Tensor
    """[B, K, T] of the patches that each candidate took."""
    boxes: Tensor
    peak: Tensor
    """[B, K] the log-odds of its first patch's centredness."""
    fill: Tensor


class Votes(nn.Module):
    """A vote is a patch's centredness, the way from it to its portion's centre, and the log of the portion's size."""

    centres: Tensor

    def __init__(self, given: int, grid: int, width: int = 64, dilations: Sequence[int] = (1, 2, 4, 1)) -> None:
        super().__init__()
        self.grid, self.first, self.last = grid, nn.Linear(given, width), nn.Linear(width, 5)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, 1, step, step, width), nn.Conv2d(width, width, 1), nn.ReLU())
            for step in dilations
        )
        along = (torch.arange(grid) + 0.5) / grid
        centres = torch.stack(torch.meshgrid(along, along, indexing="xy"), dim=-1).flatten(0, 1)
        self.register_buffer("centres", centres, persistent=False)

    def forward(self, patches: Tensor) -> Tensor:
        """[B, T, 5] from patches [B, T, D]. The centredness is a logit."""
        hidden = self.first(patches).relu().view(-1, self.grid, self.grid, self.first.out_features).permute(0, 3, 1, 2)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        centred, offsets, sizes = self.last(hidden.flatten(2).transpose(1, 2)).split([1, 2, 2], dim=-1)
        return torch.cat([centred, OFFSET_UNIT * offsets, SIZE_UNIT * sizes + math.log(USUAL_SIZE)], dim=-1)

    def centredness(self, boxes: Tensor) -> Tensor:
        """[T, K] for boxes [K, 4]. It falls from 1 at a box's centre to 0 on the ellipse that the box holds."""
        middles, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-3)
        return 1 - (2 * (self.centres[:, None] - middles) / sizes).square().sum(-1)

    def targets(self, boxes: Tensor, shows: Tensor) -> Tensor:
        """[T, 5]. Where boxes [K, 4] overlap, it counts how far each patch `shows` [T, K] their dishes."""
        if not len(boxes):
            return self.centres.new_zeros(self.grid**2, 5)
        centred = self.centredness(boxes)
        nearest = (centred + shows * (centred > -1)).argmax(1, keepdim=True)
        corners, ends = boxes[nearest[:, 0]].split(2, dim=1)
        box = [(corners + ends) / 2 - self.centres, (ends - corners).clamp(min=1e-3).log()]
        return torch.cat([centred.gather(1, nearest).clamp(min=0), *box], dim=1)

    def fit(self, patches: Tensor, targets: Tensor, rows: Tensor, steps: int) -> None:
        def loss(batch: Tensor) -> Tensor:
            given, wanted = self._turned(patches[rows[batch]], targets[rows[batch]])
            votes, weights = self(given * F.dropout(targets.new_ones(given.shape[-1]), DROPOUT)), wanted[..., 0].sqrt()
            misses = (votes - wanted).abs()
            boxes = (misses[..., 1:3] / wanted[..., 3:].exp() + misses[..., 3:] / 2).sum(-1)
            centred = F.binary_cross_entropy_with_logits(votes[..., 0], wanted[..., 0])
            return 3 * centred + (weights * boxes).sum() / weights.sum().clamp(min=1)

        minimize(self.parameters(), loss, len(rows), steps, RATE, BATCH)

    def _turned(self, patches: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Mirrored at random, along either axis and the diagonal."""
        order = torch.arange(self.grid**2, device=targets.device).view(self.grid, self.grid)
        for axis, offset in ((1, 1), (0, 2)):
            if torch.rand(()) < 0.5:
                order = order.flip(axis)
                targets[..., offset] *= -1
        if torch.rand(()) < 0.5:
            order, targets = order.T, targets[..., [0, 2, 1, 4, 3]]
        return patches.index_select(1, order.flatten()), targets.index_select(1, order.flatten())

    def boxes(self, votes: Tensor) -> Tensor:
        """[B, T, 4] the centre and the size that each patch votes for."""
        return torch.cat([self.centres + votes[..., 1:3], votes[..., 3:].exp()], dim=-1)

    def fill(self, centredness: Tensor, sizes: Tensor) -> Tensor:
        """How full of votes some boxes are. A whole portion has about 1: over a box, the targets' mean is π / 8."""
        return centredness / (sizes[..., 0] * sizes[..., 1] * self.grid**2 * math.pi / 8).clamp(min=0.5)

    def gather(self, votes: Tensor, dishes: Tensor, food: Tensor) -> Gathered:
        """Each patch is `food` [B, T] with some probability, and then each of the `dishes` [B, T, P].

        The strongest patch takes all that agree with it, and their weighted mean is one box. Then the rest go on.
        """
        centred, boxes, parts, peaks = votes[..., 0].sigmoid(), self.boxes(votes), [], []
        left = (centred + ANY_FOOD) * food + 1e-4
        for _ in range(MOST_PORTIONS):
            first = left.argmax(1)[:, None, None]
            centre, size = boxes.gather(1, first.expand(-1, 1, 4)).split(2, dim=-1)
            own = dishes.gather(1, first.expand(-1, 1, int(dishes.shape[2])))
            alike = (dishes @ own.transpose(1, 2))[..., 0] / own.square().sum(-1)
            agrees = ((boxes[..., :2] - centre) / size).square().sum(-1) < REACH**2
            within = ((self.centres - centre) / size).square().sum(-1) < 0.25
            parts.append(left * ((agrees & (alike > UNLIKE)) | (within & (alike > ALIKE) & (centred < OUTLYING))))
            peaks.append(votes[..., 0].gather(1, first[:, 0]))
            left = left - parts[-1]
        weights = torch.stack(parts, dim=1)
        voted, peak = F.normalize(weights.square(), 1, -1) @ boxes, torch.cat(peaks, dim=1).clamp(-3, 3)
        fill = self.fill(((weights > 0) * centred[:, None]).sum(-1), voted[..., 2:])
        # Food that the votes do not know, as a new dish may be, has the box of its patches.
        middle, square = (F.normalize(weights, 1, -1) @ each for each in (self.centres, self.centres.square()))
        spread = torch.cat([middle, (12 * (square - middle.square()).clamp(min=0) + self.grid**-2).sqrt()], dim=-1)
        centre, size = (spread + (voted - spread) * (fill[..., None] / FEW_VOTES).clamp(max=1)).split(2, dim=-1)
        return Gathered(weights, torch.cat([centre - size / 2, centre + size / 2], dim=-1), peak, fill)
