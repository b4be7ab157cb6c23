"""Vision transformers in the transformers format: how any is described, and the encoders of ViT and DINOv2."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Resampling
from torch import Tensor, nn

from pipeline.encoders.base import ImageEncoder
from pipeline.encoders.description import Backbone, Frame, Weights
from pipeline.encoders.weights import from_pretrained
from pipeline.utils.files import read_json

# A config leaves out the values that equal these, for SigLIP and ViT alike.
BASE = {
    "image_size": 224,
    "patch_size": 16,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}


def image_processor(folder: Path) -> dict[str, Any]:
    """transformers 5 keeps it inside the whole processor's file."""
    if (folder / "preprocessor_config.json").exists() or not (folder / "processor_config.json").exists():
        return read_json(folder / "preprocessor_config.json")
    return read_json(folder / "processor_config.json")["image_processor"]


def describe_transformer(
    name: str, weights: Weights, family: str, vision: dict[str, Any], resample: int, text: int
) -> Backbone:
    vision = BASE | vision
    preprocessing = image_processor(Path(weights.path))
    frame = Frame(vision["image_size"], resample=preprocessing.get("resample", resample))
    if family == "dinov2":
        frame = Frame(
            preprocessing["crop_size"]["height"], True, frame.resample, preprocessing["size"]["shortest_edge"]
        )
    return Backbone(
        name=name,
        family=family,
        weights=weights,
        frame=frame,
        mean=preprocessing["image_mean"],
        std=preprocessing["image_std"],
        grid=frame.size // vision["patch_size"],
        width=vision["hidden_size"],
        hidden_width=vision["hidden_size"],
        blocks=vision["num_hidden_layers"],
        text_width=text,
        architecture={},
    )


def describe(name: str, weights: Weights) -> Backbone:
    vision = read_json(Path(weights.path) / "config.json")
    return describe_transformer(name, weights, vision["model_type"], vision, int(Resampling.BILINEAR), text=0)


class Images(ImageEncoder):
    def __init__(self, backbone: Backbone) -> None:
        from transformers import Dinov2Model, ViTModel

        super().__init__(backbone)
        if backbone.family == "dinov2":
            model = from_pretrained(Dinov2Model, backbone.weights)
            self.blocks, table = model.encoder.layer, model.embeddings
            # Its positions were learned on a finer grid. Resizing them once saves doing so for every batch.
            size, like = backbone.frame.size, torch.empty(1, 1 + backbone.grid**2, backbone.width)
            table.position_embeddings = nn.Parameter(table.interpolate_pos_encoding(like, size, size).detach())
            table.interpolate_pos_encoding = lambda *_: table.position_embeddings
        else:
            model = from_pretrained(ViTModel, backbone.weights, add_pooling_layer=False)
            self.blocks = model.layers
        self.embeddings, self.norm = model.embeddings, model.layernorm

    def embed(self, images: Tensor) -> Tensor:
        return self.embeddings(images)

    def project(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)
