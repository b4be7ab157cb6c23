"""Eqs. 1-3: the baseline's visual and word embeddings."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.methods.hdaoe.settings import HdaOeSettings


class Triple(NamedTuple):
    """One embedding [..., width] in each of the three spaces."""

    attribute: Tensor
    object: Tensor
    pair: Tensor


def mlp(*widths: int, dropout: float | None = None) -> nn.Sequential:
    """Linear layers with ReLU between; with `dropout`, also layer normalisation and dropout."""
    layers: list[nn.Module] = [nn.Linear(widths[0], widths[1])]
    for before, after in pairwise(widths[1:]):
        between = [nn.ReLU()] if dropout is None else [nn.LayerNorm(before), nn.ReLU(), nn.Dropout(dropout)]
        layers += [*between, nn.Linear(before, after)]
    return nn.Sequential(*layers)


class Embeddings(nn.Module):
    def __init__(self, feature_width: int, settings: HdaOeSettings) -> None:
        super().__init__()
        width, hidden = settings.width, settings.hidden
        self.attribute_encoder = mlp(feature_width, hidden, hidden, width, dropout=settings.dropout)
        self.object_encoder = mlp(feature_width, hidden, hidden, width, dropout=settings.dropout)
        self.composite_encoder = mlp(2 * width, width)
        self.label_network = mlp(2 * width, hidden, hidden, width)

    def forward(self, features: Tensor, shortcuts: Sequence[Tensor | float] = (0, 0)) -> Triple:
        """Eqs. 1 and 2: f_a, f_o and f_c from f_cls [B, D]. `shortcuts` are added to what E_a and E_o give."""
        attribute = F.normalize(self.attribute_encoder(features) + shortcuts[0], dim=-1)
        object_ = F.normalize(self.object_encoder(features) + shortcuts[1], dim=-1)
        return Triple(attribute, object_, F.normalize(self.compose(object_, attribute), dim=-1))

    def compose(self, object_: Tensor, attribute: Tensor) -> Tensor:
        """E_c(Concat[·, ·])"""
        return self.composite_encoder(torch.cat([object_, attribute], dim=-1))

    def label(self, first: Tensor, second: Tensor) -> Tensor:
        """g(Concat[·, ·]). Of w_o and w_a, that is Eq. 3."""
        return self.label_network(torch.cat([first, second], dim=-1))
