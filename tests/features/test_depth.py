"""Depth Anything sees a photo in its own aspect, as its processor gives it."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from pipeline import api
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from tests import tiny

SIZES = [(160, 96), (70, 130), (30, 40), (160, 96), (64, 64)]


@pytest.fixture
def processor(models):
    shutil.copytree(models / "depth", "depth")
    processor = transformers.DPTImageProcessor(size=56, keep_aspect_ratio=True, ensure_multiple_of=14)
    processor.save_pretrained("depth")
    return processor


def settings(models, **more):
    return tiny.settings(models) | {"views": ["original", "depth"], "depth.model": "./depth", **more}


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_each_map_is_the_one_that_the_processor_and_the_model_give(models, processor, precision):
    photos = [tiny.draw(Path(f"photos/soup/{n}.png"), seed=n, size=size) for n, size in enumerate([*SIZES, (900, 30)])]
    api.precompute("photos", settings=settings(models, precision=precision))
    maps = find_dataset(cache := Cache("cache"), {})[0].main.rows(cache, "depth").read("depth")
    model = transformers.AutoModelForDepthEstimation.from_pretrained("depth")
    for photo, found in zip(photos[: len(SIZES)], maps):
        with torch.no_grad():
            raw = model(**processor(Image.open(photo), return_tensors="pt")).predicted_depth
        raw = F.interpolate(raw[None], 224, mode="bilinear", antialias=True)[0, 0].numpy()
        assert abs(found - 255 * (raw - raw.min()) / np.ptp(raw)).mean() < 1.5
    assert np.ptp(maps[-1]) == 255


def test_a_run_from_before_that_still_gets_its_squares(models, processor):
    tiny.save_menu(Path("photos"), 3)
    api.precompute("photos", settings=(square := settings(models, **{"depth.aspect": "square"})))
    run = api.train("fusion", settings=square)
    (expected,) = api.Recognizer.load(run).predict("photos/soup/0.png")
    stored = gzip.decompress((path := run / "dataset.json.gz").read_bytes())
    earlier = stored.replace(b', "aspect": "square"', b"").replace(b'"format_version": 5', b'"format_version": 3')
    path.write_bytes(gzip.compress(earlier))
    assert b"aspect" not in earlier and api.Recognizer.load(run).predict("photos/soup/0.png") == [expected]
    assert api.precompute("photos", settings=settings(models)).computed["depth"] == 12
