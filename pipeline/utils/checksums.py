"""Tell whether a file is ours, and whole. A command replaces only a file that it wrote and nobody has edited.

A record in JSON has the field `checksum`, which ignores white space. A page, a table or a binary file ends in its
digest. Figures in JSON have neither, since programs read them whole: they are known by their keys and their layout.
"""

import hashlib
import json
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.utils.errors import PipelineError
from pipeline.utils.files import json_bytes

MARK = b"pipeline sha256 "
DIGEST_BYTES = len(MARK) + 64
LARGEST = 2**28
SEAL = re.compile(rb"[ \t]{96}\n")
SEAL_BYTES = 97
"""Earlier releases ended each file with a seal: 96 bits of its digest, as spaces and tabs."""

METRICS = {"seen", "unseen", "hm", "auc", "attr", "obj"}
MORE_METRICS = (
    "top1 top5 f1 whole map50 hm_fixed intervals ece dishes coverage turned_away photos unmatched skipped against "
    "cross_validated names transductive feasibility"
).split()
KEYS = {
    "cache": {"format_version"},
    "run": {"format_version", "stage", "vocabulary"},
    "learned": {"format_version", "stamp", "rolled_back"},
    "table": {"title", "dataset", "backbone", "rows"},
    "description": {"format_version", "size", "resize", "labels"},
}


def with_checksum(record: dict[str, Any], indent: int | None = 2) -> bytes:
    return json_bytes(record | {"checksum": _checksum(json.loads(json.dumps(record)))}, indent)


def has_right_checksum(record: dict[str, Any]) -> bool:
    return record.get("checksum") == _checksum({key: value for key, value in record.items() if key != "checksum"})


def _checksum(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:32]


def with_digest(content: bytes, mark: bytes = MARK) -> bytes:
    return content + mark + hashlib.sha256(content).hexdigest().encode()


def has_right_digest(content: bytes, mark: bytes = MARK) -> bool:
    end = len(mark) + 64
    return content[-end:] == mark + hashlib.sha256(memoryview(content)[:-end]).hexdigest().encode()


def with_digest_comment(kind: str, markup: bytes) -> bytes:
    """For HTML, SVG and Markdown. In LaTeX, `markup` ends in a percent sign, and the comment stays on that line."""
    return (
        markup
        + (b"" if markup.endswith(b"%") else b"\n")
        + f"<!-- pipeline {kind} {hashlib.sha256(markup).hexdigest()[:32]} -->\n".encode()
    )


def archive_mark(archive: zipfile.ZipFile) -> bytes:
    """For a zip file's comment."""
    return with_digest(str([(each.filename, each.CRC) for each in archive.infolist()]).encode())[-DIGEST_BYTES:]


def has_seal(content: bytes) -> bool:
    return bool(SEAL.fullmatch(content[-SEAL_BYTES:]))


def has_right_seal(kind: str, content: bytes) -> bool:
    (digest := hashlib.sha256(kind.encode())).update(memoryview(content)[:-SEAL_BYTES])
    bits = f"{int.from_bytes(digest.digest()[:12]):096b}\n"
    return content[-SEAL_BYTES:] == bits.translate(str.maketrans("01", " \t")).encode()


def is_ours(path: Path, kind: str) -> bool:
    if kind == "scores" and path.is_file() and zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return archive.comment == archive_mark(archive)
    if kind == "scores" or not (path.is_file() and path.stat().st_size <= LARGEST):
        return False
    if kind == "picture":
        return has_right_digest(path.read_bytes())
    if has_seal(content := path.read_bytes()):
        return has_right_seal(kind, content)
    markup, comment, _ = content.rpartition(b"<!-- pipeline ")
    if comment and markup.endswith((b"\n", b"%")):
        return content == with_digest_comment(kind, markup.removesuffix(b"\n"))
    with suppress(ValueError, AttributeError, RecursionError, KeyError):
        saved = json.loads(content)
        if not _has_our_keys(kind, saved):
            return False
        if "checksum" in saved and kind != "run":
            return has_right_checksum(saved)
        return kind in KEYS.keys() - {"table"} or content == json_bytes(saved)
    return False


def _has_our_keys(kind: str, saved: Any) -> bool:
    match kind:
        case "metrics":
            return saved.keys() - MORE_METRICS == METRICS
        case "curve":
            return isinstance(saved, list) and all(point.keys() == {"seen", "unseen"} for point in saved)
        case "receipt":
            entries = (f"{key} {value}" for key, value in saved.items())
            return all(re.fullmatch(r"(digest|[\w-]+-[0-9a-f]{16}) [0-9a-f]{32}", entry) for entry in entries)
        case "last":
            return "checksum" in saved or all(f"/{stage}-" in str(folder) for stage, folder in saved.items())
    return KEYS[kind] <= saved.keys()


def refuse_to_replace(path: Path) -> None:
    if os.path.exists(path) and not (path.is_file() and path.stat().st_size == 0):
        raise PipelineError(
            f"{path} exists, and this command did not write it, or it was edited. Move it, or name another place."
        )


def check_overwrite(path: Path | None, kind: str) -> None:
    """Refuse to go on if writing `path` would replace a user's file."""
    if path and not is_ours(path, kind):
        refuse_to_replace(path)


def is_cut_short(path: Path, opening: bytes) -> bool:
    """Whether a file begins as one of our JSON files does, and stops before its end."""
    content = path.read_bytes() if path.is_file() else None
    return content is not None and opening.startswith(content[: len(opening)]) and not content.rstrip().endswith(b"}")
