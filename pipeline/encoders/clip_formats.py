"""CLIP as transformers saves it, put in open_clip's terms so that one implementation serves both."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Resampling
from torch import Tensor

from pipeline.encoders.hub import image_processor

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
