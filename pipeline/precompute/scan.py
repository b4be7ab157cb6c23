"""Read a dataset and fingerprint its files. No model is involved."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pipeline.catalog import fingerprints, headers
from pipeline.config import Config, build
from pipeline.data.checks import find_problems
from pipeline.data.datasets import anchor, read_dataset, suggested
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import Manifest
from pipeline.data.maps import match_maps
from pipeline.errors import PipelineError, some
from pipeline.precompute.graph import File, Photo
from pipeline.store.cache import Cache

log = logging.getLogger(__name__)

SHOWN = 5


def resolve(cache: Cache, settings: Mapping[str, Any]) -> Config:
    """The config of a `precompute`. With no dataset named, it continues from the last one."""
    asked = anchor(settings)
    if not asked.get("dataset") and (last := next(iter(headers(cache).values()), None)):
        config = build(last["settings"], asked, {"dataset": last["settings"]["dataset"]})
        log.info("Using the last dataset, %s: %s, views %s", config.dataset, config.backbone, ",".join(config.views))
        return config
    return build(suggested(asked.get("dataset"), asked.get("data", {}).get("root")), asked)


def imported_maps(config: Config, images: list[str]) -> dict[str, dict[str, str]]:
    """For each stage that is imported, the file of every photo."""
    found = {}
    for stage, view, folder, kind, flag in (
        ("masks", "foreground", config.masks.folder, "masks", "--masks"),
        ("depth", "depth", config.depth.folder, "depth maps", "--depth-maps"),
    ):
        if folder and view in config.views:
            found[stage] = match_maps(folder, images, kind)
            if absent := [image for image in images if image not in found[stage]]:
                raise PipelineError(
                    f"{folder} has no {kind} for {len(absent)} photos: {some(absent, 3)}. The folder given with "
                    f"{flag} needs a file for each photo, at the same relative path, with any image extension or .npy."
                )
    return found


@dataclass(frozen=True)
class Scan:
    manifest: Manifest
    photos: dict[str, Photo]
    """The readable ones, by path."""
    prints: Fingerprints


def scan(cache: Cache, config: Config) -> Scan:
    """The quick part of `pipeline check`, with its findings logged."""
    manifest, prints = read_dataset(config, cache.root), fingerprints(cache)
    prints.refresh(manifest.images)
    readable = [image for image in dict.fromkeys(manifest.images) if not prints[image].fault]
    shown = Counter[str]()
    for problem in find_problems(manifest, prints):
        shown[problem.kind] += 1
        if shown[problem.kind] <= SHOWN:
            log.log(logging.INFO if problem.note else logging.WARNING, "%s: %s", problem.kind, problem.message)
    if any(count > SHOWN for count in shown.values()):
        log.warning("There are more such problems; `pipeline check` lists them all")
    if not readable:
        raise PipelineError(f"No photo of {manifest.name} can be read. Paths are relative to the table, or to --root.")
    maps = imported_maps(config, readable)
    prints.refresh(path for files in maps.values() for path in files.values())
    prints.save()

    def file(path: str) -> File:
        return File(path, prints[path].digest)

    photos = {image: Photo(file(image), {name: file(maps[name][image]) for name in maps}) for image in readable}
    return Scan(manifest, photos, prints)
