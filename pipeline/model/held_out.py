"""The held-out photos that calibrate a `DishHead`, and on which it is measured."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from pipeline.methods.base import Context, Examples
from pipeline.methods.scorer import Scorer
from pipeline.model.description import Calibrated, MenuFit, NamesFit
from pipeline.model.head import Refit
from pipeline.model.model import WEIGHTS, Model, NameMatch
from pipeline.scoring.calibration import ALWAYS_UNSURE, Calibration, calibrate, score_held_out
from pipeline.scoring.metrics import swept_auc

log = logging.getLogger(__name__)

MOST_SCORES = 4_000_000
"""Of more held-out photos × classes than this, a sample of the photos is kept, and calibrates the run."""
ALWAYS_FAMILIAR = -1e9
UNJUDGED = Calibrated(
    plain=Calibration(threshold=ALWAYS_UNSURE),
    menu=MenuFit(temperature=0.1, familiarity=[ALWAYS_FAMILIAR] * 101),
    cross_validated=True,
)
"""With nothing to hold out, every answer is unsure."""


def can_judge(training: Examples) -> bool:
    """Whether cross-validation can say anything. It warns of the dishes that it must leave out."""
    counts = Counter(label for label, _ in set(zip(training.labels, training.groups)))
    lone = sum(count < 2 for count in counts.values())
    if 2 * lone > len(counts):
        log.warning(
            "It cannot judge this run yet, so every answer is marked unsure: %d of %d dishes have only one photo or "
            "group. It needs at least 2 of each dish, and 5 or more give useful figures",
            lone,
            len(counts),
        )
    elif lone:
        log.warning("The figures leave out %d dishes that have only one photo or group. Each needs at least 2", lone)
    return 2 * lone <= len(counts)


@dataclass(frozen=True)
class HeldOut:
    """Some photos, a model that has not seen them, and its method's scores [N, P] of every class."""

    photos: Examples
    model: Model
    scores: np.ndarray

    @classmethod
    def folds(cls, model: Model, training: Examples, rows: np.ndarray, scores: np.ndarray) -> list["HeldOut"]:
        """From the method's cross-validated `scores` of some `rows`. Each fold's prototypes are fitted again."""
        place = {row: index for index, row in enumerate(rows.tolist())}

        def fold(rest: np.ndarray, asked: np.ndarray) -> HeldOut:
            photos = training.subset(asked[np.isin(training.source.rows[asked], rows)])
            own = scores[[place[row] for row in photos.source.rows]]
            return cls(photos, model.with_prototypes(training.subset(rest)), own)

        truth, count = training.truth(model.vocabulary.seen), model.context.config.menu.folds
        return [each for each in score_held_out(fold, truth, training.groups, count) if len(each.scores)]

    @cached_property
    def prototypes(self) -> np.ndarray:
        """Their scores [N, P]."""
        model, directions = self.model, self.model.directions(self.model.vocabulary.labels)
        batches = self.photos.source.stream(model.pooled, 1024)
        return torch.cat([(model.evidence(batch) @ directions.T).cpu() for batch in batches]).numpy()

    def named(self) -> np.ndarray | None:
        """The match [N, P] to the classes' names, if they have any and a backbone reads text."""
        manifest = self.photos.source.dataset.manifest
        readers = [each.context for each in self.model.prototypes if each.context.backbone.has_text]
        if not (manifest.names and readers):
            return None
        return Scorer(NameMatch(readers, manifest.names), manifest.vocabulary.labels).matrix(self.photos.source)

    def sample(self) -> "HeldOut":
        places = self.photos.sampled(max(256, MOST_SCORES // self.scores.shape[1]))
        return replace(self, photos=self.photos.subset(places), scores=self.scores[places])


def fit_calibration(parts: Sequence[HeldOut]) -> Calibrated:
    manifest = parts[0].photos.source.dataset.manifest
    labels, context = manifest.vocabulary.labels, parts[0].model.context
    truth, seen = (
        np.concatenate([part.photos.truth(labels) for part in parts]),
        context.seen_rows(labels).cpu().numpy() >= 0,
    )
    scores = np.concatenate([part.scores for part in parts]).astype(float)
    prototypes, names = np.concatenate([part.prototypes for part in parts]).astype(float), None
    if matches := [match for part in parts if (match := part.named()) is not None]:
        named = np.concatenate(matches)
        weight = max(WEIGHTS, key=lambda weight: swept_auc(scores + weight * named, truth, seen))
        names = NamesFit(weight=weight, calibration=calibrate(scores + weight * named, truth, seen))
    # The prototypes need no bias for unseen classes, so all are calibrated as if seen.
    temperature = calibrate(prototypes, truth, np.ones_like(seen)).temperature
    menu = MenuFit(temperature=temperature, familiarity=np.percentile(prototypes.max(1), range(101)).tolist())
    return Calibrated(
        plain=calibrate(scores, truth, seen), names=names, menu=menu, cross_validated=not manifest.rows("val")
    )


def cross_validate(context: Context, training: Examples, refit: Refit) -> dict[str, np.ndarray]:
    """The `rows` of training photos, and their `scores` by the stage fitted anew on the other folds."""
    words, folds = context.vocabulary, context.config.menu.folds

    def fold(rest: np.ndarray, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        method, source = refit(training.subset(rest)), training.source.subset(asked)
        return source.rows, Scorer(method, words.labels).matrix(source)

    log.info("There are no validation photos, so %d-fold cross-validation calibrates the run", folds)
    most = max(256, MOST_SCORES // len(words.labels) // folds)
    parts = score_held_out(fold, training.truth(words.seen), training.groups, folds, most)
    return dict(zip(("rows", "scores"), map(np.concatenate, zip(*parts))))
