"""Small pieces that several methods use."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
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


class Estimated(nn.Module):
    """A module whose tensors take their shapes when it is fitted or loaded."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(Estimated._take_shapes)

    def keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def _take_shapes(self, state: Mapping[str, Tensor], prefix: str, *_: object) -> None:
        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        self.keep(**{name: value for name, value in own.items() if "." not in name})

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


def lookup(table: Tensor, places: Tensor) -> Tensor:
    """Rows of a table, with zeros for places outside it."""
    inside = (places >= 0) & (places < len(table))
    return F.pad(table, (0, 0) * (table.ndim - 1) + (0, 1)).index_select(0, torch.where(inside, places, len(table)))


def tensor_bytes(tensors: Mapping[str, Tensor]) -> bytes:
    return save({name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()})
