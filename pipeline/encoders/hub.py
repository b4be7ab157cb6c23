"""Describe a vision transformer that is saved in the transformers format."""

from pathlib import Path
from typing import Any

from pipeline.encoders.description import Backbone, Weights
from pipeline.encoders.frame import Frame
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


def describe(name: str, weights: Weights, family: str, vision: dict[str, Any], resample: int, text: int) -> Backbone:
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
