"""A class's mean, from its photos and its text. `closed-form`, `best` and the menu all use this estimator."""

from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from pipeline.config import Section
from pipeline.methods.parts import Estimated

ROUNDING = 1e-5
"""Unit vectors that are this close differ only by rounding error."""


class Ridges(Section):
    key: ClassVar[str] = "closed_form"
    covariance_ridge: float = Field(3.0, ge=1e-6, le=1e9)
    """What is added to the covariance, in units of its mean eigenvalue."""
    text_ridge: float = Field(2.0, ge=1e-6, le=1e9)


class ClassMeans(Estimated):
    """Vectors are whitened by how much the photos of one class vary. That makes distances meaningful."""

    sums: Tensor
    """[S, D] of each class's unit vectors, less the centre."""
    within: float
    """The variance within classes that is left after whitening. Only `fit` sets it."""

    def fit(self, vectors: Tensor, truth: Tensor, texts: Tensor, ridges: Ridges) -> Self:
        """From unit vectors [N, D], and their places [N] among `texts` [S, D]. A class may have no photo."""
        counts = truth.bincount(minlength=len(texts))[:, None]
        means, pictured = torch.zeros_like(texts).index_add_(0, truth, vectors) / counts.clamp(min=1), counts[:, 0] > 0
        self._fit_whitening(vectors, truth, means, ridges.covariance_ridge)
        self.keep(centre=means[pictured].mean(0), text_centre=texts[pictured].mean(0))
        self.keep(sums=(means - self.centre) * counts)
        self._regress(self.centred(texts[pictured]), means[pictured] - self.centre, ridges.text_ridge)
        return self

    def _fit_whitening(self, vectors: Tensor, truth: Tensor, means: Tensor, ridge: float) -> None:
        identity = torch.eye(vectors.shape[1], dtype=torch.double)
        covariance = torch.zeros_like(identity)
        for part, own in zip(vectors.split(4096), truth.split(4096)):
            residuals = part - means[own]
            covariance += (residuals.T @ residuals).cpu().double() / len(truth)
        # With one photo a class there is no variation to measure, and the floor leaves a plain cosine.
        floor = ridge * covariance.diagonal().mean().clamp(min=1e-8)
        root = torch.linalg.solve_triangular(
            torch.linalg.cholesky(covariance + floor * identity), identity, upper=False
        )
        self.within = float(len(root) - floor * root.square().sum())
        self.keep(whitening=root.T.contiguous().to(vectors))

    def _regress(self, texts: Tensor, means: Tensor, ridge: float) -> None:
        """Text and images share a space, so a mean starts as a multiple of its text. Ridge regression adds the rest."""
        varying = texts - texts.mean(0)
        gain = (means * varying).sum() / varying.square().sum().clamp(min=1e-12)
        few, rest = len(texts) < texts.shape[1], means - gain * varying
        gram = texts @ texts.T if few else texts.T @ texts
        gram.diagonal().add_(ridge)
        slope = texts.T @ torch.linalg.solve(gram, rest) if few else torch.linalg.solve(gram, texts.T @ rest)
        slope.diagonal().add_(gain)
        self.keep(slope=slope, intercept=-gain * texts.mean(0))

    def centred(self, texts: Tensor) -> Tensor:
        return F.normalize(texts - self.text_centre, dim=-1)

    def whiten(self, vectors: Tensor) -> Tensor:
        """Unit vectors [B, D] in the whitened space. One at the centre has no direction, and gives zeros."""
        with torch.autocast(vectors.device.type, enabled=False):
            offsets = F.normalize(vectors.float(), dim=-1) - self.centre
            return F.normalize(offsets @ self.whitening, dim=-1) * (offsets.norm(dim=-1, keepdim=True) > ROUNDING)

    def means(self, texts: Tensor, sums: Tensor, text_photos: float | Tensor) -> Tensor:
        """Unit means [P, D] in that space. The one that a text predicts counts as `text_photos` photos."""
        with torch.autocast(texts.device.type, enabled=False):
            predicted = self.centred(texts) @ self.slope + self.intercept
            return F.normalize((sums + text_photos * predicted) @ self.whitening, dim=-1)
