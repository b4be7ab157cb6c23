"""What turns features into answers over a menu. `predict`, `evaluate` and `export` all run one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.features.source import Features, FeatureSource
from pipeline.methods.base import Examples
from pipeline.methods.scorer import finite
from pipeline.model.item import MenuItem
from pipeline.model.model import Model
from pipeline.scoring.graded import Graded, GradedTrays
from pipeline.scoring.prediction import Answers, Dish
from pipeline.scoring.transduction import adapt, check_size
from pipeline.utils.errors import PipelineError


class Head(ABC):
    outputs: ClassVar[tuple[str, ...]] = ("probabilities", "off_menu")
    model: Model
    items: Sequence[MenuItem]

    @abstractmethod
    def __call__(self, features: Features, scores: Tensor | None = None) -> tuple[Tensor, ...]:
        """The `outputs`, with the probabilities as logarithms.

        `scores` are the method's for the classes of its training, if they are known already.
        """

    @abstractmethod
    def grade(
        self,
        photos: Examples,
        known: Mapping[Label, Label] | None = None,
        transductive: bool = False,
        scores: np.ndarray | None = None,
    ) -> Graded | GradedTrays:
        """The answers beside the photos' labels. Those of another dataset are `known` by the menu's."""

    @cached_property
    def dishes(self) -> list[Dish]:
        return [item.dish for item in self.items]

    def places(self, known: Mapping[Label, Label] | None) -> dict[Label, int]:
        place = {item.label: column for column, item in enumerate(self.items)}
        return place if known is None else {theirs: place[ours] for theirs, ours in known.items()}

    def recalls(self, scores: np.ndarray | None) -> bool:
        """Whether it needs no more of the method than these scores."""
        return False

    def stream(
        self, source: FeatureSource, transductive: bool = False, scores: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """The outputs for each batch of some photos. If they are to inform one another, they are one batch."""
        model, start, batches = self.model, 0, []
        if transductive and model.method.locates:
            raise PipelineError("Trays are answered one by one. Leave out --transductive.")
        for features in source.stream(model.pooled if self.recalls(scores) else model.reads):
            rows = slice(start, start := start + len(features[model.pooled[0]]))
            logs, *rest = self(features, None if scores is None else model.context.numbers(scores[rows]))
            batch = finite(logs.cpu().numpy()).astype(float), *(each.cpu().numpy() for each in rest)
            if transductive:
                check_size(start, len(self.items))
                batches.append((*batch, model.whiten(features).cpu().numpy()))
            else:
                yield batch
        if batches:
            every, flags, vectors = map(np.concatenate, zip(*batches))
            yield adapt(every, vectors), flags

    def answers(self, logs: np.ndarray, *rest: np.ndarray, top: int = 5) -> Answers:
        return Answers.of(np.exp(logs), *rest, unsure_below=self.model.calibration.threshold, top=top)
