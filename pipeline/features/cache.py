"""The cache folder: its format version, its locks and its shard sets."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tqdm import tqdm

from pipeline.features.shard import FORMAT_VERSION
from pipeline.features.shard_set import ShardSet
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import UNFINISHED, locked, read_json, try_lock, write_json
from pipeline.utils.outputs import is_ours, refuse_to_replace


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

    def shard_set(self, name: str, older: str | None = None) -> ShardSet:
        return ShardSet(self.root / "shards" / name, self.shard_set(older) if older and older != name else None)

    def shard_sets(self) -> list[ShardSet]:
        return [ShardSet(recipe.parent) for recipe in sorted(self.root.glob("shards/*/recipe.json"))]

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
                write_json(self._format, {"format_version": FORMAT_VERSION}, "cache")
            yield

    @contextmanager
    def without_readers(self) -> Iterator[bool]:
        """Keep readers out. Yields False, and does not wait, if one is in already."""
        with self._format.open("ab") as file:
            yield try_lock(file)
