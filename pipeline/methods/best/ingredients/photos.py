"""Ingredients that compare a photo with a class's own photos."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.best.ingredients.base import ClassTexts, Ingredient, TrainingPhotos, even_sample
from pipeline.methods.class_means import ClassMeans
from pipeline.methods.parts import lookup

TEXT_PHOTOS = 2.0
"""How many photos the mean predicted from a class's text counts as."""
MOST_NEIGHBOURS = 32_768


class Means(Ingredient):
    """The cosine to a class's mean. With few photos or none, its text predicts that mean."""

    scores, expected = ("class means",), 1.5

    def __init__(self) -> None:
        super().__init__()
        self.estimator = ClassMeans()

    def fit(self, photos: TrainingPhotos) -> None:
        self.estimator = photos.estimator

    def encode_images(self, vectors: Tensor) -> Tensor:
        return self.estimator.whiten(vectors)

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        return self.estimator.means(classes.leaning, lookup(self.estimator.sums, classes.rows), TEXT_PHOTOS)


class Neighbours(Means):
    """The cosine to a class's nearest photo, less its average over the classes. A class without photos scores 0.

    A mean blurs a class of many looks, such as a shop's products of one kind.
    """

    scores, expected, bulky = ("nearest photo",), 0.0, True

    def fit(self, photos: TrainingPhotos) -> None:
        super().fit(photos)
        rows = even_sample(photos.truth, MOST_NEIGHBOURS)
        pictured, owners = photos.truth[rows].unique(return_inverse=True)
        self.keep(photos=self.estimator.whiten(photos.vectors[rows]), owners=owners, pictured=pictured)

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        """[P] each class's column in `encode_images`, whose last is for those without photos."""
        places = torch.searchsorted(self.pictured, classes.rows)
        return torch.where(torch.isin(classes.rows, self.pictured), places, len(self.pictured))

    def encode_images(self, vectors: Tensor) -> Tensor:
        cosines = self.estimator.whiten(vectors) @ self.photos.T
        nearest = cosines.new_full((cosines.shape[0], len(self.pictured)), -1.0)
        nearest = nearest.scatter_reduce(1, self.owners.expand_as(cosines), cosines, "amax")
        return F.pad(nearest - nearest.mean(1, keepdim=True), (0, 1))

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> list[Tensor]:
        return [images[:, classes[columns]]]
