"""Store a small cache, its runs, an export and model folders in today's format: `python -m tests.formats.make`."""

import json
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import torch

from pipeline import api
from pipeline.features.dataset import FORMAT_VERSION as DATASET_VERSION
from pipeline.features.shard import FORMAT_VERSION as CACHE_VERSION
from pipeline.methods.locate.model import Locate
from pipeline.model.description import FORMAT_VERSION as RUN_VERSION
from pipeline.serving.corrections import CorrectionStore
from pipeline.serving.exported import FORMAT_VERSION as EXPORT_VERSION
from tests import tiny

ARCHIVE = (
    Path(__file__).parent
    / f"cache-{CACHE_VERSION}-dataset-{DATASET_VERSION}-run-{RUN_VERSION}-export-{EXPORT_VERSION}.tar.xz"
)
TRAY_ARCHIVE = ARCHIVE.with_name(f"locate-{Locate.version}.tar.xz")
STAGES = ("debias", "hdaoe", "tail", "best")
PHOTO, TRAY, CORRECTED = "images/red/disc/0.png", "trays/yolo/images/2.png", "trays/corrected.png"


def inputs(folder):
    """The settings of `precompute`, wherever the project now lies."""
    maps = {"masks.folder": str(folder / "maps"), "depth.folder": str(folder / "maps")}
    plain = {"precision": "float32", "compute.device": "cpu", "tokens.tail": [1]}
    return {"dataset": str(folder / "labels.csv"), "backbone": str(folder / "model"), **maps, **plain}


def outcome(folder, run):
    """What a run gives: its metrics from the cache, and one photo's probabilities."""
    here = {"backbone": str(folder / "model"), "compute.device": "cpu"}
    recognizer = api.Recognizer.load(run, settings=here)
    maps = folder / "maps" if run.name.startswith("debias") else None
    (prediction,) = recognizer.predict(folder / PHOTO, top=99, masks=maps, depth_maps=maps)
    metrics = api.evaluate(run, world="real", cache=folder / "cache", settings=here)
    return metrics | {f"{guess.attribute} {guess.object}": guess.probability for guess in prediction.top}


def tray_outcome(folder, run):
    here = {"backbone": str(folder / "model"), "compute.device": "cpu"}
    (prediction,) = api.Recognizer.load(run, settings=here).predict(folder / TRAY)
    metrics = api.evaluate(run, cache=folder / "trays/cache", settings=here)
    return metrics | {guess.name: guess.probability for guess in prediction.top}


def learn_menu(folder):
    canteen, settings = folder / "canteen", {"precision": "float32", "best.quick": True}
    sources = [canteen / "photos", canteen / "corrections"]
    stores = {"cache": canteen / "cache", "runs": canteen / "runs"}
    return api.learn(sources, canteen / "model", backbone=folder / "model", settings=settings, **stores)


def save_canteen(folder):
    """Two nights, with corrections and changes to the menu between them. Only what must be backed up is left."""
    canteen = folder / "canteen"
    tiny.save_menu(canteen / "photos", 6)
    learn_menu(folder)
    corrections = CorrectionStore(canteen / "corrections", 10**9)
    for dish in ("红烧肉", "soup"):
        corrections.store((folder / PHOTO).read_bytes(), "PNG", [dish])
    recognizer = api.Recognizer.load(canteen / "model")
    recognizer.rename("soup", "Broth")
    recognizer.add("brown fox", photos=folder / "images/green/ring")
    recognizer.withdraw(folder / "images/green/ring/0.png")
    recognizer.save()
    assert learn_menu(folder).replaced
    for name in ("cache", "runs"):
        shutil.rmtree(canteen / name)


def save_trays(folder):
    """A model folder with a corrected tray."""
    tiny.save_trays(folder / "trays", 12)
    quick = {"backbone": folder / "model", "precision": "float32", "locate": tiny.LOCATE}
    corrected = tiny.draw_tray(folder / CORRECTED, ["Pho Bò", "红烧肉"], 77)
    CorrectionStore(folder / "trays/fixed", 10**9).store(corrected.read_bytes(), "PNG", ["红烧肉"] * 2)
    sources, cache = [folder / "trays/yolo", folder / "trays/fixed"], folder / "trays/cache"
    learned = api.learn(sources, folder / "learned", cache=cache, runs=folder / "runs", settings=quick)
    (folder / "trays.json").write_text(json.dumps(tray_outcome(folder, Path(learned.run))))


def trays_alone(folder=Path("/tmp/project")):
    """For a new version of `locate` in a run format that has its archive."""
    assert not TRAY_ARCHIVE.exists(), "A released format never changes."
    torch.manual_seed(0)
    tiny.save_siglip(folder / "model")
    save_trays(folder)
    shutil.rmtree(folder / "learned/learned/.texts", ignore_errors=True)
    shutil.make_archive(str(TRAY_ARCHIVE).removesuffix(".tar.xz"), "xztar", folder)
    shutil.rmtree(folder)


def main(folder=Path("/tmp/project")):
    (folder / "maps").mkdir(parents=True)
    torch.manual_seed(0)
    tiny.save_siglip(folder / "model")
    lines = ["image,attribute,object,split"]
    for pair in product(tiny.COLOURS, tiny.SHAPES):
        for number, split in enumerate([tiny.UNSEEN[pair]] * 2 if pair in tiny.UNSEEN else ["train", "val", "test"]):
            tiny.draw(folder / (image := f"images/{pair[0]}/{pair[1]}/{number}.png"), *pair, number, size=(12, 10))
            (path := folder / "maps" / Path(image).relative_to("images")).parent.mkdir(parents=True, exist_ok=True)
            np.save(path.with_suffix(".npy"), np.tri(4, dtype=np.float32))
            lines.append(",".join([image, *pair, split]))
    (folder / "labels.csv").write_text("\n".join(lines))
    api.precompute(cache=folder / "cache", settings=inputs(folder))
    settings = {key: value for key, value in tiny.settings(folder).items() if key in ("prompts", "fusion", *STAGES)}
    settings |= {"compute.device": "cpu"}
    own = {"best": settings | {"views": ["original"]}}
    runs = [api.train(s, cache=folder / "cache", runs=folder / "runs", settings=own.get(s, settings)) for s in STAGES]
    recognizer = api.Recognizer.load(runs[-1])
    recognizer.add("brown fox", photos=folder / "images/green/ring")
    recognizer.save()
    api.export(runs[-1], folder / "export", cache=folder / "cache")
    save_trays(folder)
    save_canteen(folder)
    for texts in list(folder.rglob(".texts")):
        shutil.rmtree(texts)
    expected = {str(run.relative_to(folder)): outcome(folder, run) for run in runs}
    (folder / "expected.json").write_text(json.dumps(expected))
    shutil.make_archive(str(ARCHIVE).removesuffix(".tar.xz"), "xztar", folder)
    shutil.rmtree(folder)


if __name__ == "__main__":
    trays_alone() if ARCHIVE.exists() else main()
