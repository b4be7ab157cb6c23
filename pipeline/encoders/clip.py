"""CLIP and its relatives, through open_clip. A copy that transformers saved is put in open_clip's terms."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Resampling
from torch import Tensor, nn

from pipeline.encoders.base import ImageEncoder, Packed, TextTower, Token, backbone_advice
from pipeline.encoders.description import Backbone, Frame, Weights
from pipeline.encoders.download import download
from pipeline.encoders.vit import image_processor
from pipeline.encoders.weights import assign, find_weights, is_torchscript, loading, read_tensors, weights_at
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import read_json

ROW_TOKENS = 384
"""The most tokens in a row of prompts. Longer rows need less padding, and their attention costs more."""
OPENAI_PIXELS = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
DEFAULT = ("ViT-L-14-quickgelu", "openai")
DEFAULT_MODEL = {
    "embed_dim": 768,
    "vision_cfg": {"image_size": 224, "layers": 24, "width": 1024, "patch_size": 14},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 768, "heads": 12, "layers": 12},
}
DEFAULT_WEIGHTS: dict[str, Any] = {"hf_hub": "timm/vit_large_patch14_clip_224.openai/", "quick_gelu": True}
"""What open_clip says of our default. Importing it takes three seconds, which a command in int8 can save."""

RENAMES = (
    (r"^vision_model\.", "visual."),
    (r"^text_model\.", ""),
    (r"embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"embeddings\.patch_embedding", "conv1"),
    (r"embeddings\.", ""),
    (r"pre_layrnorm", "ln_pre"),
    (r"post_layernorm", "ln_post"),
    (r"final_layer_norm", "ln_final"),
    (r"encoder\.layers", "transformer.resblocks"),
    (r"layer_norm(\d)", r"ln_\1"),
    (r"self_attn", "attn"),
    (r"fc1", "c_fc"),
    (r"fc2", "c_proj"),
)


def describe(name: str, weights: Weights) -> Backbone:
    """A folder as open_clip or transformers saves it."""
    folder = Path(weights.path)
    if not (folder / "open_clip_config.json").exists():
        return _describe(name, weights, *open_clip_config(folder))
    config = read_json(folder / "open_clip_config.json")
    return _describe(name, weights, config["model_cfg"], config.get("preprocess_cfg", {}))


def describe_named(name: str, architecture: str, source: str) -> Backbone:
    """One of open_clip's architectures, with a pretrained tag or a checkpoint file."""
    tag, at, revision = source.partition("@")
    is_default = (architecture, tag) == DEFAULT
    model, pretrained = (dict(DEFAULT_MODEL), DEFAULT_WEIGHTS) if is_default else _ask_open_clip(architecture, tag)
    if pretrained:
        # The activation belongs to the weights: OpenAI's load under plain GELU too, and then give wrong tokens.
        model["quick_gelu"] = pretrained.get("quick_gelu", False)
        _check_supported(name, model)
        label = f"{name} (open_clip {architecture}, {source} weights)"
        with loading(label, backbone_advice(name)):
            # Given no file's name, open_clip takes whichever of several the repository holds.
            if (place := pretrained.get("hf_hub", "")) == DEFAULT_WEIGHTS["hf_hub"] or revision:
                file = download(place.rstrip("/") + at + revision, "open_clip_model.safetensors")
            else:
                from open_clip import download_pretrained

                file = Path(download_pretrained(pretrained))
            weights = weights_at(label, file)
    elif Path(source).expanduser().is_file():
        weights = find_weights(source, backbone_advice(name))
        if is_torchscript(Path(weights.path)):  # Only OpenAI's weights come in this form.
            model["quick_gelu"] = True
    else:
        from open_clip import list_pretrained_tags_by_model

        tags = ", ".join(list_pretrained_tags_by_model(architecture))
        raise PipelineError(f"Backbone {name!r} names no weights. Write {architecture}:FILE, or a tag from: {tags}.")
    return _describe(name, weights, model, pretrained)


def _ask_open_clip(architecture: str, tag: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The architecture's settings, and those of the tag, if it has such a tag."""
    import open_clip

    if architecture not in open_clip.list_models():
        raise PipelineError(f"open_clip has no architecture {architecture!r}; open_clip.list_models() names them.")
    return open_clip.get_model_config(architecture), open_clip.get_pretrained_cfg(architecture, tag)


def _check_supported(name: str, model: dict[str, Any]) -> None:
    vision, text = model["vision_cfg"], model.get("text_cfg")
    if vision.get("timm_model_name"):
        usual_images = "naflex" not in str(vision) and vision.get("timm_pool") not in ("abs_attn", "rot_attn")
    else:
        pooled = not vision.get("attentional_pool") and vision.get("pool_type") != "none"
        usual_images = pooled and "patch_size" in vision and isinstance(vision["layers"], int)
    unusual = {"hf_model_name", "hf_tokenizer_name", "embed_cls", "pool_type", "text_arch", "use_pad_mask"}
    if not usual_images or text is None or unusual & set(text) or "multimodal_cfg" in model:
        raise PipelineError(
            f"Backbone {name!r} is not one of open_clip's ViT or timm image towers with CLIP's text tower. ResNets "
            "with attention pooling and captioning models (CoCa, MaMMUT) cannot work. For SigLIP, name its "
            "transformers model, such as google/siglip-base-patch16-224."
        )


def _timm_grid(name: str, model: dict[str, Any]) -> int:
    from open_clip.model import _build_vision_tower

    with loading(name), torch.device("meta"):
        size = model["vision_cfg"].get("image_size", 224)
        trunk = _build_vision_tower(model["embed_dim"], model["vision_cfg"] | {"timm_model_pretrained": False}).trunk
        features = trunk.eval().forward_features(torch.zeros(1, 3, size, size))
    return features.shape[2] if features.ndim == 4 else math.isqrt(features.shape[1] - trunk.num_prefix_tokens)


def _describe(name: str, weights: Weights, model: dict[str, Any], preprocessing: dict[str, Any]) -> Backbone:
    _check_supported(name, model)
    vision = model["vision_cfg"]
    size = vision.get("image_size", 224)
    resample = Resampling[preprocessing.get("interpolation", "bicubic").upper()]
    timm = bool(vision.get("timm_model_name"))
    return Backbone(
        name=name,
        family="timm" if timm else "open_clip",
        weights=weights,
        frame=Frame(size, crop=preprocessing.get("resize_mode") != "squash", resample=int(resample)),
        mean=list(preprocessing.get("mean", OPENAI_PIXELS["mean"])),
        std=list(preprocessing.get("std", OPENAI_PIXELS["std"])),
        grid=_timm_grid(name, model) if timm else size // vision["patch_size"],
        width=model["embed_dim"],
        hidden_width=0 if timm else vision["width"],
        blocks=0 if timm else vision["layers"],
        text_width=model["text_cfg"].get("width", 512),
        architecture={"vision": vision, "text": model["text_cfg"], "quick_gelu": model.get("quick_gelu", False)},
    )


def load_tower(backbone: Backbone, side: str) -> Any:
    """Half of the model, so that training never holds the image encoder."""
    from open_clip.model import _build_text_tower, _build_vision_tower

    build = _build_vision_tower if side == "vision" else _build_text_tower
    with loading(backbone.name):
        config = backbone.architecture[side]
        timm = "timm_model_name" in config
        # timm's models hold tables that they compute and do not save, so they cannot start empty.
        with nullcontext() if timm else torch.device("meta"):
            config = config | {"timm_model_pretrained": False} if timm else config
            tower = build(backbone.width, config, backbone.architecture["quick_gelu"])
        tensors = read_tensors(Path(backbone.weights.path))
        if "visual_projection.weight" in tensors:
            tensors = open_clip_tensors(tensors)
        if side == "vision":
            assign(tower, {key.removeprefix("visual."): t for key, t in tensors.items() if key.startswith("visual.")})
        else:
            tower.attn_mask = None
            assign(tower, {key.removeprefix("text."): tensor for key, tensor in tensors.items()})
    return tower


class Images(ImageEncoder):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.visual = load_tower(backbone, "vision")
        self.blocks = self.visual.transformer.resblocks
        del self.visual.transformer

    def embed(self, images: Tensor) -> Tensor:
        return self.visual._embeds(images)

    def project(self, hidden: Tensor) -> Tensor:
        pooled, _ = self.visual._pool(hidden)
        return F.linear(torch.cat([pooled[:, None], self.visual.ln_post(hidden[:, 1:])], dim=1), self.visual.proj.T)

    def pool(self, hidden: Tensor) -> Tensor:
        return self.visual._pool(hidden)[0] @ self.visual.proj


class Text(TextTower):
    """In a causal tower, prompts that begin alike share those tokens' states, and nothing after the end matters.

    MobileCLIP's attends both ways, so its prompts are padded to full length.
    """

    def __init__(self, backbone: Backbone) -> None:
        from open_clip.tokenizer import SimpleTokenizer

        super().__init__()
        self.model = load_tower(backbone, "text")
        self.tokenizer = SimpleTokenizer()
        self.token_embedding = self.model.token_embedding
        self.longest = self.model.context_length - 2
        self.causal = backbone.causal_text

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text)

    def pack(self, prompts: Sequence[Sequence[Token]]) -> Packed:
        """Lay the prompts out as prefix trees, one to a row. A token attends to its ancestors."""
        start, end = (self.tokenizer.sot_token_id, 0), (self.tokenizer.eot_token_id, 0)
        device = self.token_embedding.weight.device
        if not self.causal:
            rows = torch.tensor([[start, *p, end, *[(0, 0)] * (self.longest - len(p))] for p in prompts], device=device)
            last = [row * rows.shape[1] + len(prompt) + 1 for row, prompt in enumerate(prompts)]
            return Packed(
                rows[..., 0],
                rows[..., 1],
                torch.tensor(last, device=device),
                torch.arange(rows.shape[1], device=device),
            )
        trees: list[dict[tuple[int, Token], int]] = [{}]
        places = [(0, 0)] * len(prompts)
        for index in sorted(range(len(prompts)), key=lambda index: tuple(prompts[index])):
            if trees[-1] and len(trees[-1]) + len(prompts[index]) + 2 > ROW_TOKENS:
                trees.append({})
            tree, node = trees[-1], -1
            for token in (start, *prompts[index], end):
                node = tree.setdefault((node, token), len(tree))
            places[index] = len(trees) - 1, node
        length = max(map(len, trees))
        ends = [row * length + node for row, node in places]
        table = np.zeros((len(trees), length, 2), np.int64)
        visible = np.tile(np.eye(length, dtype=bool), (len(trees), 1, 1))
        for row, tree in enumerate(trees):
            for (parent, token), node in tree.items():
                table[row, node] = token
                if parent >= 0:
                    visible[row, node] |= visible[row, parent]
        parts = (table[..., 0], table[..., 1], ends, visible.sum(-1) - 1, visible)
        return Packed(*(torch.as_tensor(part, device=device) for part in parts))

    def forward(self, embeddings: Tensor, packed: Packed) -> Tensor:
        hidden = embeddings + self.model.positional_embedding[packed.positions]
        hidden = self.model.transformer(hidden, attn_mask=None if packed.visible is None else packed.visible[:, None])
        features = self.model.ln_final(hidden.flatten(0, 1).index_select(0, packed.ends))
        projection = self.model.text_projection
        return projection(features) if isinstance(projection, nn.Linear) else features @ projection


def open_clip_config(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and the preprocessing's settings."""
    from transformers import CLIPConfig

    config, processor = CLIPConfig.from_pretrained(folder), image_processor(folder)
    vision, text = config.vision_config, config.text_config
    if {vision.hidden_act, text.hidden_act} not in ({"gelu"}, {"quick_gelu"}) or text.vocab_size != 49408:
        raise ValueError("only CLIP's own activations and vocabulary are supported")

    def tower(side: Any) -> dict[str, Any]:
        # open_clip rounds the product down, so half a unit is added.
        ratio, norm = (side.intermediate_size + 0.5) / side.hidden_size, {"eps": side.layer_norm_eps}
        return {"width": side.hidden_size, "layers": side.num_hidden_layers, "mlp_ratio": ratio, "norm_kwargs": norm}

    sizes = {"image_size": vision.image_size, "patch_size": vision.patch_size}
    model = {
        "embed_dim": config.projection_dim,
        "quick_gelu": vision.hidden_act == "quick_gelu",
        "vision_cfg": tower(vision) | sizes | {"head_width": vision.hidden_size // vision.num_attention_heads},
        "text_cfg": tower(text) | {"context_length": text.max_position_embeddings, "heads": text.num_attention_heads},
    }
    preprocessing = {key: processor[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in processor}
    return model, preprocessing | {"interpolation": Resampling(processor.get("resample", 3)).name}


def open_clip_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = dict(tensors)
    for pattern, replacement in RENAMES:
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    for key in [key for key in state if "q_proj" in key]:
        state[key.replace("q_proj.", "in_proj_")] = torch.cat(
            [state[key.replace("q_proj", f"{p}_proj")] for p in "qkv"]
        )
    return state | {
        "visual.proj": state["visual_projection.weight"].T,
        "text_projection": state["text_projection.weight"].T,
    }
