"""HDA-OE's parts: the embeddings (Eqs. 1-3), SDDE (Eqs. 8 and 9), and the synthesis of data, ADDS (Eqs. 6 and 7)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.methods.parts import zeroed
from pipeline.methods.settings import HdaOeSettings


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


class SDDE(nn.Module):
    """The paper leaves the virtual codes undefined. Here each is its embedding plus a small MLP."""

    def __init__(self, settings: HdaOeSettings) -> None:
        super().__init__()
        width, self.tau = settings.width, settings.tau
        self.attribute_code, self.object_code, self.pair_code = (
            nn.Sequential(mlp(inputs * width, width), nn.ReLU(), zeroed(nn.Linear(width, width)))
            for inputs in (1, 1, 2)
        )

    def codes(self, f: Triple) -> Triple:
        """v_a, v_o and v_c."""
        return Triple(
            f.attribute + self.attribute_code(f.attribute),
            f.object + self.object_code(f.object),
            f.pair + self.pair_code(torch.cat([f.object, f.attribute], dim=-1)),
        )

    def forward(self, f: Triple, embeddings: Embeddings) -> Triple:
        """f'_a, f'_o and f'_c."""
        v = self.codes(f)
        # Without τ, the softmax of a unit vector is nearly uniform and Eq. 8 changes nothing.
        attention = (f.pair / self.tau).softmax(-1)
        attribute, object_ = v.attribute + v.attribute * attention, v.object + v.object * attention
        return Triple(attribute, object_, embeddings.label(embeddings.compose(object_, attribute), v.pair))


def draw_partners(truth: np.ndarray, words: np.ndarray, shared: str, generator: np.random.Generator) -> np.ndarray:
    """For each training row, a row of another pair that has the same `shared` word: "object" in the paper.

    Eq. 6 draws that pair with a weight of 1 / its number of photos. A word with just one pair draws from that pair.
    `truth` [N] are places in `words` [P, 2].
    """
    if shared == "both":
        either = [draw_partners(truth, words, side, generator) for side in ("attribute", "object")]
        return np.where(generator.random(len(truth)) < 0.5, *either)
    word = words[:, int(shared == "object")]
    counts = np.bincount(truth, minlength=len(words))
    by_pair, starts = np.argsort(truth, kind="stable"), np.cumsum(counts) - counts
    partners = np.empty(len(truth), dtype=int)
    for pair in np.flatnonzero(counts):
        others = np.flatnonzero((word == word[pair]) & (counts > 0) & (np.arange(len(words)) != pair))
        others = others if len(others) else np.array([pair])
        drawn = generator.choice(others, counts[pair], p=(1 / counts[others]) / (1 / counts[others]).sum())
        partners[by_pair[starts[pair] : starts[pair] + counts[pair]]] = by_pair[
            starts[drawn] + generator.integers(counts[drawn])
        ]
    return partners


class Connector(nn.Module):
    """E_d of Eq. 7: a new feature from two, starting as their mean. Its label is half of each one's."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(mlp(2 * width, width // 2), nn.ReLU(), zeroed(nn.Linear(width // 2, width)))

    def forward(self, own: Tensor, partner: Tensor) -> Tensor:
        return (own + partner) / 2 + self.layers(torch.cat([own, partner], dim=-1))
