"""Pooled vectors, whitened by how much photos of one class vary. That makes distances meaningful."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RIDGE = 1.0
"""What is added to the covariance, in units of its mean eigenvalue."""


@dataclass(frozen=True)
class Moments:
    """Of unit vectors: each seen class's mean [S, D] and count [S], and their shared covariance [D, D]."""

    means: Tensor
    counts: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, batches: Iterable[Tensor], truth: Tensor, classes: int) -> "Moments":
        sums, products, start = torch.zeros(()), torch.zeros(()), 0
        for batch in batches:
            unit = F.normalize(batch.cpu().double(), dim=-1)
            sums = sums + unit.new_zeros(classes, unit.shape[1]).index_add_(0, truth[start : start + len(unit)], unit)
            products, start = products + unit.T @ unit, start + len(unit)
        counts = truth.bincount(minlength=classes)
        means = sums / counts.clamp(min=1)[:, None]
        return cls(means, counts, (products - sums.T @ means) / len(truth))


class Whitening(nn.Module):
    centre: Tensor
    whitening: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))

    def fit(self, moments: Moments, ridge: float = RIDGE) -> "Whitening":
        values, vectors = torch.linalg.eigh(moments.covariance)
        # With one photo a class there is no variation to measure, and the floor leaves a plain cosine.
        self.whitening.copy_(vectors / (values + ridge * values.mean().clamp(min=1e-8)).sqrt() @ vectors.T)
        self.centre.copy_(moments.means[moments.counts > 0].mean(0))
        return self

    def forward(self, pooled: Tensor) -> Tensor:
        """Unit vectors [B, D]."""
        with torch.autocast(pooled.device.type, enabled=False):
            return F.normalize((F.normalize(pooled.float(), dim=-1) - self.centre) @ self.whitening, dim=-1)
