"""A folder of corrections, which the service writes and `learn` reads.

The photos lie in `<dish>/<digest>.<ext>`, where people can look at them, move them and add their own. So the folders
have the last word on what a photo shows. A record beside them adds when each correction was made.
"""

import hashlib
import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from pipeline.data.images import LITTER, list_images
from pipeline.data.manifest import MAX_LABEL, Problem, as_spelt, spelling_key
from pipeline.data.readers.labels import Listing, Row
from pipeline.utils.errors import Damaged, PipelineError, Unwritable, some

FORMAT_VERSION = 1
RECORD = ".record.sqlite"
NAME = re.compile(r"[0-9a-f]{32}\.\w+")
SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS corrections (
        id INTEGER PRIMARY KEY AUTOINCREMENT, file TEXT, dishes TEXT, time REAL, found INTEGER
    );
    CREATE INDEX IF NOT EXISTS by_file ON corrections (file);
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""


class Correction(NamedTuple):
    id: int
    file: str
    """The photo's name, which is the same in the folder of each of its dishes."""
    dishes: list[str]
    time: float
    found: bool
    """It lay in the folder with no entry in the record, so its time is only its file's."""

    @property
    def folders(self) -> set[str]:
        return set(map(folder_name, self.dishes))


def file_name(content: bytes, suffix: str) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.{suffix}"


def folder_name(dish: str) -> str:
    """The dish's name, with whatever could make it a path, or hide it, written as in a URL."""
    dish = as_spelt(dish)
    name = _escaped(dish)
    if not re.search(r"\w", spelling_key(dish)) or len(dish) > MAX_LABEL or len(name.encode(errors="replace")) > 255:
        raise PipelineError(
            f"A dish's name needs a letter or a digit, and at most {MAX_LABEL} characters and 255 bytes."
        )
    return name


def dish_name(folder: str) -> str:
    """The other way round. A folder that somebody called "100%beef" is not one that `folder_name` made."""
    return unquote(folder) if _escaped(unquote(folder)) == folder else folder


def _escaped(dish: str) -> str:
    name = re.sub(r'[%/\\:*?"<>|\x00-\x1f]', lambda match: quote(match[0], safe=""), dish)
    return f"%{ord(name[0]):02X}{name[1:]}" if LITTER.fullmatch(name) else name


@contextmanager
def open_record(folder: Path, write: bool = False) -> Iterator[sqlite3.Connection]:
    """For one piece of work, since the folder may be moved away between two."""
    path = folder.absolute() / RECORD
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode={'rwc' if write else 'rw'}", 30, uri=True)) as record:
            (version,) = record.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise PipelineError(f"{path} has format version {version}, from a newer release. Upgrade pipeline.")
            if not version:
                record.executescript(SCHEMA)
            yield record
    except sqlite3.OperationalError as error:
        raise Unwritable(f"Cannot use {path}: {error}. Check its permissions, and the space on its disk.") from error
    except sqlite3.DatabaseError as error:
        raise Damaged(
            f"{path} is damaged. Delete it: the photos and their dishes stay, in their files' order."
        ) from error


def select(record: sqlite3.Connection, condition: str = "true", *values: object, limit: int = -1) -> list[Correction]:
    """The corrections that meet an SQL condition, the latest first."""
    rows = record.execute(f"SELECT * FROM corrections WHERE {condition} ORDER BY id DESC LIMIT ?", (*values, limit))
    return [Correction(id_, file, json.loads(dishes), time, bool(found)) for id_, file, dishes, time, found in rows]


def recorded(folder: Path) -> list[Correction]:
    """The whole record, the latest first."""
    if not (folder / RECORD).is_file():
        return []
    with open_record(folder) as record:
        return select(record)


def holds_stored_photos(folder: Path) -> bool:
    """Other photos may be named like digests too, but not after their own."""
    named = (path for path in folder.glob("*/*") if NAME.fullmatch(path.name) and path.is_file())
    return any(file_name(path.read_bytes(), path.suffix[1:]) == path.name for path in islice(named, 20))


def read_corrections(folder: Path) -> Listing:
    """One row for each dish of each photo, with its time."""
    entries, copies = defaultdict[str, list[Correction]](list), defaultdict[str, list[Path]](list)
    for correction in recorded(folder):
        entries[correction.file].append(correction)
    listing, loose = Listing(f"{folder}: corrections."), []
    for path in map(Path, list_images(folder)):
        *levels, name = path.relative_to(folder).parts
        if len(levels) == 1 and NAME.fullmatch(name):
            copies[name].append(path)
        elif levels:  # It was put there by hand. Moving a file changes only its ctime.
            listing.rows.append(Row(str(path), ("", "", dish_name(levels[0])), time=path.stat().st_ctime))
        else:
            loose.append(path)
    for name, paths in copies.items():
        rows = _rows_of(paths, entries[name])
        listing.rows += rows
        listing.several |= len(rows) > 1
    if loose:
        message = f"{len(loose)} photos are in no folder of a dish, so are left out: {some(loose)}."
        listing.problems.append(Problem("unlabelled", message))
    return listing


def _rows_of(paths: Sequence[Path], entries: Sequence[Correction]) -> list[Row]:
    """From the places where one photo lies, and its entries, the latest first.

    A service that was killed may have left an entry without its files, or the files of the entry before.
    """
    places = {path.parent.name: path for path in paths}
    if whole := next((entry for entry in entries if entry.folders <= places.keys()), None):
        by_hand = sorted(places.keys() - {name for entry in entries for name in entry.folders})
        path, dishes, time = places[min(whole.folders)], whole.dishes + list(map(dish_name, by_hand)), whole.time
    else:
        path, dishes = paths[0], list(map(dish_name, places))
        time = entries[0].time if entries else path.stat().st_mtime
    return [Row(str(path), ("", "", dish), time=time) for dish in dishes]
