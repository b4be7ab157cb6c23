"""Find the file that a table's cell names."""

import os
import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from pipeline.data.images import SUFFIXES, walk


def loose_name(name: str) -> str:
    """Equal for names that differ only in Unicode form or letter case."""
    return unicodedata.normalize("NFC", name).casefold()


class Resolver:
    """Resolves paths below `base`. It lists each folder once, so a million rows need no million system calls."""

    def __init__(self, base: str) -> None:
        self.base, self.found = base, 0
        self._listing = lru_cache(None)(self._list)
        self._folder = lru_cache(None)(self._resolve)

    def __call__(self, cell: str) -> str:
        """The file's absolute path; if there is no such file, the path as it was written."""
        written = os.path.normpath(os.path.join(self.base, cell.replace("\\", "/")))
        path = self._resolve(written)
        if not path and ("%" in cell or "?" in cell or ":" in cell or "upload/" in cell):
            readings = (os.path.normpath(os.path.join(self.base, reading)) for reading in exported_paths(cell))
            path = next(filter(None, map(self._resolve, readings)), None)
        self.found += bool(path)
        return path or written

    def _resolve(self, path: str) -> str | None:
        """Names may differ in Unicode form or letter case, or lack a photo's extension, if only one file fits."""
        parent, _, name = path.rpartition("/")
        folder = self._folder(parent) if parent else ""
        if folder is None:
            return None
        exact, loose = self._listing(folder)
        if name in exact or (not exact and os.path.lexists(f"{folder}/{name}")):
            return f"{folder}/{name}"
        return f"{folder}/{fits[0]}" if len(fits := loose.get(loose_name(name), [])) == 1 else None

    def _list(self, folder: str) -> tuple[set[str], dict[str, list[str]]]:
        try:
            names = os.listdir(folder or "/")
        except (OSError, ValueError):
            names = []
        loose: dict[str, list[str]] = {}
        for name in names:
            stem, suffix = os.path.splitext(key := loose_name(name))
            for form in (key, stem) if suffix in SUFFIXES else (key,):
                loose.setdefault(form, []).append(name)
        return set(names), loose


def exported_paths(cell: str) -> list[str]:
    """What a labelling tool's address may stand for: `/data/local-files/?d=a%20b.jpg`, `file:///a.jpg`, an upload."""
    try:
        address = urlsplit(cell)
    except ValueError:
        return []
    path = unquote(address.path)
    upload = [os.path.basename(path)] if "upload/" in path else []
    named = parse_qs(address.query.replace("+", "%2B")).get("d", [])
    return [*named, path, path.lstrip("/"), *upload, *(re.sub(r"^[0-9a-f]{8}-", "", name) for name in upload)]


def fitting_root(cells: Sequence[str], base: str) -> str | None:
    """A folder at, above or below `base` in which most of a sample of these paths exist."""
    sample = cells[:: max(1, len(cells) // 20)][:20]
    above = [os.getcwd(), *map(str, Path(base).parents)]
    beside = (folder for top in (base, os.path.dirname(base)) for folder, *_ in islice(walk(top), 2000))
    resolver = Resolver(base)
    for root in (*above, *beside):
        resolver.base = root
        if os.path.isfile(resolver(sample[0])) and sum(map(os.path.isfile, map(resolver, sample))) * 2 > len(sample):
            return root
    return None
