"""Weigh several scores so that together they best predict held-out photos."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

PENALTY, PRIOR_PHOTOS, SPLIT = 1e-3, 2.0, 10.0
"""Weights are drawn to their expected values by PENALTY + PRIOR_PHOTOS / photos, so few photos move them little.
Those for unseen classes are drawn SPLIT times as hard to those for seen ones."""
MOST_SCORES = 1_000_000
"""Photos × classes that are stacked, over all rounds."""


@dataclass(frozen=True)
class ScoredPhotos:
    """Photos that the ingredients had not seen, scored against some classes."""

    scores: Tensor
    """[S, N, P]"""
    truth: Tensor
    unseen: Tensor
    """[P] whether the ingredients had no photo of a class."""
    share: float
    """How much this round counts."""

    def blended(self, weights: Tensor, bias: Tensor | float = 0.0) -> Tensor:
        """[N, P] from `weights` [2, S], whose rows are for seen and for unseen classes."""
        seen, unseen = torch.tensordot(weights, self.scores, 1)
        return torch.where(self.unseen, unseen + bias, seen)

    def losses(self, weights: Tensor, bias: Tensor) -> Tensor:
        """[N], weighted so that the photos of seen and of unseen classes count equally, and all sum to the loss."""
        kind = self.unseen[self.truth].long()
        counts = kind.bincount(minlength=2)
        each = self.share / (counts[kind] * (counts > 0).sum())
        return each * F.cross_entropy(self.blended(weights, bias), self.truth, reduction="none")

    def sample(self) -> "ScoredPhotos":
        most = max(128, int(self.share * MOST_SCORES) // len(self.unseen))
        rows = torch.randperm(len(self.truth), generator=torch.Generator().manual_seed(0))[:most]
        return ScoredPhotos(self.scores[:, rows], self.truth[rows], self.unseen, self.share)


def stack(rounds: Sequence[ScoredPhotos], allowed: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """The weights [2, S] of the `allowed` scores, and every photo's share of the loss under them.

    Each round has its own bias for unseen classes, since evaluation sweeps that bias and calibration fits it later.
    """
    scale, penalty = allowed / spreads(rounds), PENALTY + PRIOR_PHOTOS / sum(len(each.truth) for each in rounds)
    count = 2 * len(allowed)

    def weights(values: Tensor) -> Tensor:
        return (expected + values[:count].view(2, -1).cumsum(0)) * scale

    def losses(values: Tensor) -> Tensor:
        return torch.cat([each.losses(weights(values), bias) for each, bias in zip(rounds, values[count:])])

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        values = scale.new_tensor(point, requires_grad=True)
        seen, unseen = values[:count].view(2, -1).square().sum(1)
        total = losses(values).sum() + penalty * (seen + SPLIT * unseen)
        return total.item(), torch.autograd.grad(total, values)[0].cpu().double().numpy()

    # Making one of torch's own optimisers spends seconds importing its compiler.
    options = {"maxiter": 40, "ftol": 1e-6}
    found = scipy.optimize.minimize(
        objective, np.zeros(count + len(rounds)), jac=True, method="L-BFGS-B", options=options
    )
    return weights(best := scale.new_tensor(found.x)), losses(best)


def spreads(rounds: Sequence[ScoredPhotos]) -> Tensor:
    """[S] how much each score varies among one photo's candidates. One that does not vary gets no weight."""
    spread = torch.stack([each.scores.var(2, correction=0).mean(1) for each in rounds]).mean(0).sqrt()
    return torch.where(spread > 1e-6, spread, torch.inf)


def helps(with_it: Tensor, without: Tensor) -> bool:
    """Whether the loss fell by over 1%, and by more than twice the standard error of that fall."""
    gains = without - with_it
    return bool(gains.sum() > max(2 * gains.std(correction=0) * len(gains) ** 0.5, 0.01 * without.sum(), 1e-3))
