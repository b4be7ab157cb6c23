"""Ingredients that compare a photo with a class's own photos."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.best.ingredients.base import ClassTexts, Ingredient, even_sample, lookup
from pipeline.methods.prototypes import regress
from pipeline.methods.whitening import Moments, Whitening

TEXT_PHOTOS = 2.0
"""How many photos the mean predicted from a class's text is worth."""
MOST_NEIGHBOURS = 32_768


class Whitened(Ingredient):
    """It works in the space that is whitened by how much the photos of one class vary."""

    def fit_space(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> Moments:
        moments = Moments.of(vectors.split(4096), truth.cpu(), len(seen.rows))
        space = Whitening(vectors.shape[1]).fit(moments, self.ridges.covariance_ridge).to(vectors.device)
        self.keep(centre=space.centre, whitening=space.whitening)
        return moments

    def encode_images(self, vectors: Tensor) -> Tensor:
        return F.normalize((vectors - self.centre) @ self.whitening, dim=-1)


class Means(Whitened):
    """The cosine to a class's mean. With few photos or none, its text predicts that mean."""

    scores, expected = ("class means",), 1.5

    def fit(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> None:
        moments = self.fit_space(vectors, truth, seen)
        counts, means = moments.counts.to(vectors), moments.means.to(vectors) - self.centre
        text_centre = seen.leaning[counts > 0].mean(0)
        slope, intercept = regress(
            F.normalize(seen.leaning[counts > 0] - text_centre, dim=-1), means[counts > 0], self.ridges.text_ridge
        )
        self.keep(sums=means * counts[:, None], text_centre=text_centre, slope=slope, intercept=intercept)

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        predicted = F.normalize(classes.leaning - self.text_centre, dim=-1) @ self.slope + self.intercept
        return F.normalize((lookup(self.sums, classes.rows) + TEXT_PHOTOS * predicted) @ self.whitening, dim=-1)


class Neighbours(Whitened):
    """The cosine to a class's nearest photo, less its average over the classes. A class without photos scores 0.

    A mean blurs a class of many looks, such as a shop's products of one kind.
    """

    scores, bulky = ("nearest photo",), True

    def fit(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> None:
        self.fit_space(vectors, truth, seen)
        rows = even_sample(truth, MOST_NEIGHBOURS)
        pictured, owners = truth[rows].unique(return_inverse=True)
        self.keep(photos=super().encode_images(vectors[rows]), owners=owners, pictured=pictured)

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        """[P] each class's column in `encode_images`, whose last is for those without photos."""
        places = torch.searchsorted(self.pictured, classes.rows)
        return torch.where(torch.isin(classes.rows, self.pictured), places, len(self.pictured))

    def encode_images(self, vectors: Tensor) -> Tensor:
        cosines = super().encode_images(vectors) @ self.photos.T
        nearest = cosines.new_full((cosines.shape[0], len(self.pictured)), -1.0)
        nearest = nearest.scatter_reduce(1, self.owners.expand_as(cosines), cosines, "amax")
        return F.pad(nearest - nearest.mean(1, keepdim=True), (0, 1))

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> list[Tensor]:
        return [images[:, classes[columns]]]
