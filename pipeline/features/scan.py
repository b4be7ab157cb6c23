"""Fingerprint the files of a dataset. No model is involved."""

import logging
from collections import Counter
from dataclasses import dataclass

from pipeline.config import Config
from pipeline.data.checks import find_problems, understood
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import Manifest
from pipeline.data.maps import imported_maps
from pipeline.features.graph import File, Photo
from pipeline.utils.errors import PipelineError

log = logging.getLogger(__name__)

SHOWN, CLASSES_SHOWN = 5, 30


@dataclass(frozen=True)
class Scan:
    manifest: Manifest
    photos: dict[str, Photo]
    """The readable ones, by path."""
    prints: Fingerprints


def scan(manifest: Manifest, config: Config, prints: Fingerprints) -> Scan:
    """The quick part of `pipeline check`, with its findings logged."""
    prints.refresh(manifest.images)
    log.info("%s", "\n".join(understood(manifest, CLASSES_SHOWN)))
    shown = Counter[str]()
    for problem in find_problems(manifest, prints):
        shown[problem.kind] += 1
        if shown[problem.kind] <= SHOWN:
            log.log(logging.INFO if problem.note else logging.WARNING, "%s: %s", problem.kind, problem.message)
    if any(count > SHOWN for count in shown.values()):
        log.warning("There are more such problems; `pipeline check` lists them all")
    return scan_files(manifest, config, prints)


def scan_files(manifest: Manifest, config: Config, prints: Fingerprints) -> Scan:
    prints.refresh(manifest.images)
    if not (readable := [image for image in dict.fromkeys(manifest.images) if not prints[image].fault]):
        raise PipelineError(f"No photo of {manifest.name} can be read. Paths are relative to the table, or to --root.")
    maps = imported_maps(config, readable)
    prints.refresh(path for files in maps.values() for path in files.values())
    prints.save()

    def file(path: str) -> File:
        return File(path, prints[path].digest)

    photos = {image: Photo(file(image), {name: file(maps[name][image]) for name in maps}) for image in readable}
    return Scan(manifest, photos, prints)
