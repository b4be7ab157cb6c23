"""Run Python with only some of the installed distributions, as a light install would have it."""

import sys
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def python_with(folder, names, needs=True):
    """The start of a command line. With `needs`, the distributions' own requirements come too."""
    folder.mkdir()
    waiting = list(names)
    for name in waiting:
        found = distribution(name)
        for top in {Path(file).parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(found.locate_file(top))
        required = map(Requirement, found.requires or () if needs else ())
        waiting += [
            r.name for r in required if r.name not in waiting and (not r.marker or r.marker.evaluate({"extra": ""}))
        ]
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-S"]
