"""Splits of the training and validation photos, each without a fifth of the classes and a fifth of the other photos.

Validation has few unseen classes. Here every class is unseen in its turn, and no test photo is read.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from pipeline.methods.best.blend import with_rivals
from pipeline.methods.best.ingredients import INGREDIENTS
from pipeline.methods.best.stacking import Component, IngredientFolds, stack
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.metrics import measure
from pipeline.workflows.train import Trainer

PHOTOS = 1000


class Redraws:
    def __init__(self, trainer: Trainer) -> None:
        self.best, self.pool = trainer.build("best"), trainer.examples(trainer.manifest.rows("train", "val"))
        self.vectors = {spec: F.normalize(self.pool.source.read(spec), dim=-1) for spec in self.best.reads}
        list(self.best.choose_wording(self.vectors))
        self.labels = with_rivals(sorted(set(self.pool.labels)))
        self.truth = self.pool.truth(self.labels)

    def draw(self, count: int, components: Sequence[Component]) -> None:
        labels, truth = self.labels, self.truth
        rows = torch.arange(len(labels))
        classes = {place: replace(each, rows=rows) for place, each in self.best.classes(labels).items()}
        hold_out = IngredientFolds(
            components, self.best.ridges, self.vectors, classes, classes, *[torch.from_numpy(truth)] * 2
        )
        self.owners, self.rounds = (
            [component for component in components for _ in INGREDIENTS[component.ingredient].scores],
            [],
        )
        for draw in range(count):
            generator = np.random.default_rng(draw // 5)
            unseen = generator.permutation(np.unique(truth))[draw % 5 :: 5]
            held = np.isin(truth, unseen) | (generator.permutation(len(truth)) % 5 == draw % 5)
            asked = generator.permutation(np.flatnonzero(held))[:PHOTOS]
            self.rounds.append(replace(hold_out.fold(np.flatnonzero(~held), asked), share=1 / count))

    def auc(self, kept: Sequence[Component]) -> str:
        """The mean AUC of one blend of `kept`: among the classes that have photos here, then among all candidates."""
        allowed, count = torch.tensor([owner in kept for owner in self.owners]), len(self.labels)
        weights = stack([each.sample() for each in self.rounds], allowed, torch.zeros(len(allowed)))[0]

        def mean(outside: np.ndarray | int) -> float:
            top_candidates = (
                TopCandidates.of(each.blended(weights).numpy() + outside, each.truth.numpy(), ~each.unseen.numpy())
                for each in self.rounds
            )
            return np.mean([measure(each, np.zeros((count, 2)), exact=True)["auc"] for each in top_candidates])

        return f"{mean(np.where(np.isin(range(count), self.truth), 0, -1e9)):.1f}, {mean(0):.1f}"
