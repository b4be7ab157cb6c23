"""Ingredients that compare a photo with a class's text."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.best.ingredients.base import ClassTexts, Ingredient, TrainingPhotos, even_sample
from pipeline.methods.parts import lookup


class Text(Ingredient):
    """The backbone's own match to the texts of a class, its attribute and its object, each less what all share."""

    scores, expected = ("class text", "attribute text", "object text"), 0.5
    needs_text = True

    def fit(self, photos: TrainingPhotos) -> None:
        seen, places = photos.seen, (photos.truth, *photos.seen.words[photos.truth].T)
        centres = [
            texts[own.unique()].mean(0) for texts, own in zip((seen.texts, seen.attributes, seen.objects), places)
        ]
        self.keep(centre=photos.vectors.mean(0), text_centres=torch.stack(centres))

    def encode_labels(self, classes: ClassTexts) -> tuple[list[Tensor], Tensor]:
        texts = (classes.texts, classes.attributes, classes.objects)
        return [F.normalize(each - centre, dim=-1) for each, centre in zip(texts, self.text_centres)], classes.words

    def encode_images(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors - self.centre, dim=-1)

    def score(self, images: Tensor, classes: tuple[list[Tensor], Tensor], columns: Tensor) -> list[Tensor]:
        (own, *sides), words = classes
        return [images @ own[columns].T, *((images @ side.T)[:, words[columns, i]] for i, side in enumerate(sides))]


class Hubs(Ingredient):
    """How well a class's text matches the training photos of other classes: the mean of its best 1% of cosines.

    Some texts match many photos that are not theirs. A negative weight takes that advantage away.
    """

    scores, needs_text = ("text's match to other photos",), True
    PHOTOS = 1024

    def fit(self, photos: TrainingPhotos) -> None:
        vectors, truth, seen, rows = photos.vectors, photos.truth, photos.seen, even_sample(photos.truth, self.PHOTOS)
        self.keep(photos=F.normalize(vectors[rows] - vectors.mean(0), dim=-1), owners=truth[rows])
        self.keep(text_centre=seen.texts[truth.unique()].mean(0))
        self.keep(usual=self._matches(seen.texts, seen.rows).mean())

    def _matches(self, texts: Tensor, rows: Tensor) -> Tensor:
        cosines = F.normalize(texts - self.text_centre, dim=-1) @ self.photos.T
        others = cosines.masked_fill(rows[:, None] == self.owners, -1)
        return others.topk(max(1, len(self.photos) // 100)).values.mean(1)

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        return torch.cat(list(map(self._matches, classes.texts.split(4096), classes.rows.split(4096)))) - self.usual


class Words(Ingredient):
    """The `prompts` stage in small: each word's learned offset moves the text of every class that has the word.

    Without a text tower the offsets are all there is, and this is a logistic regression on the two words.
    """

    scores = ("learned words",)
    RATE, SCALE, BATCH, LEAST_STEPS = 2e-3, 100.0, 128, 100

    def fit(self, photos: TrainingPhotos) -> None:
        """Adam on the cross-entropy of seeded batches, for two epochs or `LEAST_STEPS`, at a rate that falls to zero.

        It is written out, since every fold fits this again and autograd would take most of the time.
        """
        seen, pictured, generator = photos.seen, photos.counts > 0, torch.Generator().manual_seed(0)
        first = len(seen.attributes)  # Attributes and objects share one table of offsets.
        words, places = (seen.words[pictured] + seen.words.new_tensor([0, first])).unique(return_inverse=True)
        texts, truth = seen.texts[pictured], (pictured.cumsum(0) - 1)[photos.truth]
        offsets, mean, square = texts.new_zeros(3, len(words), texts.shape[1])
        steps = max(self.LEAST_STEPS, 2 * len(truth) // self.BATCH)
        for step in range(1, steps + 1):
            rows = torch.randint(len(truth), (self.BATCH,), generator=generator)
            batch = self.SCALE * photos.vectors[rows]
            errors = (batch @ (texts + offsets[places].sum(1)).T).softmax(1) - F.one_hot(truth[rows], len(texts))
            by_class = (errors.T @ batch / self.BATCH).repeat_interleave(2, dim=0)
            gradient = torch.zeros_like(offsets).index_add_(0, places.flatten(), by_class)
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient.square(), 0.001)
            rate = self.RATE * (1 - (step - 1) / steps) / (1 - 0.9**step)
            offsets.addcdiv_(mean, (square / (1 - 0.999**step)).sqrt_().add_(1e-8), value=-rate)
        table = texts.new_zeros(first + len(seen.objects), texts.shape[1]).index_copy_(0, words, offsets)
        self.keep(attributes=table[:first], objects=table[first:])
        self.keep(centre=self._moved(seen)[pictured].mean(0))

    def _moved(self, classes: ClassTexts) -> Tensor:
        attributes, objects = map(lookup, (self.attributes, self.objects), classes.words.T)
        return classes.texts + attributes + objects

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        return self._moved(classes) - self.centre
