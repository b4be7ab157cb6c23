"""The export that is being served: it answers for photos, and follows its folder."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.data.images import as_rgb, decode, upright_size
from pipeline.data.manifest import MAX_LABEL, OFF_MENU, as_spelt, spelling_key
from pipeline.encoders.description import Frame
from pipeline.scoring.prediction import Prediction
from pipeline.serving.exported import GRAPH, Exported
from pipeline.utils.errors import PipelineError, some

log = logging.getLogger(__name__)

MOST_ON_A_TRAY, RETRY_SECONDS = 30, 3
MOST_MEMORY = 420_000_000
"""For decoding one photo. With the upload and a shrunk copy, that stays under half a gigabyte."""


class Decoded(NamedTuple):
    pixels: np.ndarray
    size: tuple[int, int]
    format: str


class LiveExport:
    def __init__(self, folder: Path, max_pixels: int) -> None:
        self.folder, self.max_pixels = folder, max_pixels
        self._stamp, self.exported = self._look(), Exported.open(folder)
        self._retry_at = math.inf
        # One photo is decoded while another is in the graph. That keeps the cores busy and the memory bounded.
        self._decoding, self._running = threading.Lock(), threading.Lock()

    def _look(self) -> tuple[int, int, int] | None:
        with suppress(OSError):
            status = (self.folder / GRAPH).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return None

    def refresh(self) -> None:
        """Take up a new export. The old one goes on answering until then. One that cannot be read is tried again."""
        is_new = (stamp := self._look()) != self._stamp
        if is_new or time.monotonic() > self._retry_at:
            self._stamp, self._retry_at = stamp, math.inf
            try:
                self.exported = Exported.open(self.folder)
                log.info("Serving the new export, with %d dishes", len(self.exported.description.labels))
            except (PipelineError, OSError, MemoryError) as error:
                self._retry_at = time.monotonic() + RETRY_SECONDS
                if is_new:
                    log.warning("Still serving the earlier export: %s", error)

    def read(self, content: bytes, frame: Frame | None = None) -> Decoded:
        with self._decoding:
            picture = decode(content, self.max_pixels, MOST_MEMORY)
            pixels = (frame or self.exported.description.frame).cut(as_rgb(picture))[0]
            return Decoded(pixels, upright_size(picture), picture.format or "")

    def predict(
        self, content: bytes, name: str, top: int, only: Sequence[str] = (), exported: Exported | None = None
    ) -> Prediction:
        """A caller that must know which export answered passes the one that it has looked at."""
        exported = exported or self.exported
        about = exported.description
        if absent := [repr(each[:MAX_LABEL]) for each in only if spelling_key(each) not in about.places]:
            raise PipelineError(f"Not on the menu: {some(absent, 20)}. GET /menu shows it.")
        photo, places = self.read(content, about.frame), [about.places[spelling_key(each)] for each in only]
        with self._running:
            answers = exported.answers(photo.pixels[None], top, places)
        return answers.prediction(0, name, about.dishes, photo.size)

    def corrected(self, names: Sequence[str]) -> list[str]:
        """The dishes of a correction, as the menu spells those that it has. On a tray, a repeat is a second portion."""
        about = self.exported.description
        known = {key: about.labels[place] for key, place in about.places.items()} | {spelling_key(OFF_MENU): OFF_MENU}
        spelt = {spelling_key(name): known.get(spelling_key(name), as_spelt(name)) for name in names}
        portions = about.trays and OFF_MENU not in spelt.values()
        dishes = [spelt[spelling_key(name)] for name in names] if portions else list(spelt.values())
        if not 0 < len(dishes) <= (MOST_ON_A_TRAY if portions else 1):
            many = f", or up to {MOST_ON_A_TRAY} times for the dishes of a tray" if about.trays else ""
            raise PipelineError(f"Give the form field 'dish' once, with a name or with {OFF_MENU}{many}.")
        return dishes

    def removed(self, names: Sequence[str]) -> list[str]:
        """Those of these dishes that were taken off the menu."""
        keys = set(map(spelling_key, names))
        return [name for name in self.exported.description.removed if spelling_key(name) in keys]
