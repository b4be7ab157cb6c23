"""Fit the ingredients on some photos, and score others with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.features.source import Features, FeatureSpec
from pipeline.methods.best.ingredients import INGREDIENTS
from pipeline.methods.best.ingredients.base import Classes, Ingredient
from pipeline.methods.best.ingredients.counts import Prior
from pipeline.methods.best.stacking import Round
from pipeline.methods.closed_form import ClosedFormSettings

Rows = np.ndarray | slice


@dataclass(frozen=True)
class Slot:
    """One ingredient on one feature."""

    ingredient: str
    spec: FeatureSpec

    @property
    def key(self) -> str:
        return f"{self.ingredient}-{self.spec.view}-{self.spec.backbone}"


@dataclass(frozen=True)
class HoldOut:
    slots: Sequence[Slot]
    ridges: ClosedFormSettings
    vectors: Features
    """The unit vectors of all training photos."""
    seen: Mapping[int, Classes]
    """For each backbone, the classes to fit."""
    candidates: Mapping[int, Classes]
    """For each backbone, the classes to score."""
    truth: Tensor
    """Each training photo's place among the seen classes."""
    column: Tensor
    """And its place among the candidates."""

    def fit(self, rows: Rows) -> dict[Slot, Ingredient]:
        fitted = {slot: INGREDIENTS[slot.ingredient](self.ridges) for slot in self.slots}
        for slot, each in fitted.items():
            each.fit(self.vectors[slot.spec][rows], self.truth[rows], self.seen[slot.spec.backbone])
        return fitted

    def fold(self, kept: np.ndarray, held: np.ndarray, share: float) -> Round:
        """The prior's scores are zeroed, so that a fold has no say in their weights."""
        features = {spec: vectors[held] for spec, vectors in self.vectors.items()}
        fold = self.round(fitted := self.fit(kept), kept, features, self.column[held], share)
        fold.scores[[isinstance(each, Prior) for each in fitted.values() for _ in each.scores]] = 0
        return fold

    def round(
        self, fitted: Mapping[Slot, Ingredient], rows: Rows, features: Features, truth: Tensor, share: float
    ) -> Round:
        """`rows` are those that the ingredients were fitted on."""
        columns = torch.arange(len(next(iter(self.candidates.values())).rows), device=truth.device)

        def scores(slot: Slot, each: Ingredient) -> Tensor:
            classes, parts = each.encode_labels(self.candidates[slot.spec.backbone]), []
            for batch in features[slot.spec].split(512):
                own = each.score(each.encode_images(batch), classes, columns)
                parts.append(torch.stack([score.expand(len(batch), -1) for score in own]))
            return torch.cat(parts, dim=1)

        table = torch.cat([scores(slot, each) for slot, each in fitted.items()])
        return Round(table, truth, self.column[rows].bincount(minlength=len(columns)) == 0, share)
