"""Keep the photos whose answers were corrected, for `pipeline learn`."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline.data.corrections import NAME, Correction, dish_name, file_name, folder_name, open_record, select
from pipeline.utils.errors import Unwritable
from pipeline.utils.files import draft, locked, write_files

SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}
LEAST_BYTES = 4096
"""What a file counts as at least, since that is what it takes on a disk."""


class CorrectionStore:
    """A photo lies in the folders of its latest correction. No method's cost grows with the number of photos."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes = folder, most_bytes
        with draft(folder):  # A folder that cannot be written is reported at the start.
            pass
        with self._alone() as record:
            self._enter_found(record)
            self._bytes = _size(list(folder.glob("*/*")))

    def store(self, content: bytes, image_format: str, dishes: Sequence[str]) -> Correction:
        name = file_name(content, SUFFIXES.get(image_format, image_format.lower()))
        folders = set(map(folder_name, dishes))
        with self._alone() as record:
            self._check_room(len(folders) * max(LEAST_BYTES, len(content)) - _size(self._places(name)))
            # A clock that is set back must not change the order.
            now = max([time.time(), *(last.time + 0.001 for last in select(record, limit=1) if not last.found)])
            correction = _enter(record, name, dishes, now)
            record.commit()
            try:
                self._move(name, content, folders)
            except Unwritable:
                _strike(record, correction)
                raise
        return correction

    def latest(self, count: int, before: int) -> list[Correction]:
        """The latest first, of those before an id. Those whose photo somebody has taken away are left out."""
        found = list[Correction]()
        with self._alone() as record:
            while len(found) < count and (page := select(record, "id < ?", before, limit=count - len(found))):
                found += [correction for correction in page if self._places(correction.file)]
                before = page[-1].id
        return found

    def take_back(self, number: int) -> Correction | None:
        """The photo goes back to the dishes of its correction before, or is deleted. None if there is no such id."""
        with self._alone() as record:
            if not (found := select(record, "id = ?", number)):
                return None
            (correction,) = found
            last, *earlier = select(record, "file = ?", correction.file)
            if correction == last and (places := self._places(correction.file)):
                self._move(correction.file, places[0].read_bytes(), earlier[0].folders if earlier else set())
            _strike(record, correction)
        return correction

    @contextmanager
    def _alone(self) -> Iterator[sqlite3.Connection]:
        """The lock keeps out other threads, and other services that share the folder."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder), open_record(self.folder, write=True) as record:
            yield record

    def _places(self, name: str) -> list[Path]:
        return [path for dish in self.folder.iterdir() if (path := dish / name).is_file()]

    def _move(self, name: str, content: bytes, folders: set[str]) -> None:
        before, paths = self._places(name), [self.folder / folder / name for folder in folders]
        freed = _size(before)
        write_files(dict.fromkeys(paths, content))
        for path in before:
            if not any(map(path.samefile, paths)):
                path.unlink()
        self._bytes += _size(paths) - freed

    def _check_room(self, needed: int) -> None:
        if self._bytes + needed > self.most_bytes:  # Somebody may have moved photos away.
            self._bytes = _size(list(self.folder.glob("*/*")))
        if self._bytes + needed > self.most_bytes:
            raise Unwritable(f"The folder of corrections is at its cap of {self.most_bytes:,} bytes. Move some away.")

    def _enter_found(self, record: sqlite3.Connection) -> None:
        """Give an id to each stored photo that the record lacks, the oldest first."""
        known, found = {correction.file for correction in select(record)}, dict[str, list[Path]]()
        for path in sorted(self.folder.glob("*/*")):
            if NAME.fullmatch(path.name) and path.name not in known:
                found.setdefault(path.name, []).append(path)
        for changed, name in sorted((paths[0].stat().st_mtime, name) for name, paths in found.items()):
            _enter(record, name, [dish_name(path.parent.name) for path in found[name]], changed, found=True)
        record.commit()


def _enter(record: sqlite3.Connection, name: str, dishes: Sequence[str], at: float, found: bool = False) -> Correction:
    insert = "INSERT INTO corrections (file, dishes, time, found) VALUES (?, ?, ?, ?)"
    number = record.execute(insert, (name, json.dumps(dishes), at, found)).lastrowid
    assert number
    return Correction(number, name, list(dishes), at, found)


def _strike(record: sqlite3.Connection, correction: Correction) -> None:
    record.execute("DELETE FROM corrections WHERE id = ?", (correction.id,))
    record.commit()


def _size(paths: Sequence[Path]) -> int:
    return sum(max(LEAST_BYTES, path.stat().st_size) for path in paths)
