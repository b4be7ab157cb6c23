"""Keep the photos whose answers were corrected, for `pipeline learn`."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pipeline.data import corrections
from pipeline.data.corrections import NAME, NOTES, OLD_NOTES, file_name, folders_of, note_bytes, note_path
from pipeline.data.images import LITTER
from pipeline.data.manifest import Correction
from pipeline.utils.errors import Unwritable
from pipeline.utils.files import UNFINISHED, draft, locked, write_bytes, write_files

SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}
LEAST_BYTES = 4096
"""What a file counts as at least, since that is what it takes on a disk."""


class CorrectionStore:
    """A photo lies in the folders of its latest correction. What is kept in memory follows from the notes."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes = folder, most_bytes
        with draft(folder), locked(folder):  # A folder that cannot be written is reported at the start.
            self._make_notes()
            self._read_all()
            self._note_found()
            self._bytes = self._used()

    def store(
        self, content: bytes, image_format: str, dishes: Sequence[str], ids: Mapping[str, str] | None = None
    ) -> Correction:
        """Saving the same again, as a retry does, gives the same correction. `ids` are those of the served menu."""
        name, now = file_name(content, SUFFIXES.get(image_format, image_format.lower())), time.time()
        with self._alone():
            known = {dish: ids[dish] for dish in dishes if ids and dish in ids}
            correction = Correction(self._last + 1, name, list(dishes), now, now, known)
            if (earlier := self._of_photo(name)) and sorted(earlier[-1].dishes) == sorted(dishes):
                correction = replace(earlier[-1], last_saved=now, ids=known)
            self._check_room(len(folders_of(correction)) * max(LEAST_BYTES, len(content)) - _size(self._places(name)))
            self._move(name, content, correction, correction)
        return correction

    def latest(self, count: int, before: int) -> list[Correction]:
        """The latest first, of those before an id. Those whose photo somebody has taken away are left out."""
        with self._alone():
            earlier = (self._standing[number] for number in sorted(self._standing, reverse=True) if number < before)
            return list(islice((each for each in earlier if self._places(each.file)), count))

    def photo(self, number: int) -> bytes | None:
        with self._alone():
            places = self._places(self._standing[number].file) if number in self._standing else []
            return places[0].read_bytes() if places else None

    def take_back(self, number: int) -> Correction | None:
        """The photo goes back to the dishes of its correction before, or is deleted. None if there is no such id."""
        with self._alone():
            if not (correction := self._standing.get(number)):
                return None
            (*earlier, last), withdrawal = self._of_photo(correction.file), replace(correction, withdrawn=True)
            if correction is last and (places := self._places(correction.file)):
                self._move(correction.file, places[0].read_bytes(), earlier[-1] if earlier else None, withdrawal)
            else:
                self._add_note(withdrawal)
        return correction

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """The lock keeps out other threads, and other services that share the folder."""
        if not (self.folder / NOTES).is_dir():
            raise Unwritable(
                f"The folder of corrections, or its {NOTES}, is gone. Put it back, or restart the service."
            )
        with locked(self.folder):
            if self._last and not note_path(self.folder, self._last).exists():  # A backup has taken its place.
                self._read_all()
            while (path := note_path(self.folder, self._last + 1)).exists():
                self._remember(self._last + 1, corrections.read_note(path))
            yield

    def _make_notes(self) -> None:
        """The folder of notes appears whole, with any of format 1."""
        if not (self.folder / NOTES).exists():
            shutil.rmtree(new := self.folder / UNFINISHED.replace("*", "notes"), ignore_errors=True)
            (new / NOTES).mkdir(parents=True)
            for number, correction in corrections.read_notes(self.folder).items():
                write_bytes(note_path(new, number), note_bytes(correction))
            os.replace(new / NOTES, self.folder / NOTES)
            new.rmdir()
        (self.folder / OLD_NOTES).unlink(missing_ok=True)

    def _read_all(self) -> None:
        self._last, self._standing = 0, dict[int, Correction]()
        self._ids_of = defaultdict[str, list[int]](list)
        for number, correction in corrections.read_notes(self.folder).items():
            self._remember(number, correction)

    def _remember(self, number: int, correction: Correction) -> None:
        self._last, ids = number, self._ids_of[correction.file]
        if self._standing.pop(correction.id, None) and correction.id in ids:
            ids.remove(correction.id)
        if not correction.withdrawn:
            self._standing[correction.id] = correction
            ids.append(correction.id)

    def _of_photo(self, name: str) -> list[Correction]:
        return [self._standing[number] for number in self._ids_of.get(name, ())]

    def _add_note(self, correction: Correction) -> None:
        write_bytes(note_path(self.folder, self._last + 1), note_bytes(correction))
        self._remember(self._last + 1, correction)

    def _note_found(self) -> None:
        """Give an id to each stored photo that has no note, so that it can be listed and taken back."""
        found = defaultdict[str, list[Path]](list)
        for path in sorted(path for dish in self._dishes() for path in dish.glob("*")):
            if NAME.fullmatch(path.name) and path.name not in self._ids_of:
                found[path.name].append(path)
        for name, (path, *others) in found.items():
            if not others:
                dishes = [corrections.dish_name(path.parent.name)]
                self._add_note(Correction(self._last + 1, name, dishes, path.stat().st_mtime, 0))

    def _places(self, name: str) -> list[Path]:
        return [path for dish in self._dishes() if (path := dish / name).is_file()]

    def _move(self, name: str, content: bytes, to: Correction | None, note: Correction) -> None:
        """The note comes first, so a kill leaves the photo in the folders of one correction or the other."""
        before, paths = self._places(name), [self.folder / folder / name for folder in (folders_of(to) if to else ())]
        freed = _size(before)
        write_files({note_path(self.folder, self._last + 1): note_bytes(note), **dict.fromkeys(paths, content)})
        self._remember(self._last + 1, note)
        for path in before:
            if not any(map(path.samefile, paths)):
                path.unlink()
        self._bytes += _size(paths) - freed

    def _check_room(self, needed: int) -> None:
        if self._bytes + needed > self.most_bytes:  # Somebody may have moved photos away.
            self._bytes = self._used()
        if self._bytes + needed > self.most_bytes:
            raise Unwritable(f"The folder of corrections is at its cap of {self.most_bytes:,} bytes. Move some away.")

    def _used(self) -> int:
        return _size([path for dish in self._dishes() for path in dish.glob("*")])

    def _dishes(self) -> list[Path]:
        return [path for path in self.folder.iterdir() if path.name != NOTES and not LITTER.fullmatch(path.name)]


def _size(paths: Sequence[Path]) -> int:
    return sum(max(LEAST_BYTES, path.stat().st_size) for path in paths)
