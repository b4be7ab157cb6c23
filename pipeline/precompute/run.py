"""`pipeline precompute`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.catalog import Entry, fixed_settings, precompute_config, record, table_digests
from pipeline.config import VIEWS, Config
from pipeline.data.images import Unreadable, load_image
from pipeline.errors import PipelineError, choose
from pipeline.files import digest_value, write_json
from pipeline.frozen.backbones import find_backbone
from pipeline.frozen.description import Backbone
from pipeline.hardware import Hardware
from pipeline.precompute.graph import Stage
from pipeline.precompute.plan import Task, make_plan, make_tasks
from pipeline.precompute.scan import Scan, scan
from pipeline.precompute.space import check_space
from pipeline.precompute.worker import Job, Report
from pipeline.store import shard
from pipeline.store.cache import Cache

log = logging.getLogger(__name__)

STAGE_NAMES = ("masks", "depth", *(f"tokens-{view}" for view in VIEWS), "hidden")
COMPILE_FROM = 150_000
"""Passes through a model, over all photos and stages, from which compiling repays its start-up."""


@dataclass(frozen=True)
class Precomputed:
    images: int
    """Rows of the dataset that are now in the cache."""
    computed: dict[str, int]
    """Photos computed by this call, for each stage."""
    skipped: list[dict[str, str]]
    """`image` and `reason` for each photo that could not be used."""
    kept_whole: int
    """Photos, among those computed, whose mask left too little to use."""


def precompute(
    settings: Mapping[str, Any], root: Path, only: Collection[str] = (), receipt: Path | None = None
) -> Precomputed:
    """Compute what the cache lacks. `only` limits that to some stages; `receipt` gets a digest of their rows."""
    for name in only:
        choose("stage", name, dict.fromkeys(STAGE_NAMES))
    cache = Cache(root)
    config = precompute_config(cache, settings)
    gpu = Hardware.find(config.compute.device).gpu if not config.compute.scheduler else False
    with cache.writing():
        for leftover in cache.unfinished():
            leftover.unlink(missing_ok=True)
        scanned = scan(cache, config)
        backbone = find_backbone(config.backbone)
        planned = list(make_plan(config, backbone).stages.values())
        stages = [stage for stage in planned if not only or stage.name.startswith(tuple(only))]
        # The size follows the dataset, not the work left, so that a resumed run forms the same batches.
        shard_size = config.compute.shard_size or min(512, max(256 if gpu else 64, len(scanned.photos) // 16_384 * 128))
        report = Report()
        # A photo that fails may have stood in for an identical one, whose rows the next round then computes.
        while tasks := list(make_tasks(cache, stages, list(scanned.photos.values()), shard_size)):
            check_space(cache.root, tasks, config, backbone)
            finished = _run(cache, config, tasks, gpu)
            report.add(finished)
            _drop_faults(scanned, finished.faults)
            if not finished.faults:
                break
        entry = _entry(cache, config, backbone, planned, scanned)
        if lacking := [stage.name for stage in stages if stage.name not in entry.shelves]:
            raise PipelineError(
                f"Shards of {', '.join(lacking)} are not in {cache.root} though the workers wrote them."
            )
        record(cache, entry)
        _tidy(cache, stages, shard_size)
    if receipt:
        write_json(receipt, {stage.id: digest_value(entry.keys[stage.name]) for stage in stages})
    if report.flags["flat"]:
        log.warning("The depth model gave a flat map for %d photos; check depth.model", report.flags["flat"])
    faults = {image: str(report.faults.get(image) or scanned.prints[image].fault) for image in entry.skipped}
    return Precomputed(
        images=len(entry.manifest),
        computed={stage.name: report.computed[stage.name] for stage in stages},
        skipped=[{"image": image, "reason": reason} for image, reason in faults.items()],
        kept_whole=report.flags["whole"],
    )


def _run(cache: Cache, config: Config, tasks: Sequence[Task], gpu: bool) -> Report:
    from pipeline.precompute.cluster import run_tasks  # dask takes a second to import, which a no-op can save.

    stages = {stage.id: stage for task in tasks for stage in task.stages}
    for stage in stages.values():
        cache.shelf(stage.id).label(stage.recipe)
    compute = config.compute
    passes = sum(len(task.photos) * len(task.stages) for task in tasks)
    compiled = compute.compile == "always" or (compute.compile == "auto" and gpu and passes >= COMPILE_FROM)
    job = Job(cache.root, compute.device, config.precision, compute.batch_size, compiled, tuple(stages))
    return run_tasks(job, tasks, compute)


def _drop_faults(scanned: Scan, faults: Mapping[str, Unreadable]) -> None:
    for image, fault in faults.items():
        del scanned.photos[image]
        try:
            load_image(image)
        except Unreadable:
            # The fault is the photo's own, not its map's or one worker's, so no later run need try it again.
            scanned.prints.condemn(image, str(fault))
    scanned.prints.save()
    if not scanned.photos:
        raise PipelineError(f"No photo could be used. The last was {image}: {fault}")


def _entry(cache: Cache, config: Config, backbone: Backbone, stages: Sequence[Stage], scanned: Scan) -> Entry:
    images = scanned.manifest.images
    manifest = scanned.manifest.keep([row for row, image in enumerate(images) if image in scanned.photos])
    shelves, keys = {}, {}
    for stage in stages:
        wanted, shelf = [stage.key(scanned.photos[image]) for image in manifest.images], cache.shelf(stage.id)
        if all(key in shelf for key in wanted):
            shelves[stage.name], keys[stage.name] = stage.id, wanted
    skipped = [image for image in dict.fromkeys(images) if image not in scanned.photos]
    return Entry(fixed_settings(config), backbone, shelves, table_digests(config), manifest, keys, skipped)


def _tidy(cache: Cache, stages: Sequence[Stage], shard_size: int) -> None:
    for stage in stages:
        shelf = cache.shelf(stage.id)
        for path in shelf.damaged:
            shard.remove(path)
        with cache.without_readers() as alone:
            if alone:
                shelf.merge_small(shard_size)
