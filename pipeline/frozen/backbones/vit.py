"""An ImageNet vision transformer, through transformers. It has no text tower."""

from pathlib import Path

from PIL.Image import Resampling
from torch import Tensor

from pipeline.files import read_json
from pipeline.frozen.backbones import hub
from pipeline.frozen.backbones.base import ImageEncoder
from pipeline.frozen.description import Backbone, Weights
from pipeline.frozen.weights import from_pretrained


def describe(name: str, weights: Weights) -> Backbone:
    vision = read_json(Path(weights.path) / "config.json")
    return hub.describe(name, weights, "vit", vision, int(Resampling.BILINEAR), text=0)


class Images(ImageEncoder):
    def __init__(self, backbone: Backbone) -> None:
        from transformers import ViTModel

        super().__init__(backbone)
        model = from_pretrained(ViTModel, backbone.weights, add_pooling_layer=False)
        self.embeddings, self.blocks, self.norm = model.embeddings, model.layers, model.layernorm

    def embed(self, images: Tensor) -> Tensor:
        return self.embeddings(images)

    def project(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden)
