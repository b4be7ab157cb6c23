"""What every family of backbones provides. Axes: B batch, T tokens, D width."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pipeline.frozen.frame import Frame, Standardize
from pipeline.frozen.weights import Weights

WAYS_ON = (
    "Ways on: give a local folder with --backbone DIR, or choose another backbone such as --backbone siglip-b16. "
    "Fewer views (--views original) need no mask or depth model."
)


@dataclass(frozen=True)
class Backbone:
    """All that is known of a backbone without loading it."""

    name: str
    family: str
    weights: Weights
    frame: Frame
    mean: list[float]
    std: list[float]
    grid: int
    width: int
    hidden_width: int
    blocks: int
    text_width: int
    """The width of the text tower's token embeddings; 0 without a text tower."""
    architecture: dict[str, Any]

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Backbone":
        return cls(**{**saved, "weights": Weights(**saved["weights"]), "frame": Frame(**saved["frame"])})

    @property
    def has_text(self) -> bool:
        return self.text_width > 0

    @property
    def identity(self) -> list[Any]:
        """What shapes its output. Not its name or place: the same weights elsewhere are the same backbone."""
        frame = [self.frame.size, self.frame.crop, self.frame.resample]
        return [self.family, self.weights.digest, frame, self.mean, self.std, self.architecture]


class ImageEncoder(nn.Module, ABC):
    """E_v and W_g of SalientFusion's Eq. 6, open between its blocks."""

    blocks: nn.ModuleList

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.standardize = Standardize(backbone.mean, backbone.std)

    @abstractmethod
    def embed(self, images: Tensor) -> Tensor:
        """Standardised images [B, 3, S, S] to the input of the first block."""

    @abstractmethod
    def project(self, hidden: Tensor) -> Tensor:
        """The last block's output to tokens [B, T, D]: the pooled vector, then the patches row by row."""

    def pool(self, hidden: Tensor) -> Tensor:
        """Token 0 of `project` alone, [B, D]."""
        return self.project(hidden[:, :1])[:, 0]

    def step(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return block(hidden)

    def forward(self, pixels: Tensor, tails: Collection[int] = ()) -> tuple[Tensor, dict[int, Tensor]]:
        """Tokens of pixels [B, S, S, 3] in 0..255, and for each k in `tails` the state before the last k blocks."""
        hidden, kept = self.embed(self.standardize(pixels)), {}
        for index, block in enumerate(self.blocks):
            if (left := len(self.blocks) - index) in tails:
                kept[left] = hidden
            hidden = self.step(block, hidden)
        return self.project(hidden), kept


Token = tuple[int, int]
"""A token id, and the row of a learned offset to add to its embedding (0 for none)."""


@dataclass(frozen=True)
class Packed:
    """Prompts laid out as C rows of M tokens, ready for a text tower."""

    ids: Tensor
    slots: Tensor
    ends: Tensor
    """[prompts] where in the flattened rows each prompt's feature is read."""
    positions: Tensor | None = None
    visible: Tensor | None = None
    """[C, M, M] which tokens each token attends to."""


class TextTower(nn.Module, ABC):
    """E_t, taking embeddings so that prompts can be learned through it."""

    token_embedding: nn.Embedding
    longest: int
    """The most tokens that a prompt may have."""

    @abstractmethod
    def tokenize(self, text: str) -> list[int]:
        """Token ids, without start, end or padding."""

    @abstractmethod
    def pack(self, prompts: Sequence[Sequence[Token]]) -> Packed: ...

    @abstractmethod
    def forward(self, embeddings: Tensor, packed: Packed) -> Tensor:
        """Embeddings [C, M, width] of `packed.ids` to one feature for each prompt, [prompts, D]."""
