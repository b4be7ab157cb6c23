"""Each file's digest, and whether it can be read."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from pipeline.data.images import Unreadable, peek, read_file
from pipeline.data.metadata import transform_of
from pipeline.utils.digests import digest_bytes
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import json_bytes, read_json, write_bytes

BLOCK = 256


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
