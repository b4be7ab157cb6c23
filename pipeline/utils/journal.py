"""A file of JSON lines that only grows, so that adding one costs the same however many there are."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from pipeline.utils.errors import Damaged
from pipeline.utils.files import locked, write_bytes, writing_to

FORMAT_VERSION = 3
"""Its entries are the menu's. The first line is the same in every version."""


def _header(end: int, checksum: int, version: int = FORMAT_VERSION) -> bytes:
    return f'{{"format_version": {version}, "end": "{end:012d}", "checksum": "{checksum:016x}"}}\n'.encode()


START = len(_header(0, 0))


class Journal:
    """The first line says where the entries end, and holds their checksum.

    It is rewritten after new entries are on the disk, so an interrupted append changes nothing. Readers wait for
    that. Writers must also hold a lock of their own, from reading to appending.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._end, self._checksum = path, START, xxhash.xxh3_64()

    def read(self) -> list[Any]:
        """The entries that were appended since the last call."""
        if not self.path.exists():
            self._end, self._checksum = START, xxhash.xxh3_64()
            return []
        with locked(self.path, shared=True), self.path.open("rb") as file:
            header, checksum = file.read(START), self._checksum.copy()
            try:
                end = min(int(json.loads(header)["end"]), os.fstat(file.fileno()).st_size)
            except (ValueError, KeyError, TypeError):
                end = 0
            file.seek(self._end)
            checksum.update(content := file.read(max(0, end - self._end)))
        if header not in (_header(end, checksum.intdigest(), version) for version in range(1, FORMAT_VERSION + 1)):
            raise Damaged(f"{self.path} is damaged, or too new. Restore it, or delete it and make its changes again.")
        self._end, self._checksum = end, checksum
        return [json.loads(line) for line in content.splitlines()]

    def append(self, entries: Sequence[Any]) -> None:
        """Call `read` first, under the same lock."""
        content, checksum = _lines(entries), self._checksum.copy()
        checksum.update(content)
        header = _header(self._end + len(content), checksum.intdigest())
        if not self.path.exists():
            write_bytes(self.path, header + content)
        else:
            with locked(self.path), writing_to(self.path.parent), self.path.open("r+b") as file:
                for place, part in ((self._end, content), (0, header)):
                    file.seek(place)
                    file.write(part)
                    file.flush()
                    os.fsync(file.fileno())
        self._end, self._checksum = self._end + len(content), checksum

    def replace(self, entries: Sequence[Any]) -> None:
        """Write it anew, whole or not at all. Those who have read it must start again."""
        content = _lines(entries)
        self._end, self._checksum = START + len(content), xxhash.xxh3_64(content)
        write_bytes(self.path, _header(self._end, self._checksum.intdigest()) + content)


def _lines(entries: Sequence[Any]) -> bytes:
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode()
