"""One vector for each class, from its text and from however many photos it has.

Every run has this model beside its method. The menu uses it to place added dishes and to turn other photos away.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Label
from pipeline.methods.base import Context
from pipeline.methods.whitening import Moments, Whitening

MOST_NOISE = 4.0


@dataclass(frozen=True)
class Constants:
    """`benchmarks/menu.py --tune` chose these, on photos that are never test questions."""

    covariance_ridge: float = 3.0
    text_ridge: float = 2.0
    text_photos: float = 4.0
    """How many photos the mean predicted from a fully trusted text is worth."""
    lift: float = 2.0
    """The cosine to a mean of few photos is smaller for the right class too. This is how strongly that is undone."""
    text_weight: float = 8.0


class Prototypes(nn.Module):
    """A class's score is the cosine to its mean in the whitened space, plus a weight times the cosine to its text."""

    sums: Tensor
    """[S, D] of the seen classes' unit vectors."""
    counts: Tensor
    text_centre: Tensor
    slope: Tensor
    intercept: Tensor
    trust: Tensor
    """From 0 to 1: how well the training classes' texts pick out their own photos. Some names say little of a look."""
    noise: Tensor
    """How much photos vary within a class, as a multiple of how much the classes' means vary."""

    def __init__(self, context: Context, constants: Constants | None = None) -> None:
        super().__init__()
        self.context, self.constants, self.spec = context, constants or Constants(), context.spec()
        seen, width = len(context.vocabulary.seen), context.backbone.width
        self.whitening = Whitening(width)
        shapes = {"sums": (seen, width), "counts": (seen,), "slope": (width, width)}
        for name, shape in (
            shapes | {"text_centre": (width,), "intercept": (width,), "trust": (), "noise": ()}
        ).items():
            self.register_buffer(name, torch.zeros(shape))
        self.to(context.hardware.device)

    def describe(self, texts: Sequence[object]) -> Tensor:
        """Unit text features [P, D]; zeros for a backbone without a text tower."""
        if not self.context.backbone.has_text:
            return self.sums.new_zeros(len(texts), self.sums.shape[1])
        return self.context.text.embed([f"a photo of {text}" for text in texts])

    def fit(self, pooled: Tensor, truth: np.ndarray) -> "Prototypes":
        moments = Moments.of(pooled.split(4096), torch.from_numpy(truth), len(self.counts))
        self.whitening.fit(moments, self.constants.covariance_ridge)
        self.counts.copy_(moments.counts)
        self.sums.copy_(moments.means * moments.counts[:, None])
        pictured = self.counts > 0
        texts = self.describe(self.context.vocabulary.seen)[pictured]
        self.text_centre = texts.mean(0)
        means = moments.means.to(self.sums)[pictured] - self.whitening.centre
        self.slope, self.intercept = regress(
            F.normalize(texts - self.text_centre, dim=-1), means, self.constants.text_ridge
        )
        matches, whitening = means @ texts.T, self.whitening.whitening
        beaten = (matches < matches.diagonal()[:, None]).sum() / max(1, len(texts) * (len(texts) - 1))
        self.trust = (2 * beaten - 1).clamp(min=0) ** 4
        within = (whitening @ moments.covariance.to(whitening) * whitening).sum()
        self.noise = (within / (means @ whitening).square().sum(1).mean().clamp(min=1e-12)).clamp(0, MOST_NOISE)
        return self

    def trained(self, labels: Sequence[Label]) -> tuple[Tensor, Tensor]:
        """The sums [P, D] and counts [P] of these classes' training photos."""
        place = {label: row for row, label in enumerate(self.context.vocabulary.seen)}
        rows = self.context.numbers([place.get(label, -1) for label in labels])
        return self.sums[rows] * (rows >= 0)[:, None], self.counts[rows] * (rows >= 0)

    def directions(self, texts: Tensor, sums: Tensor, counts: Tensor) -> Tensor:
        """[P, 2D], whose product with `evidence` is the score."""
        constants, counts = self.constants, counts[:, None]
        prior = constants.text_photos * self.trust.clamp(min=0.01)
        predicted = F.normalize(texts - self.text_centre, dim=-1) @ self.slope + self.intercept
        means = F.normalize(
            (sums - counts * self.whitening.centre + prior * predicted) @ self.whitening.whitening, dim=-1
        )
        lift = (1 + constants.lift * self.noise / (counts + constants.text_photos)).sqrt()
        # A mean that is worth less than one photo is little more than a guess, and must not draw photos from others.
        return torch.cat(
            [lift * (counts + prior).clamp(0.5, 1) * means, constants.text_weight * self.trust * texts], dim=1
        )

    def evidence(self, pooled: Tensor) -> Tensor:
        """[B, 2D]"""
        return torch.cat([self.whitening(pooled), F.normalize(pooled, dim=-1)], dim=1)


def regress(texts: Tensor, means: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The slope [D, D] and intercept [D] that predict centred class means from centred unit texts.

    Text and images share a space, so a mean starts as a multiple of its text. Ridge regression adds the rest.
    """
    varying = texts - texts.mean(0)
    gain = (means * varying).sum() / varying.square().sum().clamp(min=1e-12)
    identity = torch.eye(texts.shape[1], device=texts.device)
    rest = torch.linalg.solve(texts.T @ texts + ridge * identity, texts.T @ (means - gain * varying))
    return gain * identity + rest, -gain * texts.mean(0)
