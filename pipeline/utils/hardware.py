"""Where models run, and in which precision."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.utils.errors import PipelineError, first_line

log = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")
POLITE_SECONDS = 2.0
LOOK_EVERY, CROWDED = 0.1, 0.3
"""Seconds, and the share of them that a thread waits for a core on a crowded machine."""


def one_at_a_time(function: Callable[[T], Tensor], chunks: Sequence[T]) -> list[Tensor]:
    """Call `function` on each chunk. If there are several, the backward pass recomputes them to save memory."""
    if len(chunks) == 1 or not torch.is_grad_enabled():
        return [function(chunk) for chunk in chunks]
    return [checkpoint(function, chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]


@contextmanager
def polite_when_crowded() -> Iterator[None]:
    """torch's idle threads spin. That is fastest, until a busy process leaves them spinning on each other's core.

    OpenMP stops spinning once it has more threads than there are cores. So when this thread has had to wait for a core,
    two others each start a team of their own, and keep it for a while.
    """
    schedule, done = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat"), threading.Event()

    def seconds_waited() -> float:
        return int(schedule.read_text().split()[1]) / 1e9

    def hold_a_team(_: int) -> None:
        torch.ones(2**20).sum()
        done.wait(POLITE_SECONDS)

    def watch() -> None:
        before = seconds_waited()
        while not done.wait(LOOK_EVERY):
            if seconds_waited() - before > CROWDED * LOOK_EVERY:
                with ThreadPoolExecutor(2) as holders:
                    list(holders.map(hold_a_team, range(2)))
            before = seconds_waited()

    with ThreadPoolExecutor(1) as watcher:
        if schedule.exists() and torch.get_num_threads() > 1:
            watcher.submit(watch)
        try:
            yield
        finally:
            done.set()


@cache
def why_gpu_fails() -> str | None:
    """Why a GPU that torch sees cannot compute. It may be full, or too old or too new for this build's kernels."""
    try:
        (torch.ones(2, device="cuda") * 2).sum().item()
    except RuntimeError as error:
        if "out of memory" in str(error):  # With no room even for a context, it is not an OutOfMemoryError.
            return "its memory is full. nvidia-smi shows which programs hold it"
        if "no kernel image" in str(error):
            return f"this build of torch cannot run on it ({first_line(error)})"
        return f"it does not compute ({first_line(error)})"
    return None


def why_no_gpu() -> str | None:
    """Why torch cannot use an NVIDIA GPU that this machine has. None if there is none, or it was hidden on purpose."""
    if torch.cuda.is_available():
        return why_gpu_fails()
    if not any(Path("/dev").glob("nvidia[0-9]*")) or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not torch.version.cuda:
        return "this build of torch has no CUDA support"
    return f"its driver may be too old for CUDA {torch.version.cuda}, which this build of torch needs"


@dataclass(frozen=True)
class Hardware:
    """A device, and whether to use its 16-bit arithmetic."""

    device: torch.device
    half: bool

    @classmethod
    def find(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() and not why_gpu_fails() else "cpu"
        if device != "cpu" and (not getattr(torch, device).is_available() or (device == "cuda" and why_gpu_fails())):
            why = why_no_gpu() or "torch sees no such GPU"
            raise PipelineError(f"compute.device is {device}, but {why}. Leave it at auto to use the CPU.")
        # A CPU's 16 bits are bfloat16, which is coarser than float16. There, float32 stands in for float16.
        capable = device == "cpu" and torch.cpu._is_avx512_bf16_supported() and precision != "float16"
        return cls(torch.device(device), half=(capable or device == "cuda") and precision != "float32")

    def announce(self, asked: str, precision: str | None = None) -> None:
        """Log what a command runs on. `asked` is the setting `compute.device`; `precision` defaults to the heads'."""
        precision = precision or str(self.mixed_dtype if self.gpu else torch.float32).removeprefix("torch.")
        place = (
            torch.cuda.get_device_name()
            if self.gpu and precision != "int8"
            else f"{torch.get_num_threads()} CPU threads"
        )
        log.info("Computing on %s, in %s", "mps (untested)" if self.device.type == "mps" else place, precision)
        if self.gpu and precision == "int8":
            log.warning("int8 runs on the CPU only, so the GPU stands idle. To use it, --set precision=float16")
        if asked == "auto" and not self.gpu and (why := why_no_gpu()):
            log.warning("This machine has an NVIDIA GPU that cannot be used: %s", why)

    @property
    def gpu(self) -> bool:
        """Whether this is a CUDA device. Apple's GPUs take the plain paths that a CPU takes."""
        return self.device.type == "cuda"

    @property
    def frozen_precision(self) -> str:
        """The arithmetic of the frozen image models when torch runs them."""
        return "float32" if not self.half else "float16" if self.gpu else "bfloat16"

    def fastest_precision(self, has_int8: bool) -> str:
        """Of those that cost no accuracy. `has_int8` says whether the backbone has an int8 graph that does not."""
        return "int8" if has_int8 and self.device.type == "cpu" else self.frozen_precision

    @property
    def mixed_dtype(self) -> torch.dtype:
        """What matrix products run in under `mixed`."""
        supported = self.half and (not self.gpu or torch.cuda.is_bf16_supported(including_emulation=False))
        return torch.bfloat16 if supported else torch.float32

    def freeze(self, model: M) -> M:
        """Prepare a pretrained image model to run under `inference`."""
        model = model.eval().requires_grad_(False)
        model = model.to(self.device, torch.float16 if self.gpu and self.half else torch.float32)
        return model if self.gpu else self.shrink(model)

    def shrink(self, model: M) -> M:
        """Cast a frozen model's linear layers once, instead of on every call under `mixed`."""
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.to(self.mixed_dtype)
        return model

    def mixed(self) -> AbstractContextManager[object]:
        """Run matrix products at this hardware's best speed. Sums and norms stay in fp32."""
        if self.mixed_dtype == torch.float32:
            return nullcontext()
        # A CUDA graph would replay autocast's cached copies of weights that have since been updated.
        return torch.autocast(self.device.type, self.mixed_dtype, cache_enabled=False)

    def heads(self) -> AbstractContextManager[object]:
        """Run the trained parts. On a CPU they are too light for 16 bits to be worth the rounding."""
        return self.mixed() if self.gpu else nullcontext()

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Run models that went through `freeze`."""
        with torch.no_grad(), nullcontext() if self.gpu else self.mixed():
            yield

    @contextmanager
    def fast_products(self) -> Iterator[None]:
        """Meanwhile float32 products go through oneDNN, which on AMD is over twice as fast as MKL.

        torch takes that road only when bfloat16 is allowed. Without AMX, oneDNN computes in float32 all the same.
        """
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        before = matmul.fp32_precision
        if (
            self.device.type == "cpu"
            and torch.cpu._is_avx512_bf16_supported()
            and not torch.cpu._is_amx_tile_supported()
        ):
            matmul.fp32_precision = "bf16"
        try:
            yield
        finally:
            matmul.fp32_precision = before

    def same_random_numbers(self) -> AbstractContextManager[None]:
        """Afterwards the generators of the CPU and of the device are as they were before."""
        if self.device.type == "cpu":
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self.device], device_type=self.device.type)

    def put(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to the device. On CUDA this does not wait for the device."""
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.gpu else tensor.to(self.device)
