"""Models as users really have them, each against its own library's output."""

import json
import logging
import zipfile
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from pipeline.config import Depth
from pipeline.encoders import text
from pipeline.encoders.backbones import find_backbone, load_image_encoder, load_text_tower, logit_scale
from pipeline.encoders.depth import DepthEstimator, find_depth_model
from pipeline.encoders.description import Frame
from pipeline.encoders.views import pool_grid
from pipeline.encoders.weights import read_tensors
from pipeline.utils.errors import PipelineError
from tests import tiny
from tests.encoders.test_models import CPU, TEXTS, close, tokens_of


@pytest.fixture
def picture():
    torch.manual_seed(0)
    return Image.open(tiny.draw(Path("photo.png"), size=(80, 40))).resize((160, 80))


def test_clip_in_transformers_format(picture):
    words = tiny.SMALL | {"max_position_embeddings": 40}
    config = transformers.CLIPConfig(text_config=words, vision_config=tiny.SMALL_IMAGES, projection_dim=16)
    (model := transformers.CLIPModel(config).eval()).save_pretrained("clip")
    (processor := transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)).save_pretrained("clip")
    backbone = find_backbone("./clip")
    image = model.vision_model(processor(picture, return_tensors="pt").pixel_values).pooler_output
    close(tokens_of(backbone, picture)[:, 0], model.visual_projection(image), 2e-2)
    expected = model.text_projection(model.text_model(open_clip.tokenize(TEXTS, 40)).pooler_output)
    close(text.embed(load_text_tower(backbone, CPU), TEXTS), F.normalize(expected))
    assert logit_scale(backbone) == pytest.approx(model.logit_scale.exp().item())


@pytest.mark.filterwarnings("ignore")
def test_openais_torchscript_file_is_read_without_its_code(models, picture):
    Path("ViT-tiny.json").write_text(json.dumps(tiny.CLIP | {"quick_gelu": False}))
    open_clip.add_model_config(Path("ViT-tiny.json").absolute())
    model = open_clip.create_model(f"local-dir:{models / 'clip'}").eval()
    torch.jit.trace_module(model, {"encode_image": torch.zeros(1, 3, 32, 32)}, check_trace=False).save("whole.pt")
    with zipfile.ZipFile("whole.pt") as whole, zipfile.ZipFile("ViT-tiny.pt", "w") as stripped:
        for name in whole.namelist():
            stripped.writestr(name, b"raise SystemExit" if "/code/" in name else whole.read(name))
    for name in ("ViT-tiny.pt", "ViT-tiny:ViT-tiny.pt"):
        close(tokens_of(find_backbone(name), picture), tokens_of(find_backbone(str(models / "clip")), picture))


def test_a_torchscript_file_cannot_call_anything():
    with zipfile.ZipFile("trap.pt", "w") as archive:
        archive.writestr("trap/constants.pkl", b"")
        archive.writestr("trap/data.pkl", b"cos\nmkdir\n(Vsprung\ntR.")
    assert read_tensors(Path("trap.pt")) == {}
    assert not Path("sprung").exists()


def test_dinov2(picture):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70, "patch_size": 14}
    (model := transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).eval()).save_pretrained("dino")
    (processor := transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size=28)).save_pretrained("dino")
    expected = model(processor(picture, return_tensors="pt").pixel_values).last_hidden_state
    close(tokens_of(find_backbone("./dino"), picture), expected, 2e-2)


VIT = {"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 2}
TIMM = {
    "EVA": ("eva02_base_patch16_clip_224", "token", VIT, {}),
    "PE-Core": ("vit_pe_core_base_patch16_224", "map", VIT, {}),
    "MobileCLIP": (
        "fastvit_mci0",
        "avg",
        {"layers": [1, 1, 1, 1], "embed_dims": [16, 32, 32, 32]},
        {"no_causal_mask": True},
    ),
}


@pytest.mark.parametrize("kind", TIMM)
def test_open_clips_timm_models(kind, picture):
    name, pool, sizes, words = TIMM[kind]
    size = sizes.get("img_size", 64)
    vision = {
        "image_size": size,
        "timm_model_name": name,
        "timm_pool": pool,
        "timm_proj": None,
        "timm_model_kwargs": sizes,
    }
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": tiny.CLIP["text_cfg"] | words}
    Path("model").mkdir()
    save_file((model := open_clip.CustomTextCLIP(**config).eval()).state_dict(), "model/open_clip_model.safetensors")
    Path("model/open_clip_config.json").write_text(json.dumps({"model_cfg": config | {"custom_text": True}}))
    backbone = find_backbone("./model")
    pixels, encoder = torch.tensor(backbone.frame.cut(picture)[0])[None], load_image_encoder(backbone)
    (tokens,) = encoder(pixels)
    assert (backbone.grid, tokens.shape) == (2, (1, 5, 16))
    close(F.normalize(tokens[:, 0]), model.encode_image(encoder.standardize(pixels), normalize=True))
    close(text.embed(load_text_tower(backbone, CPU), TEXTS), model.encode_text(open_clip.tokenize(TEXTS, 40), True))


@pytest.fixture
def dpt():
    sizes = tiny.SMALL | {"num_hidden_layers": 4, "image_size": 32, "backbone_out_indices": [0, 1, 2, 3]}
    config = transformers.DPTConfig(**sizes, neck_hidden_sizes=[8] * 4, fusion_hidden_size=8, initializer_range=0.1)
    model = transformers.DPTForDepthEstimation(config).eval()
    model.head.head[4].weight.data.abs_()
    model.save_pretrained("dpt")
    transformers.DPTImageProcessor(size=32).save_pretrained("dpt")
    return model


@pytest.mark.parametrize(("part", "used"), [("layers.0.residual_layer1", False), ("layers.1.residual_layer1", True)])
def test_a_depth_model_may_lack_only_tensors_that_it_never_uses(dpt, part, used):
    tensors = load_file("dpt/model.safetensors")
    kept = {key: value for key, value in tensors.items() if f"fusion_stage.{part}" not in key}
    assert len(tensors) - len(kept) == 4
    save_file(kept, "dpt/model.safetensors", {"format": "pt"})
    description, pixels = find_depth_model(Depth(model="./dpt"))[0], torch.randint(256, (1, 32, 32, 3))
    if used:
        with pytest.raises(PipelineError, match=r"its files lack .*residual_layer1"):
            DepthEstimator(description)
    else:
        close(DepthEstimator(description)(pixels)[0], dpt(pixels.permute(0, 3, 1, 2) / 127.5 - 1).predicted_depth)


@pytest.mark.parametrize(
    ("options", "near"),
    [
        ({"do_rescale": False, "image_mean": [123.675, 116.28, 103.53], "image_std": [58.395, 57.12, 57.375]}, "low"),
        ({"do_normalize": False, "resample": 2}, "high"),
    ],
)
def test_depth_is_preprocessed_as_its_own_processor_does(dpt, picture, options, near):
    (processor := transformers.DPTImageProcessor(size=32, **options)).save_pretrained("dpt")
    description, resizing = find_depth_model(Depth(model="./dpt"))
    pixels = torch.tensor(Frame(description.resolution, resample=resizing.resample).cut(picture)[0])[None]
    close(DepthEstimator(description).standardize(pixels), processor(picture, return_tensors="pt").pixel_values, 0.02)
    assert description.near == near


def test_a_prompt_that_is_too_long_is_cut_with_a_warning_that_names_it(models, caplog, monkeypatch):
    monkeypatch.setattr(text, "log", logging.getLogger("test"))
    tower = load_text_tower(find_backbone(str(models / "clip")), CPU)
    _, long, longer = text.embed(tower, ["soup", *("a photo of grandma's" + " x" * count for count in (50, 60))])
    close(long, longer)
    assert "a photo of grandma's x x x" in caplog.text


@pytest.mark.parametrize("grid", [1, 4, 14])
def test_tokens_are_pooled_as_torch_pools_them(grid):
    tokens = torch.randn(2, 197, 3)
    expected = F.adaptive_avg_pool2d(tokens[:, 1:].mT.reshape(2, 3, 14, 14), grid).flatten(2).mT
    np.testing.assert_allclose(pool_grid(tokens, grid), torch.cat([tokens[:, :1], expected], 1), atol=1e-6)
