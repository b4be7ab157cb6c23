"""Stages form a small graph, evaluated on demand for a batch of photos.

Asking a batch for a stage's arrays reads them from the cache if they are there, and otherwise computes them from the
stages they need, once. So each photo is decoded once however many stages want it, small tokens are made from full
ones without the backbone, and `predict` runs exactly what `precompute` ran.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.data.images import Unreadable, as_rgb, peek, read_file
from pipeline.files import digest_bytes, digest_value
from pipeline.hardware import Hardware

Arrays = dict[str, Tensor]
T = TypeVar("T")


@dataclass(frozen=True)
class File:
    """A file, and the digest that it must still have when it is read."""

    path: str
    digest: str | None = None

    def read(self) -> bytes:
        content = read_file(self.path)
        if self.digest and digest_bytes(content) != self.digest:
            raise Unreadable("changed while the command was running")
        return content


@dataclass(frozen=True)
class Photo:
    source: File | Image.Image
    maps: dict[str, File] = field(default_factory=dict)
    """The user's own mask and depth map, under the names of their stages."""

    def open(self) -> Image.Image:
        return as_rgb(peek(self.source.read()) if isinstance(self.source, File) else self.source)


class Stage(ABC):
    """Arrays with one row for each photo."""

    name: str
    needs: Sequence["Stage"] = ()
    row_bytes = 0

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that shapes the result, besides the photo and the stages needed."""

    @abstractmethod
    def compute(self, batch: "Batch") -> Arrays: ...

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return {"stage": self.name, **self.describe(), "needs": [stage.recipe for stage in self.needs]}

    @cached_property
    def id(self) -> str:
        return f"{self.name}-{digest_value(self.recipe)[:16]}"

    @cached_property
    def imports(self) -> list[str]:
        """Which of the user's own maps the result depends on."""
        return sorted({name for stage in self.needs for name in stage.imports})

    def key(self, photo: Photo) -> str:
        assert isinstance(photo.source, File)
        assert photo.source.digest
        maps = [photo.maps[name].digest for name in self.imports]
        return digest_value([photo.source.digest, *maps]) if maps else photo.source.digest


class Source(Stage):
    """A stage that starts from files. It runs photo by photo on the CPU, while the models work."""

    @abstractmethod
    def prepare(self, photo: Photo, picture: Image.Image) -> dict[str, np.ndarray]: ...

    def compute(self, batch: "Batch") -> Arrays:
        return batch.stack(self)


Prepared = dict[str, dict[str, np.ndarray]]
"""For one photo, the arrays of each source, by stage id."""


def upstream(stages: Iterable[Stage], stop: Collection[str] = ()) -> dict[str, Stage]:
    """`stages` and all that they need, by id, without looking behind the ids in `stop`."""
    found: dict[str, Stage] = {}
    for stage in stages:
        found |= {} if stage.id in stop else upstream(stage.needs, stop)
        found[stage.id] = stage
    return found


def prepare(photo: Photo, sources: Sequence[Source]) -> Prepared | Unreadable:
    """Decode a photo for all `sources`, or say why it cannot be."""
    try:
        picture = photo.open() if sources else None
        return {source.id: source.prepare(photo, picture) for source in sources if picture}
    except Unreadable as fault:
        return fault


class Models:
    """The frozen models of one process, each loaded when first needed."""

    def __init__(self, hardware: Hardware, compiled: bool = False) -> None:
        self.hardware, self.compiled = hardware, compiled
        self._loaded: dict[str, Any] = {}

    def get(self, identity: Any, load: Callable[[], T]) -> T:
        if (key := digest_value(identity)) not in self._loaded:
            self._loaded[key] = load()
        return self._loaded[key]

    def frozen(self, identity: Any, load: Callable[[], torch.nn.Module]) -> Any:
        def ready() -> torch.nn.Module:
            model = self.hardware.freeze(load())
            # A model's blocks are alike, so compiling one serves them all.
            for block in getattr(model, "blocks", ()) if self.compiled else ():
                block.compile(dynamic=False)
            return model

        return self.get(identity, ready)


class Batch:
    def __init__(
        self,
        models: Models,
        wanted: Sequence[Stage],
        prepared: Sequence[Prepared],
        stored: Mapping[str, Mapping[str, np.ndarray]] | None = None,
    ) -> None:
        self.models, self.wanted, self._prepared = models, wanted, prepared
        self._arrays = {stage: self._put(arrays) for stage, arrays in (stored or {}).items()}

    def __getitem__(self, stage: Stage) -> Arrays:
        if stage.id not in self._arrays:
            with self.models.hardware.inference():
                self._arrays[stage.id] = stage.compute(self)
        return self._arrays[stage.id]

    def stack(self, source: Source) -> Arrays:
        rows = [photo[source.id] for photo in self._prepared]
        return self._put({name: np.stack([row[name] for row in rows]) for name in rows[0]})

    def _put(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        return {name: self.models.hardware.put(torch.from_numpy(array)) for name, array in arrays.items()}
