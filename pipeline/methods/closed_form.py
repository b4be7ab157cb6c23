"""Class means under a shared covariance, with the means of unseen pairs predicted from their text."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Pair
from pipeline.methods.base import Context, Inputs, Method, Targets, cosine
from pipeline.methods.space import Moments, Space

TEXT_WEIGHTS = (0.5, 1.0, 0.25, 2.0, 0.125, 4.0)
"""In order of preference, which settles ties."""


class ClosedForm(Method):
    """A pair's score is the cosine to its mean in the whitened space, plus a weight times the cosine to its text.

    Both cosines are taken after centring, and divided by their spread over the training photos.
    """

    texts: Tensor
    text_centre: Tensor
    means: Tensor
    slope: Tensor
    intercept: Tensor
    spreads: Tensor
    weights: Tensor
    """Of the text score, for seen pairs and for unseen ones."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        words, width = context.vocabulary, context.backbone.width
        self.space = Space(width)
        shapes = {"texts": (len(words.pairs), width), "means": (len(words.seen), width), "slope": (width, width)}
        for name, shape in (shapes | {"text_centre": (width,), "intercept": (width,), "spreads": (2,)}).items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("weights", torch.full((2,), TEXT_WEIGHTS[0]))

    def describe(self, pairs: Sequence[Pair]) -> Tensor:
        """Unit text features [P, D]."""
        return self.context.language.embed([f"{self.context.config.prompts.prefix} {pair}" for pair in pairs])

    def feature(self, inputs: Inputs) -> Tensor:
        """A unit image feature [B, D]."""
        return F.normalize(inputs["pooled"], dim=-1)

    def weight_options(self) -> Iterable[tuple[float, float]]:
        return ((weight, weight) for weight in TEXT_WEIGHTS)

    def prepare(self) -> None:
        self.texts = self.describe(self.context.vocabulary.pairs)
        self.text_centre = self.texts.mean(0)

    def estimate(self, batches: Callable[[], Iterable[Inputs]], labels: Tensor) -> None:
        settings, seen = self.context.config.closed_form, self.context.vocabulary.seen
        moments = Moments.of(map(self.feature, batches()), labels, len(seen))
        self.space.fit(moments, settings.covariance_ridge)
        pictured = (moments.counts > 0).to(self.means.device)
        means = (moments.means.to(self.means) - self.space.centre)[pictured]
        texts = self._centred_texts(seen)[pictured]
        # Text and images share a space, so a mean starts as a multiple of its text. Ridge regression adds the rest.
        varying = texts - texts.mean(0)
        gain = (means * varying).sum() / varying.square().sum().clamp(min=1e-12)
        identity = torch.eye(texts.shape[1], device=texts.device)
        rest = torch.linalg.solve(texts.T @ texts + settings.text_ridge * identity, texts.T @ (means - gain * varying))
        self.slope = (gain * identity + rest) @ self.space.whitening
        self.intercept = -gain * texts.mean(0) @ self.space.whitening
        self.means = self._centred_texts(seen) @ self.slope + self.intercept
        self.means[pictured] = means @ self.space.whitening
        squares = torch.zeros_like(self.spreads)
        for whitened, centred in map(self._image_sides, batches()):
            squares += torch.stack(
                [cosine(whitened, self.means).square().mean(1).sum(), cosine(centred, texts).square().mean(1).sum()]
            )
        self.spreads = (squares / len(labels)).sqrt().clamp(min=1e-6)

    def tune(self, scores: Callable[[], np.ndarray], worth: Callable[[np.ndarray], float]) -> None:
        def under(weights: tuple[float, float]) -> np.ndarray:
            self.weights = self.weights.new_tensor(weights)
            return scores()

        # Scores are linear in the weights, so three passes over the photos serve every option.
        visual = under((0, 0))
        seen, unseen = under((1, 0)) - visual, under((0, 1)) - visual
        best = max(self.weight_options(), key=lambda option: worth(visual + option[0] * seen + option[1] * unseen))
        self.weights = self.weights.new_tensor(best)

    def _centred_texts(self, pairs: Sequence[Pair]) -> Tensor:
        known = {pair: row for row, pair in enumerate(self.context.vocabulary.pairs)}
        texts = self.texts[[known.get(pair, 0) for pair in pairs]]
        if new := [index for index, pair in enumerate(pairs) if pair not in known]:
            texts[new] = self.describe([pairs[index] for index in new])
        return F.normalize(texts.sub_(self.text_centre), dim=-1)

    def _image_sides(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        feature = self.feature(inputs)
        return self.space(feature), feature - self.space.centre

    def targets(self, pairs: Sequence[Pair]) -> Targets:
        place = {pair: row for row, pair in enumerate(self.context.vocabulary.seen)}
        rows = torch.tensor([place.get(pair, -1) for pair in pairs], device=self.means.device)
        texts = self._centred_texts(pairs)
        with torch.autocast(texts.device.type, enabled=False):
            means = torch.addmm(self.intercept, texts, self.slope)
        means[rows >= 0] = self.means[rows[rows >= 0]]
        extra = {"texts": texts, "weights": self.weights[(rows < 0).long()]}
        return Targets(means[:0], means[:0], means, self.widen(pairs)[2], extra)

    def observe(self, inputs: Inputs, targets: Targets) -> tuple[Tensor, Tensor]:
        return self._image_sides(inputs)

    def score(self, observed: tuple[Tensor, Tensor], targets: Targets, columns: Tensor) -> Tensor:
        visual = cosine(observed[0], targets.pairs[columns]) / self.spreads[0]
        textual = cosine(observed[1], targets.extra["texts"][columns]) / self.spreads[1]
        return visual + targets.extra["weights"][columns] * textual


class Best(ClosedForm):
    """The recommended recipe: an ensemble of prompts, and less weight on text for pairs that have photos."""

    def describe(self, pairs: Sequence[Pair]) -> Tensor:
        settings = self.context.config.best

        def ensemble(templates: Sequence[str], labels: Sequence[object]) -> Tensor:
            parts = (self.context.language.embed([t.replace("{}", str(label)) for label in labels]) for t in templates)
            return F.normalize(sum(parts, torch.zeros(())), dim=-1)

        _, objects, places = self.widen(pairs)
        by_object = ensemble(settings.object_templates, objects)[places[:, 1]]
        return F.normalize(ensemble(settings.templates, pairs) + settings.object_weight * by_object, dim=-1)

    def weight_options(self) -> Iterable[tuple[float, float]]:
        return ((weight * share, weight) for weight, share in product(TEXT_WEIGHTS, (0.5, 0.25, 1.0)))
