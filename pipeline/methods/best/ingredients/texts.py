"""Ingredients that compare a photo with a class's text."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.best.ingredients.base import ClassTexts, Ingredient, even_sample, lookup


class Text(Ingredient):
    """The backbone's own match to the texts of a class, its attribute and its object, each less what all share."""

    scores, expected = ("class text", "attribute text", "object text"), 0.5
    needs_text = True

    def fit(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> None:
        centres = torch.stack([texts.mean(0) for texts in (seen.texts[truth.unique()], seen.attributes, seen.objects)])
        self.keep(centre=vectors.mean(0), text_centres=centres)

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

    def fit(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> None:
        rows = even_sample(truth, self.PHOTOS)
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

    @torch.enable_grad()
    def fit(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> None:
        """Adam on seeded batches, for two epochs or `LEAST_STEPS`, with a rate that falls to zero."""
        shapes = {"attributes": seen.attributes, "objects": seen.objects}
        offsets = {name: torch.zeros_like(like, requires_grad=True) for name, like in shapes.items()}
        self.keep(**offsets)
        absent = truth.bincount(minlength=len(seen.rows)) == 0
        optimizer, generator = torch.optim.Adam(offsets.values(), fused=True), torch.Generator().manual_seed(0)
        steps = max(self.LEAST_STEPS, 2 * len(truth) // self.BATCH)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = self.RATE * (1 - step / steps)
            optimizer.zero_grad()
            rows = torch.randint(len(truth), (self.BATCH,), generator=generator)
            logits = self.SCALE * vectors[rows] @ self._moved(seen).T
            F.cross_entropy(logits.masked_fill(absent, -1e4), truth[rows]).backward()
            optimizer.step()
        self.keep(**{name: offset.detach() for name, offset in offsets.items()})
        self.keep(centre=self._moved(seen)[~absent].mean(0))

    def _moved(self, classes: ClassTexts) -> Tensor:
        attributes, objects = map(lookup, (self.attributes, self.objects), classes.words.T)
        return classes.texts + attributes + objects

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        return self._moved(classes) - self.centre
