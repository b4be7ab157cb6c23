"""From the tokens of one or more backbones to one short vector for each patch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.features.source import Features, FeatureSource
from pipeline.methods.base import Context
from pipeline.methods.locate.settings import LocateSettings
from pipeline.methods.parts import Estimated

SAMPLE = 20_000
"""Patches that the whitening is measured on."""


class Patches(Estimated):
    """The patches' principal components, partly whitened, and each blended with its neighbours."""

    centre: Tensor
    axes: Tensor

    def __init__(self, contexts: Sequence[Context], settings: LocateSettings) -> None:
        super().__init__()
        self.settings, self.specs = settings, tuple(context.spec("tokens") for context in contexts)
        self.grid = max(context.backbone.grid for context in contexts)
        near = torch.eye(self.grid) + settings.smoothing * (
            torch.ones(self.grid, self.grid).tril(1).triu(-1) - torch.eye(self.grid)
        )
        self._blends = []
        for context in contexts:
            finer = F.interpolate(torch.eye(context.backbone.grid)[None], self.grid, mode="linear")[0].T
            along = (F.normalize(near, 1, 1) @ finer).to(context.hardware.device)
            self._blends.append(torch.kron(along, along))

    def tokens(self, features: Features) -> Tensor:
        """[B, T, D] on the finest grid, with all backbones side by side."""
        unit = (F.normalize(features[spec][:, 1:].float(), dim=-1) for spec in self.specs)
        return torch.cat([blend @ each for blend, each in zip(self._blends, unit)], dim=-1)

    def fit(self, source: FeatureSource, photos: int) -> None:
        share = SAMPLE / photos / self.grid**2
        parts = (self.tokens(features).flatten(0, 1) for features in source.stream(self.specs))
        sample = torch.cat([part[torch.rand(len(part)) < share].cpu() for part in parts])
        variances, axes = torch.linalg.eigh(sample.T.cov().double())
        scaled = axes / (variances + self.settings.damping * variances.mean().clamp(min=1e-12)).sqrt()
        self.keep(centre=sample.mean(0), axes=scaled[:, -self.settings.width :].float().contiguous())
        self.to(self._blends[0].device)

    def forward(self, tokens: Tensor) -> Tensor:
        return (tokens - self.centre) @ self.axes
