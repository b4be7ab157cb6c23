"""What one would write without this package, in bfloat16 where the processor has it. `whole.py` times these."""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image

DTYPE = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def batches(rows: list[dict[str, str]]) -> Iterator[list[str]]:
    return ([row["image"] for row in rows[start : start + 8]] for start in range(0, len(rows), 8))


def open_clip_model() -> tuple:
    import open_clip

    from pipeline.encoders.backbones import find_backbone

    model, _, preprocess = open_clip.create_model_and_transforms(
        "ViT-L-14-quickgelu", find_backbone("clip-l14").weights.path
    )
    return model.eval().to(DTYPE), preprocess


def clip(rows: list[dict[str, str]]) -> torch.Tensor:
    """open_clip's own loop. It gives only the pooled vectors."""
    model, preprocess = open_clip_model()
    pixels = (torch.stack([preprocess(Image.open(path)) for path in paths]).to(DTYPE) for paths in batches(rows))
    return torch.cat(list(map(model.encode_image, pixels))).float()


def views(rows: list[dict[str, str]], *assignments: str) -> torch.Tensor:
    """The same mask and depth models at the same sizes, one after another, and then open_clip on each view."""
    from pipeline.config import build, read_settings
    from pipeline.encoders.backbones import find_backbone
    from pipeline.features.graph import Batch, File, Models, Photo, Reader, prepare, upstream
    from pipeline.features.plan import make_plan
    from pipeline.utils.hardware import Hardware

    (model, preprocess), models, parts = open_clip_model(), Models(Hardware.find("cpu")), []
    plan = make_plan(build(read_settings(assignments=assignments)), find_backbone("clip-l14"), "auto")
    three = [each.needs[0].view for name, each in plan.items() if name.startswith("tokens")]
    readers = [each for each in upstream(three).values() if isinstance(each, Reader)]
    for paths in batches(rows):
        batch = Batch(models, three, [prepare(Photo(File(path)), readers) for path in paths])
        for view in three:
            pictures = [preprocess(Image.fromarray(each.numpy())) for each in batch[view]["pixels"]]
            parts.append(model.encode_image(torch.stack(pictures).to(DTYPE)))
    return torch.cat(parts)


def learn(rows: list[dict[str, str]]) -> torch.Tensor:
    """A transformers loop with SigLIP, and scikit-learn's logistic regression."""
    from sklearn.linear_model import LogisticRegression
    from transformers import AutoImageProcessor, SiglipVisionModel

    name = "google/siglip-base-patch16-224"
    model, processor = SiglipVisionModel.from_pretrained(name, dtype=DTYPE), AutoImageProcessor.from_pretrained(name)
    pixels = (processor([Image.open(p).convert("RGB") for p in paths], return_tensors="pt") for paths in batches(rows))
    vectors = torch.cat([model(each.pixel_values.to(DTYPE)).pooler_output for each in pixels]).float()
    fitted = LogisticRegression(C=10, max_iter=300).fit(
        torch.nn.functional.normalize(vectors), [r["label"] for r in rows]
    )
    return torch.from_numpy(fitted.coef_)


if __name__ == "__main__":
    job, table, out, *more = sys.argv[1:]
    with torch.no_grad():
        torch.save(globals()[job](list(csv.DictReader(Path(table).read_text().splitlines())), *more), out)
