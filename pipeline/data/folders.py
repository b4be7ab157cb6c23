"""The user's own photos, in folders named <dish>/ or <attribute>/<object>/, perhaps under a folder for each split."""

from collections import Counter
from pathlib import Path

from pipeline.data.images import SUFFIXES, list_images, walk
from pipeline.data.manifest import Problem
from pipeline.data.splitting import split_named
from pipeline.data.table import Listing
from pipeline.errors import PipelineError

WRAPPERS = {"images", "image", "imgs", "photos", "pictures", "data", "dataset"}


def tables_in(root: Path) -> dict[Path, str]:
    """The label tables that a folder is read through, each with its split.

    That is Hugging Face's `metadata.csv`, in the folder or in each split's, or tables named after their splits.
    """
    tables = [path for path in sorted(root.iterdir()) if path.suffix.lower() in (".csv", ".tsv") and path.is_file()]
    if named := [path for path in tables if path.name.lower() == "metadata.csv"]:
        return {named[0]: ""}
    inside = {path / "metadata.csv": split for path, split in _split_folders(_unwrapped(root)).items()}
    by_name = {path: split for path in tables if not path.name.startswith(".") and (split := split_named(path.stem))}
    return {path: split for path, split in inside.items() if path.is_file()} or by_name


def read_folder(root: Path) -> Listing:
    listing, top = Listing(), _unwrapped(root)
    splits = _split_folders(top)
    placed = [
        (image, split, Path(image).relative_to(base).parts[:-1])
        for folder, split in (splits or {top: ""}).items()
        for base in [_unwrapped(folder)]
        for image in list_images(base)
    ]
    # A folder that holds both photos and folders of photos is a dish or an attribute, by where most of them are.
    depths = Counter((parts[0], len(parts) > 1) for _, _, parts in placed if parts)
    for image, split, parts in placed:
        if parts and depths[parts[0], False] > depths[parts[0], True]:
            listing.written.append(("", "", parts[0]))
        elif len(parts) > 1:
            listing.written.append((parts[0], parts[1], ""))
        else:
            message = f"{image} is not in a <dish>/ or <attribute>/<object>/ folder, so is left out."
            listing.problems.append(Problem("unlabelled", message))
            continue
        listing.images.append(image)
        listing.splits.append(split)
    for folder in _folders(top) if splits else ():
        if folder not in splits and _has_photos(folder):
            listing.problems.append(Problem("unlabelled", f"{folder} is not named after a split, so is left out."))
    if not listing.images:
        raise PipelineError(
            f"{root} holds no photo in folders named <dish>/ or <attribute>/<object>/, such as paella/1.jpg, and no "
            "compositional-split-natural/ folder. For a label table, name the file itself."
        )
    return listing


def _folders(folder: Path) -> list[Path]:
    return [folder / name for name in next(walk(folder), ("", [], []))[1]]


def _has_photos(folder: Path) -> bool:
    return any(Path(name).suffix.lower() in SUFFIXES for *_, names in walk(folder) for name in names)


def _split_folders(folder: Path) -> dict[Path, str]:
    """A dish that happens to be called "real" or "test" does not make the folders beside it splits."""
    folders = list(filter(_has_photos, _folders(folder)))
    splits = {path: split for path in folders if (split := split_named(path.name))}
    return splits if 2 * len(splits) > len(folders) or {"train", "test"} <= set(splits.values()) else {}


def _unwrapped(folder: Path) -> Path:
    """Step through a lone folder that is no label: `images/`, an archive's own folder, or one around the splits."""
    if len(inner := [path for path in _folders(folder) if _has_photos(path)]) == 1:
        (only,) = inner
        around = (deeper := _unwrapped(only)) != only or len(_split_folders(deeper)) > 1
        if around or only.name.lower() in WRAPPERS or only.name == folder.name:
            return deeper
    return folder
