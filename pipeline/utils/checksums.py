"""The one way to tell whether a file is ours, and whole: its last line is a digest of its kind and all before it.

The digest is written in spaces and tabs. JSON, which has no comments, then stays JSON, and a page looks the same.
"""

import hashlib
import json
import os
import re
from pathlib import Path

from pipeline.utils.errors import PipelineError

SEAL_BYTES = 97

METRICS = {"seen", "unseen", "hm", "auc", "attr", "obj"}
NOTES = "top1 top5 hm_fixed intervals ece dishes coverage turned_away photos unmatched skipped cross_validated names"
KEYS = {
    "cache": {"format_version"},
    "run": {"format_version", "stage", "vocabulary"},
    "table": {"title", "dataset", "backbone", "rows"},
    "description": {"format_version", "size", "resize", "labels"},
}
GRAPH_MARK = b"\x32\x50pipeline sha256 "

LARGEST = 2**28


def seal(kind: str, content: bytes) -> bytes:
    return content + _digest(kind, content)


def is_whole(kind: str, sealed: bytes) -> bool:
    return sealed[-SEAL_BYTES:] == _digest(kind, memoryview(sealed)[:-SEAL_BYTES])


def unseal(kind: str, sealed: bytes) -> bytes | None:
    """The content, or None if it is not as it was written."""
    return sealed[:-SEAL_BYTES] if is_whole(kind, sealed) else None


def has_seal(content: bytes) -> bool:
    """Whether a file ends in a seal, even one that no longer fits."""
    return bool(re.fullmatch(rb"[ \t]+\n", content[-SEAL_BYTES:]))


def _digest(kind: str, content: bytes | memoryview) -> bytes:
    (digest := hashlib.sha256(kind.encode())).update(content)
    return f"{int.from_bytes(digest.digest()[:12]):096b}\n".translate(str.maketrans("01", " \t")).encode()


def looks_like(kind: str, content: bytes) -> bool:
    if kind == "report":
        return b'<p class="kicker">pipeline report</p>' in content
    try:
        saved = json.loads(content)
        match kind:
            case "metrics":
                return saved.keys() - {*NOTES.split(), "transductive", "feasibility"} == METRICS
            case "curve":
                return isinstance(saved, list) and all(point.keys() == {"seen", "unseen"} for point in saved)
            case "receipt":
                entries = (f"{key} {value}" for key, value in saved.items())
                return all(re.fullmatch(r"(digest|[\w-]+-[0-9a-f]{16}) [0-9a-f]{32}", entry) for entry in entries)
            case "last":
                return all(f"/{stage}-" in str(folder) for stage, folder in saved.items())
        return KEYS[kind] <= saved.keys()
    except (ValueError, AttributeError, RecursionError, KeyError):
        return False


def is_whole_graph(graph: bytes) -> bool:
    """An export of format 1 ends in a mark and the digest of all before it."""
    end = len(GRAPH_MARK) + 64
    return graph[-end:] == GRAPH_MARK + hashlib.sha256(memoryview(graph)[:-end]).hexdigest().encode()


def is_ours(path: Path, kind: str) -> bool:
    if not (path.is_file() and path.stat().st_size <= LARGEST):
        return False
    return is_whole(kind, content) if has_seal(content := path.read_bytes()) else looks_like(kind, content)


def refuse_to_replace(path: Path) -> None:
    if os.path.exists(path) and not (path.is_file() and path.stat().st_size == 0):
        raise PipelineError(
            f"{path} exists, and this command did not write it, or it was edited. Move it, or name another place."
        )


def check_overwrite(path: Path | None, kind: str) -> None:
    """Refuse to go on if writing `path` would replace a user's file."""
    if path and not is_ours(path, kind):
        refuse_to_replace(path)
