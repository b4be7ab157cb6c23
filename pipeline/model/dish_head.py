"""The head that chooses the one dish of a menu that a photo shows."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import NO_DISH, Label, Manifest
from pipeline.features.crops import find_copies
from pipeline.features.source import CANVAS, Features, FeatureSource
from pipeline.methods.base import Examples
from pipeline.methods.scorer import Scorer
from pipeline.model.head import Finished, Head, Refit, as_arrays
from pipeline.model.held_out import UNJUDGED, HeldOut, can_judge, cross_validate, fit_calibration
from pipeline.model.item import (
    CORRECTIONS,
    CorrectedPhoto,
    corrected_rows,
    trained_corrections,
    trained_items,
    unpack,
    without,
)
from pipeline.model.model import Model
from pipeline.model.upgrade import copies_by_features
from pipeline.scoring.candidates import EvaluationSet
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.graded import NO_METRICS, GradedDishes
from pipeline.scoring.metrics import Metrics, measure
from pipeline.scoring.prediction import Evidence
from pipeline.scoring.transduction import adapt, check_size
from pipeline.utils.errors import PipelineError

log = logging.getLogger(__name__)

MOST_VALIDATED = 100_000_000
"""Of more validation photos × classes than this, a sample of the photos is scored."""
SUREST = 0.999
"""The probability that a copy of a corrected photo gives to the user's answer."""
SURELY_FAMILIAR, TINY = 1e12, 1e-30


class DishHead(Head):
    """The method divides the probability among the classes that it knows, and the prototypes see to any change.

    A known dish that was given more photos moves by as much as its prototype's score moved. A new dish gets the
    odds that the prototypes give it against all the known ones together. So neither change reorders the other
    dishes, and a dish is treated alike whether it has no photo or hundreds.
    """

    headline = GradedDishes.headline

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, items, numbers = self.model, self.items, self.model.context.numbers
        added = [item.label for item in items if item.trained is None and self.method_scores(model, item.label)]
        self._scored, self._labels = [*model.vocabulary.labels, *added], [item.label for item in items]
        place = {label: column for column, label in enumerate(self._scored)}
        self._bias = model.calibration.bias * (model.context.seen_rows(self._scored) < 0)
        self._columns = numbers([place.get(label, 0) for label in self._labels])
        self._new = numbers([label not in place for label in self._labels])
        self._examples = {row: numbers(item.added) for row, item in enumerate(items) if len(item.added)}
        self._changed = bool(self._examples) or not set(self._labels) <= set(place)

    @classmethod
    def check_labels(cls, manifest: Manifest) -> None:
        if manifest.has_trays:
            raise PipelineError(
                f"Some photos of {manifest.name} show several dishes or none, and this stage gives each photo one "
                "name. Train --stage locate."
            )

    @classmethod
    def example_vectors(cls, model: Model, source: FeatureSource) -> Iterator[Tensor]:
        return map(model.side_by_side, source.stream(model.pooled))

    @classmethod
    def method_scores(cls, model: Model, label: Label) -> bool:
        """It can place a new composition only if its bias for unseen classes was calibrated on some."""
        return label.composed and len(model.vocabulary.seen) < len(model.vocabulary.labels)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.model.method, self._scored)

    @cached_property
    def _prototypes(self) -> tuple[Tensor, Tensor]:
        """Those of the classes that the method scores, as trained, and those of the menu as it is now."""
        return self.model.directions(self._scored), self.model.directions(self._labels, self._examples)

    @cached_property
    def _corrected(self) -> "CorrectedPhotos | None":
        wanted = {*self._labels, NO_DISH}
        photos = {digest: photo for digest, photo in self.corrections.items() if photo.label in wanted}
        return CorrectedPhotos(self.model, self._labels, photos, self._prototypes[1]) if photos else None

    def _method_logs(self, features: Features, scores: Tensor | None) -> Tensor:
        """[B, P] calibrated log-probabilities among the classes that the method scores."""
        if scores is None:
            scores = self._scorer(features)
        elif scores.shape[1] < len(self._scored):
            scores = torch.cat([scores, self._scorer(features)[:, scores.shape[1] :]], dim=1)
        return ((scores + self._bias) / self.model.calibration.temperature).log_softmax(1)

    @torch.no_grad()
    def __call__(
        self, features: Features, scores: Tensor | None = None, digests: Sequence[str] = ()
    ) -> Evidence[Tensor]:
        model, (trained, current) = self.model, self._prototypes
        assert model.calibrated.menu
        evidence, temperature = model.evidence(features), model.calibrated.menu.temperature
        now, logits = evidence @ current.T, self._method_logs(features, scores)[:, self._columns]
        if self._changed:
            before = evidence @ trained.T / temperature
            baseline = torch.where(self._new, before.logsumexp(1, keepdim=True), before[:, self._columns] - logits)
            logits = now / temperature - baseline
        logs, familiarity = logits.log_softmax(1), now.amax(1)
        if self._corrected:
            logs, familiarity = self._corrected(features, logs, familiarity, digests)
        shares = model.context.config.menu
        off_menu = familiarity < model.familiarity_of(shares.keep)
        if not shares.sure:
            return Evidence(logs, off_menu, torch.zeros_like(off_menu))
        return Evidence(logs, off_menu, off_menu | (familiarity < model.familiarity_of(shares.sure)))

    def stream(
        self,
        source: FeatureSource,
        transductive: bool = False,
        scores: np.ndarray | None = None,
        digests: Sequence[str] = (),
    ) -> Iterator[Evidence[np.ndarray]]:
        """Photos that are to inform one another come as one batch.

        It opens each photo to look for copies of corrected ones, unless it is given their `scores` or their `digests`.
        """
        model, end, batches = self.model, 0, []
        all_scored = scores is not None and scores.shape[1] == len(self._scored)
        for features in source.stream(model.pooled if all_scored else model.reads):
            start, end = end, end + len(features[model.pooled[0]])
            if self.corrections and scores is None and not digests:
                features |= self.canvas(source, start, end)
            given = None if scores is None else model.context.numbers(scores[start:end])
            batch = as_arrays(self(features, given, digests[start:end]))
            if transductive:
                check_size(end, len(self.items))
                batches.append((batch.logs, batch.off_menu, batch.unfamiliar, model.whiten(features).cpu().numpy()))
            else:
                yield batch
        if batches:
            logs, off_menu, unfamiliar, vectors = map(np.concatenate, zip(*batches))
            yield Evidence(adapt(logs, vectors), off_menu, unfamiliar)

    def look_like_ours(self) -> dict[str, bool]:
        model, marked = self.model, {key: each for key, each in self.corrections.items() if each.label == NO_DISH}
        if not marked:
            return {}
        vectors = model.context.numbers(np.stack([unpack(photo.vector) for photo in marked.values()]))
        familiarity = (model.evidence(model.by_backbone(vectors)) @ self._prototypes[1].T).amax(1)
        return dict(zip(marked, (familiarity >= model.familiarity_of(model.context.config.menu.keep)).tolist()))

    def disagreement(self, found: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return expected.max(1) - np.take_along_axis(expected, found.argmax(1)[:, None], 1)[:, 0]

    def grade(
        self,
        photos: Examples,
        known: Mapping[Label, Label] | None = None,
        transductive: bool = False,
        scores: np.ndarray | None = None,
    ) -> GradedDishes:
        """Held-out photos come with their `scores`. None of them is a copy of a correction, which shares its fold."""
        place, end, parts, dataset, rows = self.places(known), 0, [], photos.source.dataset, photos.source.rows
        are_away = scores is None and not all(os.path.isfile(dataset.manifest.images[row]) for row in rows)
        digests = [dataset.digests[row] for row in rows] if are_away else []
        truth = np.array([place.get(label, -1) for label in photos.labels])
        seen = np.array([bool(item.trained) for item in self.items])
        for evidence in self.stream(photos.source, transductive, scores, digests):
            start, end = end, end + len(evidence.logs)
            parts.append(GradedDishes(self.answers(evidence), TopCandidates.of(evidence.logs, truth[start:end], seen)))
        return GradedDishes.join(parts)

    def cross_validated(
        self, training: Examples, saved: Mapping[str, Tensor], transductive: bool = False
    ) -> tuple[np.ndarray, GradedDishes] | None:
        if not (can_judge(training) and saved):
            return None
        folds = HeldOut.folds(self.model, training, saved["rows"].numpy(), saved["scores"].numpy())
        return np.concatenate([fold.photos.source.rows for fold in folds]), self._grade_folds(folds, transductive)

    def _grade_folds(self, folds: Sequence[HeldOut], transductive: bool = False) -> GradedDishes:
        """Each fold is scored with a calibration fitted on the other folds, so the accuracy is not inflated."""
        parts = []
        for fold in folds:
            calibrated, scores = fit_calibration([other for other in folds if other is not fold] or folds), fold.scores
            if fold.model.names and calibrated.names and (named := fold.named()) is not None:
                scores = scores + calibrated.names.weight * named
            menu = without(fold.photos.digests, self.items, self.corrections)
            head = DishHead(replace(fold.model, calibrated=calibrated), *menu)
            parts.append(head.grade(fold.photos, None, transductive, scores))
        return GradedDishes.join(parts)

    @classmethod
    def finish(cls, model: Model, training: Examples, val: Examples | None, refit: Refit) -> Finished:
        dataset, words = training.source.dataset, model.vocabulary
        held_out = cross_validate(model.context, training, refit) if not val and can_judge(training) else {}
        for backbone in model.context.backbones:  # The run keeps only the texts that its finished model asks for.
            backbone.text.memory.clear()
        model, scorer = model.with_prototypes(training), Scorer(model.method, words.labels)
        corrected = training.at(corrected_rows(dataset.manifest)).source
        batches = corrected.stream(model.pooled) if len(corrected) else ()
        vectors = torch.cat([torch.zeros(0), *(model.side_by_side(batch).cpu() for batch in batches)])
        thumbnails = torch.from_numpy(np.array(model.thumbnails(map(corrected.photo, range(len(corrected)))), np.uint8))
        kept = {"vectors": vectors, "thumbnails": thumbnails}
        if val:
            metrics = cls._calibrate_on(model, val.sample(MOST_VALIDATED // len(words.labels)), scorer)
        elif held_out:
            folds = HeldOut.folds(model, training, **held_out)
            model.calibrated = fit_calibration(folds)
            head = cls(model, trained_items(dataset), trained_corrections(dataset, kept))
            metrics = head._grade_folds(folds).metrics(words.labels)
        else:
            model.directions(words.labels)  # Its texts must be in the run all the same.
            model.calibrated, metrics = UNJUDGED, dict(NO_METRICS)
        if len(words.seen) < len(words.labels) and metrics["unseen"] is None:
            log.warning(
                "No validation photo shows a class that training lacks, so the bias for such classes stays at 0, and "
                "they may be answered too seldom or too often. Give some of their photos the split `val`"
            )
        tensors = {f"held_out.{name}": torch.from_numpy(array) for name, array in held_out.items()}
        return Finished(model, metrics, tensors | {f"{CORRECTIONS}.{name}": each for name, each in kept.items()})

    @classmethod
    def _calibrate_on(cls, model: Model, val: Examples, scorer: Scorer) -> Metrics:
        """Returns the validation photos' metrics in the closed world."""
        manifest, scores = val.source.dataset.manifest, scorer.matrix(val.source)
        model.calibrated = fit_calibration([HeldOut(val, model, scores).sample()])
        closed = EvaluationSet.of(manifest, val.source.rows, manifest.labels_in("train", "val"))
        place = {label: column for column, label in enumerate(manifest.vocabulary.labels)}
        candidates = TopCandidates.of(scores[:, [place[label] for label in closed.labels]], closed.truth, closed.seen)
        graded = cls(model, trained_items(val.source.dataset)).grade(val, scores=scores)
        return measure(candidates, closed.words) | graded.accuracy()


class CorrectedPhotos:
    """A copy of a corrected photo gets the user's answer. Photos that are not ours also make their like unfamiliar."""

    def __init__(
        self, model: Model, labels: Sequence[Label], by_digest: Mapping[str, CorrectedPhoto], dishes: Tensor
    ) -> None:
        """Each photo is of one of `labels`, or of no dish. `dishes` are the prototypes of those labels."""
        numbers, place = model.context.numbers, {label: column for column, label in enumerate(labels)}
        photos, self._rows = list(by_digest.values()), {digest: row for row, digest in enumerate(by_digest)}
        self._prototypes = prototypes = model.prototypes[0]
        vectors = numbers(np.stack([unpack(photo.vector) for photo in photos]))
        self._photos = prototypes.whiten(model.by_backbone(vectors)[prototypes.spec])
        self._means = dishes[:, : self._photos.shape[1]]
        pictured = [row for row, photo in enumerate(photos) if photo.thumbnail]
        self._pictured = numbers(pictured).long()
        self._thumbnails = numbers(np.array([unpack(photos[row].thumbnail, np.uint8) for row in pictured], np.uint8))
        older = [row for row, photo in enumerate(photos) if not photo.thumbnail and hasattr(prototypes, "usual")]
        self._older = numbers(older).long()
        self._answers = numbers([place.get(photo.label, -1) for photo in photos])
        self._columns = numbers(np.arange(len(labels)))
        self._any_strangers = any(photo.label == NO_DISH for photo in photos)

    def __call__(
        self, features: Features, logs: Tensor, familiarity: Tensor, digests: Sequence[str]
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities [B, dishes] and familiarity [B] anew."""
        prototypes, constants = self._prototypes, self._prototypes.constants
        whitened = prototypes.whiten(features[prototypes.spec])
        cosines = whitened @ self._photos.T
        if self._any_strangers:
            stranger, dish = torch.where(self._answers < 0, cosines, -1).amax(1), (whitened @ self._means.T).amax(1)
            familiarity = familiarity - constants.stranger * (stranger - dish).clamp(min=0)
        if len(self._older):
            nearest, is_copy = copies_by_features(prototypes, whitened, self._photos[self._older])
            logs, familiarity = self._overruled(logs, familiarity, self._older[nearest], is_copy)
        if len(self._pictured) and CANVAS in features:
            nearest, is_copy = find_copies(features[CANVAS], self._thumbnails)
            logs, familiarity = self._overruled(logs, familiarity, self._pictured[nearest], is_copy)
        if digests:
            rows = self._answers.new_tensor([self._rows.get(digest, -1) for digest in digests])
            logs, familiarity = self._overruled(logs, familiarity, rows, rows >= 0)
        return logs, familiarity

    def _overruled(self, logs: Tensor, familiarity: Tensor, nearest: Tensor, is_copy: Tensor) -> tuple[Tensor, Tensor]:
        answer = self._answers[nearest]
        given = SUREST * (answer[:, None] == self._columns)
        blended = (given + (1 - SUREST) * logs.exp()).clamp(min=TINY).log()
        certain = torch.where(answer >= 0, SURELY_FAMILIAR, -SURELY_FAMILIAR)
        return torch.where((is_copy & (answer >= 0))[:, None], blended, logs), torch.where(
            is_copy, certain, familiarity
        )
