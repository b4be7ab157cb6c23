"""What an ingredient is given, and what it must provide."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from pipeline.methods.class_means import ClassMeans, Ridges
from pipeline.methods.parts import Estimated


@dataclass(frozen=True)
class ClassTexts:
    """Some classes, as an ingredient is told of them."""

    texts: Tensor
    """[P, D]"""
    leaning: Tensor
    """[P, D] the same texts, leaning towards their objects', which say most about how a class looks."""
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
        return ClassMeans().fit(self.vectors, self.truth, self.seen.leaning, self.ridges)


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
