"""Small pieces that several methods use."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Vocabulary


class TrainingWords:
    """The attributes and objects that occur in training.

    Softmaxes run over these alone. A word that is only ever the wrong answer would be pushed away from every photo.
    """

    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        self.vocabulary = Vocabulary.of(vocabulary.seen)
        self.places = torch.tensor(self.vocabulary.number(vocabulary.seen), device=device)
        """[P, 2] each seen class's place among these words."""
        self.attributes, self.objects = (
            column.unique() for column in torch.tensor(vocabulary.number(vocabulary.seen), device=device).T
        )
        """Their places in the whole vocabulary."""


def cosine(features: Tensor, texts: Tensor) -> Tensor:
    """[B, N] from features [B, D] and texts [N, D], or [B, N, D] for texts of each photo's own. Always fp32."""
    with torch.autocast(features.device.type, enabled=False):
        features, texts = F.normalize(features.float(), dim=-1), texts.float()
        products = features @ texts.T if texts.ndim == 2 else (texts @ features[:, :, None])[..., 0]
        return products / texts.norm(dim=-1).clamp(min=1e-12)


def zeroed(layer: nn.Linear) -> nn.Linear:
    """The last layer of a residual branch, which then starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
