"""Tell which files are the same photo: exactly, by a digest, or after shrinking and saving again, by thumbnails."""

import io
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from PIL import Image
from tqdm import tqdm

from pipeline.data.colour import transform_of
from pipeline.data.images import Unreadable, load_image, peek, read_file
from pipeline.utils.digests import digest_bytes
from pipeline.utils.errors import PipelineError, Unwritable
from pipeline.utils.files import json_bytes, read_json, write_bytes

BLOCK = 256

THUMBNAIL, PATCHES = 32, 4
THUMBNAILS = "thumbnails-2.npz"
"""In the cache. It only saves time, and another kind of thumbnail gets another number."""
MEAN_BRIGHTNESS, PEAK_BRIGHTNESS, MEAN_COLOUR = 4.0, 20.0, 6.0
"""How far the thumbnails of a photo and its copy may differ, in levels of 255. `benchmarks/gate.py` measures both."""
LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Fingerprint(NamedTuple):
    stamp: str
    """Size and change times, which tell whether the rest still holds."""
    digest: str
    fault: str | None
    converted: bool
    """Whether it has a colour profile that changes its pixels."""


def _stamp(path: str) -> str:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def _read(path: str) -> Fingerprint:
    stamp = _stamp(path)
    try:
        content = read_file(path)
    except Unreadable as fault:
        return Fingerprint("", "", str(fault), False)  # No stamp, so it is tried again next time.
    try:
        converted = not path.lower().endswith(".npy") and bool(transform_of(peek(content)))
    except Unreadable as fault:
        return Fingerprint(stamp, digest_bytes(content), str(fault), False)
    return Fingerprint(stamp, digest_bytes(content), None, converted)


class Fingerprints(dict[str, Fingerprint]):
    """By absolute path. The file that remembers them only saves time: losing it loses no result."""

    def __init__(self, cache: Path | None = None) -> None:
        super().__init__()
        self._memory, self._changed = cache and cache / "fingerprints.json", False
        if memory := self._memory:
            with suppress(FileNotFoundError, PipelineError, TypeError, AttributeError):
                self.update((path, Fingerprint(*entry)) for path, entry in read_json(memory).items())

    def refresh(self, paths: Iterable[str]) -> None:
        stale = []
        for path in dict.fromkeys(paths):
            if not (stamp := _stamp(path)):
                self[path] = Fingerprint("", "", "no such file", False)
            elif path not in self or self[path].stamp != stamp or self[path].fault:  # A newer release may read it.
                stale.append(path)
        blocks = [stale[start : start + BLOCK] for start in range(0, len(stale), BLOCK)]
        with ThreadPoolExecutor(4) as pool:
            found = chain.from_iterable(pool.map(lambda block: list(map(_read, block)), blocks))
            self.update(zip(stale, tqdm(found, "reading", len(stale), unit=" files", delay=2, leave=False)))
        self._changed |= bool(stale)

    def mark_unreadable(self, path: str, fault: str) -> None:
        """Remember a fault that only decoding could show."""
        self[path], self._changed = self[path]._replace(fault=fault), True

    def save(self) -> None:
        if self._memory and self._changed:
            write_bytes(self._memory, json_bytes({path: entry for path, entry in self.items() if entry.stamp}, None))
            self._changed = False

    def changed(self, digests: dict[str, str]) -> list[str]:
        """The files that exist and, going by their stamps alone, may no longer have these digests."""
        known = [path for path in digests if path in self]
        return [p for p in known if _stamp(p) not in ("", self[p].stamp) or self[p].digest != digests[p]]


class Copies:
    """Among some files, which are given as a path for each digest."""

    def __init__(self, files: Mapping[str, str], cache: Path) -> None:
        self._thumbnails = _thumbnails(files, cache / THUMBNAILS)
        self._digests = list(self._thumbnails)
        self._colours = np.array([_colours(thumbnail) for thumbnail in self._thumbnails.values()])

    def of(self, digest: str) -> set[str]:
        """The digests of a photo's copies, with its own."""
        if (thumbnail := self._thumbnails.get(digest)) is None:
            return {digest}
        distances = np.square(self._colours - _colours(thumbnail)).mean(1)
        near = (self._digests[place] for place in np.flatnonzero(distances <= MEAN_COLOUR**2))
        return {other for other in near if _same_brightness(thumbnail, self._thumbnails[other])}


def thumbnail_of(picture: Image.Image) -> np.ndarray:
    """[THUMBNAIL, THUMBNAIL, 3] in uint8."""
    return np.asarray(picture.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR))


def _colours(thumbnail: np.ndarray) -> np.ndarray:
    """The mean colour of each block. JPEG keeps colour only coarsely."""
    return (
        thumbnail.reshape(PATCHES, THUMBNAIL // PATCHES, PATCHES, THUMBNAIL // PATCHES, 3)
        .mean((1, 3), np.float32)
        .ravel()
    )


def _same_brightness(one: np.ndarray, other: np.ndarray) -> bool:
    difference = one @ LUMA - other @ LUMA
    return bool(np.square(difference).mean() <= MEAN_BRIGHTNESS**2 and abs(difference).max() <= PEAK_BRIGHTNESS)


def _thumbnails(files: Mapping[str, str], memory: Path) -> dict[str, np.ndarray]:
    """Of each file that can be read."""
    known: dict[str, np.ndarray] = {}
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(memory) as saved:
        known = dict(zip(saved["digests"].tolist(), saved["thumbnails"]))

    def make(digest: str) -> None:
        with suppress(Unreadable):
            known[digest] = thumbnail_of(load_image(files[digest]))

    count = len(known)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(make, files.keys() - known.keys()))
    if len(known) > count and (memory.parent / "format.json").is_file():
        np.savez(content := io.BytesIO(), digests=list(known), thumbnails=list(known.values()))
        with suppress(Unwritable):
            write_bytes(memory, content.getvalue())
    return {digest: known[digest] for digest in files if digest in known}
