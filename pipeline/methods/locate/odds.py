"""From the evidence about each candidate portion to probabilities. Held-out trays say what each kind is worth."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.scoring.calibration import ENOUGH_TRAYS, logistic

MOST_PORTIONS = 32
CERTAIN = 1e4
"""A strangeness that outweighs any weight."""
STEEPNESS = 10.0
"""How far the log-odds of unknown food rise between what is usual for our own and the cut."""
STRANGERS = 0.05
"""The share of portions that are taken to be off the menu, before they are looked at."""
FAMILIAR, MARGIN = 0.97, 0.3
"""A region is unknown food if it is more novel than any on this share of our trays, by a share of their range."""
TOUCHING, SAME_PLACE = 0.05, 0.4
"""The overlap from which a candidate may stand for a known portion: if it names its dish, and if it does not."""

NAMING = {"mixture": 0.4, "patches": 10.0, "crop": 7.0, "company": 0.0}
"""The kinds of evidence for a candidate's dish, and their weights before any tray has been held out."""
KEEPING = {
    "always": (0.0, -0.5),
    "peak": (0.5, 0.5),
    "fill": (0.3, 0.7),
    "area": (-0.5, -0.3),
    "food": (0.4, 0.1),
    "patches": (0.7, 0.7),
    "mass": (0.2, 0.3),
    "presence": (0.3, 0.0),
    "spread": (0.0, 0.0),
    "twice": (0.0, 0.0),
    "named": (0.5, 0.5),
    "overlap": (-1.0, -1.0),
    "repeat": (-1.0, -2.0),
}
"""The same for whether it is a portion at all: if it is the first candidate of its dish, and if it is a further one.

They are the votes' peak and fill, the box's area, the odds that its patches are food, and their number. Then its dish's
share of those patches, its best patches and its share of the whole tray, and how often it comes twice. Last, how sure
its name is, and how far it overlaps a stronger candidate: any, and one of its own dish."""


class Candidates(NamedTuple):
    """The strongest first."""

    boxes: Tensor
    """[B, K, 4]"""
    shape: Tensor
    """[B, K, 5] the cues from peak to patches."""
    support: Tensor
    """[B, K, P, 4] the cues from mass to twice, which depend on its dish."""
    evidence: Tensor
    """[B, K, P, 4] as in `NAMING`."""
    strangeness: Tensor
    """[B, K] rises as its crop looks less like any dish. Without a crop it is -CERTAIN."""
    food: Tensor
    """[B, K] the probability that it is not an empty dish."""
    novelty: Tensor
    """[B, 1] of the region that looks least like any training patch, which can only be unknown food."""
    novel_box: Tensor

    @classmethod
    def join(cls, parts: Sequence["Candidates"]) -> "Candidates":
        return cls(*(torch.cat(column) for column in zip(*parts)))


class Odds(NamedTuple):
    naming: Tensor = torch.tensor(list(NAMING.values()))
    keeping: Tensor = torch.tensor(list(KEEPING.values())).flatten()
    strange: Tensor = torch.tensor([1, CERTAIN / 2])
    """A slope and a cut: the log-odds that food is unknown are the slope times how far its strangeness is above."""
    novel: Tensor = strange

    def named(self, candidates: Candidates) -> Tensor:
        """[B, K, P] the probability of each dish, if it is one."""
        return (candidates.evidence @ self.naming).softmax(-1)

    def there(self, candidates: Candidates) -> Tensor:
        """[B, K] the probability that it is a portion."""
        return (cues(candidates, self.named(candidates)) @ self.keeping).sigmoid() * candidates.food

    def portions(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        """[B, K + 1, P + 1] the probability that each is each dish, and then unknown food; and boxes [B, K + 1, 4]."""
        strange = (self.strange[0] * (candidates.strangeness - self.strange[1])).sigmoid()[..., None]
        kinds = torch.cat([(1 - strange) * self.named(candidates), strange], dim=-1)
        novel = (self.novel[0] * (candidates.novelty - self.novel[1])).sigmoid()
        portions = [self.there(candidates)[..., None] * kinds, F.pad(novel[..., None], (int(kinds.shape[2]) - 1, 0))]
        return torch.cat(portions, dim=1), torch.cat([candidates.boxes, candidates.novel_box], dim=1)


def overlaps(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """[..., K, L] what boxes [..., K, 4] share with others [..., L, 4]: of their union, and of the smaller."""
    one, other = boxes[..., None, :], others[..., None, :, :]
    sides = (one[..., 2:].minimum(other[..., 2:]) - one[..., :2].maximum(other[..., :2])).clamp(min=0)
    areas = [((each[..., 2] - each[..., 0]) * (each[..., 3] - each[..., 1])).clamp(min=1e-6) for each in (one, other)]
    shared = sides[..., 0] * sides[..., 1]
    return shared / (areas[0] + areas[1] - shared), shared / areas[0].minimum(areas[1])


def cues(candidates: Candidates, named: Tensor) -> Tensor:
    """[B, K, C] as in `KEEPING`."""
    (sure, dishes), order = named.max(-1), torch.arange(int(named.shape[1]), device=named.device)
    stronger, (overlap, within) = order[:, None] > order, overlaps(candidates.boxes, candidates.boxes)
    further = ((dishes[..., None] == dishes[:, None]) & stronger).float().amax(-1)
    repeat = within * (named @ named.transpose(1, 2))
    rest = torch.stack([sure.log(), (overlap * stronger).amax(-1), (repeat * stronger).amax(-1)], dim=-1)
    support = candidates.support.gather(2, dishes[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
    every = torch.cat([F.pad(candidates.shape, (1, 0), value=1), support, rest], dim=-1)
    return (every[..., None] * torch.stack([1 - further, further], dim=-1)[:, :, None]).flatten(2)


class HeldTrays(NamedTuple):
    """The candidates of a finder that never saw these photos, beside the truth."""

    candidates: Candidates
    dishes: list[Tensor]
    """Of each photo's portions. Food that training lacked has -1."""
    boxes: list[Tensor]
    """Zeros where none is known."""

    @classmethod
    def join(cls, parts: Sequence["HeldTrays"]) -> "HeldTrays":
        candidates, *rest = zip(*parts)
        return cls(Candidates.join(candidates), *([own for part in column for own in part] for column in rest))

    @property
    def telling(self) -> Tensor:
        """[N] A photo of one portion is far easier than a tray, and says nothing of how a tray will go."""
        return torch.tensor([len(own) != 1 for own in self.dishes])

    def truth(self, odds: Odds) -> Tensor:
        """[N, K] the dish of the portion that each candidate stands for, or -1. A portion has one candidate."""
        named, likely = odds.named(self.candidates).argmax(-1), Odds().there(self.candidates)[..., None]
        truth = torch.full_like(named, -1)
        for row, (dishes, boxes) in enumerate(zip(self.dishes, self.boxes)):
            overlap, same = overlaps(self.candidates.boxes[row], boxes)[0], named[row, :, None] == dishes
            touches = (overlap > TOUCHING) | (boxes.sum(1) == 0)
            gains = ((same & touches) | (overlap > SAME_PLACE)) * (likely[row] + (overlap + 2 * same) / 8)
            found, own = map(torch.from_numpy, scipy.optimize.linear_sum_assignment(gains.numpy(), maximize=True))
            truth[row, found] = torch.where(gains[found, own] > 0, dishes[own], -1)
        return truth


def fit_odds(held: HeldTrays) -> Odds:
    """Trays with unknown food say nothing of how our own look."""
    ours = torch.tensor([bool((own >= 0).all()) for own in held.dishes])
    candidates, telling, truth = held.candidates, held.telling & ours, held.truth(odds := Odds())
    if (cropped := (truth >= 0) & (candidates.strangeness > -CERTAIN)).any() and candidates.evidence.shape[2] > 1:
        scores = candidates.evidence[cropped][..., list(NAMING).index("crop")]
        without_own = scores.scatter(1, truth[cropped][:, None], -math.inf)
        strange = unknown_from(-scores.amax(1).numpy(), -without_own.amax(1).numpy())
        odds = odds._replace(strange=torch.tensor(strange).float())
    if not telling.any():
        return odds
    used = (truth >= 0) & telling[:, None]
    odds = odds._replace(naming=softmax_weights(candidates.evidence[used], truth[used], odds.naming))
    given, right = cues(candidates, odds.named(candidates))[telling], held.truth(odds)[telling] >= 0
    keeping = logistic(given.flatten(0, 1).numpy(), right.flatten().numpy(), odds.keeping.tolist())
    several = torch.tensor([len(own) > 1 for own in held.dishes]) & ours
    peaks = candidates.novelty[several if several.sum() >= ENOUGH_TRAYS else ours]
    usual, high = peaks.quantile(torch.tensor([0.5, FAMILIAR]), interpolation="higher")
    cut = high + MARGIN * (high - usual)
    novel = torch.stack([STEEPNESS / (cut - usual).clamp(min=1e-3), cut])
    return odds._replace(keeping=torch.tensor(keeping).float(), novel=novel)


def softmax_weights(evidence: Tensor, truth: Tensor, prior: Tensor) -> Tensor:
    """The likeliest weights [E] of evidence [N, P, E], none below zero. With few rows they stay near the `prior`."""
    scale = prior.clamp(min=0.5)

    @torch.enable_grad()
    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        values = prior.new_tensor(point, requires_grad=True)
        total = F.cross_entropy(evidence @ (scale * values), truth, reduction="sum")
        total = total + 2 * (values - prior / scale).square().sum()
        return total.item(), torch.autograd.grad(total, values)[0].double().numpy()

    found = scipy.optimize.minimize(loss, (prior / scale).numpy(), jac=True, bounds=[(0, None)] * len(prior))
    return scale * prior.new_tensor(found.x)


def unknown_from(ours: np.ndarray, strangers: np.ndarray) -> tuple[float, float]:
    """`Odds.strange`, from the strangeness of our own crops and of as many strangers.

    Where our crops are all very alike, a real stranger may be much nearer than those. The cut is then drawn in.
    """
    both = np.r_[ours, strangers]
    middle, spread = both.mean(), max(both.std(), 1e-6)
    cues = np.c_[(both - middle) / spread, np.ones_like(both)]
    gain, bias = logistic(cues, np.arange(len(both)) >= len(ours), (1, 0))
    slope = max(gain, 0.1) / spread
    cut, (usual, high) = middle - (bias + math.log(STRANGERS / (1 - STRANGERS))) / slope, np.quantile(ours, [0.5, 0.99])
    reach = max(3 * (high - usual), 0.05)
    return (STEEPNESS / reach, usual + reach) if usual + reach < cut and len(ours) >= ENOUGH_TRAYS else (slope, cut)
