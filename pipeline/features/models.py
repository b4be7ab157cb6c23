"""Load the frozen image models of one process, and run them on whatever hardware it has."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pipeline.encoders.description import Backbone
from pipeline.encoders.onnx import Session, kept_graph
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import PipelineError, first_line
from pipeline.utils.hardware import Hardware
from pipeline.utils.process import cores

log = logging.getLogger(__name__)

T = TypeVar("T")
VIT_L_ACTIVATIONS = 257 * 1024


@dataclass(frozen=True)
class Frozen:
    """A model that takes pixels and gives a tuple of tensors."""

    identity: Any
    load: Callable[[], nn.Module]


def default_batch_size(hardware: Hardware, backbones: list[Backbone]) -> int:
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
        self._most_photos = 2**30
        self._compiled_for = 0

    def get(self, identity: Any, load: Callable[[], T]) -> T:
        if (key := digest_value(identity)) not in self._loaded:
            self._loaded[key] = load()
        return self._loaded[key]

    def run(self, frozen: Frozen, pixels: Tensor, *arguments: Any) -> list[Tensor]:
        if self.int8:
            graph = partial(kept_graph, frozen.identity, frozen.load, pixels.shape[1], True, *arguments)
            return self.get([frozen.identity, arguments], lambda: Session(graph()))(pixels)
        model = self.get(frozen.identity, lambda: self._ready(frozen.load()))
        while True:
            try:
                parts = [self._call(model, part, arguments) for part in pixels.split(self._most_photos)]
                return list(parts[0]) if len(parts) == 1 else [torch.cat(column) for column in zip(*parts)]
            except torch.OutOfMemoryError as error:
                self._most_photos = self._compiled_for = min(self._most_photos, len(pixels)) // 2
                if not self._most_photos:
                    raise PipelineError(
                        "One photo does not fit in the GPU's memory. Use a smaller model, or --set compute.device=cpu."
                    ) from error
                log.warning("The GPU ran out of memory; going on with %d photos at a time", self._most_photos)

    def _ready(self, model: nn.Module) -> nn.Module:
        model = self.hardware.freeze(model)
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
