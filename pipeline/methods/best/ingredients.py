"""The light models that `best` blends. Each is fitted in seconds, and gives some scores for each class."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.methods.class_means import ClassMeans, Ridges
from pipeline.methods.parts import Estimated, lookup
from pipeline.methods.steps import descend_in_memory

TEXT_PHOTOS = 2.0
"""How many photos the mean predicted from a class's text counts as."""
MOST_NEIGHBOURS = 32_768


@dataclass(frozen=True)
class ClassTexts:
    """Some classes, as an ingredient is told of them."""

    texts: Tensor
    """[P, D]"""
    towards_objects: Tensor
    """[P, D] the same texts, moved towards their objects', which say most about how a class looks."""
    attributes: Tensor
    """[A, D] the texts of the words."""
    objects: Tensor
    words: Tensor
    """[P, 2] each class's attribute and object. Those of the vocabulary have the same places in every call."""
    rows: Tensor
    """[P] each class's place among the seen ones, or -1."""


@dataclass(frozen=True)
class TrainingPhotos:
    vectors: Tensor
    """[N, D] of unit length."""
    truth: Tensor
    """[N] places in `seen`, some of which may have no photo."""
    seen: ClassTexts
    ridges: Ridges

    @cached_property
    def counts(self) -> Tensor:
        return self.truth.bincount(minlength=len(self.seen.rows))

    @cached_property
    def estimator(self) -> ClassMeans:
        return ClassMeans().fit(self.vectors, self.truth, self.seen.towards_objects, self.ridges)


class Ingredient(Estimated, ABC):
    """It reads one vector a photo."""

    scores: ClassVar[tuple[str, ...]]
    """What its scores are called in the report of the blend."""
    expected: ClassVar[float] = 0.0
    """The weight that its first score is given until held-out photos show otherwise, in standard deviations."""
    needs_text: ClassVar[bool] = False
    reads_photo: ClassVar[bool] = True
    """If not, it is the same for every backbone."""
    bulky: ClassVar[bool] = False
    """Whether it makes a run and its export much larger, so that it must clearly help to be kept."""

    @abstractmethod
    def fit(self, photos: TrainingPhotos) -> None:
        """Only the classes and words that have photos may shape it."""

    @abstractmethod
    def encode_labels(self, classes: ClassTexts) -> Any: ...

    def encode_images(self, vectors: Tensor) -> Any:
        return vectors

    def score(self, images: Any, classes: Any, columns: Tensor) -> list[Tensor]:
        """Each is [B, K], or [K] if it is the same for all photos. By default, the product of the two sides."""
        return [images @ classes[columns].T if classes.ndim == 2 else classes[columns]]


def even_sample(truth: Tensor, most: int) -> Tensor:
    """Up to `most` rows, taken from each class in turn, so that a rare class keeps its photos."""
    shuffled = torch.randperm(len(truth), generator=torch.Generator().manual_seed(0)).to(truth.device)
    classes, order = truth[shuffled].sort(stable=True)
    turns = torch.arange(len(truth), device=truth.device) - torch.searchsorted(classes, classes)
    return shuffled[order][turns.argsort(stable=True)[:most]]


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
        return self.estimator.means(classes.towards_objects, lookup(self.estimator.sums, classes.rows), TEXT_PHOTOS)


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
        """Minimise the cross-entropy of seeded batches, for two epochs or `LEAST_STEPS`."""
        seen, pictured, generator = photos.seen, photos.counts > 0, torch.Generator().manual_seed(0)
        first = len(seen.attributes)  # Attributes and objects share one table of offsets.
        words, places = (seen.words[pictured] + seen.words.new_tensor([0, first])).unique(return_inverse=True)
        texts, truth = seen.texts[pictured], (pictured.cumsum(0) - 1)[photos.truth]
        offsets = texts.new_zeros(len(words), texts.shape[1])

        def gradients() -> list[Tensor]:
            """Written out, since every fold fits this again and autograd would take most of the time."""
            rows = torch.randint(len(truth), (self.BATCH,), generator=generator)
            batch = self.SCALE * photos.vectors[rows]
            errors = (batch @ (texts + offsets[places].sum(1)).T).softmax(1) - F.one_hot(truth[rows], len(texts))
            by_class = (errors.T @ batch / self.BATCH).repeat_interleave(2, dim=0)
            return [torch.zeros_like(offsets).index_add_(0, places.flatten(), by_class)]

        descend_in_memory([offsets], gradients, max(self.LEAST_STEPS, 2 * len(truth) // self.BATCH), self.RATE)
        table = texts.new_zeros(first + len(seen.objects), texts.shape[1]).index_copy_(0, words, offsets)
        self.keep(attributes=table[:first], objects=table[first:])
        self.keep(centre=self._moved(seen)[pictured].mean(0))

    def _moved(self, classes: ClassTexts) -> Tensor:
        attributes, objects = map(lookup, (self.attributes, self.objects), classes.words.T)
        return classes.texts + attributes + objects

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        return self._moved(classes) - self.centre


class Adapters(Ingredient):
    """Three residual layers adapt a photo's vector to the texts of pairs, of attributes and of objects.

    Each word moves its texts by a learned offset. It helps most with products that training never saw. Held-out
    photos often show one that it did, and would weigh it too low, so its weight is a setting.
    """

    scores, needs_text = ("adapted photo",), True
    WIDTH, RATE, SCALE, BATCH, EPOCHS, DROPOUT = 384, 2e-3, 30.0, 128, 2, 0.5

    def fit(self, photos: TrainingPhotos) -> None:
        """Cross-entropy on all three. Without dropout they learn the seen pairs at the cost of the unseen."""
        vectors, seen, generator = photos.vectors, photos.seen, torch.Generator().manual_seed(0)
        width = vectors.shape[1]
        self.keep(centre=vectors.mean(0), spread=vectors.std(0).mean().clamp(min=1e-6))
        learned = {
            "up": torch.randn(3, width, self.WIDTH, generator=generator).to(vectors.device) / width**0.5,
            "down": vectors.new_zeros(3, self.WIDTH, width),
            "attributes": torch.zeros_like(seen.attributes),
            "objects": torch.zeros_like(seen.objects),
        }
        self.keep(**{name: each.requires_grad_() for name, each in learned.items()})
        truths = [own.unique(return_inverse=True) for own in (photos.truth, *seen.words[photos.truth].T)]

        def gradients() -> Sequence[Tensor]:
            rows = torch.randint(len(vectors), (self.BATCH,), generator=generator)
            kept = torch.rand(3, self.BATCH, self.WIDTH, generator=generator).to(vectors.device) >= self.DROPOUT
            batch = self._adapted(vectors[rows], kept / (1 - self.DROPOUT))
            losses = [
                F.cross_entropy(self.SCALE * adapted @ texts[pictured].T, truth[rows])
                for adapted, texts, (pictured, truth) in zip(batch, self._texts(seen), truths)
            ]
            return torch.autograd.grad(torch.stack(losses).sum(), list(learned.values()))

        descend_in_memory(list(learned.values()), gradients, self.EPOCHS * len(vectors) // self.BATCH, self.RATE)
        self.keep(**{name: each.detach() for name, each in learned.items()})

    def _adapted(self, vectors: Tensor, masks: Iterable[Tensor | float] = (1.0, 1.0, 1.0)) -> list[Tensor]:
        """Each layer's hidden units are multiplied by its mask."""
        standard = (vectors - self.centre) / self.spread
        changes = ((F.gelu(standard @ up) * mask) @ down for up, down, mask in zip(self.up, self.down, masks))
        return [F.normalize(vectors + self.spread * change, dim=-1) for change in changes]

    def _texts(self, classes: ClassTexts) -> list[Tensor]:
        """Of the pairs, the attributes and the objects."""
        attributes, objects = (
            lookup(offsets, torch.arange(len(texts), device=texts.device))
            for offsets, texts in ((self.attributes, classes.attributes), (self.objects, classes.objects))
        )
        pairs = classes.texts + attributes[classes.words[:, 0]] + objects[classes.words[:, 1]]
        return [
            F.normalize(each, dim=-1) for each in (pairs, classes.attributes + attributes, classes.objects + objects)
        ]

    def encode_images(self, vectors: Tensor) -> Tensor:
        return self.SCALE / 2 * torch.cat(self._adapted(vectors), dim=1)

    def encode_labels(self, classes: ClassTexts) -> Tensor:
        pairs, attributes, objects = self._texts(classes)
        return torch.cat([pairs, attributes[classes.words[:, 0]], objects[classes.words[:, 1]]], dim=1)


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


INGREDIENTS: dict[str, type[Ingredient]] = {
    "means": Means,
    "neighbours": Neighbours,
    "text": Text,
    "hubs": Hubs,
    "words": Words,
    "prior": Prior,
    "plausibility": Plausibility,
    "adapters": Adapters,
}
