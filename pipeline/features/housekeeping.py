"""`pipeline cache status`, `verify` and `prune`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipeline.features import shard
from pipeline.features.cache import CROP_DIGEST, CROPS, Cache, ShardSet
from pipeline.features.catalog import headers
from pipeline.features.dataset import CachedFeatures
from pipeline.utils.errors import PipelineError


def status(cache: Cache) -> dict[str, Any]:
    with cache.reading():
        shelves: list[dict[str, Any]] = [
            {
                "shelf": shards.folder.name,
                "rows": len(shards.places),
                "shards": len(shards.contents),
                "damaged": len(shards.damaged),
                "bytes": sum(path.stat().st_size for path in shards.contents),
            }
            for shards in cache.shard_sets()
        ]
        sizes = {shards["shelf"]: shards["bytes"] for shards in shelves}
        datasets = [
            header.settings.model_dump(include={"dataset", "backbone", "views", "tokens"})
            | {"photos": header.photos, "shelves": names, "bytes": sum(sizes.get(name, 0) for name in names)}
            for header in headers(cache).values()
            for names in [sorted([*header.shelves.values(), *header.older.values()])]
        ]
    return {"bytes": sum(shards["bytes"] for shards in shelves), "shelves": shelves, "datasets": datasets}


def verify(cache: Cache) -> dict[str, Any]:
    """Read every shard in full. Damaged ones are marked, so that the next `precompute` rebuilds them."""
    with cache.reading():
        paths = [path for shards in cache.shard_sets() for path in shards.paths()]
        with ThreadPoolExecutor(4) as pool:
            intact = list(tqdm(pool.map(shard.is_intact, paths), "verifying", len(paths), unit=" shards", delay=2))
        for path, sound in zip(paths, intact):
            with suppress(OSError):  # A read-only cache can still be told about.
                shard.mark(path, damaged=not sound)
        absent: dict[str, set[str]] = {}
        for features in map(CachedFeatures.load, _current(cache)):
            for extractor, name in features.header.shelves.items():
                held = cache.shard_set(name, features.header.older.get(extractor)).places
                absent.setdefault(name, set()).update(features.keys[extractor] - held.keys())
    damaged = [str(path) for path, sound in zip(paths, intact) if not sound]
    return {
        "shards": len(paths),
        "damaged": damaged,
        "missing": {name: len(keys) for name, keys in absent.items() if keys},
    }


@dataclass(frozen=True)
class Removal:
    what: str
    bytes: int
    carry_out: Callable[[], object]


def prune(cache: Cache, confirm: Callable[[list[Removal]], bool]) -> tuple[list[Removal], bool]:
    """Remove what the newest `precompute` of each dataset and backbone does not use, if `confirm` agrees."""
    with cache.reading():  # Refuses a folder that is no cache, before a lock file is put in it.
        pass
    with cache.writing():
        current = _current(cache)
        datasets = list(map(CachedFeatures.load, current))
        wanted = _wanted(datasets)
        removals = [
            _file(path, f"the record of an earlier precompute of {header.settings.dataset}")
            for path, header in headers(cache).items()
            if path not in current
        ]
        removals += [_file(path, f"the unfinished file {path.name}") for path in cache.unfinished()]
        for shards in cache.shard_sets():
            crops = _wanted_crops(shards, datasets) if shards.recipe.get("stage") == CROPS else set()
            removals += _removals(shards, wanted.get(shards.folder.name, crops))
        if not (removals and confirm(removals)):
            return removals, False
        with cache.without_readers() as alone:
            if not alone:
                raise PipelineError("Another command is reading the cache, so nothing was removed. Prune when it ends.")
            for removal in removals:
                removal.carry_out()
    return removals, True


def _current(cache: Cache) -> set[Path]:
    oldest_first = reversed(headers(cache).items())
    return set({(h.settings.dataset, h.settings.backbone): path for path, h in oldest_first}.values())


def _wanted(datasets: list[CachedFeatures]) -> dict[str, set[str]]:
    wanted: dict[str, set[str]] = {}
    for features in datasets:
        for extractor, name in (*features.header.shelves.items(), *features.header.older.items()):
            wanted.setdefault(name, set()).update(features.keys[extractor])
    return wanted


def _wanted_crops(shards: ShardSet, datasets: list[CachedFeatures]) -> set[str]:
    """Those of the photos that are still in use."""
    photos = {digest[:CROP_DIGEST] for features in datasets for digest in features.digests}
    return {key for key in shards.places if key[:CROP_DIGEST] in photos}


def _file(path: Path, what: str) -> Removal:
    return Removal(what, path.stat().st_size, path.unlink)


def _removals(shards: ShardSet, wanted: set[str]) -> list[Removal]:
    paths, rows, size = [], 0, 0.0
    for path, keys in shards.contents.items():
        unused = sum(key not in wanted or shards.places[key][0] != path for key in keys or ())
        if unused or keys is None:
            paths.append(path)
            rows += unused
            size += path.stat().st_size * (unused / len(keys) if keys else 1)

    def carry_out() -> None:
        shards.rewrite(paths, wanted, shard_size=1)
        if not wanted:
            (shards.folder / "recipe.json").unlink()
            with suppress(OSError):  # It stays if the user keeps something of their own in it.
                shards.folder.rmdir()

    what = f"{rows} rows of {shards.folder.name}" if wanted else f"all {rows} rows of {shards.folder.name}"
    return [Removal(what, round(size), carry_out)] if paths else []
