"""A folder of corrections: `<dish>/<digest>.<ext>`. The service writes it, and `learn` reads it."""

import hashlib
import re
from pathlib import Path
from urllib.parse import quote, unquote

from pipeline.data.images import LITTER
from pipeline.data.manifest import MAX_LABEL, as_spelt, spelling_key
from pipeline.errors import PipelineError

NAME = re.compile(r"[0-9a-f]{32}\.\w+")


def file_name(content: bytes, suffix: str) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.{suffix}"


def folder_name(dish: str) -> str:
    """The dish's name, with whatever could make it a path, or hide it, written as in a URL."""
    dish = as_spelt(dish)
    name = re.sub(r'[%/\\:*?"<>|\x00-\x1f]', lambda match: quote(match[0], safe=""), dish)
    name = f"%{ord(name[0]):02X}{name[1:]}" if LITTER.fullmatch(name) else name
    if not re.search(r"\w", spelling_key(dish)) or len(dish) > MAX_LABEL or len(name.encode(errors="replace")) > 255:
        raise PipelineError(
            f"A dish's name needs a letter or a digit, and at most {MAX_LABEL} characters and 255 bytes."
        )
    return name


def dish_of(image: str) -> str | None:
    """The dish of a photo that is named as a correction is."""
    return unquote(Path(image).parent.name) if NAME.fullmatch(Path(image).name) else None
