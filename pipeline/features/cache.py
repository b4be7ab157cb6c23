"""The cache folder: its format version, its locks and its shard sets."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from pipeline.features import shard
from pipeline.features.shard import FORMAT_VERSION, Rows
from pipeline.utils.checksums import is_ours, refuse_to_replace
from pipeline.utils.errors import PipelineError, Unwritable
from pipeline.utils.files import UNFINISHED, locked, read_json, try_lock, write_json

MERGE_AT = 8
CROPS, CROP_DIGEST = "crops", 24
"""The stage of crops' vectors. A crop's key is this much of its photo's digest, and then its box."""


class ShardSet:
    """The shards in a folder, as they were when first looked at.

    Rows that the folder lacks are looked for in an `older` set, which an earlier release made by an equal recipe.
    """

    def __init__(self, folder: Path, older: "ShardSet | None" = None) -> None:
        self.folder, self.older = folder, older

    def create(self, recipe: dict[str, Any]) -> None:
        """Create the folder, with a note of how its rows are made."""
        if not (self.folder / "recipe.json").exists():
            write_json(self.folder / "recipe.json", recipe)

    @property
    def recipe(self) -> dict[str, Any]:
        return read_json(self.folder / "recipe.json")

    def paths(self) -> list[Path]:
        return sorted(self.folder.glob(shard.SHARD_NAME))

    @cached_property
    def contents(self) -> dict[Path, list[str] | None]:
        """Each shard's keys; None for a damaged one."""
        return {path: shard.read_keys(path) for path in self.paths()}

    @cached_property
    def places(self) -> dict[str, tuple[Path, int]]:
        own = {key: (path, row) for path, keys in self.contents.items() for row, key in enumerate(keys or ())}
        return self.older.places | own if self.older else own

    @property
    def damaged(self) -> list[Path]:
        return [path for path, keys in self.contents.items() if keys is None]

    def __contains__(self, key: str) -> bool:
        return key in self.places

    def rows(self, keys: Sequence[str]) -> Rows:
        if absent := sum(key not in self.places for key in keys):
            cause = f"the shard {self.damaged[0].name} is damaged" if self.damaged else "a shard is missing"
            raise PipelineError(
                f"{absent} of {len(keys)} photos have no rows in {self.folder}: {cause}. "
                "Run `pipeline precompute` again; it computes only what is lacking."
            )
        return Rows.at([self.places[key] for key in keys])

    def merge_small(self, shard_size: int) -> None:
        """Join shards under half of `shard_size` once there are several, so that small additions do not pile up."""
        small = [path for path, keys in self.contents.items() if keys and len(keys) * 2 < shard_size]
        if len(small) >= MERGE_AT:
            self.rewrite(small, self.places, shard_size)

    def rewrite(self, paths: Sequence[Path], keep: Collection[str], shard_size: int) -> None:
        """Replace shards by new ones that hold their rows in `keep`.

        An old shard goes only when its rows are safe in a new one, so an interruption leaves at worst a duplicate.
        """
        keys: list[str] = []
        done: list[Path] = []
        for index, path in enumerate(paths):
            keys += [key for key in self.contents[path] or () if key in keep and self.places[key][0] == path]
            done.append(path)
            if len(keys) >= shard_size or index == len(paths) - 1:
                new = shard.write_shard(self.folder, keys, self.rows(keys).read_all()) if keys else None
                for old in done:
                    if old != new:
                        shard.remove(old)
                keys, done = [], []


def size_text(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


class Cache:
    """One command writes at a time, any number read, and shards are removed only while nobody reads."""

    def __init__(self, root: Path | str) -> None:
        self.root = Path(root).absolute()
        self._format = self.root / "format.json"
        if not is_ours(self._format, "cache"):
            refuse_to_replace(self._format)
            refuse_to_replace(self.root / "fingerprints.json")
        if self.exists() and (version := read_json(self._format)["format_version"]) != FORMAT_VERSION:
            raise PipelineError(
                f"The cache {self.root} has format version {version}; this release reads version {FORMAT_VERSION}. "
                "Upgrade pipeline, or name another folder with --cache."
            )

    def exists(self) -> bool:
        return self._format.is_file()

    def identity(self) -> str:
        """It differs for a cache that was made anew, so that DVC does not trust an earlier one's receipts."""
        if not (path := self.root / "receipts/cache-id.json").exists():
            with suppress(Unwritable):
                write_json(path, uuid.uuid4().hex)
        return read_json(path) if path.exists() else ""

    def shard_set(self, name: str, older: str | None = None) -> ShardSet:
        return ShardSet(self.root / "shards" / name, self.shard_set(older) if older and older != name else None)

    def shard_sets(self) -> list[ShardSet]:
        return [ShardSet(recipe.parent) for recipe in sorted(self.root.glob("shards/*/recipe.json"))]

    def precisions(self) -> set[str]:
        """Those that any of its rows were computed in. Release 0.1.0 recorded only "auto"."""
        recipes, found = [shards.recipe for shards in self.shard_sets()], set[str]()
        while recipes:
            recipe = recipes.pop()
            recipes += recipe.get("needs", ())
            if "precision" in recipe:
                found.add(recipe["precision"])
        return found

    def unfinished(self) -> list[Path]:
        """What interrupted writers left behind."""
        return [path for folder in ("", "datasets/", "shards/*/") for path in self.root.glob(folder + UNFINISHED)]

    def reading(self) -> AbstractContextManager[None]:
        if not self.exists():
            raise PipelineError(
                f"There is no cache in {self.root}. Run `pipeline precompute --dataset ...` first, "
                "or name the cache with --cache."
            )
        return locked(self._format, shared=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        with locked(self.root / "writer.lock"):
            if not self.exists():
                write_json(self._format, {"format_version": FORMAT_VERSION})
            yield

    @contextmanager
    def without_readers(self) -> Iterator[bool]:
        """Keep readers out. Yields False, and does not wait, if one is in already."""
        with self._format.open("ab") as file:
            yield try_lock(file)
