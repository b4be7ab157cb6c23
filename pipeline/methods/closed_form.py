"""Class means under a shared covariance, with the means of unseen classes predicted from their text."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from pipeline.config import Config, Section
from pipeline.data.manifest import Label
from pipeline.evaluation.metrics import swept_auc
from pipeline.features.source import Features
from pipeline.methods.base import Context, Examples, Fit, Method, TrainingData
from pipeline.methods.parts import cosine
from pipeline.methods.prototypes import regress
from pipeline.methods.salientfusion.settings import PromptSettings
from pipeline.methods.scorer import Scorer
from pipeline.methods.whitening import Moments, Whitening

TEXT_WEIGHTS = (0.5, 1.0, 0.25, 2.0, 0.125, 4.0)
"""In order of preference, which settles ties."""
MOST_SCORES = 4_000_000


class ClosedFormSettings(Section):
    key: ClassVar[str] = "closed_form"
    covariance_ridge: float = Field(3.0, ge=1e-6, le=1e9)
    text_ridge: float = Field(2.0, ge=1e-6, le=1e9)


class MeansAndTexts(NamedTuple):
    means: Tensor
    texts: Tensor
    weights: Tensor


class ClosedForm(Method[MeansAndTexts, tuple[Tensor, Tensor]]):
    """A class's score is the cosine to its mean in the whitened space, plus a weight times the cosine to its text.

    Both cosines are taken after centring, and divided by their spread over the training photos.
    """

    version = 2
    sections = (ClosedFormSettings, PromptSettings)

    texts: Tensor
    text_centre: Tensor
    means: Tensor
    slope: Tensor
    intercept: Tensor
    spreads: Tensor
    weights: Tensor
    """Of the text score, for seen classes and for unseen ones."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        context.need_text()
        words, width = context.vocabulary, context.backbone.width
        self.space = Whitening(width)
        shapes = {"texts": (len(words.labels), width), "means": (len(words.seen), width), "slope": (width, width)}
        for name, shape in (shapes | {"text_centre": (width,), "intercept": (width,), "spreads": (2,)}).items():
            self.register_buffer(name, torch.zeros(shape))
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
            self._weigh_text(data.val)
        return Fit(chosen={"text": float(self.weights[0])})

    def estimate(self, pooled: Tensor, truth: np.ndarray) -> None:
        settings, seen = self.context.config.section(ClosedFormSettings), self.context.vocabulary.seen
        self.texts, self.text_centre = self.describe(self.context.vocabulary.labels), self.describe(seen).mean(0)
        moments = Moments.of(pooled.split(1024), torch.from_numpy(truth), len(seen))
        self.space.fit(moments, settings.covariance_ridge)
        pictured = (moments.counts > 0).to(self.means.device)
        means = (moments.means.to(self.means) - self.space.centre)[pictured]
        texts = self._centred_texts(seen)[pictured]
        slope, intercept = regress(texts, means, settings.text_ridge)
        self.slope, self.intercept = slope @ self.space.whitening, intercept @ self.space.whitening
        self.means = self._centred_texts(seen) @ self.slope + self.intercept
        self.means[pictured] = means @ self.space.whitening
        squares = torch.zeros_like(self.spreads)
        for sides in map(self._image_sides, pooled.split(1024)):
            squares += torch.stack([cosine(*both).square().mean(1).sum() for both in zip(sides, (self.means, texts))])
        self.spreads = (squares / len(truth)).sqrt().clamp(min=1e-6)

    def _weigh_text(self, val: Examples) -> None:
        words = self.context.vocabulary
        val, seen = val.sample(max(256, MOST_SCORES // len(words.labels))), set(words.seen)

        def scores(weight: float) -> np.ndarray:
            self.weights.fill_(weight)
            return Scorer(self, words.labels).matrix(val.source).astype(float)

        # Scores are linear in the weight, so two passes over the photos serve every option.
        visual, truth, is_seen = scores(0), val.truth(words.labels), np.array([each in seen for each in words.labels])
        textual = scores(1) - visual
        self.weights.fill_(max(TEXT_WEIGHTS, key=lambda weight: swept_auc(visual + weight * textual, truth, is_seen)))

    def _centred_texts(self, labels: Sequence[Label]) -> Tensor:
        known = {label: row for row, label in enumerate(self.context.vocabulary.labels)}
        texts = self.texts[[known.get(label, 0) for label in labels]]
        if new := [index for index, label in enumerate(labels) if label not in known]:
            texts[new] = self.describe([labels[index] for index in new])
        return F.normalize(texts.sub_(self.text_centre), dim=-1)

    def _image_sides(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        return self.space(pooled), F.normalize(pooled, dim=-1) - self.space.centre

    def encode_labels(self, labels: Sequence[Label]) -> MeansAndTexts:
        place = {label: row for row, label in enumerate(self.context.vocabulary.seen)}
        rows, texts = self.context.numbers([place.get(label, -1) for label in labels]), self._centred_texts(labels)
        with torch.autocast(texts.device.type, enabled=False):
            means = torch.addmm(self.intercept, texts, self.slope)
        means[rows >= 0] = self.means[rows[rows >= 0]]
        return MeansAndTexts(means, texts, self.weights[(rows < 0).long()])

    def encode_images(self, features: Features, classes: MeansAndTexts) -> tuple[Tensor, Tensor]:
        return self._image_sides(features[self.reads[0]])

    def score(self, images: tuple[Tensor, Tensor], classes: MeansAndTexts, columns: Tensor) -> Tensor:
        visual = cosine(images[0], classes.means[columns]) / self.spreads[0]
        textual = cosine(images[1], classes.texts[columns]) / self.spreads[1]
        return visual + classes.weights[columns] * textual
