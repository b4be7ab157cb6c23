"""The user's own label table."""

import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.data.csv_file import read_rows
from pipeline.data.manifest import MAX_LABEL, BadRows, Manifest, Pair, Problem, spelling_key, unify_pairs
from pipeline.data.splitting import with_split
from pipeline.errors import PipelineError

LABELS = {"attribute": ("attribute", "attr", "attributes"), "object": ("object", "obj", "objects")}
REQUIRED = {"image": ("image", "image path", "images", "path", "file", "filename", "file name", "photo"), **LABELS}
OPTIONAL = {"split": ("split", "set"), "name": ("name",)}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "real": "real",
}


def read_table(path: Path, root: Path | None, seed: int) -> Manifest:
    """Image paths are relative to `root`, or else to the table."""
    present, rows = read_rows(path, REQUIRED, OPTIONAL)
    base = os.path.abspath(root or path.parent)
    has_split = "split" in present
    images, labels, splits, lines, names, problems = [], [], [], [], [], []
    for line, (image, attribute, object_, split, name) in rows:
        if not (image and attribute and object_) or max(len(attribute), len(object_), len(name)) > MAX_LABEL:
            empty = [column for column, value in zip(REQUIRED, (image, attribute, object_)) if not value]
            fault = f"has no {' or '.join(empty)}" if empty else f"has a label of over {MAX_LABEL} characters"
            problems.append(Problem("bad-row", f"{path} row {line} {fault}."))
        elif has_split and split.lower() not in SPLIT_NAMES:
            fault = f"has the split {split!r}; write train, val, test or real, or remove the column"
            problems.append(Problem("bad-row", f"{path} row {line} {fault}."))
        else:
            images.append(os.path.normpath(os.path.join(base, image.replace("\\", "/"))))
            labels.append((attribute, object_))
            splits.append(SPLIT_NAMES[split.lower()] if has_split else "train")
            lines.append(line)
            names.append(name)
    if not images:
        raise BadRows(problems) if problems else PipelineError(f"{path} has a header but no rows.")
    pairs = unify_pairs(labels)
    manifest = Manifest(path.stem, images, pairs, splits, str(path), lines, {}, join_names(pairs, names), problems)
    manifest.vocabulary.check_size()
    return manifest if has_split else with_split(manifest, base, seed)


def join_names(pairs: Sequence[Pair], names: Sequence[str]) -> dict[Pair, str]:
    """One name for each named pair. Dishes that share a pair are joined with "or"."""
    found: dict[Pair, set[str]] = {}
    for pair, name in set(zip(pairs, names)):
        if name:
            found.setdefault(pair, set()).add(spelling_key(name))
    return {pair: " or ".join(sorted(found[pair])[:3]) for pair in sorted(found)}
