"""Backbones by name. A family is a module with `describe`, `Images` and, if it has a text tower, `Text`."""

from dataclasses import replace
from pathlib import Path
from types import ModuleType

from pipeline.encoders import clip, siglip, timm, vit
from pipeline.encoders.base import ImageEncoder, TextTower, backbone_advice
from pipeline.encoders.description import Backbone
from pipeline.encoders.weights import find_weights, is_torchscript, loading, read_tensors
from pipeline.utils.errors import PipelineError, choose
from pipeline.utils.files import read_json
from pipeline.utils.hardware import Hardware

FAMILIES: dict[str, ModuleType] = {
    "open_clip": clip,
    "clip": clip,
    "timm": timm,
    "siglip": siglip,
    "vit": vit,
    "dinov2": vit,
}
NAMES = {
    "clip-l14": "ViT-L-14-quickgelu:openai",
    "siglip-b16": "google/siglip-base-patch16-224",
    "siglip2-b16": "google/siglip2-base-patch16-224",
    "dinov2-s14": "facebook/dinov2-small",
    "dinov2-s14-336": "facebook/dinov2-small",
    "dinov2-b14": "facebook/dinov2-base",
    "dinov2-b14-336": "facebook/dinov2-base",
    "vit-b16": "google/vit-base-patch16-224",
}
ENLARGED = {"dinov2-s14-336": 336, "dinov2-b14-336": 336}
"""These see the whole photo at so many pixels. DINOv2 was trained at several sizes, and trays need the finer grid."""


def find_backbone(name: str) -> Backbone:
    """Describe a backbone, downloading its weights if need be. No model is loaded."""
    short, at, revision = name.partition("@")
    source = (NAMES.get(short, short) + at + revision).removeprefix("hf-hub:").removeprefix("local-dir:")
    path = Path(source).expanduser()
    if path.is_file():
        if path.stem.startswith("ViT-") and is_torchscript(path):  # OpenAI names its files after their architecture.
            return clip.describe_named(name, path.stem.removesuffix("px"), source)
        raise PipelineError(f"Name the architecture of {name} too, as in --backbone ViT-L-14-quickgelu:{name}.")
    if not path.is_dir():
        if ":" in source or source.startswith("ViT-"):
            architecture, _, weights_source = source.partition(":")
            return clip.describe_named(name, architecture, weights_source)
        if "/" not in source:
            raise PipelineError(
                f"Unknown backbone {name!r}. Choose from: {', '.join(NAMES)}; or give a folder, a hub model, "
                "or an open_clip model as ARCHITECTURE:TAG or ARCHITECTURE:FILE."
            )
    weights = find_weights(source, backbone_advice(name))
    with loading(name, backbone_advice(name)):
        folder = Path(weights.path)
        is_clip = (folder / "open_clip_config.json").exists()
        family = "open_clip" if is_clip else read_json(folder / "config.json")["model_type"]
        backbone = choose("kind of backbone", family, FAMILIES).describe(name, weights)
    if size := ENLARGED.get(short):
        frame = replace(backbone.frame.whole, size=size)
        return replace(backbone, frame=frame, grid=backbone.grid * size // backbone.frame.size)
    return backbone


def find_again(backbone: Backbone, name: str | None = None) -> Backbone:
    """A backbone that was recorded earlier, perhaps on another machine. Its weights must be the very same."""
    found = find_backbone(name or backbone.name)
    found = replace(found, frame=backbone.frame) if backbone.frame == found.frame.whole else found
    if found.identity != backbone.identity:
        raise PipelineError(
            f"The weights of {found.name} are not those that the cache or run was made with. "
            "Restore them, or run `pipeline precompute` and train again."
        )
    return replace(found, name=backbone.name)


def load_image_encoder(backbone: Backbone) -> ImageEncoder:
    return FAMILIES[backbone.family].Images(backbone).eval().requires_grad_(False)


def load_text_tower(backbone: Backbone, hardware: Hardware) -> TextTower:
    """A tower to run under `hardware.mixed`. One that is loaded in 32 bits also runs under a 16-bit `mixed`."""
    if not backbone.has_text:
        raise PipelineError(f"The backbone {backbone.name} has no text tower. Use clip-l14 or siglip-b16.")
    tower = FAMILIES[backbone.family].Text(backbone)
    return hardware.shrink(tower.eval().requires_grad_(False).to(hardware.device))


def logit_scale(backbone: Backbone) -> float:
    """1/τ, as pretrained."""
    with loading(backbone.name):
        return float(read_tensors(Path(backbone.weights.path))["logit_scale"].exp())
