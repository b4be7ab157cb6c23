"""Eqs. 9 and 10: DebiasAT bends each text feature towards what the photo shows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.methods.parts import zeroed
from pipeline.methods.salientfusion.attention import Attention
from pipeline.methods.salientfusion.settings import DebiasSettings

# Adam moves a parameter by about the learning rate a step. At 5e-5, an unscaled gate would stay where it began.
GATE_SPEED = 50.0

Memory = tuple[Tensor, Tensor]
"""A photo's tokens as the keys and values that the texts attend to."""


class DebiasAT(nn.Module):
    """One block serves the three branches, each with its own gate λ."""

    def __init__(self, width: int, settings: DebiasSettings) -> None:
        super().__init__()
        hidden, self.normalize = width * settings.expansion, settings.normalize
        self.attention = Attention(width, settings.heads)
        zeroed(self.attention.out)
        self.feed_forward = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), zeroed(nn.Linear(hidden, width)))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.gate = nn.Parameter(torch.full((3,), math.log(settings.gate / (1 - settings.gate)) / GATE_SPEED))

    @property
    def gates(self) -> Tensor:
        """λ in (0, 1) for the attribute, object and pair branches."""
        return (GATE_SPEED * self.gate).sigmoid()

    def remember(self, tokens: Tensor) -> Memory:
        return self.attention.remember(tokens, tokens)

    def forward(self, texts: Tensor, memory: Memory, branch: int) -> Tensor:
        """t_s [B, N, D] from unit texts [N, D] or [B, N, D]."""
        mixed = self.first_norm(texts + self.attention(texts, memory))
        refined = self.second_norm(mixed + self.feed_forward(mixed))
        # A LayerNorm's output is about √D long, which would swamp the unit text whatever λ is.
        return texts + self.gates[branch] * (F.normalize(refined, dim=-1) if self.normalize else refined)
