"""Fit the ingredients on some photos, score others with them, and weigh those scores so that they best predict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.features.source import Features, FeatureSpec
from pipeline.methods.best.ingredients import INGREDIENTS, ClassTexts, Ingredient, Prior, TrainingPhotos
from pipeline.methods.class_means import Ridges
from pipeline.utils.errors import PipelineError

PENALTY, PRIOR_PHOTOS, SPLIT = 1e-3, 2.0, 10.0
"""Weights are drawn to their expected values by PENALTY + PRIOR_PHOTOS / photos, so few photos move them little.
Those for unseen classes are drawn SPLIT times as hard to those for seen ones."""
MOST_STACKED = 1_000_000
"""Photos × classes that are stacked, over all rounds."""

Rows = np.ndarray | slice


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
        most = max(128, int(self.share * MOST_STACKED) // len(self.unseen))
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


@dataclass(frozen=True)
class Component:
    """One ingredient on one feature."""

    ingredient: str
    spec: FeatureSpec

    @property
    def key(self) -> str:
        return f"{self.ingredient}-{self.spec.view}-{self.spec.backbone}"


@dataclass(frozen=True)
class IngredientFolds:
    components: Sequence[Component]
    ridges: Ridges
    vectors: Features
    """The unit vectors of all training photos."""
    seen: Mapping[int, ClassTexts]
    """For each backbone, the classes to fit."""
    candidates: Mapping[int, ClassTexts]
    """For each backbone, the classes to score."""
    truth: Tensor
    """Each training photo's place among the seen classes."""
    column: Tensor
    """And its place among the candidates."""

    def fit(self, rows: Rows) -> dict[Component, Ingredient]:
        photos = {
            spec: TrainingPhotos(vectors[rows], self.truth[rows], self.seen[spec.backbone], self.ridges)
            for spec, vectors in self.vectors.items()
        }
        fitted = {component: INGREDIENTS[component.ingredient]() for component in self.components}
        if not fitted:
            raise PipelineError("None of best.ingredients can be fitted with these backbones and settings. Add means.")
        for component, each in fitted.items():
            each.fit(photos[component.spec])
        return fitted

    def fold(self, kept: np.ndarray, held: np.ndarray) -> ScoredPhotos:
        """The prior's scores are zeroed, so that a fold has no say in their weights."""
        features = {spec: vectors[held] for spec, vectors in self.vectors.items()}
        fold = self.round(fitted := self.fit(kept), kept, features, self.column[held], 1)
        fold.scores[[isinstance(each, Prior) for each in fitted.values() for _ in each.scores]] = 0
        return fold

    def round(
        self, fitted: Mapping[Component, Ingredient], rows: Rows, features: Features, truth: Tensor, share: float
    ) -> ScoredPhotos:
        """`rows` are those that the ingredients were fitted on."""
        columns = torch.arange(len(next(iter(self.candidates.values())).rows), device=truth.device)

        def scores(component: Component, each: Ingredient) -> Tensor:
            classes, parts = each.encode_labels(self.candidates[component.spec.backbone]), []
            for batch in features[component.spec].split(512):
                own = each.score(each.encode_images(batch), classes, columns)
                parts.append(torch.stack([score.expand(len(batch), -1) for score in own]))
            return torch.cat(parts, dim=1)

        table = torch.cat([scores(component, each) for component, each in fitted.items()])
        return ScoredPhotos(table, truth, self.column[rows].bincount(minlength=len(columns)) == 0, share)
