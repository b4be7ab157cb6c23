"""The export that is being served: it answers for photos, and follows its folder."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

from pipeline.answers.prediction import Answers, Prediction
from pipeline.data.images import TooLarge, as_rgb, peek
from pipeline.errors import PipelineError
from pipeline.serving.exported import GRAPH, Exported

log = logging.getLogger(__name__)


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
            picture = peek(content)
            if picture.width * picture.height > self.max_pixels:
                raise TooLarge(f"{picture.width} × {picture.height} is past the limit of {self.max_pixels:,} pixels")
            pixels = about.frame.cut(as_rgb(picture))[0]
            del picture
        with self._running:
            probabilities, off_menu = exported.run(pixels[None])
        return Answers.of(probabilities, off_menu, about.unsure_below, top).prediction(0, name, about.dishes)
