"""A command replaces only a file that it wrote, and that nobody has edited since."""

import os
from pathlib import Path

from pipeline.utils.errors import PipelineError
from pipeline.utils.seal import has_seal, is_whole
from pipeline.utils.unsealed import looks_like

LARGEST = 2**28


def is_ours(path: Path, kind: str) -> bool:
    if not (path.is_file() and path.stat().st_size <= LARGEST):
        return False
    return is_whole(kind, content) if has_seal(content := path.read_bytes()) else looks_like(kind, content)


def refuse_to_replace(path: Path) -> None:
    if os.path.exists(path) and not (path.is_file() and path.stat().st_size == 0):
        raise PipelineError(
            f"{path} exists, and this command did not write it, or it was edited. Move it, or name another place."
        )


def claim(path: Path | None, kind: str) -> None:
    """Refuse to go on if writing `path` would replace a user's file."""
    if path and not is_ours(path, kind):
        refuse_to_replace(path)
