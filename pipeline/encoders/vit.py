"""An ImageNet vision transformer or DINOv2, through transformers. Neither has a text tower."""

from pathlib import Path

import torch
from PIL.Image import Resampling
from torch import Tensor, nn

from pipeline.encoders import hub
from pipeline.encoders.base import ImageEncoder
from pipeline.encoders.description import Backbone, Weights
from pipeline.encoders.weights import from_pretrained
from pipeline.utils.files import read_json


def describe(name: str, weights: Weights) -> Backbone:
    vision = read_json(Path(weights.path) / "config.json")
    return hub.describe(name, weights, vision["model_type"], vision, int(Resampling.BILINEAR), text=0)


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
