"""A `Head` turns features into answers over a menu. `predict`, `evaluate` and `export` all run one.

There are two kinds: one chooses a dish, and one bills a tray. Each scores, calibrates, grades and exports
itself, so a caller need not ask which it has. `heads.py` chooses between them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import Label, Manifest
from pipeline.encoders.description import Frame
from pipeline.features.crops import canvases
from pipeline.features.source import CANVAS, Features, FeatureSource, FeatureSpec
from pipeline.methods.base import Context, Examples, Method
from pipeline.methods.scorer import finite
from pipeline.model.item import CorrectedPhoto, MenuItem
from pipeline.model.model import Model
from pipeline.scoring.graded import Graded
from pipeline.scoring.metrics import Metrics
from pipeline.scoring.prediction import Answers, Dish, Evidence, decide, made_unsure

Refit = Callable[[Examples], Method]
"""Fits a run's stage anew on other photos, for cross-validation."""


class Finished(NamedTuple):
    """A calibrated model, its figures on held-out photos, and the other tensors that its run keeps."""

    model: Model
    metrics: Metrics
    tensors: dict[str, Tensor]


class Cropper(NamedTuple):
    wanted: Callable[[Features], tuple[Tensor, Tensor]]
    """The photo [N] of each crop to encode, and its box [N, 4]."""
    spec: FeatureSpec
    reader: Context


class Head(ABC):
    headline: ClassVar[str]
    """The metric that sums its answers up."""
    training_splits: ClassVar[tuple[str, ...]] = ("train",)
    sees_whole_photos: ClassVar[bool] = False
    """Whether no edge may be cut off, even if the backbone was trained on crops."""
    learns_off_menu: ClassVar[bool] = True
    ranks_classes: ClassVar[bool] = True
    """Whether a photo has one right class, as the papers' worlds, curves and options assume."""

    def __init__(
        self, model: Model, items: Sequence[MenuItem], corrections: Mapping[str, CorrectedPhoto] | None = None
    ) -> None:
        self.model, self.items, self.corrections = model, items, corrections or {}

    @classmethod
    @abstractmethod
    def check_labels(cls, manifest: Manifest) -> None:
        """Refuse photos that this kind of head cannot learn from or be measured on."""

    @classmethod
    @abstractmethod
    def finish(cls, model: Model, training: Examples, val: Examples | None, refit: Refit) -> Finished:
        """Calibrate a model that holds only a fitted method, on `val` or else by cross-validation."""

    @classmethod
    @abstractmethod
    def example_vectors(cls, model: Model, source: FeatureSource) -> Iterator[Tensor]:
        """The vectors [B, D] that a menu keeps of the photos that it is given."""

    @classmethod
    def method_scores(cls, model: Model, label: Label) -> bool:
        """Whether the method itself scores a dish that training did not know."""
        return False

    @abstractmethod
    def __call__(self, features: Features, scores: Tensor | None = None) -> Evidence[Tensor]:
        """A copy of a corrected photo is recognised only if the features hold its `CANVAS`.

        `scores` are the method's for the classes of its training, if they are known already.
        """

    @abstractmethod
    def stream(self, source: FeatureSource, transductive: bool = False) -> Iterator[Evidence[np.ndarray]]:
        """For each batch of some photos."""

    @abstractmethod
    def grade(
        self,
        photos: Examples,
        known: Mapping[Label, Label] | None = None,
        transductive: bool = False,
        scores: np.ndarray | None = None,
    ) -> Graded:
        """The answers beside the photos' labels. `known` maps another dataset's labels to the menu's."""

    @abstractmethod
    def cross_validated(
        self, training: Examples, saved: Mapping[str, Tensor], transductive: bool = False
    ) -> tuple[np.ndarray, Graded] | None:
        """Some training rows and their held-out answers, from the folds that the run `saved`, if it has any."""

    @abstractmethod
    def disagreement(self, found: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """[N] how far an export's probabilities are from giving this head's answer; 0 where they give it."""

    def look_like_ours(self) -> dict[str, bool]:
        """For each photo that was marked as not ours, whether it would be familiar but for such marks."""
        return {}

    @property
    def reads(self) -> Sequence[FeatureSpec]:
        return self.model.reads

    @property
    def frame(self) -> Frame:
        return self.model.frame

    @property
    def cropper(self) -> Cropper | None:
        """What chooses the crops that it needs encoded, if it needs any."""
        return None

    @cached_property
    def dishes(self) -> list[Dish]:
        return [item.dish for item in self.items]

    def places(self, known: Mapping[Label, Label] | None) -> dict[Label, int]:
        """Each label's column among the answers."""
        place = {item.label: column for column, item in enumerate(self.items)}
        return place if known is None else {theirs: place[ours] for theirs, ours in known.items()}

    def canvas(self, source: FeatureSource, start: int, end: int) -> Features:
        """The pixels of some of a source's photos."""
        pixels = canvases(list(map(source.photo, range(start, end))), self.frame)
        return {CANVAS: self.model.context.hardware.put(pixels)}

    def answers(self, evidence: Evidence[np.ndarray], top: int = 5, only: Sequence[int] = ()) -> Answers:
        calibration = self.model.calibration
        return decide(evidence, calibration.threshold, top, only, (calibration.bias, calibration.temperature))

    def graph_outputs(self, evidence: Evidence[Tensor]) -> dict[str, Tensor]:
        """What an export gives, by name. docs/serving.md describes each."""
        logs, off_menu, unfamiliar, *_ = evidence
        outputs = {"probabilities": (probabilities := logs.exp()), "off_menu": off_menu}
        if unfamiliar is None:
            trays = {"portions": evidence.portions, "boxes": evidence.boxes, "regions": evidence.regions}
            return outputs | {name: each for name, each in trays.items() if each is not None}
        doubted = made_unsure(probabilities, probabilities.amax(1, keepdim=True), self.model.calibration.threshold)
        outputs["probabilities"] = torch.where(unfamiliar[:, None], doubted, probabilities)
        return outputs | {"evidence": torch.cat([logs, unfamiliar[:, None].float()], dim=1)}


def as_arrays(evidence: Evidence[Tensor]) -> Evidence[np.ndarray]:
    logs, *rest = (None if each is None else each.cpu().numpy() for each in evidence)
    return Evidence._make([finite(np.asarray(logs, float)), *rest])
