"""One vector for each class, from its text and from however many photos it has.

Every run has this model beside its method. The menu uses it to place added dishes and to turn other photos away.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.methods.base import Context
from pipeline.methods.class_means import ClassMeans, Ridges
from pipeline.methods.parts import lookup

MOST_NOISE = 4.0


@dataclass(frozen=True)
class Constants:
    """`benchmarks/menu.py --tune` tries these on photos that are never test questions."""

    text_photos: float = 4.0
    """How many photos the mean predicted from a fully trusted text is worth."""
    lift: float = 2.0
    """The cosine to a mean of few photos is smaller for the right class too. This is how strongly that is undone."""
    text_weight: float = 8.0
    stranger: float = 3.0
    """How much it counts against a photo to be nearer to one that is not ours than to any dish."""


class Prototypes(ClassMeans):
    """A class's score is the cosine to its mean in the whitened space, plus a weight times the cosine to its text."""

    ridges = Ridges()
    counts: Tensor
    trust: Tensor
    """From 0 to 1: how well the training classes' texts pick out their own photos. Some names say little of a look."""
    noise: Tensor
    """How much photos vary within a class, as a multiple of how much the classes' means vary."""

    def __init__(self, context: Context, constants: Constants | None = None) -> None:
        super().__init__()
        self.context, self.constants, self.spec = context, constants or Constants(), context.spec()

    def describe(self, labels: Sequence[Label]) -> Tensor:
        """Unit text features [P, D]; zeros for a backbone without a text tower."""
        if not self.context.backbone.has_text:
            return torch.zeros(len(labels), self.context.backbone.width, device=self.context.hardware.device)
        return self.context.text.embed([f"a photo of {label if label.composed else label.object}" for label in labels])

    def learn(self, pooled: Tensor, truth: np.ndarray) -> Self:
        texts, places = self.describe(self.context.vocabulary.seen), self.context.numbers(truth)
        self.fit(F.normalize(pooled, dim=-1), places, texts, self.ridges)
        counts = places.bincount(minlength=len(texts)).float()
        means, texts = (self.sums / counts[:, None])[counts > 0], texts[counts > 0]
        matches = means @ texts.T
        beaten = (matches < matches.diagonal()[:, None]).sum() / max(1, len(texts) * (len(texts) - 1))
        noise = self.within / (means @ self.whitening).square().sum(1).mean().clamp(min=1e-12)
        self.keep(counts=counts, trust=(2 * beaten - 1).clamp(min=0) ** 4, noise=noise.clamp(0, MOST_NOISE))
        return self

    @cached_property
    def _shared(self) -> Tensor:
        means = F.normalize(self.sums[:: 1 + len(self.sums) // 256] @ self.whitening, dim=-1)
        return torch.linalg.svd(means, full_matrices=False).Vh[: min(len(means) - 1, means.shape[1] // 8)]

    def residual(self, whitened: Tensor) -> Tensor:
        """Unit vectors without the directions that tell dishes apart.

        What remains describes the very portion and its setting, and not the dish.
        """
        return F.normalize(whitened - whitened @ self._shared.T @ self._shared, dim=-1)

    def directions(self, labels: Sequence[Label], added: Mapping[int, Tensor] | None = None) -> Tensor:
        """[P, 2D], whose product with `evidence` is the score. `added` has more pooled vectors for some rows."""
        rows, constants, texts = self.context.seen_rows(labels), self.constants, self.describe(labels)
        sums, counts = lookup(self.sums, rows), lookup(self.counts, rows)[:, None]
        for row, vectors in (added or {}).items():
            sums[row] += (F.normalize(vectors, dim=-1) - self.centre).sum(0)
            counts[row] += len(vectors)
        prior = constants.text_photos * self.trust.clamp(min=0.01)
        lift = (1 + constants.lift * self.noise / (counts + constants.text_photos)).sqrt()
        # A mean that counts for less than one photo is little more than a guess, and must not draw photos from others.
        means = lift * (counts + prior).clamp(0.5, 1) * self.means(texts, sums, prior)
        return torch.cat([means, constants.text_weight * self.trust * texts], dim=1)

    def evidence(self, pooled: Tensor) -> Tensor:
        """[B, 2D]"""
        return torch.cat([self.whiten(pooled), F.normalize(pooled, dim=-1)], dim=1)
