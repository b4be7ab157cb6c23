"""The export that is being served: it answers for photos, and follows its folder."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

from pipeline.answers.prediction import Answers, Prediction
from pipeline.data.images import as_rgb, decode
from pipeline.errors import PipelineError
from pipeline.serving.exported import GRAPH, Exported

log = logging.getLogger(__name__)

MOST_MEMORY = 420_000_000
"""For decoding one photo. With the upload and a shrunk copy, that stays under half a gigabyte."""


class LiveExport:
    def __init__(self, folder: Path, max_pixels: int) -> None:
        self.folder, self.max_pixels = folder, max_pixels
        self._stamp, self.exported = self._look(), Exported.open(folder)
        # One photo is decoded while another is in the graph. That keeps the cores busy and the memory bounded.
        self._decoding, self._running = threading.Lock(), threading.Lock()

    def _look(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            status = (self.folder / GRAPH).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def refresh(self) -> None:
        """Take up a new export. The old one goes on answering until then, and for good if the new one is broken."""
        if (stamp := self._look()) != self._stamp:
            self._stamp = stamp
            try:
                self.exported = Exported.open(self.folder)
                log.info("Serving the new export, with %d dishes", len(self.exported.description.labels))
            except (PipelineError, OSError) as error:
                log.warning("Still serving the earlier export: %s", error)

    def predict(self, content: bytes, name: str, top: int) -> Prediction:
        exported = self.exported
        about = exported.description
        with self._decoding:
            pixels = about.frame.cut(as_rgb(decode(content, self.max_pixels, MOST_MEMORY)))[0]
        with self._running:
            probabilities, off_menu = exported.run(pixels[None])
        return Answers.of(probabilities, off_menu, about.unsure_below, top).prediction(0, name, about.dishes)
