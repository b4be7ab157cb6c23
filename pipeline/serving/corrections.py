"""Keep the photos whose answers were corrected, for `pipeline learn`."""

import threading
from collections.abc import Iterable
from pathlib import Path

from pipeline.data.corrections import file_name, folder_name
from pipeline.errors import Unwritable
from pipeline.files import draft, write_files

SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}
LEAST_BYTES = 4096
"""What a file counts as at least, since that is what it takes on a disk."""


class Corrections:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self.most_bytes, self._lock = folder, most_bytes, threading.Lock()
        with draft(folder):  # A folder that cannot be written is reported at the start.
            pass

    def store(self, content: bytes, image_format: str, dishes: Iterable[str]) -> None:
        """The photo goes to the folder of each dish that it shows, and leaves those of any earlier correction."""
        name = file_name(content, SUFFIXES.get(image_format, image_format.lower()))
        paths = {self.folder / folder_name(dish) / name for dish in dishes}
        with self._lock:
            stored = {path: max(LEAST_BYTES, path.stat().st_size) for path in self.folder.glob("*/*")}
            others = sum(size for path, size in stored.items() if path.name != name)
            if others + len(paths) * max(LEAST_BYTES, len(content)) > self.most_bytes:
                raise Unwritable(
                    f"The folder of corrections is at its cap of {self.most_bytes:,} bytes. Move some away."
                )
            write_files(dict.fromkeys(paths, content))
            for path in stored:
                if path.name == name and not any(map(path.samefile, paths)):
                    path.unlink()
