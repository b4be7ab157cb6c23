"""What an ingredient is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.methods.closed_form import ClosedFormSettings


@dataclass(frozen=True)
class ClassTexts:
    """Some classes, as an ingredient is told of them."""

    texts: Tensor
    """[P, D]"""
    leaning: Tensor
    """[P, D] the same texts, leaning towards their objects', which say most about how a class looks."""
    attributes: Tensor
    """[A, D] the texts of the words."""
    objects: Tensor
    words: Tensor
    """[P, 2] each class's attribute and object. Those of the vocabulary have the same places in every call."""
    rows: Tensor
    """[P] each class's place among the seen ones, or -1."""


class Ingredient(nn.Module, ABC):
    """It reads one vector a photo. Its buffers take their shapes when it is fitted or loaded."""

    scores: ClassVar[tuple[str, ...]]
    """What its scores are called in the report of the blend."""
    expected: ClassVar[float] = 0.0
    """The weight that its first score is given until held-out photos show otherwise, in standard deviations."""
    needs_text: ClassVar[bool] = False
    reads_photo: ClassVar[bool] = True
    """If not, it is the same for every backbone."""
    bulky: ClassVar[bool] = False
    """Whether it makes a run and its export much larger, so that it must clearly help to be kept."""

    def __init__(self, ridges: ClosedFormSettings) -> None:
        super().__init__()
        self.ridges = ridges
        self.register_load_state_dict_pre_hook(_take_shapes)

    def keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)

    @abstractmethod
    def fit(self, vectors: Tensor, truth: Tensor, seen: ClassTexts) -> None:
        """`truth` [N] are places in `seen`, some of which may have no photo."""

    @abstractmethod
    def encode_labels(self, classes: ClassTexts) -> Any: ...

    def encode_images(self, vectors: Tensor) -> Any:
        return vectors

    def score(self, images: Any, classes: Any, columns: Tensor) -> list[Tensor]:
        """Each is [B, K], or [K] if it is the same for all photos. By default, the product of the two sides."""
        return [images @ classes[columns].T if classes.ndim == 2 else classes[columns]]


def _take_shapes(module: Ingredient, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    module.keep(**{key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)})


def lookup(table: Tensor, places: Tensor) -> Tensor:
    """Rows of a table, with zeros for places outside it."""
    inside = (places >= 0) & (places < len(table))
    return F.pad(table, (0, 0) * (table.ndim - 1) + (0, 1)).index_select(0, torch.where(inside, places, len(table)))


def even_sample(truth: Tensor, most: int) -> Tensor:
    """Up to `most` rows, taken from each class in turn, so that a rare class keeps its photos."""
    shuffled = torch.randperm(len(truth), generator=torch.Generator().manual_seed(0)).to(truth.device)
    classes, order = truth[shuffled].sort(stable=True)
    turns = torch.arange(len(truth), device=truth.device) - torch.searchsorted(classes, classes)
    return shuffled[order][turns.argsort(stable=True)[:most]]
