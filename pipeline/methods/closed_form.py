"""Class means under a shared covariance, with the means of unseen classes predicted from their text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.config import Config
from pipeline.data.manifest import Label
from pipeline.features.source import Features
from pipeline.methods.base import Context, Examples, Fit, Method, TrainingData
from pipeline.methods.class_means import ClassMeans, Ridges
from pipeline.methods.parts import cosine, lookup
from pipeline.methods.scorer import Scorer
from pipeline.methods.settings import PromptSettings
from pipeline.scoring.metrics import swept_auc

TEXT_WEIGHTS = (0.5, 1.0, 0.25, 2.0, 0.125, 4.0)
"""In order of preference, which settles ties."""
MOST_SCORES = 4_000_000
TEXT_PHOTOS = 1e-6
"""A text decides a mean only if there is no photo."""


class MeansAndTexts(NamedTuple):
    means: Tensor
    texts: Tensor
    weights: Tensor


class ClosedForm(Method[MeansAndTexts, tuple[Tensor, Tensor]]):
    """A class's score is the cosine to its mean in the whitened space, plus a weight times the cosine to its text.

    Both cosines are taken after centring, and divided by their spread over the training photos.
    """

    version = 3
    sections = (Ridges, PromptSettings)

    texts: Tensor
    spreads: Tensor
    weights: Tensor
    """Of the text score, for seen classes and for unseen ones."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        context.need_text()
        self.estimator = ClassMeans()
        self.register_buffer("texts", torch.zeros(len(context.vocabulary.labels), context.backbone.width))
        self.register_buffer("spreads", torch.ones(2))
        self.register_buffer("weights", torch.full((2,), TEXT_WEIGHTS[0]))

    @classmethod
    def seed(cls, config: Config) -> None:
        return None

    def describe(self, labels: Sequence[Label]) -> Tensor:
        """Unit text features [P, D]."""
        prefix = self.context.config.section(PromptSettings).prefix
        return self.context.text.embed([f"{prefix} {label}" for label in labels])

    def fit(self, data: TrainingData) -> Fit:
        self.estimate(data.train.source.read(self.reads[0]), data.train.truth(self.context.vocabulary.seen))
        if data.val:
            self._weigh_text(data.val, data.labels)
        return Fit(chosen={"text": float(self.weights[0])})

    def estimate(self, pooled: Tensor, truth: np.ndarray) -> None:
        words, numbers = self.context.vocabulary, self.context.numbers
        self.texts, ridges = self.describe(words.labels), self.context.config.section(Ridges)
        self.estimator.fit(F.normalize(pooled, dim=-1), numbers(truth), self.describe(words.seen), ridges)
        pictured, squares = (
            self.encode_labels([words.seen[row] for row in np.unique(truth)]),
            torch.zeros_like(self.spreads),
        )
        for sides in map(self._image_sides, pooled.split(1024)):
            squares += torch.stack([cosine(*both).square().mean(1).sum() for both in zip(sides, pictured)])
        self.spreads = (squares / len(truth)).sqrt().clamp(min=1e-6)

    def _weigh_text(self, val: Examples, labels: list[Label]) -> None:
        val, seen = val.sample(max(256, MOST_SCORES // len(labels))), self.context.seen_rows(labels).cpu().numpy() >= 0

        def scores(weight: float) -> np.ndarray:
            self.weights.fill_(weight)
            return Scorer(self, labels).matrix(val.source).astype(float)

        # Scores are linear in the weight, so two passes over the photos serve every option.
        visual, truth = scores(0), val.truth(labels)
        textual = scores(1) - visual
        self.weights.fill_(max(TEXT_WEIGHTS, key=lambda weight: swept_auc(visual + weight * textual, truth, seen)))

    def _image_sides(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        return self.estimator.whiten(pooled), F.normalize(pooled, dim=-1) - self.estimator.centre

    def encode_labels(self, labels: Sequence[Label]) -> MeansAndTexts:
        known = {label: row for row, label in enumerate(self.context.vocabulary.labels)}
        texts, rows = self.texts[[known.get(label, 0) for label in labels]], self.context.seen_rows(labels)
        if new := [index for index, label in enumerate(labels) if label not in known]:
            texts[new] = self.describe([labels[index] for index in new])
        means = self.estimator.means(texts, lookup(self.estimator.sums, rows), TEXT_PHOTOS)
        return MeansAndTexts(means, self.estimator.centred(texts), self.weights[(rows < 0).long()])

    def encode_images(self, features: Features, classes: MeansAndTexts) -> tuple[Tensor, Tensor]:
        return self._image_sides(features[self.reads[0]])

    def score(self, images: tuple[Tensor, Tensor], classes: MeansAndTexts, columns: Tensor) -> Tensor:
        visual = cosine(images[0], classes.means[columns]) / self.spreads[0]
        textual = cosine(images[1], classes.texts[columns]) / self.spreads[1]
        return visual + classes.weights[columns] * textual
