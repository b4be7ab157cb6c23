"""Extractors form a small graph, evaluated on demand for a batch of photos.

Asking a batch for an extractor's arrays reads them from the cache if they are there, and otherwise computes them from
the extractors that it needs, once. So each photo is decoded once however many want it, small tokens are made from
full ones without the backbone, and `predict` runs exactly what `precompute` ran.
"""

import io
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pipeline.data.images import Unreadable, as_rgb, decode, peek, read_file, upright_size
from pipeline.encoders.description import Backbone
from pipeline.encoders.onnx import Session, kept_graph
from pipeline.utils.digests import digest_bytes, digest_value
from pipeline.utils.errors import PipelineError, first_line
from pipeline.utils.hardware import Hardware
from pipeline.utils.process import cores

log = logging.getLogger(__name__)

T = TypeVar("T")
ANY_NUMBER = 2**30
INT8_BATCH = 64
VIT_L_ACTIVATIONS = 257 * 1024

Arrays = dict[str, Tensor]


@dataclass(frozen=True)
class Frozen:
    """A model that takes pixels and gives a tuple of tensors."""

    identity: Any
    load: Callable[[], nn.Module]
    in_int8: bool = True
    """Whether it may run as an int8 graph. For that it must always be given one square."""
    in_bfloat16: bool = True
    """Whether it stands that rounding. If not, it runs in float32 on a CPU."""


def default_batch_size(hardware: Hardware, backbones: list[Backbone], int8: bool = False) -> int:
    if int8:  # Each core takes one photo at a time, and all wait for the last of a batch.
        return INT8_BATCH
    if not hardware.gpu:
        return 8 if cores() <= 4 else 16
    usual = 128 if torch.cuda.get_device_properties(hardware.device).total_memory > 20e9 else 32
    largest = max([VIT_L_ACTIVATIONS, *((1 + each.grid**2) * each.hidden_width for each in backbones)])
    return max(1, usual * VIT_L_ACTIVATIONS // largest)


class Models:
    """Each model is loaded when it is first needed."""

    def __init__(self, hardware: Hardware, compiled: bool = False, int8: bool = False) -> None:
        self.hardware, self.compiled, self.int8 = hardware, compiled, int8
        self._loaded: dict[str, Any] = {}
        # A model with no int8 graph holds its whole batch at once, so it takes a smaller one.
        self._most_photos = default_batch_size(hardware, []) if int8 else ANY_NUMBER
        self._compiled_for = 0

    def get(self, identity: Any, load: Callable[[], T]) -> T:
        if (key := digest_value(identity)) not in self._loaded:
            self._loaded[key] = load()
        return self._loaded[key]

    def run(self, frozen: Frozen, pixels: Tensor, *arguments: Any) -> list[Tensor]:
        if self.int8 and frozen.in_int8:
            graph = partial(kept_graph, frozen.identity, frozen.load, pixels.shape[1], True, *arguments)
            return self.get([frozen.identity, arguments], lambda: Session(graph()))(pixels)
        hardware = self.hardware if frozen.in_bfloat16 or self.hardware.gpu else replace(self.hardware, half=False)
        model = self.get(frozen.identity, lambda: self._compile(hardware.freeze(frozen.load())))
        while True:
            try:
                with hardware.inference():
                    parts = [self._call(model, part, arguments) for part in pixels.split(self._most_photos)]
                return list(parts[0]) if len(parts) == 1 else [torch.cat(column) for column in zip(*parts)]
            except torch.OutOfMemoryError as error:
                self._most_photos = self._compiled_for = min(self._most_photos, len(pixels)) // 2
                if not self._most_photos:
                    raise PipelineError(
                        "One photo does not fit in the GPU's memory. Use a smaller model, or --set compute.device=cpu."
                    ) from error
                log.warning("The GPU ran out of memory; going on with %d photos at a time", self._most_photos)

    def _compile(self, model: nn.Module) -> nn.Module:
        # A model's blocks are alike, so compiling one serves them all.
        for block in getattr(model, "blocks", ()) if self.compiled else ():
            block.compile(dynamic=False)
        return model

    def _call(self, model: nn.Module, pixels: Tensor, arguments: tuple[Any, ...]) -> tuple[Tensor, ...]:
        if not self.compiled:
            return model(pixels, *arguments)
        from torch._dynamo.exc import TorchDynamoException

        # Compiled blocks are kept to one shape: compiling again for a last, short batch never pays.
        self._compiled_for = self._compiled_for or len(pixels)
        try:
            with nullcontext() if len(pixels) == self._compiled_for else torch.compiler.set_stance("force_eager"):
                return model(pixels, *arguments)
        except TorchDynamoException as error:
            log.warning("torch.compile failed, so the models run uncompiled: %s", first_line(error))
            self._compiled_for = -1
            return self._call(model, pixels, arguments)


@dataclass(frozen=True)
class File:
    """A file, and the digest that it must still have when it is read."""

    path: str
    digest: str | None = None
    converted: bool = False
    """Whether its colours are converted. Rows under its digest alone were made without that, and do not serve."""

    def read(self) -> bytes:
        content = read_file(self.path)
        if self.digest and digest_bytes(content) != self.digest:
            raise Unreadable("changed while the command was running")
        return content


@dataclass(frozen=True)
class Photo:
    source: File | bytes | Image.Image
    maps: dict[str, File] = field(default_factory=dict)
    """The user's own mask and depth map, under the names of their extractors."""

    def content(self) -> bytes:
        """The photo as a file."""
        if not isinstance(self.source, Image.Image):
            return self.source.read() if isinstance(self.source, File) else self.source
        self.open().save(out := io.BytesIO(), "PNG", compress_level=1)
        return out.getvalue()

    def size(self) -> tuple[int, int]:
        return upright_size(self.source if isinstance(self.source, Image.Image) else peek(self.content()))

    def open(self) -> Image.Image:
        return as_rgb(self.source if isinstance(self.source, Image.Image) else decode(self.content()))


class Extractor(ABC):
    """Arrays with one row for each photo."""

    name: str
    needs: Sequence["Extractor"] = ()
    row_bytes = 0
    """How much a photo's row takes. An extractor whose rows are never stored leaves it at 0."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that shapes the result, besides the photo and the extractors needed."""

    @abstractmethod
    def compute(self, batch: "Batch") -> Arrays: ...

    @cached_property
    def recipe(self) -> dict[str, Any]:
        return {"stage": self.name, **self.describe(), "needs": [extractor.recipe for extractor in self.needs]}

    @cached_property
    def id(self) -> str:
        return f"{self.name}-{digest_value(self.recipe)[:16]}"

    @cached_property
    def imports(self) -> list[str]:
        """Which of the user's own maps the result depends on."""
        return sorted({name for extractor in self.needs for name in extractor.imports})

    def key(self, photo: Photo) -> str:
        assert isinstance(photo.source, File)
        assert photo.source.digest
        also = [*(photo.maps[name].digest for name in self.imports), *(["sRGB"] if photo.source.converted else [])]
        return digest_value([photo.source.digest, *also]) if also else photo.source.digest


class Reader(Extractor):
    """An extractor that starts from files. It runs photo by photo on the CPU, while the models work."""

    @abstractmethod
    def prepare(self, photo: Photo, picture: Image.Image) -> dict[str, np.ndarray]: ...

    def compute(self, batch: "Batch") -> Arrays:
        return batch.stack(self)


Prepared = dict[str, dict[str, np.ndarray]]
"""For one photo, the arrays of each source, by extractor id."""


def upstream(extractors: Iterable[Extractor], stop: Collection[str] = ()) -> dict[str, Extractor]:
    """`extractors` and all that they need, by id, without looking behind the ids in `stop`."""
    found: dict[str, Extractor] = {}
    for extractor in extractors:
        found |= {} if extractor.id in stop else upstream(extractor.needs, stop)
        found[extractor.id] = extractor
    return found


def prepare(photo: Photo, readers: Sequence[Reader]) -> Prepared | Unreadable:
    """Decode a photo for all `readers`, or say why it cannot be."""
    try:
        picture = photo.open() if readers else None
        return {source.id: source.prepare(photo, picture) for source in readers if picture}
    except Unreadable as fault:
        return fault


class Batch:
    def __init__(
        self,
        models: Models,
        wanted: Sequence[Extractor],
        prepared: Sequence[Prepared],
        stored: Mapping[str, Mapping[str, np.ndarray]] | None = None,
    ) -> None:
        self.models, self.wanted, self._prepared = models, wanted, prepared
        self._arrays = {extractor: self._put(arrays) for extractor, arrays in (stored or {}).items()}
        self.finite: list[tuple[str, Tensor]] = []
        """Whether what each model gave was finite. Reading it waits for the device, so `check_finite` comes later."""

    def __getitem__(self, extractor: Extractor) -> Arrays:
        if extractor.id not in self._arrays:
            with torch.no_grad():
                self._arrays[extractor.id] = extractor.compute(self)
        return self._arrays[extractor.id]

    def run(self, name: str, model: Frozen, pixels: Tensor, *arguments: Any) -> list[Tensor]:
        """A model's outputs. They are watched here, because a mask or a depth map made from NaN looks valid."""
        outputs = self.models.run(model, pixels, *arguments)
        self.watch(name, *outputs)
        return outputs

    def watch(self, name: str, *arrays: Tensor) -> None:
        self.finite += [(name, array.sum(dtype=torch.float32).isfinite()) for array in arrays]

    def stack(self, source: Reader) -> Arrays:
        rows = [photo[source.id] for photo in self._prepared]
        return self._put({name: np.stack([row[name] for row in rows]) for name in rows[0]})

    def _put(self, arrays: Mapping[str, np.ndarray]) -> Arrays:
        return {name: self.models.hardware.put(torch.from_numpy(array)) for name, array in arrays.items()}


def check_finite(watched: Iterable[tuple[str, Tensor]]) -> None:
    for name, finite in watched:
        if not finite:
            raise PipelineError(
                f"The {name} came out as NaN or infinite. Check the weights, or --set precision=float32."
            )
