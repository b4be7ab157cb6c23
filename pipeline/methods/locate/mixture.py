"""A short vector for each patch, and which dish it shows, learned from no more than each photo's list of dishes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Box, Label, Portion
from pipeline.features.source import Features, ShardSource
from pipeline.methods.base import Context
from pipeline.methods.parts import Estimated
from pipeline.methods.settings import LocateSettings

SAMPLE, SAMPLED_PHOTOS = 20_000, 200
"""The whitening is measured on so many patches, of so many photos."""

IN_A_BOX = 0.1
"""The weight of the background inside a box, against 1 for the box's dish."""
AT_ONCE = 8


class Patches(Estimated):
    """The patches' principal components, partly whitened, and each blended with its neighbours."""

    centre: Tensor
    axes: Tensor

    def __init__(self, context: Context, settings: LocateSettings) -> None:
        super().__init__()
        self.settings, self.specs = settings, tuple(own.spec("tokens") for own in context.each)
        self.grid = max(own.backbone.grid for own in context.each)
        near = torch.eye(self.grid) + settings.smoothing * (
            torch.ones(self.grid, self.grid).tril(1).triu(-1) - torch.eye(self.grid)
        )
        self._blends, self._widths = [], [own.backbone.width for own in context.each]
        for own in context.each:
            finer = F.interpolate(torch.eye(own.backbone.grid)[None], self.grid, mode="linear")[0].T
            self._blends.append((F.normalize(near, 1, 1) @ finer).to(context.hardware.device))

    def tokens(self, features: Features) -> Tensor:
        """[B, T, D] on the finest grid, with all backbones side by side."""
        parts = []
        for blend, spec in zip(self._blends, self.specs):
            side, width = blend.shape[1], int(features[spec].shape[2])
            unit = F.normalize(features[spec][:, 1:].float(), dim=-1).reshape(-1, side, side * width)
            parts.append((blend @ (blend @ unit).view(-1, side, width)).view(-1, self.grid**2, width))
        return torch.cat(parts, dim=-1)

    def fitted(self, source: ShardSource) -> Tensor:
        """Fit it to some photos. Returns their patches [N, T, D] in fp16."""
        sampled = source.subset(np.sort(torch.randperm(len(source))[:SAMPLED_PHOTOS].numpy()))
        parts = (self.tokens(features).flatten(0, 1) for features in sampled.stream(self.specs, AT_ONCE))
        share = SAMPLE / len(sampled) / self.grid**2
        sample = torch.cat([part[torch.rand(len(part)) < share].cpu() for part in parts])
        self.keep(centre=sample.mean(0), axes=self._principal_axes(sample))
        self.to(self._blends[0].device)
        patches = self.axes.new_empty(len(source), self.grid**2, self.axes.shape[1], dtype=torch.half)
        for part, features in zip(patches.split(AT_ONCE), source.stream(self.specs, AT_ONCE)):
            part.copy_(self(self.tokens(features)))
        return patches

    def _principal_axes(self, sample: Tensor) -> Tensor:
        """[D, width], the strongest last. Each backbone gets its share, or the one that varies most would take all."""
        blocks, ranks = [], []
        for own in sample.split(self._widths, dim=1):
            variances, axes = torch.linalg.eigh(own.T.cov().double())
            scaled = axes / (variances + self.settings.damping * variances.mean().clamp(min=1e-12)).sqrt()
            blocks.append(scaled[:, -max(1, self.settings.width // len(self._widths)) :].float())
            ranks.append(torch.arange(-blocks[-1].shape[1], 0))
        return torch.block_diag(*blocks)[:, torch.cat(ranks).argsort(stable=True)].contiguous()

    def forward(self, tokens: Tensor) -> Tensor:
        return (tokens - self.centre) @ self.axes


def covered(box: Box, grid: int) -> np.ndarray:
    """[G, G] the share of each patch that a box covers."""
    left, top, right, bottom = ((grid * side - np.arange(grid)).clip(0, 1) for side in box)
    return np.outer(bottom - top, right - left)


class PatchLabels(NamedTuple):
    """What the labels say. Each photo has K slots: the background, its dishes, and padding."""

    parts: Tensor
    """[N, K] the mixture's part in each slot. The last part is the background."""
    allowed: Tensor
    """[N, T, K] how much of each patch may show it: what its boxes cover, or all if it has none."""
    boxed: Tensor
    """[N, K]"""

    @classmethod
    def of(cls, photos: Sequence[Sequence[Portion]], place: Mapping[Label, int], grid: int) -> "PatchLabels":
        slots = 1 + max(len({each.label for each in own}) for own in photos)
        parts, boxed = np.full((len(photos), slots), len(place)), np.zeros((len(photos), slots), bool)
        allowed = np.zeros((len(photos), grid, grid, slots), np.float32)
        for row, own in enumerate(photos):
            slot_of: dict[Label, int] = {}
            for label, box in own:
                slot = slot_of.setdefault(label, 1 + len(slot_of))
                allowed[row, ..., slot] = np.maximum(allowed[row, ..., slot], covered(box or (0, 0, 1, 1), grid))
                parts[row, slot], boxed[row, slot] = place[label], bool(box)
            allowed[row, ..., 0] = (1 - (allowed[row] * boxed[row]).max(-1)).clip(IN_A_BOX)
        return cls(torch.from_numpy(parts), torch.from_numpy(allowed).flatten(1, 2), torch.from_numpy(boxed))


class Mixture(Estimated):
    """A Gaussian for each dish and one for all else, with one covariance, fitted by expectation-maximisation.

    A dish's part can take patches only in photos that list the dish. So what all photos share, such as the plate,
    falls to the background, and what tells a dish's photos from the others falls to the dish.
    """

    means: Tensor
    precision: Tensor
    log_shares: Tensor

    def fit(self, patches: Tensor, labels: PatchLabels, count: int, rounds: int, ridge: float) -> Tensor:
        """From patches [N, T, D], for `count` parts. Returns each patch's odds [N, T, K] among its photo's slots."""
        total, width = patches.shape[0] * patches.shape[1], patches.shape[2]
        batches = [slice(start, start + AT_ONCE) for start in range(0, len(patches), AT_ONCE)]
        moment = (
            torch.stack([(flat := patches[rows].flatten(0, 1).float()).T @ flat for rows in batches]).sum(0) / total
        )
        shares = labels.allowed.clone()
        shares[..., 1:] /= shares[..., 1:].sum(-1, keepdim=True).clamp(min=1)
        shares = F.normalize(shares, 1, -1)
        for _ in range(rounds):
            sums, sizes = moment.new_zeros(count, width), moment.new_full((count,), 1e-6)
            for rows in batches:
                parts = labels.parts[rows].flatten()
                sums.index_add_(0, parts, (shares[rows].mT @ patches[rows].float()).flatten(0, 1))
                sizes.index_add_(0, parts, shares[rows].sum(1).flatten())
            means, identity = sums / sizes[:, None], torch.eye(width, device=sums.device)
            within = moment - means.T @ sums / total
            precision = torch.linalg.inv(within + ridge * moment.diagonal().mean().clamp(min=1e-9) * identity)
            self.keep(means=means, precision=precision.contiguous(), log_shares=(sizes / total).log())
            weights = self.weights(self.means, self.log_shares)
            for rows in batches:
                logits = affine(patches[rows].float(), weights[labels.parts[rows]])
                shares[rows] = (logits + labels.allowed[rows].log()).softmax(-1)
        return shares

    def widen(self, width: int) -> None:
        """Take wider patches, and ignore their first dimensions. In more, it would learn a dish's surroundings."""
        unread = width - self.means.shape[1]
        self.keep(means=F.pad(self.means, (unread, 0)), precision=F.pad(self.precision, (unread, 0, unread, 0)))

    def weights(self, means: Tensor, log_shares: Tensor) -> Tensor:
        """[P, D + 1] for `affine`, which then gives each part's log-density, less a term that all share."""
        slopes = means @ self.precision
        return torch.cat([slopes, (log_shares - (slopes * means).sum(-1) / 2)[..., None]], dim=-1)


def affine(patches: Tensor, weights: Tensor) -> Tensor:
    """[B, T, P] from weights [P, D + 1], or [B, P, D + 1] for each photo's own."""
    return patches @ weights[..., :-1].transpose(-1, -2) + weights[..., -1].unsqueeze(-2)
