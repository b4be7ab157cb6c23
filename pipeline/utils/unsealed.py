"""Files from before `seal`. They are known by their content, or by a checksum of their own."""

import hashlib
import json
import re

METRICS = {"seen", "unseen", "hm", "auc", "attr", "obj"}
NOTES = "top1 top5 hm_fixed intervals ece dishes coverage turned_away photos unmatched skipped cross_validated names"
KEYS = {
    "cache": {"format_version"},
    "run": {"format_version", "stage", "vocabulary"},
    "table": {"title", "dataset", "backbone", "rows"},
    "description": {"format_version", "size", "resize", "labels"},
}
GRAPH_MARK = b"\x32\x50pipeline sha256 "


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
