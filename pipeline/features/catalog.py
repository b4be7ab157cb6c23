"""Find a precomputed dataset in the cache."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.config import Config, Settings, build, merge
from pipeline.data.datasets import backbone_names, dataset_defaults, label_files, read_dataset, with_absolute_paths
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import Manifest
from pipeline.features.cache import Cache
from pipeline.features.dataset import SECTIONS, CachedDataset, CachedFeatures, Header, fixed_settings, view_extractors
from pipeline.utils.digests import digest_file, digest_value
from pipeline.utils.errors import PipelineError, some
from pipeline.utils.files import write_bytes

log = logging.getLogger(__name__)


def table_digests(config: Config) -> dict[str, str]:
    return {path: digest_file(path) for path in label_files(config)}


def record(cache: Cache, features: CachedFeatures) -> None:
    name = digest_value([fixed_settings(features.header.settings), features.precision])
    write_bytes(cache.root / "datasets" / f"{name}.json.gz", features.as_bytes())


def headers(cache: Cache) -> dict[Path, Header]:
    """The header of each dataset's features, newest first."""
    found = {path: Header.load(path) for path in cache.root.glob(f"datasets/{'[0-9a-f]' * 32}.json.gz")}
    return dict(sorted(found.items(), key=lambda item: -item[1].written))


def earlier_shelves(cache: Cache, config: Config, precision: str, views: Collection[str]) -> dict[str, tuple[str, str]]:
    """Where earlier commands put the rows of some views under these settings: each extractor's two shard sets."""
    found = {}
    for header in reversed(headers(cache).values()) if views else ():
        for map_name, tokens_name in map(view_extractors, views):
            for name, sections in ((map_name, {map_name}), (tokens_name, {map_name, "backbone", "tokens"})):
                alike = header.settings.model_dump(include=sections) == config.model_dump(include=sections)
                if alike and header.precision == precision and (shelf := header.shelves.get(name)):
                    found[name] = shelf, header.older.get(name, shelf)
    return found


def precompute_config(cache: Cache, settings: Mapping[str, Any]) -> Config:
    """The config of a `precompute`. With no dataset named, it continues from the last one."""
    asked = with_absolute_paths(settings)
    if not asked.get("dataset") and (last := next(iter(headers(cache).values()), None)):
        earlier = fixed_settings(last.settings) | ({"backbone": "+".join(last.together)} if last.together else {})
        config = build(earlier, asked, {"dataset": last.settings.dataset})
        log.info("Using the last dataset, %s: %s, views %s", config.dataset, config.backbone, ",".join(config.views))
        return config
    return build(dataset_defaults(asked.get("dataset"), asked.get("data", {}).get("root")), asked)


def find_dataset(
    cache: Cache, settings: Mapping[str, Any], every_backbone: bool = False
) -> tuple[CachedDataset, Config]:
    """The newest features that agree with `settings`, and the config of both together. No photo is opened.

    If no backbone is named, they are those of the last `precompute`, or with `every_backbone` all that have the photos.
    """
    known, asked = headers(cache), with_absolute_paths(settings)
    if asked.get("dataset"):
        asked["dataset"] = _by_name(str(merge(settings)["dataset"]), asked["dataset"], known)
    names = backbone_names(asked.pop("backbone")) if asked.get("backbone") else []
    first, config = _find_features(cache, known, asked | ({"backbone": names[0]} if names else {}))
    same = {"dataset": config.dataset, "data": config.data.model_dump()}
    by_backbone = [
        first
        if name == config.backbone
        else _find_features(cache, known, asked | same | {"backbone": name}, first.manifest)[0]
        for name in names or first.header.together or [config.backbone]
    ]
    if every_backbone and not names:
        by_backbone += _other_backbones(known, CachedDataset(by_backbone))
    found = CachedDataset(by_backbone)
    config = config.updated({"backbone": found.backbone_setting})
    log.info("Using %s from the cache: %s, views %s", config.dataset, config.backbone, ",".join(config.views))
    if changed := Fingerprints(cache.root).changed(dict(zip(first.manifest.images, first.digests))):
        log.warning("Photos have changed since `pipeline precompute`; run it again to use them: %s", some(changed))
    return found, config


def _by_name(given: str, dataset: str, known: Mapping[Path, Header]) -> str:
    """A name that is no path here stands for the cached table or folder of that name."""
    cached = {str(header.settings.dataset) for header in known.values()}
    if dataset in cached or Path(dataset).exists():
        return dataset
    named = sorted(path for path in cached if given.lower() in (Path(path).name.lower(), Path(path).stem.lower()))
    if len(named) > 1:
        raise PipelineError(f"Several cached datasets are called {given}: {some(named)}. Give the whole path.")
    return named[0] if named else dataset


def _find_features(
    cache: Cache, known: Mapping[Path, Header], asked: Settings, manifest: Manifest | None = None
) -> tuple[CachedFeatures, Config]:
    """Labels are read again if the table has been edited, or if another table over the same photos is named."""
    own = {path: header for path, header in known.items() if header.settings.dataset == asked.get("dataset")}
    # The features of the dataset itself come first, and of those the ones with the same root.
    order = sorted(known, key=lambda path: (path not in own, _other_root(known[path].settings, asked)))
    if not (fitting := [path for path in order if not any(_differences(known[path], asked))]):
        why = f" with {some(_differences(known[order[0]], asked))}" if known else ""
        raise PipelineError(f"Nothing has been precomputed in {cache.root}{why}. Run `pipeline precompute` first.")
    dataset = asked.get("dataset") or known[fitting[0]].settings.dataset
    fewest: list[str] | None = None
    for path in fitting:
        features = CachedFeatures.load(path)
        before = features.header.settings
        inherited = {k: v for k, v in fixed_settings(before).items() if k != "data" or dataset == before.dataset}
        config = build(dataset_defaults(dataset), inherited, asked, {"dataset": dataset})
        same_labels = (config.dataset, config.data) == (before.dataset, before.data)
        if not manifest and same_labels and table_digests(config).items() <= features.tables.items():
            return features, config
        manifest = manifest or read_dataset(config, cache.root)
        held, skipped = set(features.manifest.images), set(features.skipped)
        if not (absent := [image for image in manifest.images if image not in held and image not in skipped]):
            features = features.relabelled(
                manifest.keep([row for row, image in enumerate(manifest.images) if image in held])
            )
            header = features.header.model_copy(
                update={"settings": before.updated({"dataset": dataset, "data": config.data.model_dump()})}
            )
            return replace(features, header=header, tables=table_digests(config)), config
        fewest = min(absent, fewest or absent, key=len)
    assert manifest and fewest
    backbone = f" --backbone {asked['backbone']}" if asked.get("backbone") else ""
    raise PipelineError(
        f"{len(fewest)} photos of {manifest.name} have not been precomputed ({some(fewest, 3)}). "
        f"Run `pipeline precompute --dataset {dataset}{backbone}`."
    )


def _other_root(recorded: Config, asked: Settings) -> bool:
    return asked.get("data", {}).get("root") not in (None, recorded.data.root)


def _other_backbones(known: Mapping[Path, Header], dataset: CachedDataset) -> list[CachedFeatures]:
    """The newest features of each other backbone that holds the very same photos."""
    first, found = dataset.main, list(dataset)
    photos = set(zip(first.manifest.images, first.digests))
    for path, header in known.items():
        if header.photos >= len(photos) and all(header.settings.backbone != e.header.settings.backbone for e in found):
            other = CachedFeatures.load(path)
            covers = photos <= set(zip(other.manifest.images, other.digests))
            if covers and all(other.backbone.identity != features.backbone.identity for features in found):
                found.append(other.relabelled(first.manifest))
    return found[len(dataset.by_backbone) :]


def _differences(header: Header, asked: Settings) -> Iterator[str]:
    """What was asked of `precompute` that it was not run with. Labels do not count: they can be read again."""
    had, wanted = fixed_settings(header.settings), fixed_settings(header.settings.updated(asked))
    if wanted["precision"] == header.precision:
        had["precision"] = header.precision
    for section in SECTIONS[2:]:
        have, want = had[section], wanted[section]
        pairs = (
            {f"{section}.{k}": (have[k], want[k]) for k in have} if isinstance(have, dict) else {section: (have, want)}
        )
        for key, (old, new) in pairs.items():
            if not (set(new) <= set(old) if key in ("views", "tokens.tail") else new == old):
                yield f"{key}={new}"
