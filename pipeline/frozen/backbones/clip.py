"""CLIP and its kin, through open_clip."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor, nn

from pipeline.errors import PipelineError
from pipeline.files import read_json
from pipeline.frozen.backbones.base import WAYS_ON, ImageEncoder, Packed, TextTower, Token
from pipeline.frozen.description import Backbone, Weights
from pipeline.frozen.frame import Frame
from pipeline.frozen.weights import find_weights, loading, read_tensors, weights_at

ROW_TOKENS = 128


def describe(name: str, weights: Weights) -> Backbone:
    """A folder as open_clip saves it."""
    config = read_json(Path(weights.path) / "open_clip_config.json")
    return _describe(name, weights, config["model_cfg"], config.get("preprocess_cfg", {}))


def describe_named(name: str, architecture: str, source: str) -> Backbone:
    """One of open_clip's architectures, with a pretrained tag or a checkpoint file."""
    import open_clip

    if architecture not in open_clip.list_models():
        raise PipelineError(f"open_clip has no architecture {architecture!r}; open_clip.list_models() names them.")
    model, pretrained = open_clip.get_model_config(architecture), open_clip.get_pretrained_cfg(architecture, source)
    if pretrained:
        # The activation belongs to the weights: OpenAI's load under plain GELU too, and then give wrong tokens.
        model["quick_gelu"] = pretrained.get("quick_gelu", False)
        _check_supported(name, model)
        label = f"{name} (open_clip {architecture}, {source} weights)"
        with loading(label, WAYS_ON):
            weights = weights_at(label, Path(open_clip.download_pretrained(pretrained)))
    elif Path(source).expanduser().is_file():
        weights = find_weights(source, WAYS_ON)
    else:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture))
        raise PipelineError(f"Backbone {name!r} names no weights. Write {architecture}:FILE, or a tag from: {tags}.")
    return _describe(name, weights, model, pretrained)


def _check_supported(name: str, model: dict[str, Any]) -> None:
    vision, text = model["vision_cfg"], model["text_cfg"]
    unusual_images = "timm_model_name" in vision or vision.get("attentional_pool") or "patch_size" not in vision
    unusual_text = {"hf_model_name", "hf_tokenizer_name", "embed_cls", "no_causal_mask", "pool_type"} & set(text)
    if unusual_images or unusual_text or not isinstance(vision["layers"], int) or vision.get("pool_type") == "none":
        raise PipelineError(
            f"Backbone {name!r} is not one of open_clip's own ViTs with CLIP's causal text tower. "
            "For SigLIP, name its transformers model, such as google/siglip-base-patch16-224."
        )


def _describe(name: str, weights: Weights, model: dict[str, Any], preprocessing: dict[str, Any]) -> Backbone:
    from open_clip.constants import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD

    _check_supported(name, model)
    vision = model["vision_cfg"]
    size = vision.get("image_size", 224)
    resample = Resampling[preprocessing.get("interpolation", "bicubic").upper()]
    return Backbone(
        name=name,
        family="open_clip",
        weights=weights,
        frame=Frame(size, crop=preprocessing.get("resize_mode") != "squash", resample=int(resample)),
        mean=list(preprocessing.get("mean", OPENAI_DATASET_MEAN)),
        std=list(preprocessing.get("std", OPENAI_DATASET_STD)),
        grid=size // vision["patch_size"],
        width=model["embed_dim"],
        hidden_width=vision["width"],
        blocks=vision["layers"],
        text_width=model["text_cfg"].get("width", 512),
        architecture={"vision": vision, "text": model["text_cfg"], "quick_gelu": model.get("quick_gelu", False)},
    )


def _load_tower(backbone: Backbone, side: str) -> Any:
    """Half of the model, so that training never holds the image encoder."""
    from open_clip.model import _build_text_tower, _build_vision_tower

    build = _build_vision_tower if side == "vision" else _build_text_tower
    with loading(backbone.name):
        with torch.device("meta"):
            tower = build(backbone.width, backbone.architecture[side], backbone.architecture["quick_gelu"])
        tensors = read_tensors(Path(backbone.weights.path))
        if side == "vision":
            state = {key.removeprefix("visual."): t for key, t in tensors.items() if key.startswith("visual.")}
        else:
            tower.attn_mask = None
            state = {key.removeprefix("text."): tensor for key, tensor in tensors.items()}
            state = {key: state[key] for key in tower.state_dict() if key in state}
        tower.load_state_dict({key: tensor.float() for key, tensor in state.items()}, assign=True)
    return tower


class Images(ImageEncoder):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.visual = _load_tower(backbone, "vision")
        self.blocks = self.visual.transformer.resblocks
        del self.visual.transformer

    def embed(self, images: Tensor) -> Tensor:
        return self.visual._embeds(images)

    def project(self, hidden: Tensor) -> Tensor:
        pooled, _ = self.visual._pool(hidden)
        return torch.cat([pooled[:, None], self.visual.ln_post(hidden[:, 1:])], dim=1) @ self.visual.proj

    def pool(self, hidden: Tensor) -> Tensor:
        return self.visual._pool(hidden)[0] @ self.visual.proj


class Text(TextTower):
    """Causal, so prompts that begin alike share those tokens' states, and nothing after the end token matters."""

    def __init__(self, backbone: Backbone) -> None:
        from open_clip.tokenizer import SimpleTokenizer

        super().__init__()
        self.model = _load_tower(backbone, "text")
        self.tokenizer = SimpleTokenizer()
        self.token_embedding = self.model.token_embedding
        self.longest = self.model.context_length - 2

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def pack(self, prompts: Sequence[Sequence[Token]]) -> Packed:
        """Lay the prompts out as prefix trees, one to a row. A token attends to its ancestors."""
        start, end = (self.tokenizer.sot_token_id, 0), (self.tokenizer.eot_token_id, 0)
        length = max(ROW_TOKENS, max(map(len, prompts)) + 2)
        trees: list[dict[tuple[int, Token], int]] = [{}]
        ends = [0] * len(prompts)
        for index in sorted(range(len(prompts)), key=lambda index: tuple(prompts[index])):
            if len(trees[-1]) + len(prompts[index]) + 2 > length:
                trees.append({})
            tree, node = trees[-1], -1
            for token in (start, *prompts[index], end):
                node = tree.setdefault((node, token), len(tree))
            ends[index] = (len(trees) - 1) * length + node
        table = np.zeros((len(trees), length, 2), np.int64)
        visible = np.tile(np.eye(length, dtype=bool), (len(trees), 1, 1))
        for row, tree in enumerate(trees):
            for (parent, token), node in tree.items():
                table[row, node] = token
                if parent >= 0:
                    visible[row, node] |= visible[row, parent]
        parts = (table[..., 0], table[..., 1], ends, visible.sum(-1) - 1, visible)
        return Packed(*(torch.as_tensor(part, device=self.token_embedding.weight.device) for part in parts))

    def forward(self, embeddings: Tensor, packed: Packed) -> Tensor:
        assert packed.visible is not None
        hidden = embeddings + self.model.positional_embedding[packed.positions]
        hidden = self.model.transformer(hidden, attn_mask=packed.visible[:, None])
        features = self.model.ln_final(hidden.flatten(0, 1).index_select(0, packed.ends))
        projection = self.model.text_projection
        return projection(features) if isinstance(projection, nn.Linear) else features @ projection
