"""The splits that an export states itself: in `data.yaml`, in `ImageSets`, or in lists such as `train.txt`."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.data.manifest import Problem
from pipeline.data.readers.labels import Listing
from pipeline.data.readers.matching import Photos
from pipeline.data.readers.yolo import LINE, Settings
from pipeline.data.splitting import split_named
from pipeline.utils.errors import some
from pipeline.utils.files import read_text

BOTH = "trainval"
"""Pascal VOC's list of the training and validation photos together."""


def split_texts(files: Sequence[Path]) -> list[Path]:
    """The texts that are named after a split, and list photos."""
    named = [p for p in files if p.suffix.lower() == ".txt" and (split_named(p.stem) or p.stem.lower() == BOTH)]
    return [path for path in named if not LINE.match(read_text(path).strip())]


def yaml_root(path: Path, saved: dict[str, Any]) -> Path:
    given = Path(os.path.abspath(path.parent / str(saved.get("path") or "")))
    return given if given.is_dir() else path.parent


class SplitLists:
    def __init__(self, photos: Photos, files: Sequence[Path], settings: Settings, listing: Listing) -> None:
        self._photos, self._listing = photos, listing
        self.splits: dict[str, str] = {}
        self._complete: list[Path] = []
        """The folders whose training photos are listed, so that a photo in no list is not meant to be used."""
        self._twice: list[str] = []
        for path, saved in settings.items():
            self._read_yaml(path, saved)
        if not self.splits:
            self._read_texts(split_texts(files))
        if self._twice:
            message = f"{len(self._twice)} photos are listed for two splits, and count only for the first"
            listing.note("listed-twice", f"{message}: {some(self._twice, 3)}.")

    def leaves_out(self, image: str) -> bool:
        return image not in self.splits and any(map(Path(image).is_relative_to, self._complete))

    def _add(self, images: Sequence[str], split: str, scope: Path) -> None:
        self._twice += [image for image in images if self.splits.setdefault(image, split) != split]
        self._complete += [scope] if images and split == "train" else []

    def _read_yaml(self, path: Path, saved: dict[str, Any]) -> None:
        root, keys = yaml_root(path, saved), {key: split for key in saved if (split := split_named(key))}
        self._listing.tables.append(path)
        for key, split in sorted(keys.items(), key=lambda each: each[1] != "train"):
            for entry in filter(None, saved[key] if isinstance(saved[key], list) else [saved[key]]):
                if not (found := _find(str(entry), (root, path.parent))):
                    if entry not in ("null", "~"):
                        self._listing.note("unused-label", f"{path} gives {entry} for {key}, which is not there.")
                elif found.is_dir():
                    self._add([each for each in self._photos.images if Path(each).is_relative_to(found)], split, root)
                else:
                    self._add(self._listed(found, split), split, root)

    def _read_texts(self, texts: Sequence[Path]) -> None:
        """Of `ImageSets`, the lists in `Main` are those for boxes."""
        texts = [path for path in texts if path.parent.name.lower() == "main"] or texts
        for path in sorted(texts, key=lambda path: (path.stem.lower() == BOTH, split_named(path.stem) != "train")):
            images, split = self._listed(path, split_named(path.stem) or ""), split_named(path.stem)
            scope = next((up.parent for up in path.parents if up.name.lower() == "imagesets"), path.parent)
            self._add([each for each in images if split or each not in self.splits], split or "train", scope)

    def _listed(self, path: Path, split: str) -> list[str]:
        """In `ImageSets`, a number may follow the name."""
        images, absent = list[str](), list[str]()
        for line in filter(None, map(str.strip, read_text(path).splitlines())):
            fits = self._photos.named(line, path, split) or self._photos.named(line.rsplit(maxsplit=1)[0], path, split)
            (images if len(fits) == 1 else absent).append(fits[0] if len(fits) == 1 else line)
        if images:
            self._listing.tables.append(path)
        if images and absent:
            message = f"{len(absent)} lines of {path} fit no photo, or several: {some(absent, 3)}."
            self._listing.problems.append(Problem("missing", message))
        return images


def _find(entry: str, bases: Sequence[Path]) -> Path | None:
    """Roboflow's paths begin with a needless `..`, and others with the folders of another machine."""
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    for start in range(max(1, len(parts))):
        for base in bases:
            path = Path(os.path.abspath(base.joinpath(*parts[start:])))
            if path.exists() and any(map(path.is_relative_to, bases)):
                return path
    return None
