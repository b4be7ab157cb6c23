"""Eqs. 8 and 9: subclass-driven discriminative embedding."""

import torch
from torch import nn

from pipeline.methods.hdaoe.embeddings import Embeddings, Triple, mlp
from pipeline.methods.hdaoe.settings import HdaOeSettings
from pipeline.methods.parts import zeroed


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
