"""Small random-weight models, saved as their libraries save the real ones, and a small dataset that they can learn."""

import io
import json
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

CLIP = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 3, "width": 48, "head_width": 16, "patch_size": 8},
    "text_cfg": {"context_length": 40, "vocab_size": 49408, "width": 24, "heads": 2, "layers": 2},
}
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL_IMAGES = SMALL | {"image_size": 32, "patch_size": 8}
COLOURS = {"red": (220, 40, 40), "green": (40, 190, 60), "deep-blue": (40, 60, 220)}
# A random model sees little but colour, so each shape also has a background of its own.
BACKGROUNDS = {"disc": (230, 230, 230), "bar": (30, 30, 30), "ring": (220, 200, 40), "cross": (150, 40, 200)}
SHAPES = tuple(BACKGROUNDS)
UNSEEN = {("red", "bar"): "val", ("green", "ring"): "test", ("deep-blue", "disc"): "test", ("red", "cross"): "real"}
MENU = {
    "Pho Bò": ("red", "disc"),
    "红烧肉": ("green", "bar"),
    "Fish & <Chips>": ("deep-blue", "ring"),
    "soup": ("red", "cross"),
}


def save_preprocessing(folder):
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))


def save_clip(folder, config=CLIP):
    import open_clip

    folder.mkdir()
    save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))


def save_siglip(folder, text=SMALL, vision=SMALL_IMAGES):
    import sentencepiece
    from transformers import SiglipConfig, SiglipModel, SiglipTokenizer

    text = text | {"vocab_size": 64, "max_position_embeddings": 64, "bos_token_id": None, "eos_token_id": 1}
    model = SiglipModel(SiglipConfig(text_config=text, vision_config=vision))
    model.logit_scale.data.fill_(3.0)
    model.save_pretrained(folder)
    sentences = ["a photo of the quick brown fox jumps over lazy dogs", "red green deep blue disc bar ring cross"] * 9
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=(pieces := io.BytesIO()),
        **{
            "vocab_size": 60,
            "model_type": "bpe",
            "pad_id": 0,
            "eos_id": 1,
            "unk_id": 2,
            "bos_id": -1,
            "minloglevel": 2,
        },
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)
    save_preprocessing(folder)


def save_siglip2(folder):
    """SigLIP with a tokenizer that keeps a space as part of the next token, as Gemma's does."""
    from tokenizers import Tokenizer, models, normalizers
    from transformers import PreTrainedTokenizerFast

    save_siglip(folder)
    for path in (*folder.glob("*token*"), folder / "spiece.model"):
        path.unlink()
    vocabulary = ["<pad>", "<eos>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz", "▁p", "▁s"]
    pieces = Tokenizer(models.BPE(dict(zip(vocabulary, range(99))), [("▁", "p"), ("▁", "s")], unk_token="<unk>"))
    pieces.normalizer = normalizers.Replace(" ", "▁")
    PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)


def save_vit(folder):
    from transformers import ViTConfig, ViTForImageClassification

    ViTForImageClassification(ViTConfig(**SMALL_IMAGES)).save_pretrained(folder)
    save_preprocessing(folder)


def save_sam(path):
    from segment_anything.build_sam import _build_sam

    torch.save(_build_sam(32, 2, 2, [1]).state_dict(), path)


def save_depth(folder):
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation, Dinov2Config

    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 56, "patch_size": 14}
    backbone = Dinov2Config(**sizes, out_indices=[1, 2, 3, 4], reshape_hidden_states=False)
    necks = {"reassemble_hidden_size": 32, "neck_hidden_sizes": [8] * 4, "fusion_hidden_size": 8, "head_hidden_size": 8}
    # With the default initialisation the output is about zero, and a test of it would pass whatever happened.
    model = DepthAnythingForDepthEstimation(
        DepthAnythingConfig(backbone_config=backbone, **necks, initializer_range=0.1)
    )
    model.head.conv3.weight.data.abs_()
    model.save_pretrained(folder)
    save_preprocessing(folder)


def draw_truncated(tensor, mean, std, low, high, generator=None):
    """Versions of torch draw these in different ways, and a seed must give the same models in all."""
    tensor.data.normal_(mean, std)
    while not tensor.is_meta and (outside := (tensor < low) | (tensor > high)).any():
        tensor.data[outside] = torch.empty_like(tensor).normal_(mean, std)[outside]
    return tensor


@patch("torch.nn.init._no_grad_trunc_normal_", draw_truncated)
def save_models(folder):
    torch.manual_seed(0)
    for name, save in {"clip": save_clip, "siglip": save_siglip, "vit": save_vit, "depth": save_depth}.items():
        save(folder / name)
    save_sam(folder / "sam.pth")
    save_siglip2(folder / "siglip2")


def draw(path, attribute="red", object_="disc", seed=0, size=(48, 40)):
    generator = np.random.default_rng([seed, *f"{attribute} {object_}".encode()])
    y, x = np.meshgrid(np.linspace(-1, 1, size[1]), np.linspace(-1, 1, size[0]), indexing="ij")
    radius = np.hypot(x, y)
    shapes = {"disc": radius < 0.6, "bar": abs(y) < 0.25, "ring": abs(radius - 0.7) < 0.2, "cross": abs(x * y) < 0.04}
    pixels = np.where(shapes[object_][..., None], COLOURS[attribute], BACKGROUNDS[object_]) + generator.normal(
        0, 25, (*x.shape, 3)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
    return path


def save_dataset(folder):
    """88 photos in `labels.csv`: eight seen pairs, and four unseen ones."""
    lines = ["image,attribute,object,split,name"]
    for pair in product(COLOURS, SHAPES):
        for number, split in enumerate([UNSEEN[pair]] * 6 if pair in UNSEEN else ["train"] * 4 + ["val", "test"] * 2):
            image = f"images/{pair[0]}/{pair[1]}/{number}.png"
            draw(folder / image, *pair, seed=number)
            lines.append(",".join([image, *pair, split, f"{pair[1]} royale {pair[0]}"]))
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return folder / "labels.csv"


def save_menu(folder, photos=8, start=0):
    for name, look in MENU.items():
        for number in range(start, start + photos):
            draw(folder / name / f"{number}.png", *look, seed=number)
    return folder


def settings(models):
    """Every model small, and every schedule short."""
    quick = {"epochs": 2, "batch_size": 16, "lr": 3e-3}
    return {
        "backbone": str(models / "clip"),
        "masks": {"model": str(models / "sam.pth"), "scorer": str(models / "siglip"), "resolution": 64, "points": 2},
        "depth": {"model": str(models / "depth"), "resolution": 56},
        "tokens": {"tail": [2]},
        "prompts": {"epochs": 3, "validate_every": 1, "lr": 3e-3},
        "hdaoe": quick | {"width": 16, "hidden": 32},
        **{stage: dict(quick) for stage in ("fusion", "debias", "joint", "tail")},
    }


PORTIONS = {"Pho Bò": (220, 40, 40), "红烧肉": (40, 190, 60), "Fish & <Chips>": (40, 60, 220), "corn": (240, 230, 30)}
LOCATE = {"steps": 40, "vote_steps": 150}
QUARTERS = ((0, 0, 32, 24), (32, 0, 64, 24), (0, 24, 32, 48), (32, 24, 64, 48))


def draw_tray(path, dishes, seed=0):
    """64 × 48 pixels, with one of `PORTIONS`, or None, for each of its `QUARTERS`."""
    pixels, grain = np.full((48, 64, 3), 128.0), np.full((48, 64, 3), 2.0)
    for dish, (left, top, right, bottom) in zip(dishes, QUARTERS):
        if dish:
            pixels[top:bottom, left:right], grain[top:bottom, left:right] = PORTIONS[dish], 12
    path.parent.mkdir(parents=True, exist_ok=True)
    noisy = pixels + np.random.default_rng(seed).normal(0, grain)
    Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(path)
    return path


def save_trays(folder, count=60):
    """Trays of all the portions but corn: as lists in `lists.csv`, and with boxes in `yolo/`."""
    names, generator, lines = list(PORTIONS)[:3], np.random.default_rng(0), ["image,labels"]
    for number in range(count):
        dishes = generator.permutation([*generator.permutation(names)[: number % 4], *[""] * 4][:4]).tolist()
        draw_tray(folder / f"yolo/images/{number}.png", dishes, number)
        lines.append(f"yolo/images/{number}.png,{'|'.join(filter(None, dishes))}")
        boxes = [f"{names.index(d)} {0.25 + i % 2 / 2} {0.25 + i // 2 / 2} 0.5 0.5" for i, d in enumerate(dishes) if d]
        (folder / "yolo/labels").mkdir(exist_ok=True)
        (folder / f"yolo/labels/{number}.txt").write_text("\n".join(boxes))
    (folder / "yolo/classes.txt").write_text("\n".join(names))
    (folder / "lists.csv").write_text("\n".join(lines))
