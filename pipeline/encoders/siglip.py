"""SigLIP and SigLIP 2, from transformers' files.

The few layers are written out here, under the library's names for them, because importing the library's own takes
longer than all the rest of a prediction.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from torch import Tensor, nn

from pipeline.encoders.base import ImageEncoder, Packed, TextTower, Token
from pipeline.encoders.description import Backbone, Weights
from pipeline.encoders.vit import BASE, describe_transformer
from pipeline.encoders.weights import assign, loading, quiet_transformers, read_tensors
from pipeline.utils.files import read_json

GELU = {"gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu": "none"}
DEFAULTS = BASE | {
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
    "max_position_embeddings": 64,
    "vocab_size": 32000,
}


def _config(weights: Weights, side: str) -> Any:
    return DEFAULTS | read_json(Path(weights.path) / "config.json").get(f"{side}_config", {})


def describe(name: str, weights: Weights) -> Backbone:
    text_width = _config(weights, "text")["hidden_size"]
    return describe_transformer(
        name, weights, "siglip", _config(weights, "vision"), int(Resampling.BICUBIC), text_width
    )


def _attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int, width: int) -> Tensor:
    shape = (queries.shape[0], -1, heads, width // heads)
    queries, keys, values = (part.reshape(shape).transpose(1, 2) for part in (queries, keys, values))
    return F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)


def _norm(config: Any) -> nn.LayerNorm:
    return nn.LayerNorm(config["hidden_size"], config["layer_norm_eps"])


def _table(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(torch.empty(rows, width))


class Mlp(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.fc1, self.fc2, self.gelu = nn.Linear(width, hidden), nn.Linear(hidden, width), GELU[config["hidden_act"]]

    def forward(self, hidden: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(hidden), approximate=self.gelu))


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.heads, self.width = config["num_attention_heads"], config["hidden_size"]
        # Saved `tail` runs number their adapters in this order.
        names = ("k_proj", "v_proj", "q_proj", "out_proj")
        self.self_attn = nn.ModuleDict({name: nn.Linear(self.width, self.width) for name in names})
        self.mlp, self.layer_norm1, self.layer_norm2 = Mlp(config), _norm(config), _norm(config)

    def forward(self, hidden: Tensor, last: bool = False) -> Tensor:
        """With `last`, only the last position is computed."""
        normed = self.layer_norm1(hidden)
        hidden, asking = (hidden[:, -1:], normed[:, -1:]) if last else (hidden, normed)
        queries, keys, values = (self.self_attn[f"{p}_proj"](x) for p, x in zip("qkv", (asking, normed, normed)))
        hidden = hidden + self.self_attn["out_proj"](_attend(queries, keys, values, self.heads, self.width))
        return hidden + self.mlp(self.layer_norm2(hidden))


def _load(tower: nn.Module, backbone: Backbone, prefix: str) -> None:
    tensors = read_tensors(Path(backbone.weights.path), prefix).items()
    renamed = {key.replace("encoder.layers", "blocks").removeprefix("embeddings."): value for key, value in tensors}
    assign(tower, renamed)


class PoolingHead(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.probe = nn.Parameter(torch.empty(1, 1, config["hidden_size"]))
        self.attention = nn.MultiheadAttention(config["hidden_size"], config["num_attention_heads"])
        self.layernorm, self.mlp = _norm(config), Mlp(config)

    def forward(self, hidden: Tensor, patches: bool) -> Tensor:
        """The pooled vector, and with `patches` each patch's result if it went through the head alone.

        Attention over a single token returns that token's value.
        """
        attention, width = self.attention, self.attention.embed_dim
        weights, biases = (
            [part[start : start + width] for start in (0, width, 2 * width)]
            for part in (attention.in_proj_weight, attention.in_proj_bias)
        )
        inputs = (self.probe.expand(hidden.shape[0], -1, -1).contiguous(), hidden, hidden)
        query, keys, values = map(F.linear, inputs, weights, biases)
        pooled = _attend(query, keys, values, attention.num_heads, width)
        tokens = attention.out_proj(torch.cat([pooled, values], dim=1) if patches else pooled).to(self.probe.dtype)
        return tokens + self.mlp(self.layernorm(tokens))


class Images(ImageEncoder):
    """SigLIP has no CLS token and no projection: its pooling head leads into the joint space."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        with loading(backbone.name):
            config = _config(backbone.weights, "vision")
            with torch.device("meta"):
                self.patch_embedding = nn.Conv2d(3, backbone.width, config["patch_size"], config["patch_size"])
                self.position_embedding = _table(backbone.grid**2, backbone.width)
                self.blocks = nn.ModuleList(Block(config) for _ in range(backbone.blocks))
                self.post_layernorm, self.head = _norm(config), PoolingHead(config)
            _load(self, backbone, "vision_model.")

    def embed(self, images: Tensor) -> Tensor:
        return (self.patch_embedding(images).flatten(2).transpose(1, 2) + self.position_embedding.weight).contiguous()

    def project(self, hidden: Tensor) -> Tensor:
        return self.head(self.post_layernorm(hidden), patches=True)

    def pool(self, hidden: Tensor) -> Tensor:
        return self.head(self.post_layernorm(hidden), patches=False)[:, 0]


class Text(TextTower):
    """Attends both ways and reads its last position, so every prompt is padded to full length and none is masked."""

    def __init__(self, backbone: Backbone) -> None:
        from transformers import AutoTokenizer

        super().__init__()
        with loading(backbone.name):
            config, width = _config(backbone.weights, "text"), backbone.text_width
            with torch.device("meta"):
                self.token_embedding = _table(config["vocab_size"], width)
                self.position_embedding = _table(config["max_position_embeddings"], width)
                self.blocks = nn.ModuleList(Block(config) for _ in range(config["num_hidden_layers"]))
                self.final_layer_norm, self.head = _norm(config), nn.Linear(width, backbone.width)
            _load(self, backbone, "text_model.")
        with loading(backbone.name), quiet_transformers():
            self.tokenizer = AutoTokenizer.from_pretrained(backbone.weights.path, trust_remote_code=False)
        self.longest = config["max_position_embeddings"] - 1

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text.lower(), add_special_tokens=False, verbose=False)["input_ids"]

    def pack(self, prompts: Sequence[Sequence[Token]]) -> Packed:
        end, pad = (self.tokenizer.eos_token_id, 0), (self.tokenizer.pad_token_id, 0)
        rows = [[*prompt, end, *[pad] * (self.longest - len(prompt))] for prompt in prompts]
        table = torch.tensor(rows, device=self.token_embedding.weight.device)
        ends = torch.arange(1, len(rows) + 1, device=table.device) * table.shape[1] - 1
        return Packed(table[..., 0], table[..., 1], ends)

    def forward(self, embeddings: Tensor, packed: Packed) -> Tensor:
        hidden = embeddings + self.position_embedding.weight
        for block in self.blocks:
            hidden = block(hidden, last=block is self.blocks[-1])
        return self.head(self.final_layer_norm(hidden[:, -1]))
