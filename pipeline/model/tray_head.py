"""The head that bills a tray."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import NO_DISH, OFF_MENU, Label, Manifest
from pipeline.encoders.description import Frame
from pipeline.features.source import CANVAS, Features, FeatureSource, FeatureSpec
from pipeline.methods.base import Context, Examples
from pipeline.methods.locate.finder import Finding, Known
from pipeline.methods.locate.held_out import Fold
from pipeline.methods.locate.model import Locate
from pipeline.model.description import Calibrated
from pipeline.model.head import Cropper, Finished, Head, Refit, as_arrays
from pipeline.model.item import CorrectedPhoto, MenuItem, trained_items, unpack, without
from pipeline.model.model import Model
from pipeline.scoring.bills import is_food, reweighed, todays_weights
from pipeline.scoring.graded import NO_METRICS
from pipeline.scoring.graded_trays import GradedTrays, Shown
from pipeline.scoring.prediction import LIKELY, Answers, Evidence
from pipeline.utils.errors import PipelineError, some

log = logging.getLogger(__name__)

TINY = 1e-30


class TrayHead(Head):
    """It looks for every dish that it knows. One that is off the menu then goes to a look-alike, or is unknown."""

    headline = GradedTrays.headline
    training_splits, sees_whole_photos, ranks_classes = ("train", OFF_MENU), True, False

    def __init__(
        self,
        model: Model,
        items: Sequence[MenuItem],
        corrections: Mapping[str, CorrectedPhoto] | None = None,
        finder: Finding | None = None,
    ) -> None:
        """`finder` is a fold's, in place of the model's own."""
        super().__init__(model, items, corrections)
        self.method = locate_of(model)
        self.finder, numbers = finder or self.method.finder, model.context.numbers
        self._labels = list(dict.fromkeys([*(item.label for item in items), *model.vocabulary.seen]))
        self._added = {row: numbers(item.added) for row, item in enumerate(items) if len(item.added)}
        marked = (photo for photo in self.corrections.values() if photo.label == NO_DISH)
        self._strangers = [numbers(unpack(photo.vector))[None] for photo in marked]

    @classmethod
    def check_labels(cls, manifest: Manifest) -> None:
        """A photo of one dish is a tray too."""

    @classmethod
    def example_vectors(cls, model: Model, source: FeatureSource) -> Iterator[Tensor]:
        return locate_of(model).finder.examples(source)

    @property
    def reads(self) -> Sequence[FeatureSpec]:
        return self.finder.reads

    @property
    def frame(self) -> Frame:
        return self.finder.frame

    @property
    def cropper(self) -> Cropper | None:
        finder = self.finder
        return Cropper(partial(finder.wanted, menu=self._menu), finder.crops, finder.reader) if finder.crops else None

    @cached_property
    def _menu(self) -> object:
        return self.finder.encode_menu(self._labels, self._added, self._strangers)

    @torch.no_grad()
    def __call__(self, features: Features, scores: Tensor | None = None) -> Evidence[Tensor]:
        (portions, boxes), numbers = self.finder.find(features, self._menu), self.model.context.numbers
        if self.method.corrected and CANVAS in features:
            place = {label: column for column, label in enumerate(self._labels)}
            columns = numbers([place[label] for label in self.model.vocabulary.seen])
            portions, boxes = self.method.corrected(features[CANVAS], portions, boxes, columns)
        if len(self.items) < len(self._labels):
            portions = reweighed(portions, numbers(todays_weights(len(self._labels), range(len(self.items)))))
        billed = is_food(portions) & (portions.argmax(-1) < len(self.items))
        return Evidence(portions[..., :-1].amax(1).clamp(min=TINY).log(), billed.sum(1) == 0, None, portions, boxes)

    def stream(self, source: FeatureSource, transductive: bool = False) -> Iterator[Evidence[np.ndarray]]:
        if transductive:
            raise PipelineError("Trays are answered one by one. Leave out --transductive.")
        end = 0
        for features in self.finder.stream(source, self._menu):
            start, end = end, end + len(features[self.reads[0]])
            if self.method.corrected:
                features |= self.canvas(source, start, end)
            yield as_arrays(self(features))

    def disagreement(self, found: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return np.where((found >= LIKELY) != (expected >= LIKELY), abs(found - expected), 0).max(1)

    def grade(
        self,
        photos: Examples,
        known: Mapping[Label, Label] | None = None,
        transductive: bool = False,
        scores: np.ndarray | None = None,
        boxes: Known = (),
    ) -> GradedTrays:
        """A corrected tray is graded on what the model sees in it, not on the bill that it was given."""
        place, batches = self.places(known), self.finder.stream(photos.source, self._menu, boxes)
        truth = ([Shown(place[label], box) for label, box in own if label in place] for own in photos.portions)
        strange = np.array([any(each.label not in place for each in own) for own in photos.portions])
        answers = Answers.join([self.answers(as_arrays(self(features))) for features in batches])
        return GradedTrays(answers, np.fromiter(truth, object), strange)

    def cross_validated(
        self, training: Examples, saved: Mapping[str, Tensor], transductive: bool = False
    ) -> tuple[np.ndarray, GradedTrays] | None:
        context = self.model.context
        kind: Callable[[Context], Finding] = type(self.finder)
        states = by_fold(saved, self.model)
        if not (folds := [Fold.of(state, training, kind(context).to(context.hardware.device)) for state in states]):
            return None
        return np.concatenate([fold.photos.source.rows for fold in folds]), self._grade_folds(folds)

    def _grade_folds(self, folds: Sequence[Fold]) -> GradedTrays:
        parts = []
        for fold in folds:
            model = replace(self.model, calibrated=Calibrated(plain=fold.calibration))
            head = type(self)(model, *without(fold.photos.digests, self.items, self.corrections), finder=fold.finder)
            answers = (graded := head.grade(fold.photos, boxes=fold.known)).answers
            doubted = np.array([bill.confidence for bill in answers.bills]) < fold.cuts
            parts.append(replace(graded, answers=replace(answers, unsure=answers.unsure | doubted)))
        return GradedTrays.join(parts)

    @classmethod
    def finish(cls, model: Model, training: Examples, val: Examples | None, refit: Refit) -> Finished:
        """`Locate` holds trays out by itself, since they also weigh its evidence."""
        words, method = model.vocabulary, locate_of(model)
        if unseen := sorted(map(str, set(words.labels) - set(words.seen))):
            log.warning("No training photo shows these dishes, so they are seldom or never found: %s", some(unseen))
        model.calibrated = Calibrated(plain=method.calibration, cross_validated=not val)
        head = cls(model, trained_items(training.source.dataset))
        if val:
            return Finished(model, head.grade(val).metrics(), {})
        if not method.folds:
            method.finder.encode_menu(words.labels, {}, [])  # Its texts must be in the run all the same.
            return Finished(model, dict(NO_METRICS), {})
        states = enumerate(fold.as_tensors() for fold in method.folds)
        tensors = {f"held_out.{number}.{name}": value for number, state in states for name, value in state.items()}
        return Finished(model, head._grade_folds(method.folds).metrics(), tensors)


def locate_of(model: Model) -> Locate:
    assert isinstance(model.method, Locate)
    return model.method


def by_fold(saved: Mapping[str, Tensor], model: Model) -> list[dict[str, Tensor]]:
    folds: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(saved.items()):
        number, _, own = name.partition(".")
        folds.setdefault(number, {})[own] = tensor.to(model.context.hardware.device)
    return list(folds.values())
