"""What one would write without this package, in the fastest precision that torch has here. `whole.py` times these."""

import csv
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader

from pipeline.config import Config, build, read_settings

GPU = torch.cuda.is_available()
DEVICE, BATCH = ("cuda", 128) if GPU else ("cpu", 8)
DTYPE = torch.float16 if GPU else torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32

Rows = list[dict[str, str]]


def batches(rows: Rows, load: Callable[[list[str]], object]) -> Iterator:
    """Beside a GPU, every core decodes."""
    workers = len(os.sched_getaffinity(0)) if GPU else 0
    return iter(DataLoader([row["image"] for row in rows], BATCH, num_workers=workers, collate_fn=load))


def open_clip_model(config: Config) -> tuple:
    import open_clip

    if Path(config.backbone).is_dir():
        model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{config.backbone}")
    else:
        from pipeline.encoders.backbones import find_backbone

        weights = find_backbone("clip-l14").weights.path
        model, _, preprocess = open_clip.create_model_and_transforms("ViT-L-14-quickgelu", weights)
    return model.eval().to(DEVICE, DTYPE), preprocess


def clip(rows: Rows, config: Config) -> torch.Tensor:
    """open_clip's own loop. It gives only the pooled vectors."""
    model, preprocess = open_clip_model(config)
    pixels = batches(rows, lambda paths: torch.stack([preprocess(Image.open(path)) for path in paths]))
    return torch.cat([model.encode_image(each.to(DEVICE).to(DTYPE)) for each in pixels]).float().cpu()


def views(rows: Rows, config: Config) -> torch.Tensor:
    """The same mask and depth models at the same sizes, one after another, and then open_clip on each view."""
    from pipeline.encoders.base import Standardize
    from pipeline.encoders.description import Frame
    from pipeline.features.graph import Batch, File, Models, Photo, Reader, prepare, upstream
    from pipeline.features.plan import make_views
    from pipeline.utils.hardware import Hardware

    class AllIn16Bits(Models):
        def run(self, frozen, *given):
            return super().run(replace(frozen, in_bfloat16=True), *given)

    (model, preprocess), models, parts = open_clip_model(config), AllIn16Bits(Hardware.find()), []
    standardize = Standardize(preprocess.transforms[-1].mean, preprocess.transforms[-1].std).to(DEVICE)
    three = make_views(config, Frame(model.visual.image_size[0], crop=True), "auto")
    readers = [each for each in upstream(three).values() if isinstance(each, Reader)]
    for prepared in batches(rows, lambda paths: [prepare(Photo(File(path)), readers) for path in paths]):
        batch = Batch(models, three, prepared)
        parts += [model.encode_image(standardize(batch[view]["pixels"]).to(DTYPE)) for view in three]
    return torch.cat(parts).cpu()


def learn(rows: Rows, config: Config) -> torch.Tensor:
    """A transformers loop with SigLIP, and scikit-learn's logistic regression."""
    from sklearn.linear_model import LogisticRegression
    from transformers import AutoImageProcessor, SiglipVisionModel

    name = config.backbone if Path(config.backbone).is_dir() else "google/siglip-base-patch16-224"
    model = SiglipVisionModel.from_pretrained(name, dtype=DTYPE).to(DEVICE)
    processor = AutoImageProcessor.from_pretrained(
        name, size=dict.fromkeys(("height", "width"), model.config.image_size)
    )
    pixels = batches(rows, lambda paths: processor([Image.open(p).convert("RGB") for p in paths], return_tensors="pt"))
    vectors = torch.cat([model(each.pixel_values.to(DEVICE, DTYPE)).pooler_output for each in pixels]).float().cpu()
    fitted = LogisticRegression(C=10, max_iter=300).fit(
        torch.nn.functional.normalize(vectors), [r["label"] for r in rows]
    )
    return torch.from_numpy(fitted.coef_)


if __name__ == "__main__":
    job, table, out, *assignments = sys.argv[1:]
    with torch.no_grad():
        listed = list(csv.DictReader(Path(table).read_text().splitlines()))
        torch.save(globals()[job](listed, build(read_settings(assignments=assignments))), out)
