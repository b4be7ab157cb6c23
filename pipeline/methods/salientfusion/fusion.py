"""SalientFusion's visual parts: SalientFormer (Eqs. 7 and 8), DebiasAT (Eqs. 9 and 10) and the decomposers."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.methods.parts import zeroed
from pipeline.methods.settings import DebiasSettings, FusionSettings
from pipeline.utils.errors import PipelineError

Inputs = dict[str, Tensor]
"""The pooled vector [B, D] under `pooled`, and each view's tokens [B, T, D] under the view's name."""

# Adam moves a parameter by about the learning rate a step. At 5e-5, an unscaled gate would stay where it began.
GATE_SPEED = 50.0


class Memory(NamedTuple):
    """A photo's tokens as the keys and values that queries attend to."""

    keys: Tensor
    values: Tensor
    projected: bool = False
    """If so they are [B, heads, T, D / heads], and otherwise the tokens themselves, [B, T, D]."""


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise PipelineError(f"The tokens are {width} wide, which {heads} heads do not divide. Set another number.")
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def remember(self, keys: Tensor, values: Tensor) -> Memory:
        """Project keys and values [B, T, D] once, for any number of calls."""
        return Memory(self._split(self.key(keys)), self._split(self.value(values)), projected=True)

    def forward(self, queries: Tensor, memory: Memory) -> Tensor:
        """[B, N, D] from queries [B, N, D], or [N, D] that all photos share."""
        if not memory.projected:
            return self.folded(queries, memory.keys, memory.values)[0]
        heads = self._split(self.query(queries)).expand(memory.keys.shape[0], -1, -1, -1)
        return self.out(F.scaled_dot_product_attention(heads, memory.keys, memory.values).transpose(1, 2).flatten(2))

    def folded(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The same output from tokens [B, T, D], which is far cheaper for a few queries, and weights [B, N, heads, T].

        The key projection is folded into the queries and the values are averaged before theirs, so no token is ever
        multiplied by a D × D matrix. The key bias moves all of a head's logits alike, and drops out.
        """
        width, count = self.query.out_features, queries.shape[-2]
        key_weight, value_weight = (layer.weight.view(self.heads, -1, width) for layer in (self.key, self.value))
        heads = self.query(queries).reshape(-1, count, self.heads, width // self.heads) * (width // self.heads) ** -0.5
        folded = torch.einsum("bnhe,hed->bnhd", heads, key_weight).flatten(1, 2)
        weights = (folded @ keys.transpose(1, 2)).softmax(-1)
        mixed = torch.einsum("bnhd,hed->bnhe", (weights @ values).reshape(-1, count, self.heads, width), value_weight)
        return self.out(mixed.flatten(2) + self.value.bias), weights.reshape(-1, count, self.heads, keys.shape[1])

    def _split(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(*tokens.shape[:-1], self.heads, -1).transpose(-2, -3)


class SalientFormer(nn.Module):
    """By default Eq. 8 is added to the original tokens, starting from zero.

    As printed (`residual` off) it replaces them, and with them their alignment with text.
    """

    def __init__(self, width: int, settings: FusionSettings) -> None:
        super().__init__()
        self.alpha, self.residual = settings.alpha, settings.residual
        self.attention = Attention(width, settings.heads)
        if self.residual:
            zeroed(self.attention.out)

    def gate(self, inputs: Inputs, queries: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Eq. 7: Q and K. With one of foreground and depth, it is both; with neither, the original is."""
        if "foreground" in inputs and "depth" in inputs:
            foreground, depth = inputs["foreground"], inputs["depth"]
            query = torch.lerp(foreground[:, queries], depth[:, queries], self.alpha)
            return query, torch.lerp(depth, foreground, self.alpha)
        view = next(inputs[name] for name in ("foreground", "depth", "original") if name in inputs)
        return view[:, queries], view

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Eq. 8: x_s^CLS [B, D] and all of x_s [B, T, D]."""
        (queries, keys), original = self.gate(inputs), inputs["original"]
        attended = self.attention(queries, self.attention.remember(keys, original))
        if self.residual:
            return inputs["pooled"] + attended[:, 0], original + attended
        return attended[:, 0], attended

    def summary(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """x_s^CLS alone, which is far cheaper, and where it looked [B, T]."""
        query, keys = self.gate(inputs, slice(1))
        attended, weights = self.attention.folded(query, keys, inputs["original"])
        return inputs["pooled"] + attended[:, 0] if self.residual else attended[:, 0], weights[:, 0].mean(1)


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

    def remember(self, tokens: Tensor, texts: int | None) -> Memory:
        """For so many texts a photo, or for any number. Projecting the tokens pays only if there are many."""
        count, width = tokens.shape[1:]
        if texts and texts * (width + count * self.attention.heads) < count * width:
            return Memory(tokens, tokens)
        return self.attention.remember(tokens, tokens)

    def forward(self, texts: Tensor, memory: Memory, branch: int) -> Tensor:
        """t_s [B, N, D] from unit texts [N, D] or [B, N, D]."""
        mixed = self.first_norm(texts + self.attention(texts, memory))
        refined = self.second_norm(mixed + self.feed_forward(mixed))
        # A LayerNorm's output is about √D long, which would swamp the unit text whatever λ is.
        return texts + self.gates[branch] * (F.normalize(refined, dim=-1) if self.normalize else refined)


class Decomposer(nn.Module):
    """Residual, so that it starts from the backbone's alignment with text."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width // 2), nn.GELU(), zeroed(nn.Linear(width // 2, width)))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features)
