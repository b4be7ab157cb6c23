"""The pretrained models, against their own libraries' results."""

import json
import shutil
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
from pipeline.encoders import clip, text
from pipeline.encoders.backbones import find_backbone, load_image_encoder, load_text_tower
from pipeline.encoders.depth import DepthEstimator, find_depth_model, normalize_depth
from pipeline.encoders.description import Frame
from pipeline.encoders.sam import Segmenter, load_sam, relevance, select_by_words, select_subject
from pipeline.encoders.views import depth_view, foreground_view, pack_mask, unpack_mask
from pipeline.encoders.weights import find_weights
from pipeline.utils.errors import PipelineError
from pipeline.utils.hardware import Hardware
from tests import tiny

CPU = Hardware.find("cpu", "float32")
TEXTS = [
    "a photo of red disc",
    "a photo of red",
    "dogs",
    *(f"a photo of deep blue {'x' * i} fox" for i in range(1, 30)),
]


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=1e-3)


def tokens_of(backbone, picture):
    return load_image_encoder(backbone)(torch.tensor(backbone.frame.cut(picture)[0])[None])[0]


@pytest.fixture
def picture():
    return Image.open(tiny.draw(Path("photo.png"), size=(75, 50)))


def test_clip_matches_open_clip(models, picture):
    backbone = find_backbone(str(models / "clip"))
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{models / 'clip'}")
    image, tokens = preprocess(picture)[None], tokens_of(backbone, picture)
    close(tokens[:, 0], model.eval().encode_image(image), 1e-2)
    layers = model.visual.forward_intermediates(image, indices=1, normalize_intermediates=True, output_fmt="NLC")
    close(tokens[:, 1:], layers["image_intermediates"][0] @ model.visual.proj, 2e-2)
    tower = load_text_tower(backbone, CPU)
    close(text.embed(tower, TEXTS), model.encode_text(open_clip.tokenize(TEXTS, 40), normalize=True))


def test_clips_prompts_share_their_beginnings_and_fill_as_many_rows_as_they_need(models):
    tower = load_text_tower(find_backbone(str(models / "clip")), CPU)
    assert tower.pack([[(1, 0), (2, 0), (n, 0)] for n in range(50)]).ids.shape == (1, 3 + 2 * 50)

    texts = [f"a photo of {number} eggs" for number in range(300)]
    assert len(tower.pack([[(token, 0) for token in tower.tokenize(each)] for each in texts]).ids) == 3
    model = open_clip.create_model(f"local-dir:{models / 'clip'}").eval()
    close(text.embed(tower, texts), model.encode_text(open_clip.tokenize(texts, 40), normalize=True))


def test_siglip_matches_transformers(models, picture):
    folder = models / "siglip"
    backbone, model = find_backbone(str(folder)), transformers.SiglipModel.from_pretrained(folder)
    image = torch.tensor(np.asarray(picture.resize((32, 32), Image.Resampling.BICUBIC))).permute(2, 0, 1) / 127.5 - 1
    output, tokens = model.vision_model(image[None]), tokens_of(backbone, picture)
    close(tokens[:, 0], output.pooler_output)
    close(tokens[0, 1:], model.vision_model.head(output.last_hidden_state[0, :, None]))
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding="max_length", return_tensors="pt").input_ids
    tower = load_text_tower(backbone, CPU)
    close(text.embed(tower, TEXTS), F.normalize(model.text_model(ids).pooler_output))
    close(text.embed(tower, ["Deep-Blue"]), text.embed(tower, ["deep blue"]))


def test_vit_matches_transformers_and_has_no_text_tower(models, picture):
    backbone, model = find_backbone(str(models / "vit")), transformers.ViTModel.from_pretrained(models / "vit")
    image = torch.tensor(np.asarray(picture.resize((32, 32), Image.Resampling.BILINEAR))).permute(2, 0, 1) / 127.5 - 1
    close(tokens_of(backbone, picture), model(image[None]).last_hidden_state)
    with pytest.raises(PipelineError, match="no text tower"):
        load_text_tower(backbone, CPU)


def test_the_default_is_vit_l_14_with_openais_activation(monkeypatch, models):
    asked = []
    monkeypatch.setattr(clip, "download", lambda name, file: asked.append(f"{name}/{file}") or models / "clip" / file)
    for name in ("clip-l14", "ViT-L-14:openai"):
        backbone = find_backbone(name)
        assert (1 + backbone.grid**2, backbone.width, backbone.architecture["quick_gelu"]) == (257, 768, True)
    assert set(asked) == {"timm/vit_large_patch14_clip_224.openai/open_clip_model.safetensors"}
    with pytest.raises(PipelineError, match="Cannot load the model ViT-L-14"):
        load_image_encoder(backbone)


def test_an_open_clip_architecture_loads_from_a_torch_file(models, picture):
    Path("tiny-vit.json").write_text(json.dumps(tiny.CLIP))
    open_clip.add_model_config(Path("tiny-vit.json").absolute())
    state = load_file(models / "clip/open_clip_model.safetensors")
    torch.save({"state_dict": {f"module.{key}": value for key, value in state.items()}}, "epoch.pt")
    close(
        tokens_of(find_backbone("tiny-vit:epoch.pt"), picture), tokens_of(find_backbone(str(models / "clip")), picture)
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ViT-B-32", "names no weights"),
        ("resnet", "Choose from"),
        ("RN50:openai", "not one of"),
        ("mammut_ViT-L-14:photo.png", "MaMMUT"),
        ("coca_ViT-B-32:photo.png", "CoCa"),
    ],
)
def test_a_name_without_usable_weights_is_refused(name, cause, picture):
    with pytest.raises(PipelineError, match=cause):
        find_backbone(name)


@pytest.mark.parametrize("family", ["clip", "siglip", "vit"])
def test_a_missing_tensor_is_never_drawn_at_random(models, family):
    (file,) = shutil.copytree(models / family, Path("model")).glob("*.safetensors")
    tensors = load_file(file)
    del tensors[next(key for key in tensors if key.startswith(("vis", "vit")) and ".0." in key)]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(PipelineError, match="Cannot load the model"):
        load_image_encoder(find_backbone("./model"))


def test_the_batched_segmenter_matches_sams_predictor(models, picture):
    from segment_anything import SamPredictor

    weights, pixels = find_weights(str(models / "sam.pth"), ""), np.array(picture.resize((1024, 1024)))
    predictor = SamPredictor(load_sam(weights).eval())
    predictor.set_image(pixels)
    _, quality, logits = predictor.predict(np.array([[256, 768]]), np.array([1]))
    with torch.no_grad():
        found = Segmenter(weights, 1024, 2)(torch.from_numpy(np.stack([255 - pixels, pixels])))
    close(found[0][1, 3:6], torch.from_numpy(logits))
    close(found[1][1, 3:6], torch.from_numpy(quality))


def test_transformers_copy_of_sam_loads_into_the_package():
    vision = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "global_attn_indexes": [1]}
    model = transformers.SamModel(transformers.SamConfig(vision_config=vision | {"mlp_dim": 128})).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter.data, std=0.1)
    model.save_pretrained("sam")
    segmenter, pixels = Segmenter(find_weights("./sam", ""), 1024, 1), torch.randint(256, (1, 1024, 1024, 3))
    with torch.no_grad():
        expected = model(segmenter.standardize(pixels), input_points=torch.full((1, 1, 1, 2), 512.0))
        logits, quality = segmenter(pixels)
    close(logits, expected.pred_masks[:, 0], 1e-3)
    close(quality, expected.iou_scores[:, 0], 1e-3)


def test_a_dish_outvotes_the_plate_that_holds_it():
    radius = torch.cartesian_prod(*[torch.linspace(-1, 1, 56)] * 2).norm(dim=1).view(56, 56)
    regions = 10 * torch.stack([radius < 0.4, radius < 0.8, (radius > 0.4) & (radius < 0.8), radius > 0.8]).float() - 5
    food, plate = torch.eye(2)
    patches = torch.where(radius[2::4, 2::4].reshape(1, -1, 1) < 0.45, food, plate)
    relevant = relevance(patches, food[None], plate[None])
    mask = select_by_words(regions[None], torch.ones(1, 4), relevant, 0.83)[0, ::4, ::4]
    assert mask[radius < 0.3].all() and not mask[radius > 0.5].any()


def subject_mask(subject, apart=1.0):
    """Of a photo whose `subject` [56, 56] is one of SAM's regions, and has a cosine of 1 - `apart` to the rest."""
    ground, thing = torch.tensor([1.0, 0]), torch.tensor([1 - apart, (1 - (1 - apart) ** 2) ** 0.5])
    patches = torch.where(subject[2::4, 2::4].reshape(-1, 1), thing, ground)
    tokens = torch.cat([(thing + ground)[None], patches])[None]
    regions = 10 * torch.stack([subject, ~subject]).float() - 5
    return select_subject(regions[None], torch.ones(1, 2), tokens, 0.4)[0, 2::4, 2::4]


def disc(across, down, radius):
    places = torch.cartesian_prod(*[torch.linspace(0, 1, 56)] * 2)
    return ((places - torch.tensor([down, across])).norm(dim=1) < radius).view(56, 56)


def iou(one, other):
    return (one & other).sum() / (one | other).sum()


@pytest.mark.parametrize("subject", [disc(0.5, 0.5, 0.4), disc(0.3, 0.7, 0.17)], ids=["large", "under a tenth"])
def test_without_words_the_subject_is_what_is_unlike_the_edge(subject):
    assert iou(subject_mask(subject), subject) > 0.8


def test_a_subject_that_runs_over_the_edge_is_kept_because_it_is_like_the_whole_photo():
    food, garnish = disc(0, 0.5, 0.75), disc(0.3, 0.5, 0.15)
    table, plain, odd = torch.eye(3)
    patches = torch.where(food[2::4, 2::4].reshape(-1, 1), plain, table)
    patches[garnish[2::4, 2::4].flatten()] = odd
    regions = 10 * torch.stack([food & ~garnish, garnish, ~food]).float()[None] - 5
    mask = select_subject(regions, torch.ones(1, 3), torch.cat([plain[None], patches])[None], 0.4)[0, 2::4, 2::4]
    assert iou(mask, food) > 0.9


@pytest.mark.parametrize(("apart", "whole"), [(0.53, True), (0.57, False)])
def test_a_photo_in_which_nothing_is_very_unlike_the_edge_stays_whole(apart, whole):
    assert bool(subject_mask(disc(0.5, 0.5, 0.3), apart).all()) == whole


@pytest.mark.parametrize(("kind", "sign"), [("relative", 1), ("metric", -1)])
def test_depth_is_high_where_the_model_says_near(models, picture, kind, sign):
    config = shutil.copytree(models / "depth", Path("depth")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"depth_estimation_type": kind}))
    estimator = DepthEstimator(description := find_depth_model(Depth(model="./depth"))[0])
    pixels = torch.tensor(Frame(224).cut(picture)[0])[None]
    with torch.no_grad():
        raw = sign * estimator.model(pixels.permute(0, 3, 1, 2) / 127.5 - 1).predicted_depth
        close(
            normalize_depth(*estimator(pixels), description.near).float(),
            255 * (raw - raw.min()) / (raw.max() - raw.min()),
            0.6,
        )


@pytest.mark.parametrize("crop", [False, True])
def test_all_views_share_one_resize_and_crop(crop):
    shape = np.zeros((100, 180), np.uint8)
    shape[20:70, 50:100] = 255
    pixels, box = (
        torch.tensor(part)[None] for part in Frame(64, crop).cut(Image.fromarray(255 - shape).convert("RGB"))
    )
    whole_photo = torch.tensor(np.asarray(Image.fromarray(shape).resize((224, 224))))[None]
    dark = pixels[..., 0] < 128
    foreground, kept_whole = foreground_view(torch.zeros_like(pixels), box, whole_photo > 127)
    depth = depth_view(box, whole_photo, 64)
    assert not kept_whole
    for same_place in (foreground[..., 0] == 0, depth[..., 0] > depth[..., 2]):
        assert (same_place == dark).float().mean() > 0.98
    assert (depth[0, 0, 0].tolist(), depth[0, 30, 26].tolist()) == ([0, 0, 128], [128, 0, 0])
    untouched, kept_whole = foreground_view(pixels, box, torch.zeros(1, 224, 224))
    assert kept_whole and torch.equal(untouched, pixels)


def test_masks_pack_as_numpy_does():
    masks = torch.rand(2, 8, 16) > 0.5
    np.testing.assert_array_equal(pack_mask(masks), np.packbits(masks.numpy(), axis=-1))
    assert torch.equal(unpack_mask(pack_mask(masks)), masks)


def test_a_bfloat16_model_runs_inside_a_float32_head():
    half, layer, rows = Hardware(torch.device("cpu"), half=True), torch.nn.Linear(256, 96), torch.randn(640, 256)
    expected = layer(rows)
    with half.heads(), half.mixed():
        close(half.shrink(layer)(rows).float(), expected, tolerance=0.03)


def test_sams_norms_survive_large_values_in_fp16(models):
    segmenter = Segmenter(find_weights(str(models / "sam.pth"), ""), 64, 2)
    norm, maps = segmenter.encoder.neck[1], 300 * torch.randn(1, 256, 2, 2)
    expected = norm(maps)
    close(norm.half()(maps.half()).float(), expected, tolerance=0.01)


def test_bfloat16_tokens_stay_close_to_fp32(models, picture):
    backbone, half = find_backbone(str(models / "siglip")), Hardware(torch.device("cpu"), half=True)
    with half.inference():
        tokens = half.freeze(load_image_encoder(backbone))(torch.tensor(backbone.frame.cut(picture)[0])[None])[0]
    assert 0.999 < torch.cosine_similarity(tokens.float(), tokens_of(backbone, picture), dim=-1).min() < 1


def test_the_default_backbone_is_described_as_open_clip_describes_it(monkeypatch, tmp_path):
    (weights := tmp_path / "weights.safetensors").write_bytes(b"any")
    monkeypatch.setattr("pipeline.encoders.clip.download", lambda *_: weights)
    ours = find_backbone("clip-l14")
    monkeypatch.setattr("pipeline.encoders.clip.DEFAULT", None)
    assert find_backbone("clip-l14") == ours
