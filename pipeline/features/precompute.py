"""`pipeline precompute`."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config import VIEWS, Config
from pipeline.data.datasets import backbone_names, read_dataset
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.images import Unreadable, load_image
from pipeline.data.manifest import Manifest
from pipeline.encoders.backbones import find_again, find_backbone
from pipeline.encoders.description import Backbone
from pipeline.features import shard
from pipeline.features.cache import Cache
from pipeline.features.catalog import earlier_shelves, precompute_config, record, table_digests
from pipeline.features.dataset import CachedDataset, CachedFeatures, Header
from pipeline.features.graph import Extractor, upstream
from pipeline.features.plan import format_1_ids, make_plan, views_needed
from pipeline.features.source import FeatureSpec
from pipeline.features.tasks import Scan, Task, check_space, make_tasks, scan, scan_files
from pipeline.features.worker import Job, Report
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import PipelineError, choose
from pipeline.utils.files import write_json
from pipeline.utils.hardware import Hardware

log = logging.getLogger(__name__)

EXTRACTORS = ("masks", "depth", *(f"tokens-{view}" for view in VIEWS), "hidden")
COMPILE_FROM = 150_000
"""Passes through a model, over all photos and extractors, from which compiling repays its start-up."""


@dataclass(frozen=True)
class Precomputed:
    images: int
    """Rows of the dataset that are now in the cache."""
    computed: dict[str, int]
    """Photos computed by this call, for each extractor."""
    skipped: list[dict[str, str]]
    """`image` and `reason` for each photo that could not be used."""
    kept_whole: int
    """Photos, among those computed, whose mask left too little to use."""
    encoded: int = 0
    """Photos for which anything was computed."""
    kept_nearly_all: int = 0
    """Masks, among those computed, that kept over 95% of the photo."""


@dataclass(frozen=True)
class Work:
    """What is asked of one backbone."""

    config: Config
    planned: Config
    """The same, less the views that are not asked for now. Their models need not be there."""
    backbone: Backbone
    precision: str
    plan: dict[str, Extractor]
    older: dict[str, str]
    wanted: list[Extractor]

    @classmethod
    def of(cls, config: Config, backbone: Backbone, precision: str, only: Collection[str]) -> "Work":
        planned = config.updated({"views": views_needed(config, only)})
        plan = make_plan(planned, backbone, precision)
        wanted = [each for name, each in plan.items() if not only or name.startswith(tuple(only))]
        return cls(config, planned, backbone, precision, plan, format_1_ids(planned, backbone, precision, plan), wanted)

    def tasks(self, cache: Cache, scanned: Scan, shard_size: int) -> list[Task]:
        return list(make_tasks(cache, self.older, self.wanted, list(scanned.photos.values()), shard_size))

    def rows_held(self, cache: Cache, scanned: Scan) -> int:
        stored = (each for each in upstream(self.plan.values()).values() if each.row_bytes)
        shard_sets = {each: cache.shard_set(each.id, self.older[each.id]) for each in stored}
        return sum(each.key(photo) in held for each, held in shard_sets.items() for photo in scanned.photos.values())


def precompute(
    settings: Mapping[str, Any], root: Path, only: Collection[str] = (), receipt: Path | None = None
) -> Precomputed:
    """Compute what the cache lacks. `only` limits that to some extractors; `receipt` gets a digest of their rows."""
    for name in only:
        choose("extractor", name, dict.fromkeys(EXTRACTORS))
    config = precompute_config(cache := Cache(root), settings)
    manifest = read_dataset(config, cache.root, prints=(prints := Fingerprints(cache.root)))
    return encode(manifest, config, cache, prints, only, receipt)[1]


def encode(
    manifest: Manifest,
    config: Config,
    cache: Cache,
    prints: Fingerprints,
    only: Collection[str] = (),
    receipt: Path | None = None,
) -> tuple[CachedDataset, Precomputed]:
    """The same for a dataset that has been read."""
    hardware = Hardware.find("cpu" if config.compute.scheduler else config.compute.device, config.precision)
    with cache.writing():
        for leftover in cache.unfinished():
            leftover.unlink(missing_ok=True)
        scanned, report, names = scan(manifest, config, prints), Report(), backbone_names(config.backbone)
        shard_size = _shard_size(config, scanned, hardware)
        backbones = [find_backbone(name) for name in names]
        if scanned.manifest.portions:  # A dish may lie at a tray's very edge.
            backbones = [replace(each, frame=each.frame.whole) for each in backbones]
        works = [_work(cache, config.updated({"backbone": b.name}), b, hardware, only, scanned) for b in backbones]
        for work in works:
            report.add(_fill(cache, work, scanned, shard_size, hardware))
        dataset, digests = (
            CachedDataset([_cached_features(cache, work, scanned, names) for work in works]),
            dict[str, str](),
        )
        for work, features in reversed(list(zip(works, dataset))):  # The first is recorded last, and so is the newest.
            record(cache, features)
            _merge_and_clean(cache, work.wanted, shard_size)
            digests |= {
                features.header.shelves[each.name]: digest_value(features.keys[each.name]) for each in work.wanted
            }
    if receipt:
        write_json(receipt, digests)
    if report.flags["flat"]:
        log.warning("The depth model gave a flat map for %d photos; check depth.model", report.flags["flat"])
    faults = {image: str(report.faults.get(image) or prints[image].fault) for image in features.skipped}
    return dataset, Precomputed(
        images=len(features.manifest),
        computed={each.name: report.computed[each.name] for each in works[0].wanted},
        skipped=[{"image": image, "reason": reason} for image, reason in faults.items()],
        kept_whole=report.flags["whole"],
        encoded=len(report.photos),
        kept_nearly_all=report.flags["nearly all"],
    )


def encode_like(
    manifest: Manifest,
    dataset: CachedDataset,
    configs: Sequence[Config],
    reads: Sequence[FeatureSpec],
    cache: Cache,
) -> CachedDataset:
    """Features like those of a run's `dataset`, for other photos. They are cached, but not recorded as a dataset."""
    main, used = configs[0], {}
    hardware = Hardware.find(main.compute.device, main.precision)
    with cache.writing():
        views = sorted({"original", *(spec.view for spec in reads)})
        scanned = scan_files(manifest, main.updated({"views": views}), Fingerprints(cache.root))
        for place in {spec.backbone for spec in reads}:
            own = [spec for spec in reads if spec.backbone == place]
            config = configs[place].updated(
                {"views": ["original", *(spec.view for spec in own)], "compute.scheduler": None}
            )
            backbone, only = find_again(dataset[place].backbone, config.backbone), [spec.extractor for spec in own]
            precision = dataset[place].precision if dataset[place].precision != "auto" else hardware.frozen_precision
            used[place] = work = Work.of(config, backbone, precision, only)
            _fill(cache, work, scanned, _shard_size(config, scanned, hardware), hardware)
        covered = {place: _cached_features(cache, work, scanned, []) for place, work in used.items()}
    unread = covered[min(covered)]  # It stands in for the backbones that the run does not read.
    return CachedDataset([covered.get(place, unread) for place in range(len(dataset.by_backbone))])


def uncropped(dataset: CachedDataset, configs: Sequence[Config], cache: Cache) -> CachedDataset:
    """With the tokens of each whole photo, where a backbone's own way is to crop it."""
    if not any(features.backbone.frame.crop for features in dataset):
        return dataset
    log.info("Trays are seen whole, so these photos are encoded again without their crop")
    whole = [replace(each, backbone=replace(each.backbone, frame=each.backbone.frame.whole)) for each in dataset]
    reads = [FeatureSpec(place, kind="tokens") for place in range(len(whole))]
    return encode_like(dataset.manifest, CachedDataset(whole), configs, reads, cache)


def _shard_size(config: Config, scanned: Scan, hardware: Hardware) -> int:
    """It follows the dataset, not the work left, so that a resumed run forms the same batches."""
    return config.compute.shard_size or min(512, max(256 if hardware.gpu else 64, len(scanned.photos) // 16_384 * 128))


def _fill(cache: Cache, work: Work, scanned: Scan, shard_size: int, hardware: Hardware) -> Report:
    report = Report()
    # A photo that fails may have stood in for an identical one, whose rows the next round then computes.
    while tasks := work.tasks(cache, scanned, shard_size):
        check_space(cache.root, tasks, work.planned, work.backbone)
        report.add(finished := _run(cache, work, tasks, hardware))
        _drop_faults(scanned, finished.faults)
        if not finished.faults:
            break
    return report


def _work(
    cache: Cache, config: Config, backbone: Backbone, hardware: Hardware, only: Collection[str], scanned: Scan
) -> Work:
    """With `precision=auto`, photos go on in the precision that most of their rows have. New ones get the fastest."""
    if config.precision != "auto":
        return Work.of(config, backbone, config.precision, only)
    if config.compute.scheduler:
        from pipeline.features.cluster import remote_precision

        fastest = remote_precision(config.compute, backbone.suits_int8)
    else:
        fastest = hardware.fastest_precision(backbone.suits_int8)
    cached = {hardware.frozen_precision if name == "auto" else name for name in cache.precisions()}
    works = [Work.of(config, backbone, name, only) for name in (fastest, *sorted(cached - {fastest}))]
    work = max(works, key=lambda each: each.rows_held(cache, scanned)) if len(works) > 1 else works[0]
    if work.precision != fastest:
        log.info(
            "These photos were begun in %s, and go on in it. --set precision=%s is faster, but encodes them all again",
            work.precision,
            fastest,
        )
    return work


def _run(cache: Cache, work: Work, tasks: Sequence[Task], hardware: Hardware) -> Report:
    from pipeline.features.cluster import run_tasks  # dask takes a second to import, which a no-op can save.

    extractors = {each.id: each for task in tasks for each in task.extractors}
    for each in extractors.values():
        cache.shard_set(each.id).create(each.recipe)
    compute = work.config.compute
    if compute.scheduler:
        log.info("Computing on the cluster at %s, in %s", compute.scheduler, work.precision)
    else:
        hardware.announce(compute.device, work.precision)
    passes = sum(len(task.photos) * len(task.extractors) for task in tasks)
    compiled = compute.compile == "always" or (compute.compile == "auto" and hardware.gpu and passes >= COMPILE_FROM)
    job = Job(cache.root, compute.device, work.precision, None, compute.batch_size, compiled, tuple(extractors))
    return run_tasks(job, tasks, compute)


def _drop_faults(scanned: Scan, faults: Mapping[str, Unreadable]) -> None:
    for image, fault in faults.items():
        del scanned.photos[image]
        try:
            load_image(image)
        except Unreadable:
            # The fault is the photo's own, not its map's or one worker's, so no later run need try it again.
            scanned.prints.mark_unreadable(image, str(fault))
    scanned.prints.save()
    if not scanned.photos:
        raise PipelineError(f"No photo could be used. The last was {image}: {fault}")


def _cached_features(cache: Cache, work: Work, scanned: Scan, together: list[str]) -> CachedFeatures:
    images = scanned.manifest.images
    manifest = scanned.manifest.keep([row for row, image in enumerate(images) if image in scanned.photos])
    shelves, older, keys = {}, dict[str, str](), {}
    others = earlier_shelves(cache, work.config, work.precision, set(work.config.views) - set(work.planned.views))
    for name, (own, first) in ({n: (each.id, work.older[each.id]) for n, each in work.plan.items()} | others).items():
        extractor = work.plan.get(name, work.plan["tokens-original"])
        wanted, shards = (
            [extractor.key(scanned.photos[image]) for image in manifest.images],
            cache.shard_set(own, first),
        )
        if all(key in shards for key in wanted):
            folders = {shards.places[key][0].parent.name for key in wanted}
            keys[name], shelves[name] = wanted, own if own in folders else first
            older |= {name: first} if len(folders) > 1 else {}
        elif name in (each.name for each in work.wanted):
            raise PipelineError(f"Shards of {name} are not in {cache.root} though the workers wrote them.")
    header = Header(
        written=0,
        settings=work.config,
        photos=len(manifest),
        shelves=shelves,
        older=older,
        precision=work.precision,
        together=together if len(together) > 1 else [],
    )
    skipped = [image for image in dict.fromkeys(images) if image not in scanned.photos]
    digests = [scanned.prints[image].digest for image in manifest.images]
    return CachedFeatures(header, work.backbone, table_digests(work.config), manifest, keys, skipped, digests)


def _merge_and_clean(cache: Cache, extractors: Sequence[Extractor], shard_size: int) -> None:
    for extractor in extractors:
        shards = cache.shard_set(extractor.id)
        for path in shards.damaged:
            shard.remove(path)
        with cache.without_readers() as alone:
            if alone:
                shards.merge_small(shard_size)
