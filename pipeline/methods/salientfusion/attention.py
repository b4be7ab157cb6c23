"""M: multi-head attention, as Eqs. 8 and 9 use it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.utils.errors import PipelineError


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise PipelineError(f"The tokens are {width} wide, which {heads} heads do not divide. Set another number.")
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def remember(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Project keys and values [B, T, D] once, for any number of calls."""
        return self._split(self.key(keys)), self._split(self.value(values))

    def forward(self, queries: Tensor, memory: tuple[Tensor, Tensor]) -> Tensor:
        """[B, N, D] from queries [B, N, D], or [N, D] that all photos share."""
        heads = self._split(self.query(queries)).expand(memory[0].shape[0], -1, -1, -1)
        return self.out(F.scaled_dot_product_attention(heads, *memory).transpose(1, 2).flatten(2))

    def single(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The output [B, D] for one query [B, D] a photo, and its weights [B, heads, T].

        The key projection is folded into the query and the values are averaged before theirs, so no token is ever
        multiplied by a D × D matrix. The key bias moves all of a head's logits alike, and drops out.
        """
        key_weight, value_weight = (
            layer.weight.view(self.heads, -1, layer.in_features) for layer in (self.key, self.value)
        )
        heads = self.query(query).reshape(query.shape[0], self.heads, -1)
        folded = torch.einsum("bhe,hed->bhd", heads * (self.query.out_features // self.heads) ** -0.5, key_weight)
        weights = (folded @ keys.transpose(1, 2)).softmax(-1)
        mixed = torch.einsum("bhd,hed->bhe", weights @ values, value_weight)
        return self.out(mixed.flatten(1) + self.value.bias), weights

    def _split(self, tokens: Tensor) -> Tensor:
        return tokens.reshape(*tokens.shape[:-1], self.heads, -1).transpose(-2, -3)
