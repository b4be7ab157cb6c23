"""An export's format, and how to run one. docs/serving.md describes both."""

import hashlib
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel

from pipeline.data.manifest import spelling_key
from pipeline.encoders.description import Frame
from pipeline.encoders.runtime import start_session
from pipeline.scoring.prediction import JUST_BELOW, Answers, Dish, Evidence, decide
from pipeline.utils.checksums import DIGEST_BYTES, MARK, SEAL_BYTES, has_right_digest, has_right_seal, has_seal
from pipeline.utils.errors import Damaged, PipelineError, first_line
from pipeline.utils.process import cores

FORMAT_VERSION = 4
GRAPH, DESCRIPTION, KEY = "model.onnx", "model.json", "pipeline"
GRAPH_MARK = bytes([0x32, DIGEST_BYTES]) + MARK
"""A graph ends in this and its digest. To protobuf, that is the model's `doc_string`."""


def read_graph(path: Path) -> bytes:
    if not path.is_file():
        raise PipelineError(
            f"{path.parent} holds no {path.name}. Write one with `pipeline export --out {path.parent}`."
        )
    if not (has_right_digest(content := path.read_bytes(), GRAPH_MARK) or has_right_seal("export", content)):
        raise Damaged(f"{path} is damaged, or is no export of ours. Run `pipeline export` again.")
    return content


def is_our_graph(path: Path) -> bool:
    """Whether a file begins or ends as our graphs do, whole or not."""
    with path.open("rb") as file:
        start = file.read(256)
        file.seek(max(0, path.stat().st_size - SEAL_BYTES))
        return bool(re.search(rb"backbone\d+/", start)) or has_seal(end := file.read()) or GRAPH_MARK in end


class Resize(BaseModel, frozen=True):
    """How an upright RGB photo becomes the square."""

    mode: Literal["squash", "crop"]
    """The whole photo squeezed, or its centre after its shorter side has been scaled to `short_side`."""
    filter: str
    short_side: int

    @classmethod
    def of(cls, frame: Frame) -> "Resize":
        name = Image.Resampling(frame.resample).name.lower()
        return cls(mode="crop" if frame.crop else "squash", filter=name, short_side=frame.short_side or frame.size)


class Description(BaseModel, frozen=True):
    """`model.json`. The graph holds a copy, so that a server never pairs one export's graph with another's labels."""

    format_version: int = FORMAT_VERSION
    size: int
    resize: Resize
    labels: list[str]
    attributes: list[str]
    objects: list[str]
    photos: list[int]
    unsure_below: float
    precision: str
    run: str
    menu: str = ""
    """A digest of the changes to the run's menu."""
    trays: bool = False
    """Whether it bills trays, and so has more than two outputs."""
    ids: list[str] | None = None
    """Each dish's id, which it keeps whatever it is called."""
    removed: list[str] = []
    """The dishes that were taken off the menu. A correction does not bring one back."""
    scaling: tuple[float, float] | None = None
    """The bias and the temperature that calibrate a bill's confidence."""

    @classmethod
    def parse(cls, saved: str) -> "Description":
        if (version := json.loads(saved)["format_version"]) > FORMAT_VERSION:
            raise PipelineError(f"This export has format version {version}, from a newer release. Upgrade pipeline.")
        return cls.model_validate_json(saved)

    @cached_property
    def dishes(self) -> list[Dish]:
        return list(map(Dish, self.labels, self.attributes, self.objects, self.photos))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:32]

    @cached_property
    def places(self) -> dict[str, int]:
        """By the `spelling_key` of a dish's name, or of its composition."""
        composed = {
            f"{dish.attribute} {dish.object}": place for place, dish in enumerate(self.dishes) if dish.attribute
        }
        named = zip(self.labels, range(len(self.labels)))
        return {spelling_key(name): place for name, place in (*composed.items(), *named)}

    @property
    def frame(self) -> Frame:
        short_side, resample = self.resize.short_side, Image.Resampling[self.resize.filter.upper()]
        return Frame(
            self.size, self.resize.mode == "crop", int(resample), None if short_side == self.size else short_side
        )


class Exported:
    def __init__(self, graph: bytes | Path) -> None:
        try:
            self._session = start_session(graph, cores())
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise PipelineError(f"ONNX Runtime cannot load the graph: {first_line(error)}") from error
        self.description = Description.parse(self._session.get_modelmeta().custom_metadata_map[KEY])

    @classmethod
    def open(cls, folder: Path) -> "Exported":
        read_graph(folder / GRAPH)
        return cls(folder / GRAPH)  # From bytes, the runtime would keep a copy.

    def run(self, pixels: np.ndarray) -> list[np.ndarray]:
        """The graph's outputs, from pixels [N, S, S, 3]."""
        parts = [self._session.run(None, {"pixels": part}) for part in np.split(pixels, range(4, len(pixels), 4))]
        return [np.concatenate(column) for column in zip(*parts)]

    def answers(self, pixels: np.ndarray, top: int = 5, only: Sequence[int] = ()) -> Answers:
        about = self.description
        found = dict(zip((each.name for each in self._session.get_outputs()), self.run(pixels)))
        probabilities = found.pop("probabilities").astype(float)
        logs = np.log(probabilities.clip(min=1e-300))
        if (evidence := found.pop("evidence", None)) is not None:
            logs, found["unfamiliar"] = evidence[:, :-1].astype(float), evidence[:, -1] > 0
        elif not about.trays:  # Before format 4 a graph did not say. Any photo that it may have doubted stays doubted.
            found["unfamiliar"] = probabilities.max(1) <= JUST_BELOW * about.unsure_below + 1e-5
        return decide(Evidence(logs, **found), about.unsure_below, top, only, about.scaling or (0, 1))
