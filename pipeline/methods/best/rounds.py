"""Fit the ingredients on some photos, and score others with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.features.source import Features, FeatureSpec
from pipeline.methods.best.ingredients import INGREDIENTS
from pipeline.methods.best.ingredients.base import ClassTexts, Ingredient, TrainingPhotos
from pipeline.methods.best.ingredients.counts import Prior
from pipeline.methods.best.stacking import ScoredPhotos
from pipeline.methods.class_means import Ridges
from pipeline.utils.errors import PipelineError

Rows = np.ndarray | slice


@dataclass(frozen=True)
class Component:
    """One ingredient on one feature."""

    ingredient: str
    spec: FeatureSpec

    @property
    def key(self) -> str:
        return f"{self.ingredient}-{self.spec.view}-{self.spec.backbone}"


@dataclass(frozen=True)
class HoldOut:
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
