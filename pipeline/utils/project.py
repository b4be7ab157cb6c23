"""Where the project's inputs, cache and runs are."""

import os
from pathlib import Path


def in_project(path: Path | str) -> Path:
    """A path as the user means it.

    `dvc exp run --temp` and `--queue` work in a copy of the project that lacks all that git ignores. There, a relative
    path stands for the project's own, so that experiments share its photos, cache and runs.
    """
    path, root = Path(os.path.expanduser(path)), os.environ.get("DVC_ROOT")
    copies = Path(root or ".").resolve() / ".dvc/tmp/exps"
    if not (root and Path.cwd().is_relative_to(copies)):
        return path
    copy = next(folder for folder in (Path.cwd(), *Path.cwd().parents) if (folder / ".dvc").is_dir())
    return root / Path.cwd().relative_to(copy) / path
