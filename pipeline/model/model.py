"""A trained model in memory: its method, its prototypes and its calibration."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.datasets import with_absolute_paths
from pipeline.data.manifest import Label, Vocabulary
from pipeline.encoders.description import Frame
from pipeline.features.crops import canvases, thumbnails
from pipeline.features.graph import Photo
from pipeline.features.source import Features, FeatureSpec
from pipeline.methods.base import Context, Ensemble, Examples, Fit, Method, TrainingData
from pipeline.methods.class_means import ClassMeans
from pipeline.methods.parts import cosine
from pipeline.methods.prototypes import Prototypes
from pipeline.methods.registry import check_settings
from pipeline.model.description import RETRAIN, Calibrated
from pipeline.model.run import Run
from pipeline.model.upgrade import stored_method
from pipeline.scoring.calibration import Calibration
from pipeline.utils.errors import Damaged, PipelineError

SCALE = 100.0
WEIGHTS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0)

TEXTS = ".texts"
"""In the folder of runs, the store of encoded texts."""


class NameMatch(Method[Tensor, Tensor]):
    """The frozen backbone's match between a photo and each name. A class without one goes by its composition."""

    def __init__(self, readers: Sequence[Context], names: Mapping[Label, str]) -> None:
        super().__init__(next(context for context in readers if context.backbone.has_text))
        self.names = names

    def fit(self, data: TrainingData) -> Fit:
        return Fit()

    def encode_labels(self, labels: Sequence[Label]) -> Tensor:
        return self.context.text.embed([f"a photo of {self.names.get(label, label)}" for label in labels])

    def encode_images(self, features: Features, classes: Tensor) -> Tensor:
        return features[self.reads[0]]

    def score(self, images: Tensor, classes: Tensor, columns: Tensor) -> Tensor:
        return SCALE * cosine(images, classes[columns])


class Named(Ensemble):
    """A trained method's score, plus a weight times the `NameMatch` of the first backbone that it reads."""

    def __init__(self, method: Method, context: Context, names: Mapping[Label, str], weight: float) -> None:
        super().__init__(
            [method, NameMatch([context.each[spec.backbone] for spec in method.reads], names)], [1, weight]
        )
        self.refines = False


@dataclass
class Model:
    context: Context
    method: Method
    prototypes: list[Prototypes] = field(default_factory=list)
    """One for each backbone that the method reads. A run of format 1, or of `locate`, has none."""
    calibrated: Calibrated = field(default_factory=Calibrated)
    names: bool = False
    space: ClassMeans | None = None
    """Runs before format 3 have a whitening of their own for comparing photos with one another."""

    def with_prototypes(self, training: Examples) -> "Model":
        truth, used = training.truth(self.vocabulary.seen), [self.context.each[spec.backbone] for spec in self.pooled]
        return replace(
            self, prototypes=[Prototypes(each).learn(training.source.read(each.spec()), truth) for each in used]
        )

    @classmethod
    def load(
        cls, run: Run, settings: Mapping[str, Any] | None = None, names: bool = False, keep_texts: bool = False
    ) -> "Model":
        """With `keep_texts`, texts that are encoded go to the store that the run was trained beside, if it is there."""
        run.check_source()
        check_settings(settings or {})
        about, store = run.about, run.path.absolute().parent.parent / TEXTS
        if names and not about.calibrated.names:
            raise PipelineError("--names needs a run trained with a text tower, on compositions that have a `name`.")
        config = run.config.updated(with_absolute_paths(settings or {}))
        texts = store if keep_texts and os.access(store, os.W_OK) else None
        context = Context.of(config, run.dataset, texts, about.vocabulary)
        for backbone in context.backbones:
            backbone.text.memory |= run.tensors(f"texts.{backbone.place}")
        kind = stored_method(about.stage, about.method_version)
        method, space = kind.build(context).to(device := context.hardware.device), ClassMeans()
        try:
            method.load_state_dict(run.tensors("method", device))
            prototypes = [Prototypes(context.each[place]) for place in backbones_of(method) if about.calibrated.menu]
            for each in prototypes:
                each.load_state_dict(run.tensors(f"prototypes.{each.context.place}", device))
            space.load_state_dict(run.tensors("space", device))
        except (RuntimeError, KeyError) as error:
            raise Damaged(f"The weights in {run.path} do not fit its settings, or those given. {RETRAIN}") from error
        method.requires_grad_(False)
        if names and about.calibrated.names:
            method = Named(method, context, dict(about.names), about.calibrated.names.weight)
        return cls(context, method, prototypes, about.calibrated, names, space if space.state_dict() else None)

    def tensors(self) -> dict[str, Tensor]:
        """What `load` reads."""
        groups = {"method": self.method.state_dict()}
        groups |= {f"prototypes.{each.context.place}": each.state_dict() for each in self.prototypes}
        groups |= {f"texts.{backbone.place}": backbone.text.memory for backbone in self.context.backbones}
        return {f"{group}.{key}": value for group, state in groups.items() for key, value in state.items()}

    @property
    def vocabulary(self) -> Vocabulary:
        return self.context.vocabulary

    @property
    def namers(self) -> list[Prototypes]:
        """All that place a new dish by its name. A method that names crops has one of its own."""
        own = (each for each in self.method.modules() if isinstance(each, Prototypes) and each.state_dict())
        return [*self.prototypes, *own]

    @property
    def calibration(self) -> Calibration:
        return self.calibrated.names.calibration if self.names and self.calibrated.names else self.calibrated.plain

    def familiarity_of(self, share: float) -> float:
        """The prototype score that a share of the held-out photos reached."""
        assert self.calibrated.menu
        return float(np.interp(100 * (1 - share), range(101), self.calibrated.menu.familiarity))

    @property
    def pooled(self) -> list[FeatureSpec]:
        """The pooled vectors of the backbones that are in use."""
        return [FeatureSpec(place) for place in backbones_of(self.method)]

    @property
    def reads(self) -> list[FeatureSpec]:
        return sorted({*self.pooled, *self.method.reads})

    @property
    def frame(self) -> Frame:
        """An export's one input. Where backbones differ, it is the frame that shows the most, and then the largest."""
        frames = [self.context.each[spec.backbone].backbone.frame for spec in self.reads]
        return max(frames, key=lambda each: (not each.crop, each.size / (each.short_side or each.size), each.size))

    def thumbnails(self, photos: Iterable[Photo]) -> list[np.ndarray]:
        """By which copies of those photos are known."""
        return [thumbnails(canvases([photo], self.frame))[0].numpy() for photo in photos]

    def evidence(self, features: Features) -> Tensor:
        """The prototypes' side of some photos, with all backbones side by side."""
        return torch.cat([each.evidence(features[each.spec]) for each in self.prototypes], dim=1) / len(self.prototypes)

    def directions(self, labels: Sequence[Label], added: Mapping[int, Tensor] | None = None) -> Tensor:
        """The prototypes of some classes, to multiply `evidence` by. `added` has more vectors for some of them."""
        parts = {row: self.by_backbone(vectors) for row, vectors in (added or {}).items()}
        sides = [
            each.directions(labels, {row: own[each.spec] for row, own in parts.items()}) for each in self.prototypes
        ]
        return torch.cat(sides, dim=1)

    def side_by_side(self, features: Features) -> Tensor:
        return torch.cat([features[spec] for spec in self.pooled], dim=1)

    def by_backbone(self, vectors: Tensor) -> Features:
        """From pooled vectors that have all backbones side by side."""
        widths = [self.context.each[spec.backbone].backbone.width for spec in self.pooled]
        return dict(zip(self.pooled, vectors.split(widths, dim=1)))

    def whiten(self, features: Features) -> Tensor:
        """Unit vectors in the space in which photos are compared with one another."""
        return (self.space or self.prototypes[0]).whiten(features[self.pooled[0]])


def backbones_of(method: Method) -> list[int]:
    return sorted({spec.backbone for spec in method.reads})
