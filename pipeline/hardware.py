"""Where models run, and in which precision."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from pipeline.errors import PipelineError

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it returns each to the system, and page faults cost a sixth of a
    forward pass on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, value in ((trim_threshold, 2**28), (top_pad, 2**26), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)


def _onednn(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return _onednn(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needs, flat = context.saved_tensors, context.needs_input_grad, gradient.flatten(0, -2)
        return (
            _onednn(gradient, weight.T) if needs[0] else None,
            flat.T @ rows.flatten(0, -2) if needs[1] else None,
            flat.sum(0) if needs[2] else None,
        )


class OneDnnLinear(TorchFunctionMode):
    """Send large fp32 linear layers to oneDNN. torch's default, MKL, leaves a third of an AMD processor idle."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        large = func is F.linear and len(args) == 3 and args[0].numel() >= 2**17
        if large and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling()):
            return _Linear.apply(*args)
        return func(*args, **(kwargs or {}))


def one_at_a_time(function: Callable[[T], Tensor], chunks: Sequence[T]) -> list[Tensor]:
    """`function` of each chunk, holding one chunk's intermediate results: of several, each is redone in backward."""
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return [function(chunk) for chunk in chunks]
    # Autocast is restored for the second call, but a function mode is not, and both calls must save alike.
    rerouted = any(isinstance(mode, OneDnnLinear) for mode in torch.overrides._get_current_function_mode_stack())
    recomputed = partial(
        checkpoint,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), OneDnnLinear() if rerouted else nullcontext()),
    )
    return [recomputed(function, chunk) for chunk in chunks]


@dataclass(frozen=True)
class Hardware:
    """A device, and whether to use its 16-bit arithmetic."""

    device: torch.device
    half: bool

    @classmethod
    def find(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cuda" and not torch.cuda.is_available():
            raise PipelineError("compute.device is cuda, but torch sees no GPU. Leave it at auto to use the CPU.")
        keep_freed_memory()
        capable = device == "cuda" or torch.cpu._is_avx512_bf16_supported()
        return cls(torch.device(device), half=capable and precision == "auto")

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def frozen_dtype(self) -> torch.dtype:
        """What a frozen image model takes as input."""
        return torch.float16 if self.gpu and self.half else torch.float32

    @property
    def mixed_dtype(self) -> torch.dtype:
        """What matrix products run in under `mixed`."""
        supported = self.half and (not self.gpu or torch.cuda.is_bf16_supported(including_emulation=False))
        return torch.bfloat16 if supported else torch.float32

    def freeze(self, model: M) -> M:
        """Prepare a pretrained image model to run under `inference`."""
        model = model.eval().requires_grad_(False).to(self.device, self.frozen_dtype)
        return model if self.gpu else self.shrink(model)

    def shrink(self, model: M) -> M:
        """Cast a frozen model's linear layers once, instead of on every call under `mixed`."""
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.to(self.mixed_dtype)
        return model

    @contextmanager
    def mixed(self) -> Iterator[None]:
        """Matrix products at this hardware's best speed; sums and norms stay in fp32."""
        if self.mixed_dtype != torch.float32:
            # A CUDA graph would replay autocast's cached copies of weights that have since been updated.
            with torch.autocast(self.device.type, self.mixed_dtype, cache_enabled=False):
                yield
        elif self.gpu or not torch.backends.mkl.is_available():
            yield
        else:
            with OneDnnLinear():
                yield

    def heads(self) -> AbstractContextManager[None]:
        """Run the trained parts. On a CPU they are too light for 16 bits to be worth the rounding."""
        return (self if self.gpu else replace(self, half=False)).mixed()

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Run models that went through `freeze`."""
        with torch.no_grad():
            if self.gpu:
                yield
            else:
                with self.mixed():
                    yield

    def put(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to the device without waiting for the device."""
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.gpu else tensor
