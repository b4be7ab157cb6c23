"""The head that finds the dishes on a tray."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import NO_DISH, OFF_MENU, Label, Manifest
from pipeline.data.splitting import deal_folds, units
from pipeline.features.source import Features, FeatureSource, FeatureSpec
from pipeline.methods.base import Examples, Method
from pipeline.methods.locate.patch_dishes import NEVER, Locate
from pipeline.methods.scorer import Scorer
from pipeline.methods.settings import LocateSettings
from pipeline.model.head import Finished, Head, Refit
from pipeline.model.item import trained_items, unpack, without
from pipeline.model.model import Model
from pipeline.model.record import Calibrated
from pipeline.scoring.calibration import ALWAYS_UNSURE, Calibration, calibrate_trays, score_held_out
from pipeline.scoring.graded import NO_METRICS, GradedTrays, Shown
from pipeline.scoring.prediction import LIKELY, Answers
from pipeline.utils.errors import PipelineError, some

log = logging.getLogger(__name__)

COMBINATIONS_A_FOLD = 4


class TrayHead(Head):
    """A dish that is not asked for still takes its patches, so that they are not given to another."""

    outputs, headline = (*Head.outputs, "regions"), GradedTrays.headline
    training_splits, sees_whole_photos, ranks_classes = ("train", OFF_MENU), True, False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        model, items, numbers = self.model, self.items, self.model.context.numbers
        assert isinstance(model.method, Locate)
        self.method, every = model.method, [*items, *self.others]
        *rows, background = self.method.weights()
        columns, absent = [], F.pad(torch.zeros_like(background[1:]), (0, 1), value=NEVER)
        for item, place in zip(every, model.context.seen_rows([item.label for item in every]).tolist()):
            row = self.method.weights_with(numbers(item.added), place) if len(item.added) else None
            if place < 0:
                rows.append(absent)
            columns.append(place if place >= 0 else len(rows) - 1)
            rows[columns[-1]] = rows[columns[-1]] if row is None else row
        strangers = [
            numbers(unpack(photo.vector))[None] for photo in self.corrections.values() if photo.label == NO_DISH
        ]
        self._weights = torch.stack([*rows, *(self.method.weights_with(each, -1) for each in strangers), background])
        self._columns = numbers(columns[: len(items)])

    @classmethod
    def check_labels(cls, manifest: Manifest) -> None:
        """A photo of one dish is a tray too."""

    @classmethod
    def example_vectors(cls, model: Model) -> tuple[Sequence[FeatureSpec], Callable[[Features], Tensor]]:
        assert isinstance(model.method, Locate)
        return model.method.reads, model.method.example

    @torch.no_grad()
    def __call__(self, features: Features, scores: Tensor | None = None) -> tuple[Tensor, ...]:
        """Each dish's log-probability [B, dishes], whether there is none [B], and `Locate.regions`."""
        every, calibration = self.method.logs(features, self._weights), self.model.calibration
        own = every[..., self._columns]
        logs = -F.softplus(-(self.method.presence(own) + calibration.bias) / calibration.temperature)
        return logs, logs.amax(1).exp() < LIKELY, self.method.regions(own, every[..., -1:])

    def stream(self, source: FeatureSource, transductive: bool = False) -> Iterator[tuple[np.ndarray, ...]]:
        if transductive:
            raise PipelineError("Trays are answered one by one. Leave out --transductive.")
        return super().stream(source)

    def disagreement(self, found: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return np.where((found >= LIKELY) != (expected >= LIKELY), abs(found - expected), 0).max(1)

    def grade(
        self,
        photos: Examples,
        known: Mapping[Label, Label] | None = None,
        transductive: bool = False,
        scores: np.ndarray | None = None,
    ) -> GradedTrays:
        place = self.places(known)
        truth = ([Shown(place[label], box) for label, box in own if label in place] for own in photos.portions)
        answers = Answers.join([self.answers(*batch) for batch in self.stream(photos.source, transductive)])
        return GradedTrays(answers, np.fromiter(truth, object))

    def cross_validated(
        self, training: Examples, saved: Mapping[str, Tensor], transductive: bool = False
    ) -> tuple[np.ndarray, GradedTrays] | None:
        if not (folds := list(saved_folds(self.model, training, saved))):
            return None
        return np.concatenate([fold.photos.source.rows for fold in folds]), self._grade_folds(folds)

    def _grade_folds(self, folds: Sequence["Fold"]) -> GradedTrays:
        """Each fold is scored with a calibration fitted on the other folds, so the figures are not inflated."""
        parts = []
        for fold in folds:
            calibrated = Calibrated(plain=calibration([other for other in folds if other is not fold] or folds))
            model = replace(self.model, method=fold.method, calibrated=calibrated)
            parts.append(
                TrayHead(model, *without(fold.photos.digests, self.items, self.corrections)).grade(fold.photos)
            )
        return GradedTrays.join(parts)

    @classmethod
    def finish(cls, model: Model, training: Examples, val: Examples | None, refit: Refit) -> Finished:
        words = model.vocabulary
        if unseen := sorted(map(str, set(words.labels) - set(words.seen))):
            log.warning("No training photo shows these dishes, so they are never found: %s", some(unseen))
        # Validation trays often repeat training's combinations, and alone would set too strict a threshold.
        several = any(len({each.label for each in own}) > 1 for own in training.portions)
        count = model.context.config.section(LocateSettings).folds
        saved = cross_validate(refit, training, count) if several or not val else {}
        folds = [*saved_folds(model, training, saved), *([Fold(val, model.method)] if val else [])]
        model.calibrated = Calibrated(plain=calibration(folds), cross_validated=not val)
        head = cls(model, trained_items(training.source.dataset))
        if val:
            return Finished(model, head.grade(val).metrics(), {})
        if not folds:
            log.warning("It cannot judge this run yet, so every answer is marked unsure. It needs 2 photos of a dish")
            return Finished(model, dict(NO_METRICS), {})
        tensors = {f"held_out.{name}": value for name, value in saved.items()}
        return Finished(model, head._grade_folds(folds).metrics(), tensors)


class Fold:
    """Some photos, and a method that has not seen them."""

    def __init__(self, photos: Examples, method: Method) -> None:
        self.photos, self.method, seen = photos, method, method.context.vocabulary.seen
        self.scores = Scorer(method, seen).matrix(photos.source)
        lists = ({each.label for each in own} for own in photos.portions)
        self.shown = np.array([[label in own for label in seen] for own in lists])


def cross_validate(refit: Refit, training: Examples, folds: int) -> dict[str, Tensor]:
    """For each fold, its photos' rows and the weights that were fitted without them. They are small enough to keep.

    If there are enough combinations of dishes, each stays in one fold: tomorrow's trays will be new ones.
    """
    lists = [sorted({str(each.label) for each in own}) for own in training.portions]
    corrections = np.isin(training.source.rows, training.source.dataset.manifest.corrections)
    dealt = deal_trays(lists, training.groups, corrections, folds)

    def fold(rest: np.ndarray, asked: np.ndarray) -> dict[str, Tensor]:
        return refit(training.subset(rest)).state_dict() | {"rows": torch.from_numpy(training.source.rows[asked])}

    states = score_held_out(fold, _rarest(lists), training.groups, folds, dealt=dealt)
    return {f"{number}.{key}": value for number, state in enumerate(states) for key, value in state.items()}


def deal_trays(lists: Sequence[list[str]], groups: Sequence[str], corrections: np.ndarray, folds: int) -> np.ndarray:
    """A fold for each tray. Corrections are dealt last, and in their order, so that a new one moves no other tray.

    With few trays, a new deal alone moves F1 by ten points, which would hide what the night's corrections did.
    """
    combinations = ["|".join(own) if len(own) > 1 else "" for own in lists]
    links = combinations if len(set(combinations)) > COMBINATIONS_A_FOLD * folds else [""] * len(lists)
    filed = np.flatnonzero(~corrections).tolist()
    first = deal_folds(
        _rarest([lists[row] for row in filed]).tolist(),
        units([groups[row] for row in filed], [links[row] for row in filed]),
        folds,
    )
    together = units(groups, links)
    fold_of = {together[row]: fold for row, fold in zip(filed, first)}
    return np.array([fold_of.setdefault(unit, len(fold_of) % folds) for unit in together])


def _rarest(lists: Sequence[list[str]]) -> np.ndarray:
    """A number for each tray's rarest dish, which stands in for its class."""
    counts = Counter(dish for own in lists for dish in own)
    return np.unique([min(own, key=counts.__getitem__, default="") for own in lists], return_inverse=True)[1]


def saved_folds(model: Model, training: Examples, saved: Mapping[str, Tensor]) -> Iterator[Fold]:
    device = model.context.hardware.device
    for number in sorted({key.partition(".")[0] for key in saved}):
        state = {
            key.partition(".")[2]: value.to(device) for key, value in saved.items() if key.startswith(f"{number}.")
        }
        photos, method = training.at(state.pop("rows").tolist()), model.method.build(model.context).to(device)
        method.load_state_dict(state)
        yield Fold(photos, method)


def calibration(folds: Sequence[Fold]) -> Calibration:
    if not folds:
        return Calibration(threshold=ALWAYS_UNSURE)
    return calibrate_trays(
        np.concatenate([each.scores for each in folds]), np.concatenate([each.shown for each in folds])
    )
