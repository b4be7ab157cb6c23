"""Eqs. 7 and 8: foreground and depth decide where to look in the original."""

import torch
from torch import Tensor, nn

from pipeline.methods.parts import zeroed
from pipeline.methods.salientfusion.attention import Attention
from pipeline.methods.salientfusion.settings import FusionSettings

Inputs = dict[str, Tensor]
"""The pooled vector [B, D] under `pooled`, and each view's tokens [B, T, D] under the view's name."""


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
        attended, weights = self.attention.single(query[:, 0], keys, inputs["original"])
        return inputs["pooled"] + attended if self.residual else attended, weights.mean(1)
