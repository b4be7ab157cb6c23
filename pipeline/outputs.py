"""Tell our own output from a user's files, so that a command replaces only what it wrote.

A file is recognised by its content. That also holds for what earlier releases wrote, and for copies.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pipeline.errors import PipelineError

Recognise = Callable[[bytes], object]
LARGEST = 2**28


def json_with(*keys: str) -> Recognise:
    return lambda content: set(keys) <= json.loads(content).keys()


def is_metrics(content: bytes) -> bool:
    metrics = json.loads(content)
    notes = {"top1", "top5", "hm_fixed", "intervals", "ece", "dishes", "coverage", "turned_away", "photos"}
    notes |= {"unmatched", "skipped", "cross_validated", "names", "transductive", "feasibility"}
    return set(metrics.keys()) - notes == {"seen", "unseen", "hm", "auc", "attr", "obj"}


def is_curve(content: bytes) -> bool:
    points = json.loads(content)
    return isinstance(points, list) and all(point.keys() == {"seen", "unseen"} for point in points)


def is_receipt(content: bytes) -> bool:
    entries = (f"{key} {value}" for key, value in json.loads(content).items())
    return all(re.fullmatch(r"(digest|[\w-]+-[0-9a-f]{16}) [0-9a-f]{32}", entry) for entry in entries)


def is_report(content: bytes) -> bool:
    return b'<p class="kicker">pipeline report</p>' in content


def is_ours(path: Path, recognise: Recognise) -> bool:
    try:
        return path.is_file() and path.stat().st_size <= LARGEST and bool(recognise(path.read_bytes()))
    except (ValueError, AttributeError, RecursionError):
        return False


def claim(path: Path | None, recognise: Recognise, companions: Iterable[Path] = ()) -> None:
    """Refuse to go on if writing `path`, and the `companions` that it vouches for, would replace a user's file."""
    if path is None or is_ours(path, recognise):
        return
    for each in (path, *companions):
        if os.path.lexists(each) and not (each.is_file() and each.stat().st_size == 0):
            raise PipelineError(f"{each} exists, and this command did not write it. Move it, or name another place.")
