"""Plan a `precompute` with no model: which photos can be read, which rows they lack, and whether the disk has room."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.config import Config
from pipeline.data.checks import find_problems, summary_lines
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import Manifest
from pipeline.data.maps import imported_maps
from pipeline.encoders.description import Backbone
from pipeline.features.cache import Cache, size_text
from pipeline.features.graph import Extractor, File, Photo, upstream
from pipeline.features.plan import make_plan
from pipeline.features.shard import Rows
from pipeline.utils.errors import PipelineError

log = logging.getLogger(__name__)

PROBLEMS_SHOWN, CLASSES_SHOWN = 5, 30

MARGIN = 1.02
SMALLER = ((None, "int8"), (8, "float16"), (4, "float16"), (4, "int8"), (2, "int8"), (1, "int8"))


@dataclass(frozen=True)
class Scan:
    manifest: Manifest
    photos: dict[str, Photo]
    """The readable ones, by path."""
    prints: Fingerprints


def scan(manifest: Manifest, config: Config, prints: Fingerprints) -> Scan:
    """The quick part of `pipeline check`, with its findings logged."""
    prints.refresh(manifest.images)
    log.info("%s", "\n".join(summary_lines(manifest, CLASSES_SHOWN)))
    shown = Counter[str]()
    for problem in find_problems(manifest, prints):
        shown[problem.kind] += 1
        if shown[problem.kind] <= PROBLEMS_SHOWN:
            log.log(logging.INFO if problem.note else logging.WARNING, "%s: %s", problem.kind, problem.message)
    if any(count > PROBLEMS_SHOWN for count in shown.values()):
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
        return File(path, prints[path].digest, prints[path].converted)

    photos = {image: Photo(file(image), {name: file(maps[name][image]) for name in maps}) for image in readable}
    return Scan(manifest, photos, prints)


@dataclass(frozen=True)
class Task:
    """One shard's worth of photos that lack the same extractors."""

    photos: list[Photo]
    extractors: list[Extractor]
    stored: dict[str, Rows]
    """Rows of other extractors that the cache holds for these photos, by extractor id."""


def make_tasks(
    cache: Cache, older: Mapping[str, str], extractors: Sequence[Extractor], photos: Sequence[Photo], shard_size: int
) -> Iterator[Task]:
    """The work that is left. Photos with the same content are computed once. `older` is from `format_1_ids`."""
    storable = [extractor for extractor in upstream(extractors).values() if extractor.row_bytes]
    held_in = {extractor.id: cache.shard_set(extractor.id, older.get(extractor.id)) for extractor in storable}
    planned: dict[str, set[str]] = {extractor.id: set() for extractor in extractors}
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], list[Photo]] = {}
    for photo in photos:
        lacking = []
        for extractor in extractors:
            if (key := extractor.key(photo)) not in held_in[extractor.id] and key not in planned[extractor.id]:
                planned[extractor.id].add(key)
                lacking.append(extractor.id)
        if lacking:
            held = tuple(extractor.id for extractor in storable if extractor.key(photo) in held_in[extractor.id])
            groups.setdefault((tuple(lacking), held), []).append(photo)
    for (lacking_ids, held), members in groups.items():
        wanted = [extractor for extractor in extractors if extractor.id in lacking_ids]
        useful = [extractor for extractor in upstream(wanted, stop=held).values() if extractor.id in held]
        rows = {
            extractor.id: held_in[extractor.id].rows([extractor.key(photo) for photo in members])
            for extractor in useful
        }
        for start in range(0, len(members), shard_size):
            part = slice(start, start + shard_size)
            yield Task(members[part], wanted, {extractor: stored[part] for extractor, stored in rows.items()})


def check_space(folder: Path, tasks: Sequence[Task], config: Config, backbone: Backbone) -> None:
    rows = Counter[str]()
    for task in tasks:
        rows.update(dict.fromkeys((extractor.name for extractor in task.extractors), len(task.photos)))
    needed = MARGIN * sum(extractor.row_bytes * len(task.photos) for task in tasks for extractor in task.extractors)
    free = shutil.disk_usage(folder).free
    log.info("This adds about %s to the cache; %s is free", size_text(needed), size_text(free))
    if needed <= free:
        return
    options = []
    for grid, dtype in SMALLER:
        if (grid or 0) <= backbone.grid:
            plan = make_plan(config.updated({"tokens": {"grid": grid, "dtype": dtype}}), backbone, config.precision)
            size = MARGIN * sum(plan[name].row_bytes * count for name, count in rows.items())
            if size <= free:
                options.append(
                    f"\n  --set tokens.grid={grid or 'null'} --set tokens.dtype={dtype}  ({size_text(size)})"
                )
    advice = "These settings would fit:" + "".join(options) if options else "No tokens.grid or tokens.dtype would fit."
    raise PipelineError(
        f"The cache needs {size_text(needed)} more, but {folder} has {size_text(free)} free. {advice}\n"
        "Fewer --views, `pipeline cache prune`, or --cache on another disk also help."
    )
