"""What a method is given, and what it must provide. docs/contributing.md has a worked example."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config import Config, Section
from pipeline.data.datasets import backbone_names
from pipeline.data.manifest import Label, Portion, Vocabulary
from pipeline.encoders.description import Backbone
from pipeline.features.crops import CropEncoder
from pipeline.features.dataset import CachedDataset, fixed_settings
from pipeline.features.source import Features, FeatureSpec, ShardSource
from pipeline.features.text import TextEncoder
from pipeline.utils.errors import PipelineError
from pipeline.utils.hardware import Hardware

L = TypeVar("L")
I = TypeVar("I")  # noqa: E741


@dataclass(frozen=True)
class RunBackbone:
    """One of the backbones of a run."""

    place: int
    description: Backbone
    text: TextEncoder
    config: Config
    """The run's settings, with those that this backbone's own `precompute` fixed."""
    precision: str

    @cached_property
    def crops(self) -> CropEncoder:
        return CropEncoder(self.description, lambda: self.text.backbone, self.precision, self.text.hardware)


@dataclass(frozen=True)
class Context:
    """What a method is built from. One serves a whole run, and holds its backbones.

    Most methods know of only one backbone. They get a context from `each`, in which `backbone`, `text` and `spec` are
    that one's. In a run's own context they are those of the backbone that was named first.
    """

    vocabulary: Vocabulary
    hardware: Hardware
    backbones: Sequence[RunBackbone]

    @classmethod
    def of(
        cls, config: Config, dataset: CachedDataset, texts: Path | None = None, vocabulary: Vocabulary | None = None
    ) -> "Context":
        """`texts` is a folder in which to keep the texts that are encoded."""
        hardware, names = Hardware.find(config.compute.device, config.precision), backbone_names(config.backbone)
        if len(names) != (count := len(dataset.by_backbone)):
            raise PipelineError(f"This run has {count} backbones. Name them all, in order, joined with +.")
        backbones = []
        for place, (features, name) in enumerate(zip(dataset, names)):
            own = features.header.settings
            fixed = fixed_settings(own) | {"views": [view for view in config.views if view in own.views]}
            text = TextEncoder(features.backbone, hardware, texts, name)
            settings = config.updated(fixed if place else {}, {"backbone": name})
            backbones.append(RunBackbone(place, features.backbone, text, settings, features.precision))
        return cls(vocabulary or dataset.manifest.vocabulary, hardware, backbones)

    @cached_property
    def each(self) -> list["Context"]:
        """A context for each backbone alone."""
        return [replace(self, backbones=[backbone]) for backbone in self.backbones]

    @property
    def configs(self) -> list[Config]:
        return [backbone.config for backbone in self.backbones]

    @property
    def config(self) -> Config:
        return self.backbones[0].config

    @property
    def backbone(self) -> Backbone:
        return self.backbones[0].description

    @property
    def text(self) -> TextEncoder:
        return self.backbones[0].text

    @property
    def crops(self) -> CropEncoder:
        return self.backbones[0].crops

    @property
    def place(self) -> int:
        return self.backbones[0].place

    def spec(
        self, kind: Literal["pooled", "tokens", "hidden"] = "pooled", view: str = "original", blocks: int = 0
    ) -> FeatureSpec:
        return FeatureSpec(self.place, view, kind, blocks)

    def need_text(self) -> None:
        if not self.backbone.has_text:
            raise PipelineError(
                f"This stage needs a text tower, which {self.backbone.name} lacks. Precompute with clip-l14 or "
                "siglip-b16, or train --stage best, or --stage hdaoe with word vectors."
            )

    def numbers(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.hardware.device)

    def seen_rows(self, labels: Sequence[Label]) -> Tensor:
        """[P] each class's place among the seen ones, or -1."""
        place = {label: row for row, label in enumerate(self.vocabulary.seen)}
        return self.numbers([place.get(label, -1) for label in labels])


@dataclass(frozen=True)
class Examples:
    """Labelled photos of a cached dataset."""

    source: ShardSource

    @cached_property
    def labels(self) -> list[Label]:
        return [self.source.dataset.manifest.labels[row] for row in self.source.rows]

    @cached_property
    def portions(self) -> list[list[Portion]]:
        return list(map(self.source.dataset.manifest.portions_of, self.source.rows))

    @cached_property
    def groups(self) -> list[str]:
        """Photos of one group must stay on one side of any split."""
        return [self.source.dataset.groups[row] for row in self.source.rows]

    @property
    def first_frames(self) -> np.ndarray:
        """[N] whether each photo is the first of its burst, and so the one that counts."""
        bursts = self.source.dataset.bursts
        return np.isin(np.arange(len(self.source)), np.unique([bursts[row] for row in self.source.rows], True)[1])

    @property
    def digests(self) -> list[str]:
        return [self.source.dataset.digests[row] for row in self.source.rows]

    def truth(self, classes: Sequence[Label]) -> np.ndarray:
        """Each photo's place among `classes`."""
        place = {label: index for index, label in enumerate(classes)}
        return np.array([place[label] for label in self.labels])

    def subset(self, places: np.ndarray) -> "Examples":
        return Examples(self.source.subset(places))

    def at(self, rows: Sequence[int]) -> "Examples":
        """Other rows of the same dataset."""
        return Examples(ShardSource(self.source.cache, self.source.dataset, rows, self.source.hardware))

    def sampled(self, most: int) -> np.ndarray:
        """The places of a seeded choice of these, in their order, if they are more than `most`."""
        return np.sort(np.random.default_rng(0).permutation(len(self.source))[:most])

    def sample(self, most: int) -> "Examples":
        return self.subset(self.sampled(most))


@dataclass
class Fit:
    """How fitting went."""

    history: list[dict[str, float | None]] = field(default_factory=list)
    """Each epoch's loss and validation metrics."""
    best_epoch: int = 0
    chosen: dict[str, float] = field(default_factory=dict)
    """What the method chose, to be reported."""
    notes: list[str] = field(default_factory=list)
    """What else the user should be told."""


Loss = Callable[[Features, Tensor], Tensor]
"""Of a batch and its photos' places in `vocabulary.seen`. It must not wait for the device."""
Partners = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""For each training photo, another to put in the second half of its batch."""


@dataclass(frozen=True)
class TrainingData:
    train: Examples
    val: Examples | None
    checkpoints: Path | None = None
    """The folder in which the gradient loop may save its progress."""

    @property
    def labels(self) -> list[Label]:
        """The classes that fitting may know of. Those of the test must shape nothing."""
        return sorted({*self.train.labels, *(self.val.labels if self.val else ())})


class Method(nn.Module, ABC, Generic[L, I]):
    """A way to score photos against classes. `L` is what it makes of the classes, and `I` of a batch of photos."""

    version: ClassVar[int] = 1
    """Raise it when a change to the method changes its results, so that earlier runs are not reused."""
    sections: ClassVar[tuple[type[Section], ...]] = ()
    """All the settings that it reads."""
    parent: ClassVar[str | None] = None
    """The stage whose weights it starts from."""
    compares_backbones: ClassVar[bool] = False
    """Whether it should be offered every cached backbone when the user names none."""
    locates: ClassVar[bool] = False
    """Whether it finds several dishes in a photo, where the others choose one."""
    refines = False
    """Whether scoring a class is dear enough, for each photo, that a shortlist is worth having."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.reads: tuple[FeatureSpec, ...] = (context.spec(),)

    @classmethod
    def build(cls, context: Context) -> "Method":
        """With several backbones, each gets a copy of the method, which starts as it would alone."""
        members = []
        for own in context.each:
            torch.manual_seed(cls.seed(own.config) or 0)
            members.append(cls(own))
        return members[0] if len(members) == 1 else Ensemble(members)

    @classmethod
    def seed(cls, config: Config) -> int | None:
        """The seed that it is fitted with, or None if nothing about it is random."""
        return config.seed

    @classmethod
    def files(cls, config: Config) -> list[str]:
        """Any files that it reads, whose content then counts towards a run's identity."""
        return []

    @abstractmethod
    def fit(self, data: TrainingData) -> Fit:
        """Learn. All that is learned must be in the module's parameters and buffers."""

    @abstractmethod
    def encode_labels(self, labels: Sequence[Label]) -> L:
        """The side of the classes, computed once for any number of photos. They may use words never seen."""

    @abstractmethod
    def encode_images(self, features: Features, classes: L) -> I:
        """The side of the photos: all that `score` needs and that is the same for every column."""

    @abstractmethod
    def score(self, images: I, classes: L, columns: Tensor) -> Tensor:
        """Logits [B, K] in fp32 for the classes numbered `columns` [K]. A refining method also takes [B, K]."""

    def rough_score(self, images: I, classes: L, columns: Tensor) -> Tensor:
        """A cheap stand-in for `score`, to draw up a shortlist."""
        return self.score(images, classes, columns)

    def word_vectors(self) -> tuple[Tensor, Tensor]:
        """Pretrained vectors of the vocabulary's attributes and objects, for judging feasibility."""
        self.context.need_text()
        words, embed = self.context.vocabulary, self.context.text.embed
        attributes, objects = (
            embed([f"a photo of {word}" for word in side]) for side in (words.attributes, words.objects)
        )
        return attributes, objects


class Ensemble(Method[list[Any], list[Any]]):
    """Methods that are each fitted alone, and whose scores are averaged or else summed with `weights`."""

    def __init__(self, members: Sequence[Method], weights: Sequence[float] = ()) -> None:
        super().__init__(members[0].context)
        self.members, self._members = nn.ModuleList(members), members
        self.weights = weights or [1 / len(members)] * len(members)
        self.reads = tuple(dict.fromkeys(spec for member in members for spec in member.reads))
        self.refines = members[0].refines

    def fit(self, data: TrainingData) -> Fit:
        fits = []
        for member in self._members:
            torch.manual_seed(member.seed(member.context.config) or 0)
            fits.append(member.fit(data))
        return fits[0]

    def encode_labels(self, labels: Sequence[Label]) -> list[Any]:
        return [member.encode_labels(labels) for member in self._members]

    def encode_images(self, features: Features, classes: list[Any]) -> list[Any]:
        return [member.encode_images(features, own) for member, own in zip(self._members, classes)]

    def score(self, images: list[Any], classes: list[Any], columns: Tensor) -> Tensor:
        return self._sum([m.score(i, c, columns) for m, i, c in zip(self._members, images, classes)])

    def rough_score(self, images: list[Any], classes: list[Any], columns: Tensor) -> Tensor:
        return self._sum([m.rough_score(i, c, columns) for m, i, c in zip(self._members, images, classes)])

    def _sum(self, scores: list[Tensor]) -> Tensor:
        return torch.stack([weight * part for weight, part in zip(self.weights, scores)]).sum(0)

    def word_vectors(self) -> tuple[Tensor, Tensor]:
        return self._members[0].word_vectors()
