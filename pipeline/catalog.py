"""What `precompute` leaves for training: a dataset's labels, tied to rows in the cache."""

import gzip
import json
import logging
import os
import time
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.config import Config, Settings, build
from pipeline.data.datasets import anchor, read_dataset, suggested
from pipeline.data.fingerprints import Fingerprints
from pipeline.data.manifest import Manifest, Pair, Problem
from pipeline.errors import PipelineError, some
from pipeline.files import digest_file, digest_value, write_bytes
from pipeline.frozen.description import Backbone
from pipeline.store.cache import Cache
from pipeline.store.rows import Rows

log = logging.getLogger(__name__)

SECTIONS = ("dataset", "data", "backbone", "views", "precision", "masks", "depth", "tokens")
"""The settings that `precompute` fixes."""


@dataclass(frozen=True)
class Entry:
    """A dataset as it was precomputed."""

    settings: Settings
    backbone: Backbone
    shelves: dict[str, str]
    """For each finished stage, the shelf that holds its rows."""
    tables: dict[str, str]
    """The digest of each label file, to notice edits."""
    manifest: Manifest
    keys: dict[str, list[str]]
    """For each finished stage, the key of every row of the manifest."""
    skipped: list[str]
    _located: dict[str, Rows] = field(default_factory=dict, init=False, repr=False, compare=False)

    def rows(self, cache: Cache, stage: str) -> Rows:
        if stage not in self.shelves:
            how = f"--set tokens.tail=[{stage[7:]}]" if stage.startswith("hidden") else f"{stage[7:]} among its --views"
            raise PipelineError(
                f"The cache has no {stage} for {self.manifest.name}. Run `pipeline precompute` with {how}."
            )
        if stage not in self._located:
            self._located[stage] = cache.shelf(self.shelves[stage]).rows(self.keys[stage])
        return self._located[stage]

    def save(self, path: Path) -> None:
        """Two lines of JSON, gzipped: a short header that can be read alone, then the rows."""
        manifest = self.manifest
        header = {"written": time.time(), "settings": self.settings, "shelves": self.shelves, "photos": len(manifest)}
        body = {
            "backbone": asdict(self.backbone),
            "tables": self.tables,
            "name": manifest.name,
            "images": manifest.images,
            "pairs": manifest.pairs,
            "splits": manifest.splits,
            "listed": manifest.listed,
            "names": list(manifest.names.items()),
            "problems": manifest.problems,
            "keys": self.keys,
            "skipped": self.skipped,
        }
        write_bytes(path, gzip.compress(f"{json.dumps(header)}\n{json.dumps(body)}\n".encode(), compresslevel=1))

    @classmethod
    def load(cls, path: Path) -> "Entry":
        header, body = _read(path, whole=True)
        manifest = Manifest(
            body["name"],
            body["images"],
            [Pair(*pair) for pair in body["pairs"]],
            body["splits"],
            listed={split: [Pair(*pair) for pair in pairs] for split, pairs in body["listed"].items()},
            names={Pair(*pair): name for pair, name in body["names"]},
            problems=[Problem(*problem) for problem in body["problems"]],
        )
        backbone = Backbone.from_dict(body["backbone"])
        return cls(
            header["settings"], backbone, header["shelves"], body["tables"], manifest, body["keys"], body["skipped"]
        )


def _read(path: Path, whole: bool) -> list[Any]:
    try:
        with gzip.open(path) as file:
            return [json.loads(line) for line in (file.readlines() if whole else [file.readline()])]
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError) as error:
        raise PipelineError(f"{path} is damaged. Delete it and run the command that made it again.") from error


def fixed_settings(config: Config) -> Settings:
    return {section: value for section, value in asdict(config).items() if section in SECTIONS}


def table_digests(config: Config) -> dict[str, str]:
    paths = (config.dataset, config.data.compositions)
    return {path: digest_file(path) for path in paths if path and os.path.isabs(path) and os.path.isfile(path)}


def fingerprints(cache: Cache) -> Fingerprints:
    return Fingerprints(cache.root / "fingerprints.json")


def record(cache: Cache, entry: Entry) -> None:
    entry.save(cache.root / "datasets" / f"{digest_value(entry.settings)}.json.gz")


def headers(cache: Cache) -> dict[Path, dict[str, Any]]:
    """The header of every entry, newest first."""
    found = {path: _read(path, whole=False)[0] for path in cache.root.glob(f"datasets/{'[0-9a-f]' * 32}.json.gz")}
    return dict(sorted(found.items(), key=lambda item: -item[1]["written"]))


def precompute_config(cache: Cache, settings: Mapping[str, Any]) -> Config:
    """The config of a `precompute`. With no dataset named, it continues from the last one."""
    asked = anchor(settings)
    if not asked.get("dataset") and (last := next(iter(headers(cache).values()), None)):
        config = build(last["settings"], asked, {"dataset": last["settings"]["dataset"]})
        log.info("Using the last dataset, %s: %s, views %s", config.dataset, config.backbone, ",".join(config.views))
        return config
    return build(suggested(asked.get("dataset"), asked.get("data", {}).get("root")), asked)


def find_entry(cache: Cache, settings: Mapping[str, Any]) -> tuple[Entry, Config]:
    """The newest entry that agrees with `settings`, and the config of both together. No photo is opened.

    Labels are read again if the table has been edited, or if another table over the same photos is named.
    """
    asked = anchor(settings)
    known = headers(cache)
    fitting = [path for path, header in known.items() if not any(_differences(header["settings"], asked))]
    if not fitting:
        newest = next(iter(known.values()), None)
        why = f" with {some(_differences(newest['settings'], asked))}" if newest else ""
        raise PipelineError(f"Nothing has been precomputed in {cache.root}{why}. Run `pipeline precompute` first.")
    same = [path for path in fitting if known[path]["settings"]["dataset"] == asked.get("dataset")]
    entry = Entry.load((same or fitting)[0])
    dataset = asked.get("dataset") or entry.settings["dataset"]
    inherited = {
        key: value for key, value in entry.settings.items() if key != "data" or dataset == entry.settings["dataset"]
    }
    config = build(suggested(dataset), inherited, asked, {"dataset": dataset})
    relabelled = any(fixed_settings(config)[section] != entry.settings[section] for section in ("dataset", "data"))
    if relabelled or not table_digests(config).items() <= entry.tables.items():
        entry = _relabel(entry, config, cache)
    log.info("Using %s from the cache: %s, views %s", dataset, entry.backbone.name, ",".join(config.views))
    digests = dict(zip(entry.manifest.images, entry.keys.get("tokens-original", ())))
    if changed := fingerprints(cache).changed(digests):
        log.warning("Photos have changed since `pipeline precompute`; run it again to use them: %s", some(changed))
    return entry, config


def _differences(recorded: Settings, asked: Settings) -> Iterator[str]:
    """What was asked of `precompute` that it was not run with. Labels do not count: they can be read again."""
    wanted = fixed_settings(build(recorded, asked))
    for section in SECTIONS[2:]:
        have, want = recorded[section], wanted[section]
        pairs = (
            {f"{section}.{k}": (have[k], want[k]) for k in have} if isinstance(have, dict) else {section: (have, want)}
        )
        for key, (old, new) in pairs.items():
            if not (set(new) <= set(old) if key in ("views", "tokens.tail") else new == old):
                yield f"{key}={new}"


def _relabel(entry: Entry, config: Config, cache: Cache) -> Entry:
    manifest = read_dataset(config, cache.root)
    place, skipped = {image: row for row, image in enumerate(entry.manifest.images)}, set(entry.skipped)
    if absent := [image for image in manifest.images if image not in place and image not in skipped]:
        raise PipelineError(
            f"{len(absent)} photos of {manifest.name} have not been precomputed ({some(absent, 3)}). "
            f"Run `pipeline precompute --dataset {config.dataset}`."
        )
    manifest = manifest.keep([row for row, image in enumerate(manifest.images) if image in place])
    keys = {stage: [known[place[image]] for image in manifest.images] for stage, known in entry.keys.items()}
    settings = entry.settings | {"dataset": config.dataset, "data": asdict(config.data)}
    return replace(entry, settings=settings, tables=table_digests(config), manifest=manifest, keys=keys)
