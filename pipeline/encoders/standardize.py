"""The input scaling that a model was trained with."""

import torch
from torch import Tensor, nn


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
