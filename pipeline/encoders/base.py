"""What every family of backbones provides. Axes: B batch, T tokens, D width."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pipeline.encoders.description import Backbone


class Standardize(nn.Module):
    """Pixels [B, S, S, 3] in 0..255 to a model's input [B, 3, S, S]."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels.to(self.mean.dtype) - self.mean) / self.std).permute(0, 3, 1, 2)


def backbone_advice(failed: str) -> str:
    """What to try when the backbone of that name cannot be loaded."""
    other = "clip-l14" if "siglip" in failed.lower() else "siglip-b16"
    return (
        f"To go on, give a local folder with --backbone DIR, or choose another backbone such as --backbone {other}. "
        "Fewer views (--views original) need no mask or depth model."
    )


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

    def forward(self, pixels: Tensor, tails: Sequence[int] = (), patches: bool = True) -> tuple[Tensor, ...]:
        """Tokens of pixels [B, S, S, 3] in 0..255, then for each k in `tails` the state before the last k blocks.

        Without `patches`, the tokens are the pooled vector alone, [B, 1, D].
        """
        # Embedding is cheap, and rounding there causes half of bfloat16's error in the tokens.
        with torch.autocast(pixels.device.type, enabled=False):
            hidden, kept = self.embed(self.standardize(pixels)), {}
        for index, block in enumerate(self.blocks):
            if (left := len(self.blocks) - index) in tails:
                kept[left] = hidden
            hidden = block(hidden)
        return self.project(hidden) if patches else self.pool(hidden)[:, None], *(kept[k] for k in tails)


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
