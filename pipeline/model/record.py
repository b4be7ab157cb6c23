"""The record: one SQLite file with all that people said, which cannot be computed again. This needs no torch.

A model folder has one. So has a dataset whose runs from `train` were given a menu. docs/canteen.md has the format.
"""

import sqlite3
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import xxhash
from pydantic import BaseModel, TypeAdapter

from pipeline.data.manifest import Label
from pipeline.utils.errors import Damaged, PipelineError, ReadOnly, Unwritable
from pipeline.utils.files import locked, write_bytes

T = TypeVar("T")

FORMAT_VERSION = 1
RECORD = "record.sqlite"
TABLES = ("dishes", "runs", "changes", "photos", "examples", "texts", "corrections", "attempts", "state")
COLUMNS = "place INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE, value BLOB, checksum TEXT"


class KnownDish(BaseModel, frozen=True):
    """A dish as the dataset last had it, or as it was added."""

    label: Label
    name: str
    photos: list[str] = []
    """The digests of its photos, by which it is found again after its folder is renamed."""


class Change(BaseModel, frozen=True):
    """One change to the menu."""

    action: Literal["add", "remove", "rename", "off-menu", "withdraw"]
    dish: str = ""
    """Its id."""
    name: str = ""
    photos: list[str] = []
    time: float = 0.0
    undone: bool = False
    """Whether a rollback took it back."""


class Example(NamedTuple):
    """What a kind of run makes of a photo that the menu was given. Both are packed."""

    vector: str
    thumbnail: str = ""


class Table(Generic[T]):
    """Values by key, in the order in which the keys came. SQLite does not notice a changed byte, so we do."""

    def __init__(self, record: "Record", name: str, kind: Any) -> None:
        self._record, self._name = record, name
        self._json = None if kind is bytes else _adapter(kind)

    def get(self, key: str) -> T | None:
        return next(iter(self._select("key = ?", key).values()), None)

    def all(self, prefix: str = "", skip: int = 0) -> dict[str, T]:
        """Those whose keys have a prefix, under the rest of their keys, less the first so many."""
        found = self._select("substr(key, 1, ?) = ? ORDER BY place LIMIT -1 OFFSET ?", len(prefix), prefix, skip)
        return {key.removeprefix(prefix): value for key, value in found.items()}

    def keys(self) -> list[str]:
        with self._record.connection() as connection:
            return [key for (key,) in connection.execute(f"SELECT key FROM {self._name} ORDER BY place")]

    def update(self, values: Mapping[str, T]) -> None:
        """A key that is there keeps its place."""
        stored = ((key, self._json.dump_json(value) if self._json else value) for key, value in values.items())
        with self._record.connection() as connection:
            connection.executemany(
                f"INSERT INTO {self._name} (key, value, checksum) VALUES (?, ?, ?) "
                "ON CONFLICT (key) DO UPDATE SET value = excluded.value, checksum = excluded.checksum",
                ((key, content, _checksum(key, content)) for key, content in stored),
            )

    def delete(self, keys: Iterable[str]) -> None:
        with self._record.connection() as connection:
            connection.executemany(f"DELETE FROM {self._name} WHERE key = ?", zip(keys))

    def _select(self, condition: str, *values: object) -> dict[str, T]:
        with self._record.connection() as connection:
            rows = connection.execute(f"SELECT key, value, checksum FROM {self._name} WHERE {condition}", values)
            found = {key: value for key, value, checksum in rows if self._is_whole(key, value, checksum)}
        return {key: self._json.validate_json(value) if self._json else value for key, value in found.items()}

    def _is_whole(self, key: object, value: object, checksum: object) -> bool:
        if not (isinstance(key, str) and isinstance(value, bytes) and checksum == _checksum(key, value)):
            raise self._record.damaged()
        return True


class Record:
    """Until it is first written it lies in memory, so that reading a run writes nothing."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / RECORD
        self._open: sqlite3.Connection | None = None
        if self.path.is_symlink() and not self.path.exists():
            raise Damaged(
                f"{self.path} leads to the run's menu, {self.path.readlink()}, and that is not there. "
                "Copy a run with `cp -rL`, or with `pipeline train --out`."
            )
        self._memory = None if self.path.exists() else _empty()
        self.dishes, self.changes = Table[KnownDish](self, "dishes", KnownDish), Table[Change](self, "changes", Change)
        self.runs = Table[list[tuple[Label, str]]](self, "runs", list[tuple[Label, str]])
        """For each run, the id of each of its labels."""
        self.photos = Table[bytes](self, "photos", bytes)
        self.examples, self.texts = Table[Example](self, "examples", Example), Table[str](self, "texts", str)
        """These two only save encoding the menu's photos and names again."""
        if self.is_stored:
            self._check()

    @property
    def is_stored(self) -> bool:
        return not self._memory

    def _check(self) -> None:
        with self.connection() as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            checks = [connection.execute(f"PRAGMA quick_check({name})").fetchall() for name in ("dishes", "changes")]
        if not version or checks != [[("ok",)]] * 2:
            raise self.damaged()
        if version > FORMAT_VERSION:
            raise PipelineError(f"{self.path} is damaged, or is from a newer release. Restore it, or upgrade pipeline.")

    def damaged(self) -> Damaged:
        return Damaged(f"{self.path} is damaged, or is not ours. It holds the menu, so restore it from a backup.")

    @contextmanager
    def connection(self) -> Iterator[sqlite3.Connection]:
        """For one piece of work, since the folder may be moved or restored between two."""
        if connection := self._open or self._memory:
            yield connection
            return
        if not self.path.exists():
            raise Damaged(f"{self.path} is gone, so nothing was saved. Restore it, and load the model again.")
        try:
            address = f"{self.path.resolve().as_uri()}?mode=rw"
            with closing(sqlite3.connect(address, 600, uri=True, isolation_level=None)) as connection:
                yield connection
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if any(
                cause in getattr(error, "sqlite_errorname", "")
                for cause in ("FULL", "IOERR", "READONLY", "OPEN", "BUSY")
            ):
                raise Unwritable(f"Cannot use {self.path}: {error}. Check its permissions and its disk.") from error
            raise self.damaged() from error

    @contextmanager
    def writing(self) -> Iterator[None]:
        """All that is written meanwhile is one transaction."""
        if self._open:
            yield
            return
        with locked(self.path.parent):
            if self._memory and not self.path.exists():
                write_bytes(self.path, self._memory.serialize())
            self._memory = None
            if self.path.exists() and not self.path.stat().st_mode & stat.S_IWUSR:
                if not (self.path.is_symlink() or self.path.stat().st_nlink > 1):
                    raise ReadOnly(f"{self.path} is read-only, so nothing changed. Make it writable, or use a copy.")
                write_bytes(self.path, self.path.read_bytes())  # It is a link into a store, such as DVC's cache.
                self.path.chmod(self.path.stat().st_mode | stat.S_IWUSR)
            with self.connection() as self._open:
                try:
                    self._open.execute("PRAGMA secure_delete = on")
                    self._open.execute("BEGIN IMMEDIATE")
                    yield
                    self._open.execute("COMMIT")
                finally:
                    self._open = None

    def forget_photos(self, digests: Iterable[str]) -> None:
        self.photos.delete(gone := set(digests))
        self.examples.delete([key for key in self.examples.keys() if key.rpartition(" ")[2] in gone])  # noqa: SIM118

    def take_menu(self, other: "Record") -> None:
        """Add what another record says of the menu, after what this one says."""
        for name in ("dishes", "runs", "changes", "photos", "examples", "texts"):
            ours, theirs = Table[bytes](self, name, bytes), Table[bytes](other, name, bytes)
            known = set(ours.keys())
            for key in theirs.keys():  # noqa: SIM118
                if key not in known and (value := theirs.get(key)) is not None:
                    ours.update({key: value})
        self.forget_unused_photos()

    def forget_unused_photos(self) -> None:
        given = set[str]()
        for change in self.changes.all().values():
            (given.difference_update if change.action == "withdraw" else given.update)(change.photos)
        self.forget_photos(set(self.photos.keys()) - given)


def _empty() -> sqlite3.Connection:
    connection = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
    connection.executescript("".join(f"CREATE TABLE {name} ({COLUMNS});" for name in TABLES))
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    return connection


@cache
def _adapter(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind)


def _checksum(key: str, content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(key.encode() + content)
