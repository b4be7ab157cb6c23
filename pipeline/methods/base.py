"""What training, evaluation and prediction ask of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Config
from pipeline.data.manifest import Pair, Vocabulary
from pipeline.frozen.description import Backbone
from pipeline.hardware import Hardware
from pipeline.methods.language import Language

Inputs = dict[str, Tensor]
"""Some of `pooled` [B, D], a view's name for its tokens [B, T, D], and `hidden-K`."""


@dataclass(frozen=True)
class Context:
    """What a method is built from."""

    config: Config
    vocabulary: Vocabulary
    backbone: Backbone
    language: Language
    hardware: Hardware


@dataclass(frozen=True)
class Targets:
    """The text side of some candidate pairs, computed once for any number of photos."""

    attributes: Tensor
    """[A, D]"""
    objects: Tensor
    """[O, D]"""
    pairs: Tensor
    """[P, D]"""
    words: Tensor
    """[P, 2] each pair's row in `attributes` and in `objects`."""
    extra: dict[str, Any] = field(default_factory=dict)


class Method(nn.Module, ABC):
    """Parameters that require a gradient are the ones that its stage trains."""

    reads: tuple[str, ...] = ("pooled",)
    refines = False
    """Whether scoring a pair is dear enough, for each photo, that a shortlist is worth having."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context = context
        self.training_words = TrainingWords(context.vocabulary, context.hardware.device)

    def prepare(self) -> None:
        """Fill in what comes from pretrained models. A saved run holds it already."""

    def estimate(self, batches: Callable[[], Iterable[Inputs]], labels: Tensor) -> None:
        """Learn what needs no gradient. Each call of `batches` passes over the training photos, in order."""

    def tune(self, scores: Callable[[], np.ndarray], worth: Callable[[np.ndarray], float]) -> None:
        """Choose weights on validation. `scores` scores its photos as the method now stands; `worth` rates that."""

    def conclude(self) -> None:
        """Store what lets the trained method run without those models."""

    def loss(self, inputs: Inputs, labels: Tensor) -> Tensor:
        """`labels` [B] are places in `vocabulary.seen`. Must not wait for the device."""
        raise NotImplementedError

    def partners(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray | None:
        """For each training row, another to put in the second half of its batch, if the method wants one."""
        return None

    @abstractmethod
    def targets(self, pairs: Sequence[Pair]) -> Targets:
        """Pairs may use words outside the vocabulary."""

    @abstractmethod
    def observe(self, inputs: Inputs, targets: Targets) -> Any:
        """The image side: all that `score` needs and that does not depend on the pair."""

    @abstractmethod
    def score(self, observed: Any, targets: Targets, columns: Tensor) -> Tensor:
        """Logits [B, K] in fp32 for the candidates numbered `columns` [K]. A refining method also takes [B, K]."""

    def rough_score(self, observed: Any, targets: Targets, columns: Tensor) -> Tensor:
        """A cheap stand-in for `score`, to draw up a shortlist."""
        return self.score(observed, targets, columns)

    def word_vectors(self) -> tuple[Tensor, Tensor]:
        """Pretrained vectors of the vocabulary's attributes and objects, for judging feasibility."""
        words, embed = self.context.vocabulary, self.context.language.embed
        return embed([f"a photo of {word}" for word in words.attributes]), embed(
            [f"a photo of {word}" for word in words.objects]
        )

    def widen(self, pairs: Sequence[Pair]) -> tuple[list[str], list[str], Tensor]:
        """The vocabulary's attributes and objects, each followed by those new in `pairs`, and the pairs' places."""
        known = self.context.vocabulary
        attributes = list(dict.fromkeys([*known.attributes, *(pair.attribute for pair in pairs)]))
        objects = list(dict.fromkeys([*known.objects, *(pair.object for pair in pairs)]))
        places = Vocabulary(attributes, objects, [], []).number(pairs)
        return attributes, objects, torch.tensor(places, device=self.context.hardware.device)


class TrainingWords:
    """The attributes and objects that occur in training.

    Softmaxes run over these alone. A word that is only ever the wrong answer would be pushed away from every photo.
    """

    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self.vocabulary = Vocabulary.of(vocabulary.seen, ())
        self.labels = torch.tensor(self.vocabulary.number(vocabulary.seen), device=device)
        """[P, 2] each seen pair's place among these words."""
        self.attributes, self.objects = (
            column.unique() for column in torch.tensor(vocabulary.number(vocabulary.seen), device=device).T
        )
        """Their places in the whole vocabulary."""


def cosine(features: Tensor, texts: Tensor) -> Tensor:
    """[B, N] from features [B, D] and texts [N, D], or [B, N, D] for texts of each photo's own. Always fp32."""
    with torch.autocast(features.device.type, enabled=False):
        features, texts = F.normalize(features.float(), dim=-1), texts.float()
        products = features @ texts.T if texts.ndim == 2 else (texts @ features[:, :, None])[..., 0]
        return products / texts.norm(dim=-1).clamp(min=1e-12)


def zeroed(layer: nn.Linear) -> nn.Linear:
    """The last layer of a residual branch, which then starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
