"""Ingredients that say how likely a class is before any photo is seen."""

from torch import Tensor

from pipeline.methods.best.ingredients.base import ClassTexts, Ingredient, lookup


class Prior(Ingredient):
    """The log of a seen class's photo count, less its average.

    How common a class will be in use is a matter for validation. Folds only repeat the training set's own mix.
    """

    scores, reads_photo = ("photo count",), False

    def fit(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> None:
        counts = truth.bincount(minlength=len(seen.rows))
        logs = counts.clamp(min=1).log()
        self.keep(logs=(logs - logs[counts > 0].mean()) * (counts > 0))

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        return lookup(self.logs, classes.rows)


class Plausibility(Ingredient):
    """The logs of how many photos an unseen pair's two words have. Pairs of rare words seldom exist."""

    scores, reads_photo = ("word counts",), False

    def fit(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> None:
        for name, texts, places in zip(("attributes", "objects"), (seen.attributes, seen.objects), seen.words.T):
            self.keep(**{name: places[truth].bincount(minlength=len(texts)).log1p()})
        self.keep(counts=truth.bincount(minlength=len(seen.rows)))

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        words = lookup(self.attributes, classes.words[:, 0]) + lookup(self.objects, classes.words[:, 1])
        return (words - self.attributes.mean() - self.objects.mean()) * (lookup(self.counts, classes.rows) == 0)
