"""A folder of corrections, which the service writes and `learn` reads.

The photos lie in `<dish>/<digest>.<ext>`, where people can look at them, move them and add their own. So the folders
have the last word on what a photo shows. Each save and each withdrawal also adds a numbered note to `_notes/`. A note
never changes, so an older backup that is copied over the folder takes nothing away. No order rests on a file's times.
"""

import hashlib
import json
import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, fields
from itertools import islice
from pathlib import Path
from urllib.parse import quote, unquote

from pipeline.data.images import LITTER, list_images
from pipeline.data.manifest import MAX_LABEL, Correction, Problem, as_spelt, spelling_key
from pipeline.data.readers.labels import Listing, Row
from pipeline.utils.checksums import has_right_checksum, with_checksum
from pipeline.utils.errors import Damaged, PipelineError, some

FORMAT_VERSION = 2
NOTES = "_notes"
OLD_NOTES = ".record.sqlite"
"""Format 1 kept them all in this."""
NAME = re.compile(r"[0-9a-f]{32}\.\w+")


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


def folders_of(correction: Correction) -> set[str]:
    return set(map(folder_name, correction.dishes))


def note_path(folder: Path, number: int) -> Path:
    return folder / NOTES / f"{number:08d}.json"


def note_bytes(correction: Correction) -> bytes:
    return with_checksum({"format_version": FORMAT_VERSION, **asdict(correction)})


def read_note(path: Path) -> Correction:
    with suppress(ValueError, KeyError, TypeError):
        if (version := (saved := json.loads(path.read_bytes()))["format_version"]) > FORMAT_VERSION:
            raise PipelineError(f"{path} has format version {version}, from a newer release. Upgrade pipeline.")
        if has_right_checksum(saved):
            return Correction(**{field.name: saved[field.name] for field in fields(Correction)})
    raise Damaged(f"{path} is damaged. Restore it from a backup, or delete it and make that correction again.")


def read_notes(folder: Path) -> dict[int, Correction]:
    """By number, in order. Of the notes with one id, the last holds."""
    if (folder / NOTES).is_dir():
        return {int(path.stem): read_note(path) for path in sorted((folder / NOTES).glob("[0-9]" * 8 + ".json"))}
    if not (path := folder.absolute() / OLD_NOTES).is_file():
        return {}
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", 30, uri=True)) as notes:
            rows = notes.execute("SELECT id, file, dishes, time, found FROM corrections ORDER BY id").fetchall()
    except sqlite3.DatabaseError as error:
        raise Damaged(f"{path} is damaged. It holds the trays' counts, so restore it from a backup.") from error
    return {n: Correction(n, file, json.loads(dishes), at, 0 if found else at) for n, file, dishes, at, found in rows}


def is_services(folder: Path) -> bool:
    return (folder / NOTES).is_dir() or (folder / OLD_NOTES).is_file()


def as_they_stand(notes: Iterable[Correction]) -> dict[int, Correction]:
    """The last note of each id, the latest last."""
    last: dict[int, Correction] = {}
    for note in notes:
        last.pop(note.id, None)
        last[note.id] = note
    return last


def holds_stored_photos(folder: Path) -> bool:
    """Other photos may be named like digests too, but not after their own."""
    named = (path for path in folder.glob("*/*") if NAME.fullmatch(path.name) and path.is_file())
    return any(file_name(path.read_bytes(), path.suffix[1:]) == path.name for path in islice(named, 20))


def read_corrections(folder: Path) -> Listing:
    """One row for each portion of each photo, the latest last. What was filed by hand comes first."""
    notes, copies = defaultdict[str, list[Correction]](list), defaultdict[str, list[Path]](list)
    order = {note: place for place, note in enumerate(as_they_stand(read_notes(folder).values()).values())}
    for note in order:
        notes[note.file].append(note)
    listing, loose = Listing(f"{folder}: corrections."), []
    for path in map(Path, list_images(folder)):
        *levels, name = path.relative_to(folder).parts
        if len(levels) == 1 and NAME.fullmatch(name):
            copies[name].append(path)
        elif levels:
            listing.rows.append(Row(str(path), ("", "", dish_name(levels[0]))))
        else:
            loose.append(path)
    for name, paths in copies.items():
        listing.rows += _rows_of(paths, notes[name])
    listing.rows.sort(key=lambda row: order[row.note] if row.note else -1)
    listing.several = any(row.note and len(row.note.dishes) > 1 for row in listing.rows)
    if loose:
        message = f"{len(loose)} photos are in no folder of a dish, so are left out: {some(loose)}."
        listing.problems.append(Problem("unlabelled", message))
    return listing


def _rows_of(paths: Sequence[Path], notes: Sequence[Correction]) -> list[Row]:
    """From the places where one photo lies, and its notes.

    A kill, or an older backup, may have left it in the folders of an earlier note. Any other place is a user's word.
    """
    places, standing = {path.parent.name: path for path in paths}, [note for note in notes if not note.withdrawn]
    by_hand = sorted(places.keys() - {name for note in notes for name in folders_of(note)})
    whole = (note for note in reversed(standing) if folders_of(note) <= places.keys())
    note = next(whole, standing[-1] if standing else None)
    dishes = [dish for dish in (note.dishes if note else ()) if folder_name(dish) in places]
    path = next((places[name] for name in (*map(folder_name, dishes), *by_hand)), None)
    return [Row(str(path), ("", "", dish), note=note) for dish in (*dishes, *map(dish_name, by_hand))]
