"""MIT-States, UT-Zappos, C-GQA, and any folder in their layout."""

import os
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.config import Config, Settings
from pipeline.data.manifest import Label, Manifest, Problem
from pipeline.utils.errors import PipelineError
from pipeline.utils.files import read_text

SETTINGS: Settings = {}
LAYOUT = "images/, compositional-split-natural/{train,val,test}_pairs.txt and metadata_compositional-split-natural.t7"


def split_name(root: Path) -> str | None:
    names = ("compositional-split-natural", "compositional-split")
    return next((name for name in names if (root / name).is_dir() or (root / f"metadata_{name}.t7").is_file()), None)


def read(config: Config, root: Path, cache: Path) -> Manifest:
    return read_folder(str(config.dataset), root)


def read_pairs(path: Path) -> list[Label]:
    pairs = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        # VAW-CZSL joins the two with a plus, since its words have spaces.
        if len(words := line.strip().split("+") if line.count("+") == 1 else line.split()) not in (0, 2):
            raise PipelineError(f"{path} line {number} should be 'attribute object', not {line[:80]!r}.")
        if words:
            pairs.append(Label(*words))
    return pairs


def read_folder(name: str, root: Path) -> Manifest:
    """Labels keep their spelling here: a benchmark's classes are not ours to merge."""
    if not (folder := split_name(root)):
        raise PipelineError(f"{name} is not in {root}. Give --root the folder that holds {LAYOUT}.")
    lists = {split: root / folder / f"{split}_pairs.txt" for split in ("train", "val", "test")}
    if not (metadata := root / f"metadata_{folder}.t7").is_file():
        raise PipelineError(f"{name} lacks {metadata}. The layout is {LAYOUT}.")
    entries = [(Label(str(e["attr"]), str(e["obj"])), str(e["set"]), e["image"]) for e in _read_metadata(metadata)]
    # A list that is missing follows from the rows.
    listed = {
        split: read_pairs(path)
        if path.is_file()
        else sorted({p for p, s, _ in entries if s == split and "NA" not in p})
        for split, path in lists.items()
    }
    known = {pair for pairs in listed.values() for pair in pairs}

    @cache
    def find_folder(parent: str) -> str:
        spellings = [
            os.path.join(root, "images", p) for p in (parent, parent.replace("_", " "), parent.replace(" ", "_"))
        ]
        return next(filter(os.path.isdir, spellings), spellings[0])

    images, pairs, splits, lines, problems = [], [], [], [], []
    unlisted = 0
    for line, (pair, split, image) in enumerate(entries, 1):
        if "NA" in (*pair, split):
            continue
        if split not in listed:
            problems.append(Problem("bad-row", f"{metadata} row {line} has the set {split!r}."))
        elif pair not in known:
            unlisted += 1
        else:
            parent, file = os.path.split(str(image).replace("\\", "/"))
            images.append(os.path.normpath(os.path.join(find_folder(parent), file)))
            pairs.append(pair)
            splits.append(split)
            lines.append(line)
    if unlisted:
        problems.append(
            Problem("unlisted", f"{unlisted} rows of {metadata} are in no pair list, so are left out.", True)
        )
    return Manifest(name, images, pairs, splits, str(metadata), lines, listed, problems=problems)


def _read_metadata(path: Path) -> list[dict[str, Any]]:
    import torch

    expected = f"{path} should be a torch file holding a plain list of {{image, attr, obj, set}}"
    try:
        entries = torch.load(path, weights_only=True)
    except Exception as error:  # torch raises whatever its unpickler or zip reader met.
        raise PipelineError(f"{expected}. It is damaged, or holds objects that are not safe to load.") from error
    keys = {"image", "attr", "obj", "set"}
    if not isinstance(entries, list) or not all(isinstance(entry, dict) and keys <= set(entry) for entry in entries):
        raise PipelineError(f"{expected}.")
    return entries
