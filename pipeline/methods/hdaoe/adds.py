"""Eqs. 6 and 7: attribute-driven data synthesis."""

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.methods.hdaoe.embeddings import mlp
from pipeline.methods.parts import zeroed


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

    def forward(self, anchor: Tensor, partner: Tensor) -> Tensor:
        return (anchor + partner) / 2 + self.layers(torch.cat([anchor, partner], dim=-1))
