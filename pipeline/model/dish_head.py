"""The head that chooses the one dish of a menu that a photo shows."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import NO_DISH, Label
from pipeline.features.source import Features
from pipeline.methods.base import Examples
from pipeline.methods.scorer import Scorer
from pipeline.model.head import Head
from pipeline.model.heads import apply_examples
from pipeline.model.item import CorrectedPhoto, MenuItem, unpack
from pipeline.model.menu import Menu
from pipeline.model.model import Model
from pipeline.model.tray_head import TrayHead
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.graded import Graded
from pipeline.scoring.prediction import made_unsure
from pipeline.utils.errors import PipelineError

RAMP, SUREST = 0.05, 0.999
"""Certainty rises over this share of the usual distance, so that rounding cannot flip an answer."""


def method_scores(model: Model, label: Label) -> bool:
    """Whether the method scores a dish that training did not know. Otherwise the prototypes do.

    A method can place a new composition only if its bias for unseen classes was calibrated on some.
    """
    words = model.vocabulary
    return not model.method.locates and (
        not model.prototypes or (label.composed and len(words.seen) < len(words.labels))
    )


class DishHead(Head):
    """The method divides the probability among the classes that it knows, and the prototypes see to any change.

    A known dish that was given more photos moves by as much as its prototype's score moved. A new dish gets the
    odds that the prototypes give it against all the known ones together. So neither change reorders the other
    dishes, and a dish is treated alike whether it has no photo or hundreds.
    """

    def __init__(self, model: Model, items: Sequence[MenuItem], corrections: Iterable[CorrectedPhoto] = ()) -> None:
        self.model, self.items, words, numbers = model, items, model.vocabulary, model.context.numbers
        added = [item.label for item in items if item.trained is None and method_scores(model, item.label)]
        self._known, labels = [*words.labels, *added], [item.label for item in items]
        place = {label: column for column, label in enumerate(self._known)}
        self._bias = model.calibration.bias * (model.context.seen_rows(self._known) < 0)
        self._columns = numbers([place.get(label, 0) for label in labels])
        self._new = numbers([label not in place for label in labels])
        examples = {row: numbers(item.added) for row, item in enumerate(items) if len(item.added)}
        self._changed = bool(examples) or not set(labels) <= set(place)
        self._width = model.context.each[model.pooled[0].backbone].backbone.width
        wanted = {*labels, NO_DISH} if model.prototypes else set()
        self._corrected = (
            CorrectedPhotos(model, labels, own)
            if (own := [photo for photo in corrections if photo.label in wanted])
            else None
        )
        if model.prototypes:
            self._before, self._now = model.directions(self._known), model.directions(labels, examples)
        else:
            self._old_examples = {
                place[labels[row]]: (model.whiten(model.by_backbone(vectors)), labels[row].composed)
                for row, vectors in examples.items()
            }

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.model.method, self._known)

    def recalls(self, scores: np.ndarray | None) -> bool:
        return scores is not None and scores.shape[1] == len(self._known)

    @torch.no_grad()
    def __call__(self, features: Features, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Log-probabilities [B, dishes], and whether each photo is off the menu [B]."""
        model = self.model
        if scores is None:
            scores = self.scorer(features)
        elif scores.shape[1] < len(self._known):
            scores = torch.cat([scores, self.scorer(features)[:, scores.shape[1] :]], dim=1)
        logs = ((scores + self._bias) / model.calibration.temperature).log_softmax(1)
        if not (menu := model.calibrated.menu):
            logs = apply_examples(
                logs, model.whiten(features), self._old_examples, model.calibrated.examples[model.names]
            )
            return logs[:, self._columns].log_softmax(1), logs[:, 0] > 1e30
        evidence = model.evidence(features)
        now, logits = evidence @ self._now.T, logs[:, self._columns]
        if self._changed:
            before = evidence @ self._before.T / menu.temperature
            baseline = torch.where(self._new, before.logsumexp(1, keepdim=True), before[:, self._columns] - logits)
            logits = now / menu.temperature - baseline
        logs, familiarity = logits.log_softmax(1), now.amax(1)
        if self._corrected:
            whitened = model.prototypes[0].whiten(features[model.pooled[0]])
            logs, familiarity = self._corrected(
                whitened, logs, familiarity, (whitened @ self._now[:, : self._width].T).amax(1)
            )
        shares = model.context.config.menu
        off_menu = familiarity < model.familiarity_of(shares.keep)
        if shares.sure:
            probabilities, doubted = logs.exp(), off_menu | (familiarity < model.familiarity_of(shares.sure))
            unsure = made_unsure(probabilities, probabilities.amax(1, keepdim=True), model.calibration.threshold)
            logs = torch.where(doubted[:, None], unsure.clamp(min=1e-30).log(), logs)
        return logs, off_menu

    def grade(
        self,
        photos: Examples,
        known: Mapping[Label, Label] | None = None,
        transductive: bool = False,
        scores: np.ndarray | None = None,
    ) -> Graded:
        place, start, parts = self.places(known), 0, []
        truth = np.array([place.get(label, -1) for label in photos.labels])
        seen = np.array([bool(item.trained) for item in self.items])
        for logs, off_menu in self.stream(photos.source, transductive, scores):
            own = truth[start : (start := start + len(logs))]
            parts.append(Graded(self.answers(logs, off_menu), TopCandidates.of(logs, own, seen)))
        return Graded.join(parts)


def make_head(model: Model, menu: Menu, only: Sequence[str] | None = None) -> Head:
    """For a run's menu as it stands, or for some of its dishes."""
    for context, texts in zip(model.context.each, menu.texts):
        new = texts.keys() - context.text.memory.keys()
        context.text.memory |= {key: torch.from_numpy(unpack(texts[key])) for key in new}
    if not (items := list(menu) if only is None else menu.find(only)):
        raise PipelineError("There is no dish to choose among. Name at least one.")
    if not model.method.locates:
        return DishHead(model, items, menu.corrections.values())
    asked = {item.label for item in items}
    return TrayHead(model, items, menu.corrections.values(), [item for item in menu if item.label not in asked])


class CorrectedPhotos:
    def __init__(self, model: Model, labels: Sequence[Label], corrections: Sequence[CorrectedPhoto]) -> None:
        """Each pin is of one of `labels`, or of no dish."""
        self.model, numbers, place = model, model.context.numbers, {label: i for i, label in enumerate(labels)}
        vectors, prototypes = numbers(np.stack([unpack(photo.vector) for photo in corrections])), model.prototypes[0]
        self._photos = prototypes.whiten(model.by_backbone(vectors)[prototypes.spec])
        self._residuals = prototypes.residual(self._photos)
        self._owners, self._columns = (
            numbers([place.get(photo.label, -1) for photo in corrections]),
            numbers(np.arange(len(labels))),
        )
        self._any_strangers = any(photo.label == NO_DISH for photo in corrections)

    def __call__(
        self, whitened: Tensor, logs: Tensor, familiarity: Tensor, nearest_dish: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities [B, dishes] and familiarity [B] anew. `nearest_dish` is the best match to a dish's mean."""
        prototypes = self.model.prototypes[0]
        cosines, constants = whitened @ self._photos.T, prototypes.constants
        if self._any_strangers:
            stranger = torch.where(self._owners < 0, cosines, -1).amax(1)
            familiarity = familiarity - constants.stranger * (stranger - nearest_dish).clamp(min=0)
        cosine, which = torch.minimum(cosines, prototypes.residual(whitened) @ self._residuals.T).max(1)
        same = ((constants.same_photo - (1 - cosine) / prototypes.usual) / RAMP + 0.5).clamp(0, 1)
        owner = self._owners[which]
        share = (SUREST * same * (owner >= 0))[:, None]
        given = (owner[:, None] == self._columns) * share
        logs = torch.where(
            given > 0, (given + (1 - share) * logs.exp()).clamp(min=1e-30).log(), logs + (1 - share).log()
        )
        return logs, torch.where(same > 0.5, torch.where(owner >= 0, 1e12, -1e12), familiarity)
