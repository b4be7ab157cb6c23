"""A run's photos that its weights have not seen: they calibrate it, and judge it."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from pipeline.data.manifest import Manifest
from pipeline.methods.base import Examples
from pipeline.methods.scorer import Scorer
from pipeline.model.dish_head import DishHead
from pipeline.model.item import CorrectedPhoto, MenuItem, without
from pipeline.model.model import WEIGHTS, Model, NameMatch
from pipeline.model.record import Calibrated, MenuFit, NamesFit
from pipeline.scoring.calibration import Calibration, calibrate, score_held_out
from pipeline.scoring.graded import Graded
from pipeline.scoring.metrics import swept_auc

log = logging.getLogger(__name__)

MOST_SCORES = 4_000_000
"""Of more held-out photos × classes than this, a sample of the photos is kept, and calibrates the run."""
UNJUDGED = Calibrated(
    plain=Calibration(threshold=2), menu=MenuFit(temperature=0.1, familiarity=[-1e9] * 101), cross_validated=True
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
            prototypes = Model.of(model.context, model.method, training.subset(rest)).prototypes
            return cls(
                photos, replace(model, prototypes=prototypes), scores[[place[row] for row in photos.source.rows]]
            )

        truth, count = training.truth(model.vocabulary.seen), model.context.config.menu.folds
        return [each for each in score_held_out(fold, truth, training.groups, count) if len(each.scores)]

    @cached_property
    def prototypes(self) -> np.ndarray:
        """Their scores [N, P]."""
        model, directions = self.model, self.model.directions(self.model.vocabulary.labels)
        batches = self.photos.source.stream(model.pooled, 1024)
        return torch.cat([(model.evidence(batch) @ directions.T).cpu() for batch in batches]).numpy()

    def named(self, manifest: Manifest) -> np.ndarray | None:
        """The match [N, P] to the classes' names, if they have any and a backbone reads text."""
        readers = [each.context for each in self.model.prototypes if each.context.backbone.has_text]
        if not (manifest.names and readers):
            return None
        return Scorer(NameMatch(readers, manifest.names), manifest.vocabulary.labels).matrix(self.photos.source)

    def sample(self) -> "HeldOut":
        places = self.photos.sampled(max(256, MOST_SCORES // self.scores.shape[1]))
        return replace(self, photos=self.photos.subset(places), scores=self.scores[places])


def fit_calibration(parts: Sequence[HeldOut], manifest: Manifest) -> Calibrated:
    labels, context = manifest.vocabulary.labels, parts[0].model.context
    truth, seen = (
        np.concatenate([part.photos.truth(labels) for part in parts]),
        context.seen_rows(labels).cpu().numpy() >= 0,
    )
    scores = np.concatenate([part.scores for part in parts]).astype(float)
    prototypes, names = np.concatenate([part.prototypes for part in parts]).astype(float), None
    if matches := [match for part in parts if (match := part.named(manifest)) is not None]:
        named = np.concatenate(matches)
        weight = max(WEIGHTS, key=lambda weight: swept_auc(scores + weight * named, truth, seen))
        names = NamesFit(weight=weight, calibration=calibrate(scores + weight * named, truth, seen))
    # The prototypes need no bias for unseen classes, so all are calibrated as if seen.
    temperature = calibrate(prototypes, truth, np.ones_like(seen)).temperature
    menu = MenuFit(temperature=temperature, familiarity=np.percentile(prototypes.max(1), range(101)).tolist())
    return Calibrated(
        plain=calibrate(scores, truth, seen), names=names, menu=menu, cross_validated=not manifest.rows("val")
    )


def grade_folds(
    folds: Sequence[HeldOut],
    manifest: Manifest,
    items: Sequence[MenuItem],
    corrections: Mapping[str, CorrectedPhoto],
    transductive: bool = False,
) -> Graded:
    """What `predict` would answer with a menu. Each fold is calibrated on the others, and so chose nothing."""
    parts = []
    for fold in folds:
        calibrated, scores = fit_calibration([f for f in folds if f is not fold] or folds, manifest), fold.scores
        if fold.model.names and calibrated.names and (named := fold.named(manifest)) is not None:
            scores = scores + calibrated.names.weight * named
        head = DishHead(replace(fold.model, calibrated=calibrated), *without(fold.photos.digests, items, corrections))
        parts.append(head.grade(fold.photos, None, transductive, scores))
    return Graded.join(parts)
