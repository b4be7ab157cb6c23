"""Which photo a label belongs to: the one at the same relative path, and never one that merely has its stem."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePosixPath

from pipeline.data.images import SUFFIXES
from pipeline.data.readers.paths import Resolver, exported_paths, loose_name
from pipeline.data.splitting import split_in, split_named

ROLE = re.compile(
    r"(jpeg|png)?images?|imgs?|photos?|pictures?|pics|labels?|anns?|annots?|annotations?|xmls?|txts?|jsons?|yolo|voc"
)
"""A word that says whether a folder holds photos or labels, and not which."""


def _stem(name: str) -> str:
    stem, suffix = os.path.splitext(name := loose_name(name))
    return stem if suffix in SUFFIXES else name


@cache
def _telling(folder: str) -> str:
    words = [word for word in re.split(r"[\W_]+", loose_name(folder)) if word and not ROLE.fullmatch(word)]
    return split_named(" ".join(words)) or " ".join(words)


def _place(folders: Sequence[str]) -> tuple[str, ...]:
    """A path's folders, less their words of `ROLE`. So `images/train` and `train_labels` are one place."""
    return tuple(filter(None, map(_telling, folders)))


def _within(shorter: Sequence[str], longer: Sequence[str]) -> bool:
    rest = iter(longer)
    return all(name in rest for name in shorter)


class Photos:
    """An export's photos."""

    def __init__(self, root: Path, images: Sequence[str]) -> None:
        self.root, self.images, self._known, self._resolver = root, images, set(images), Resolver("")
        self._by_stem = defaultdict[str, list[str]](list)
        for image in images:
            self._by_stem[_stem(os.path.basename(image))].append(image)
        self.folders = {Path(folder) for folder in map(os.path.dirname, images)}
        self._above = {above for folder in self.folders for above in (folder, *folder.parents)}
        self._places = {self._place_of(folder) for folder in self.folders}
        self._names = {name for place in self._places for name in place}
        self._splits = set(map(self.split_of, self.folders))

    def _folders_of(self, folder: Path) -> tuple[str, ...]:
        return folder.parts[len(self.root.parts) :] if folder.is_relative_to(self.root) else ()

    def _place_of(self, folder: Path) -> tuple[str, ...]:
        return _place(self._folders_of(folder))

    def split_of(self, folder: Path) -> str:
        """The innermost folder that names one decides."""
        return next(filter(None, map(split_in, reversed(self._folders_of(folder)))), "")

    def _near(self, file: Path, stem: str) -> list[str]:
        """Those with a stem, under the nearest folder above a file that has any photos. Further ones are another's."""
        scope = next((folder for folder in file.parents if folder in self._above), self.root)
        return [image for image in self._by_stem.get(stem, ()) if image.startswith(os.path.join(scope, ""))]

    def named(self, name: str, file: Path, split: str = "") -> list[str]:
        """The photos that fit best what a file calls one. The name may begin with another machine's folders."""
        for base in (file.parent, self.root):
            self._resolver.base = str(base)
            if (image := self._resolver(name)) in self._known:
                return [image]
        readings = (PurePosixPath(each.replace("\\", "/")) for each in (name, *exported_paths(name)))
        return next(filter(None, (self._ending_in(each, file, split) for each in readings)), [])

    def _ending_in(self, name: PurePosixPath, file: Path, split: str) -> list[str]:
        wanted, fits = _place(name.parts[:-1])[::-1], {}
        for image in self._near(file, _stem(name.name)):
            folder = Path(image).parent
            own, own_split = self._place_of(folder)[::-1], self.split_of(folder)
            shared = sum(1 for _ in takewhile(bool, map(str.__eq__, own, wanted)))
            elsewhere = shared < min(len(wanted), len(own)) and wanted[shared] in self._names
            if not (elsewhere or (split and split in self._splits and own_split not in ("", split))):
                fits[image] = shared, own_split == split, loose_name(image).endswith(loose_name(name.name))
        return [image for image, fit in fits.items() if fit == max(fits.values())]

    def beside(self, files: Collection[Path]) -> dict[Path, list[str]]:
        """The photos of label files that are each one photo's.

        A folder of labels that has no photos at its own place may serve others, if nothing in its path says otherwise.
        """
        stems, places = (
            {file: _stem(file.stem) for file in files},
            {file: self._place_of(file.parent) for file in files},
        )
        found = {}
        for file in files:
            same = [
                each for each in self._by_stem.get(stems[file], ()) if self._place_of(Path(each).parent) == places[file]
            ]
            found[file] = [each for each in same if Path(each).parent == file.parent] or same
        taken, alone = {image for images in found.values() for image in images}, len(set(places.values())) == 1
        for file in (each for each in files if places[each] not in self._places):
            for image in (each for each in self._near(file, stems[file]) if each not in taken):
                shorter, longer = sorted((places[file], self._place_of(Path(image).parent)), key=len)
                splits = {self.split_of(file.parent), self.split_of(Path(image).parent)} - {""}
                found[file] += [image] if _within(shorter, longer) or (alone and len(splits) < 2) else []
        return found
