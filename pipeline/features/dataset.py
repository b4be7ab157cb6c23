"""What `precompute` leaves for training: a dataset's labels, tied to each backbone's rows in the cache."""

import gzip
import json
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from pipeline.config import Config, Settings
from pipeline.data.manifest import Label, Manifest, Portion, Problem
from pipeline.data.splitting import units
from pipeline.encoders.description import Backbone
from pipeline.features.cache import Cache
from pipeline.features.shard import Rows
from pipeline.utils.errors import Damaged, PipelineError

FORMAT_VERSION = 5
SECTIONS = ("dataset", "data", "backbone", "views", "precision", "masks", "depth", "tokens")
"""The settings that `precompute` fixes."""


def fixed_settings(config: Config) -> Settings:
    return config.model_dump(include=set(SECTIONS))


def view_extractors(view: str) -> tuple[str, str]:
    """The names of a further view's map and of its tokens. The map's is also that of its settings."""
    return {"foreground": "masks", "depth": "depth"}[view], f"tokens-{view}"


class Header(BaseModel, frozen=True):
    """The part of `CachedFeatures` that can be read without its rows. Version 1 lacks the fields that have defaults."""

    format_version: int = 1
    written: float
    settings: Config
    photos: int
    shelves: dict[str, str]
    """For each finished extractor, the name of the shard set that holds its rows."""
    older: dict[str, str] = {}
    """Where the rest of an extractor's rows are, if an earlier release computed some."""
    precision: str | None = None
    """The arithmetic that was really used."""
    together: list[str] = []
    """All the backbones that the command named, if there were several."""

    @classmethod
    def load(cls, path: Path, advice: str = "Delete it and run `pipeline precompute` again.") -> "Header":
        with _reading(path, advice), gzip.open(path) as file:
            return cls.model_validate(_known_version(path, json.loads(file.readline())))


@dataclass(frozen=True)
class CachedFeatures:
    """A dataset as it was precomputed with one backbone."""

    header: Header
    backbone: Backbone
    tables: dict[str, str]
    """The digest of each label file, to notice edits."""
    manifest: Manifest
    keys: dict[str, list[str]]
    """For each finished extractor, the key of every row of the manifest."""
    skipped: list[str]
    digests: list[str]
    """Of each row's photo."""
    _located: dict[str, Rows] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def precision(self) -> str:
        return self.header.precision or self.header.settings.precision

    def rows(self, cache: Cache, extractor: str) -> Rows:
        if extractor not in self.header.shelves:
            kind, _, which = extractor.partition("-")
            how = f"--set tokens.tail=[{which}]" if kind == "hidden" else f"{which} among its --views"
            raise PipelineError(
                f"The cache has no {extractor} for {self.manifest.name}. Run `pipeline precompute` with {how}."
            )
        if extractor not in self._located:
            shards = cache.shard_set(self.header.shelves[extractor], self.header.older.get(extractor))
            self._located[extractor] = shards.rows(self.keys[extractor])
        return self._located[extractor]

    def relabelled(self, manifest: Manifest) -> "CachedFeatures":
        """The same rows under another manifest, all of whose photos must be among them."""
        place = {image: row for row, image in enumerate(self.manifest.images)}
        keys = {name: [known[place[image]] for image in manifest.images] for name, known in self.keys.items()}
        digests = [self.digests[place[image]] for image in manifest.images] if self.digests else []
        return replace(self, manifest=manifest, keys=keys, digests=digests)

    def as_bytes(self) -> bytes:
        """Two lines of JSON, gzipped: the header, then the rows."""
        header, body = self.as_json()
        return gzip.compress(
            f"{json.dumps(header | {'written': time.time()})}\n{json.dumps(body)}\n".encode(), compresslevel=1
        )

    def as_json(self) -> tuple[Settings, Settings]:
        manifest = self.manifest
        header = self.header.model_dump() | {
            "format_version": FORMAT_VERSION,
            "written": 0,
            "settings": fixed_settings(self.header.settings),
            "photos": len(manifest),
        }
        body = {
            "backbone": asdict(self.backbone),
            "tables": self.tables,
            "name": manifest.name,
            "images": manifest.images,
            "pairs": [label if label.dish else label[:2] for label in manifest.labels],
            "splits": manifest.splits,
            "groups": manifest.groups,
            "bursts": manifest.bursts,
            "corrected": manifest.corrected,
            "portions": manifest.portions,
            "listed": manifest.listed,
            "names": list(manifest.names.items()),
            "spellings": list(manifest.spellings.items()),
            "problems": manifest.problems,
            "keys": self.keys,
            "skipped": self.skipped,
            "digests": self.digests,
        }
        return header, body

    @classmethod
    def load(cls, path: Path, advice: str = "Delete it and run `pipeline precompute` again.") -> "CachedFeatures":
        with _reading(path, advice):
            header, body = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
            header = Header.model_validate(_known_version(path, header))
            manifest = Manifest(
                body["name"],
                body["images"],
                [Label(*label) for label in body["pairs"]],
                body["splits"],
                listed={split: [Label(*label) for label in labels] for split, labels in body["listed"].items()},
                names={Label(*label): name for label, name in body["names"]},
                problems=[Problem(*problem) for problem in body["problems"]],
                spellings={Label(*label): name for label, name in body.get("spellings", ())},
                groups=body.get("groups"),
                bursts=body.get("bursts"),
                corrected=body.get("corrected"),
                portions=TypeAdapter(list[list[Portion]] | None).validate_python(body.get("portions")),
            )
            backbone = TypeAdapter(Backbone).validate_python(body["backbone"])
            digests = body.get("digests", body["keys"].get("tokens-original", []))  # Before format 4, those were one.
            return cls(header, backbone, body["tables"], manifest, body["keys"], body["skipped"], digests)


@dataclass(frozen=True)
class CachedDataset:
    """A dataset's photos and labels, with the cached features of each of its backbones."""

    by_backbone: Sequence[CachedFeatures]

    def __getitem__(self, backbone: int) -> CachedFeatures:
        return self.by_backbone[backbone]

    def __iter__(self) -> Iterator[CachedFeatures]:
        return iter(self.by_backbone)

    @property
    def main(self) -> CachedFeatures:
        """Those of the backbone that was named first. All have the same manifest."""
        return self.by_backbone[0]

    @property
    def manifest(self) -> Manifest:
        return self.main.manifest

    @property
    def digests(self) -> list[str]:
        """Of each row's photo."""
        return self.main.digests

    @cached_property
    def groups(self) -> list[str]:
        """Equal for rows that must stay on one side of any split: the user's groups, and bursts."""
        return units(self.bursts, self.manifest.groups)

    @property
    def bursts(self) -> list[str]:
        """Equal for rows that show one scene, and so count once."""
        return self.manifest.bursts or self.digests or self.manifest.images

    @property
    def backbone_setting(self) -> str:
        """The backbones as `--backbone` would name them."""
        return "+".join(features.header.settings.backbone for features in self)


def _known_version(path: Path, header: Settings) -> Settings:
    if (version := header.get("format_version", 1)) > FORMAT_VERSION:
        raise PipelineError(f"{path} has format version {version}, from a newer release. Upgrade pipeline.")
    if version < 4:  # Every depth model was given a square.
        header["settings"]["depth"] = header["settings"].get("depth", {}) | {"aspect": "square"}
    return header


@contextmanager
def _reading(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, FileNotFoundError, EOFError, zlib.error, ValueError, AttributeError, KeyError) as error:
        raise Damaged(f"{path} is damaged or missing. {advice}") from error
