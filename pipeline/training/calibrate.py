"""Fit what turns scores into answers, on photos that the weights have not seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pipeline.data.manifest import Manifest
from pipeline.evaluation.answers import Answers
from pipeline.evaluation.calibration import calibrate
from pipeline.evaluation.candidates import EvaluationSet
from pipeline.evaluation.curve import TopCandidates
from pipeline.evaluation.metrics import Metrics, measure, swept_auc
from pipeline.methods.base import Examples
from pipeline.methods.scorer import Scorer
from pipeline.recognition.model import Model
from pipeline.recognition.names import WEIGHTS, NameMatch
from pipeline.runs.record import Calibrated, MenuFit, NamesFit

MOST_SCORES = 100_000_000
"""Of more held-out photos × classes than this, a sample of the photos is scored."""
MOST_FITTED = 4_000_000


@dataclass(frozen=True)
class HeldOut:
    """Scores [N, P] of every class, for rows of the manifest that the scoring model had not seen."""

    rows: np.ndarray
    scores: np.ndarray
    prototypes: np.ndarray

    @classmethod
    def of(cls, model: Model, examples: Examples, scores: np.ndarray | None = None) -> "HeldOut":
        labels = model.vocabulary.labels
        if scores is None:
            scores = Scorer(model.method, labels).matrix(examples.source)
        directions = model.trained_directions(labels)
        parts = [(model.evidence(batch) @ directions.T).cpu() for batch in examples.source.stream(model.pooled, 1024)]
        return cls(examples.source.rows, scores, torch.cat(parts).numpy())

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        return cls(*(np.concatenate(column) for column in zip(*((p.rows, p.scores, p.prototypes) for p in parts))))


def fit_calibration(model: Model, manifest: Manifest, held_out: HeldOut, photos: Examples) -> Calibrated:
    """`photos` are those of `held_out`, in its order."""
    words = model.vocabulary
    kept = np.sort(
        np.random.default_rng(0).permutation(len(held_out.rows))[: max(256, MOST_FITTED // len(words.labels))]
    )
    sample = EvaluationSet.of(manifest, held_out.rows[kept], words.labels)
    scores, truth, seen = held_out.scores[kept].astype(float), sample.truth, sample.seen
    names = None
    readers = [each.context for each in model.prototypes if each.context.backbone.has_text]
    if manifest.names and readers:
        named = Scorer(NameMatch(readers, manifest.names), words.labels).matrix(photos.source.subset(kept))
        weight = max(WEIGHTS, key=lambda weight: swept_auc(scores + weight * named, truth, seen))
        names = NamesFit(weight=weight, calibration=calibrate(scores + weight * named, truth, seen))
    # The prototypes need no bias for unseen classes, so all are calibrated as if seen.
    temperature = calibrate(held_out.prototypes[kept].astype(float), truth, np.ones_like(seen)).temperature
    familiarity = np.percentile(held_out.prototypes.max(1), range(101)).tolist()
    menu = MenuFit(temperature=temperature, familiarity=familiarity)
    return Calibrated(
        plain=calibrate(scores, truth, seen), names=names, menu=menu, cross_validated=not manifest.rows("val")
    )


def summarize(model: Model, manifest: Manifest, held_out: HeldOut) -> tuple[Metrics, Answers]:
    """The held-out photos' metrics in the closed world, and what `predict` would answer for them."""
    assert model.calibrated.menu
    every = EvaluationSet.of(manifest, held_out.rows, model.vocabulary.labels)
    closed = EvaluationSet.of(manifest, held_out.rows, manifest.labels_in("train", "val"))
    place = {label: column for column, label in enumerate(every.labels)}
    scores = held_out.scores[:, [place[label] for label in closed.labels]]
    metrics = measure(TopCandidates.of(scores, closed.truth, closed.seen), closed.words)
    off_menu = held_out.prototypes.max(1) < model.off_menu_below
    parts = np.array_split(np.arange(len(every.rows)), 1 + held_out.scores.size // MOST_FITTED)
    answers = Answers.join(
        [
            Answers.of(model.calibration.log_probabilities(held_out.scores[p], every.seen), off_menu[p], every.truth[p])
            for p in parts
        ]
    )
    return metrics | answers.accuracy(), answers
