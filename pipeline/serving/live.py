"""The export that is being served: it answers for photos, and follows its folder."""

import logging
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from pipeline.data.images import TooLarge, as_rgb, peek
from pipeline.errors import PipelineError
from pipeline.serving.exported import GRAPH, Exported

log = logging.getLogger(__name__)


class Guess(BaseModel):
    attribute: str
    object: str
    probability: float
    name: str


class Prediction(BaseModel):
    image: str
    top: list[Guess]
    unsure: bool
    off_menu: bool


class Dish(BaseModel):
    name: str
    attribute: str
    object: str
    photos: int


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

    def menu(self) -> list[Dish]:
        about = self.exported.description
        rows = zip(about.labels, about.attributes, about.objects, about.photos)
        return [Dish(name=name, attribute=attribute, object=object_, photos=n) for name, attribute, object_, n in rows]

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
            (probabilities,), (off_menu,) = exported.run(pixels[None])
        guesses = [
            Guess(
                attribute=about.attributes[c],
                object=about.objects[c],
                probability=probabilities[c],
                name=about.labels[c],
            )
            for c in np.argsort(-probabilities, kind="stable")[:top]
        ]
        return Prediction(
            image=name, top=guesses, unsure=guesses[0].probability < about.unsure_below, off_menu=bool(off_menu)
        )
