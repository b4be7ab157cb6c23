"""Ingredients that say how likely a class is before any photo is seen."""

from torch import Tensor

from pipeline.methods.best.ingredients.base import ClassTexts, Ingredient, TrainingPhotos
from pipeline.methods.parts import lookup


class Prior(Ingredient):
    """The log of a seen class's photo count, less its average.

    How common a class will be in use is a matter for validation. Folds only repeat the training set's own mix.
    """

    scores, reads_photo = ("photo count",), False

    def fit(self, photos: TrainingPhotos) -> None:
        logs, pictured = photos.counts.clamp(min=1).log(), photos.counts > 0
        self.keep(logs=(logs - logs[pictured].mean()) * pictured)

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        return lookup(self.logs, classes.rows)


class Plausibility(Ingredient):
    """The logs of how many photos an unseen pair's two words have. Pairs of rare words seldom exist."""

    scores, reads_photo = ("word counts",), False

    def fit(self, photos: TrainingPhotos) -> None:
        attributes, objects = (places.bincount().log1p() for places in photos.seen.words[photos.truth].T)
        usual = attributes[attributes > 0].mean() + objects[objects > 0].mean()
        self.keep(attributes=attributes, objects=objects, usual=usual, counts=photos.counts)

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        words = lookup(self.attributes, classes.words[:, 0]) + lookup(self.objects, classes.words[:, 1])
        return (words - self.usual) * (lookup(self.counts, classes.rows) == 0)
