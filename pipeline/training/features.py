"""Batches of cached features: held on the device if they fit, otherwise read from the shards a little ahead."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from pipeline.catalog import Entry
from pipeline.frozen.compact import dequantize
from pipeline.hardware import Hardware, cores
from pipeline.methods.base import Inputs
from pipeline.store.cache import Cache

Stored = dict[tuple[str, str], Tensor]
"""Arrays as the shards hold them, by stage and array name."""

HOST_BUDGET = 2e9
LOAD_AT_ONCE = 64


def source_of(name: str) -> tuple[str, str]:
    """The stage and array that one of a method's inputs comes from."""
    if name.startswith("hidden"):
        return name, "hidden"
    return ("tokens-original", "pooled") if name == "pooled" else (f"tokens-{name}", "tokens")


def as_inputs(stored: Mapping[tuple[str, str], Tensor], reads: Collection[str], hardware: Hardware) -> Inputs:
    inputs = {}
    for name in reads:
        stage, array = source_of(name)
        values = stored[stage, array]
        if values.dtype == torch.int8:
            values = dequantize(values, stored[stage, "scale"])
        inputs[name] = values.to(hardware.mixed_dtype if hardware.gpu and array == "tokens" else torch.float32)
    return inputs


def memory_budget(hardware: Hardware, gigabytes: float | None) -> float:
    """How many bytes of features may stay on the device."""
    if gigabytes is not None:
        return gigabytes * 1e9
    if hardware.gpu:
        free, total = torch.cuda.mem_get_info()
        return max(0.0, min(free, total * torch.cuda.get_per_process_memory_fraction()) - 10e9) * 0.9
    # On a CPU the page cache serves a large cache almost as fast, and gives way when memory runs short.
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = int(text) if limit.exists() and (text := limit.read_text().strip()).isdigit() else np.inf
    return min(HOST_BUDGET, psutil.virtual_memory().available / 8, allowed / 8)


class Features:
    """What a method `reads`, for some rows of a dataset."""

    def __init__(
        self, cache: Cache, entry: Entry, reads: Collection[str], rows: Sequence[int] | np.ndarray, hardware: Hardware
    ) -> None:
        self.reads, self.hardware, self._count = reads, hardware, len(rows)
        sources = [source_of(name) for name in reads]
        self._rows = {stage: entry.rows(cache, stage)[np.asarray(rows)] for stage in dict(sources)}
        scales = [(s, "scale") for s, array in sources if array == "tokens" and "scale" in self._rows[s].columns]
        self._columns = {(stage, array): self._rows[stage].columns[array] for stage, array in sources + scales}
        self._resident: Stored = {}

    def __len__(self) -> int:
        return self._count

    def hold(self, budget: float) -> float:
        """Move to the device the arrays that fit in `budget` bytes, smallest first. Returns what is left of it."""
        chosen = []
        for key, column in sorted(self._columns.items(), key=lambda item: item[1].row_bytes):
            if (size := column.row_bytes * len(self)) <= budget:
                budget -= size
                chosen.append(key)
        resident = {key: self._empty(key, len(self), self.hardware.device) for key in chosen}
        pieces = np.split(np.arange(len(self)), range(LOAD_AT_ONCE, len(self), LOAD_AT_ONCE))
        for piece, stored in zip(pieces, self._stream(pieces, chosen)):
            for key, values in stored.items():
                resident[key][piece[0] : piece[-1] + 1] = values
        self._resident = resident
        return budget

    def batches(self, batches: Sequence[np.ndarray]) -> Iterator[Inputs]:
        """The inputs of each array of row numbers, in turn."""
        streamed = self._stream(batches, [key for key in self._columns if key not in self._resident])
        on_device = self.hardware.put(torch.from_numpy(np.concatenate(batches))).split([len(rows) for rows in batches])
        for rows, stored in zip(on_device, streamed):
            held = {key: values.index_select(0, rows) for key, values in self._resident.items()}
            yield as_inputs(stored | held, self.reads, self.hardware)

    def in_order(self, size: int) -> Iterator[Inputs]:
        return self.batches(np.split(np.arange(len(self)), range(size, len(self), size)))

    def _empty(self, key: tuple[str, str], count: int, device: torch.device | None = None) -> Tensor:
        column = self._columns[key]
        pinned = device is None and self.hardware.gpu
        return torch.empty(
            (count, *column.shape), dtype=getattr(torch, column.dtype.name), device=device, pin_memory=pinned
        )

    def _read(self, rows: np.ndarray, keys: Sequence[tuple[str, str]]) -> Stored:
        stored = {key: self._empty(key, len(rows)) for key in keys}
        for (stage, array), values in stored.items():
            self._rows[stage][rows].read(array, out=values.numpy())
        return stored

    def _stream(self, batches: Sequence[np.ndarray], keys: Sequence[tuple[str, str]]) -> Iterator[Stored]:
        if not keys:
            yield from ({} for _ in batches)
            return
        threads = min(cores(), 8) if self.hardware.gpu else 1
        copies = torch.cuda.Stream() if self.hardware.gpu else None
        pending: deque[Future[Stored]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for index in range(len(batches)):
                while len(pending) <= threads and index + len(pending) < len(batches):
                    pending.append(pool.submit(self._read, batches[index + len(pending)], keys))
                stored = pending.popleft().result()
                yield self._upload(stored, copies) if copies else stored

    def _upload(self, stored: Stored, copies: torch.cuda.Stream) -> Stored:
        """Copy on a stream of its own, so that the transfer overlaps the step before."""
        with torch.cuda.stream(copies):
            moved = {key: values.to(self.hardware.device, non_blocking=True) for key, values in stored.items()}
        torch.cuda.current_stream().wait_stream(copies)
        for values in moved.values():
            values.record_stream(torch.cuda.current_stream())
        return moved
