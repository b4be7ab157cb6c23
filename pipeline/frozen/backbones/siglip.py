"""SigLIP, through transformers."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from torch import Tensor, nn

from pipeline.files import read_json
from pipeline.frozen.backbones import hub
from pipeline.frozen.backbones.base import ImageEncoder, Packed, TextTower, Token
from pipeline.frozen.description import Backbone, Weights
from pipeline.frozen.weights import from_pretrained, loading


def describe(name: str, weights: Weights) -> Backbone:
    config = read_json(Path(weights.path) / "config.json")
    vision, text = config.get("vision_config", {}), hub.BASE | config.get("text_config", {})
    return hub.describe(name, weights, "siglip", vision, int(Resampling.BICUBIC), text["hidden_size"])


class Images(ImageEncoder):
    def __init__(self, backbone: Backbone) -> None:
        from transformers import SiglipVisionModel

        super().__init__(backbone)
        model = from_pretrained(SiglipVisionModel, backbone.weights)
        self.embeddings, self.blocks = model.embeddings, model.encoder.layers
        self.norm, self.head = model.post_layernorm, model.head

    def embed(self, images: Tensor) -> Tensor:
        return self.embeddings(images)

    def step(self, block: nn.Module, hidden: Tensor) -> Tensor:
        return block(hidden, None)

    def project(self, hidden: Tensor) -> Tensor:
        """SigLIP has no CLS token and no projection: its pooling head leads into the joint space.

        Each patch goes through that head alone. Attention over a single token returns that token's value.
        """
        pooled, values = self._attend(hidden)
        return self._finish(torch.cat([pooled, values], dim=1))

    def pool(self, hidden: Tensor) -> Tensor:
        return self._finish(self._attend(hidden)[0])[:, 0]

    def _attend(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What the head's probe gathers [B, 1, D], and each patch's value [B, T, D].

        Calling the head would do, but `nn.MultiheadAttention` copies frozen weights once for every token.
        """
        hidden, attention = self.norm(hidden), self.head.attention
        inputs = (self.head.probe.expand(len(hidden), -1, -1).contiguous(), hidden, hidden)
        projected = list(map(F.linear, inputs, attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)))
        heads = (part.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for part in projected)
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2), projected[2]

    def _finish(self, gathered: Tensor) -> Tensor:
        tokens = self.head.attention.out_proj(gathered).to(self.norm.weight.dtype)
        return tokens + self.head.mlp(self.head.layernorm(tokens))


class Text(TextTower):
    """Attends both ways and reads its last position, so every prompt is padded to full length and none is masked."""

    def __init__(self, backbone: Backbone) -> None:
        from transformers import AutoTokenizer, SiglipTextModel

        super().__init__()
        self.model = from_pretrained(SiglipTextModel, backbone.weights)
        with loading(backbone.name):
            self.tokenizer = AutoTokenizer.from_pretrained(backbone.weights.path, trust_remote_code=False)
        self.token_embedding = self.model.embeddings.token_embedding
        self.longest = self.model.config.max_position_embeddings - 1

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text.lower(), add_special_tokens=False)["input_ids"]

    def pack(self, prompts: Sequence[Sequence[Token]]) -> Packed:
        end, pad = (self.tokenizer.eos_token_id, 0), (self.tokenizer.pad_token_id, 0)
        rows = [[*prompt, end, *[pad] * (self.longest - len(prompt))] for prompt in prompts]
        table = torch.tensor(rows, device=self.token_embedding.weight.device)
        ends = torch.arange(1, len(rows) + 1, device=table.device) * table.shape[1] - 1
        return Packed(table[..., 0], table[..., 1], ends)

    def forward(self, embeddings: Tensor, packed: Packed) -> Tensor:
        hidden = self.model.embeddings(inputs_embeds=embeddings)
        for block in self.model.encoder.layers:
            hidden = block(hidden, None)
        return self.model.head(self.model.final_layer_norm(hidden[:, -1]))
