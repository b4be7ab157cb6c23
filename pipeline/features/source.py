"""Name a feature, and get it in batches without knowing where it comes from. `ShardSource` reads the cache."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
import torch
from torch import Tensor

from pipeline.encoders.views import dequantize
from pipeline.features.cache import Cache
from pipeline.features.dataset import CachedDataset
from pipeline.features.graph import File, Photo
from pipeline.features.shard import Rows
from pipeline.utils.hardware import Hardware
from pipeline.utils.process import cores


@dataclass(frozen=True, order=True)
class FeatureSpec:
    backbone: int
    """The backbone's place among those of the dataset or run."""
    view: str = "original"
    kind: Literal["pooled", "tokens", "hidden", "crops", "canvas"] = "pooled"
    """The pooled vector [B, D], all tokens [B, T, D], or the state [B, T, width] before the last `blocks` blocks.

    No source gives the last two kinds. A tray's head adds them to a batch.
    """
    blocks: int = 0

    @property
    def extractor(self) -> str:
        """The name of the extractor that makes it. Among that one's arrays, it is the one named `kind`."""
        return f"hidden-{self.blocks}" if self.kind == "hidden" else f"tokens-{self.view}"


Features = dict[FeatureSpec, Tensor]
CANVAS = FeatureSpec(0, kind="canvas")
"""The photos' own pixels [B, S, S, 3]."""


class FeatureSource(ABC):
    """The features of some photos, in a fixed order."""

    @abstractmethod
    def stream(self, specs: Collection[FeatureSpec], size: int = 64) -> Iterator[Features]:
        """The features in batches of at most `size` photos."""

    @abstractmethod
    def photo(self, place: int) -> Photo:
        """The photo behind a row of what `stream` has given."""

    def read(self, spec: FeatureSpec) -> Tensor:
        """One feature of all the photos."""
        return torch.cat([features[spec] for features in self.stream([spec], 4096)])


def decode(spec: FeatureSpec, arrays: Mapping[str, Tensor], hardware: Hardware) -> Tensor:
    """A feature from its extractor's arrays, as they are stored."""
    values = arrays[spec.kind]
    if values.dtype == torch.int8:
        values = dequantize(values, arrays["scale"])
    return values.to(hardware.mixed_dtype if hardware.gpu and spec.kind == "tokens" else torch.float32)


Array = tuple[FeatureSpec, str]
"""One of the arrays that a feature is stored as."""
Arrays = dict[Array, Tensor]

HOST_BUDGET, GPU_WORKING_ROOM = 2e9, 10e9
LOAD_AT_ONCE = 64


def memory_budget(hardware: Hardware, gigabytes: float | None) -> float:
    """How many bytes of features may stay on the device."""
    if gigabytes is not None:
        return gigabytes * 1e9
    if hardware.gpu:
        free, total = torch.cuda.mem_get_info()
        # The driver counts the blocks that torch has cached as taken, though they are ours to use again.
        ours = min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
        return max(0.0, ours - torch.cuda.memory_allocated() - GPU_WORKING_ROOM) * 0.9
    # On a CPU the page cache serves a large cache almost as fast, and gives way when memory runs short.
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = int(text) if limit.exists() and (text := limit.read_text().strip()).isdigit() else np.inf
    return min(HOST_BUDGET, psutil.virtual_memory().available / 8, allowed / 8)


class ShardSource(FeatureSource):
    """Some rows of a cached dataset, which has one entry for each backbone."""

    def __init__(self, cache: Cache, dataset: CachedDataset, rows: Sequence[int] | np.ndarray, hardware: Hardware):
        self.cache, self.dataset, self.rows, self.hardware = cache, dataset, np.asarray(rows, dtype=int), hardware
        self._located: dict[FeatureSpec, Rows] = {}
        self._resident: Arrays = {}

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, places: np.ndarray) -> "ShardSource":
        return ShardSource(self.cache, self.dataset, self.rows[places], self.hardware)

    def photo(self, place: int) -> Photo:
        row = self.rows[place]
        return Photo(File(self.dataset.manifest.images[row], self.dataset.digests[row]))

    def hold(self, specs: Collection[FeatureSpec], budget: float) -> float:
        """Keep on the device the arrays that fit in `budget` bytes, smallest first. Returns what is left of it."""
        self._resident, chosen = {}, []
        sizes = {array: self._located[array[0]].columns[array[1]].row_bytes for array in self._arrays(specs)}
        for array in sorted(sizes, key=sizes.__getitem__):
            if (size := sizes[array] * len(self)) <= budget:
                budget -= size
                chosen.append(array)
        resident = {array: self._empty(array, len(self), self.hardware.device) for array in chosen}
        pieces = self._in_order(LOAD_AT_ONCE)
        for piece, stored in zip(pieces, self._load(pieces, chosen)):
            for array, values in stored.items():
                resident[array][piece[0] : piece[-1] + 1] = values
        self._resident = resident
        return budget

    def stream(self, specs: Collection[FeatureSpec], size: int = 64) -> Iterator[Features]:
        return self.batches(specs, self._in_order(size))

    def batches(self, specs: Collection[FeatureSpec], batches: Sequence[np.ndarray]) -> Iterator[Features]:
        """The features of each array of places, in turn."""
        arrays = self._arrays(specs)
        loaded = self._load(batches, [array for array in arrays if array not in self._resident])
        for rows, stored in zip(self._on_device(batches), loaded):
            parts: dict[FeatureSpec, dict[str, Tensor]] = {spec: {} for spec in specs}
            for array in arrays:
                parts[array[0]][array[1]] = (
                    stored[array] if array in stored else self._resident[array].index_select(0, rows)
                )
            yield {spec: decode(spec, named, self.hardware) for spec, named in parts.items()}

    def _on_device(self, batches: Sequence[np.ndarray]) -> Sequence[Tensor]:
        return self.hardware.put(torch.from_numpy(np.concatenate(batches))).split([len(rows) for rows in batches])

    def _in_order(self, size: int) -> list[np.ndarray]:
        return np.split(np.arange(len(self)), range(size, len(self), size))

    def _arrays(self, specs: Collection[FeatureSpec]) -> list[Array]:
        for spec in set(specs) - self._located.keys():
            self._located[spec] = self.dataset[spec.backbone].rows(self.cache, spec.extractor)[self.rows]
        scaled = [spec for spec in specs if spec.kind == "tokens" and "scale" in self._located[spec].columns]
        return [*((spec, spec.kind) for spec in specs), *((spec, "scale") for spec in scaled)]

    def _empty(self, array: Array, count: int, device: torch.device | None = None) -> Tensor:
        column, pinned = self._located[array[0]].columns[array[1]], device is None and self.hardware.gpu
        dtype = getattr(torch, column.dtype.name)
        return torch.empty((count, *column.shape), dtype=dtype, device=device, pin_memory=pinned)

    def _read(self, rows: np.ndarray, arrays: Sequence[Array]) -> Arrays:
        stored = {array: self._empty(array, len(rows)) for array in arrays}
        for (spec, name), values in stored.items():
            self._located[spec][rows].read(name, out=values.numpy())
        return stored

    def _load(self, batches: Sequence[np.ndarray], arrays: Sequence[Array]) -> Iterator[Arrays]:
        if not arrays:
            yield from ({} for _ in batches)
            return
        threads = min(cores(), 8) if self.hardware.gpu else 1
        copies = torch.cuda.Stream() if self.hardware.gpu else None
        pending: deque[Future[Arrays]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for index in range(len(batches)):
                while len(pending) <= threads and index + len(pending) < len(batches):
                    pending.append(pool.submit(self._read, batches[index + len(pending)], arrays))
                stored = pending.popleft().result()
                yield self._upload(stored, copies) if copies else {k: self.hardware.put(v) for k, v in stored.items()}

    def _upload(self, stored: Arrays, copies: torch.cuda.Stream) -> Arrays:
        """Copy on a stream of its own, so that the transfer overlaps the step before."""
        with torch.cuda.stream(copies):
            moved = {key: values.to(self.hardware.device, non_blocking=True) for key, values in stored.items()}
        torch.cuda.current_stream().wait_stream(copies)
        for values in moved.values():
            values.record_stream(torch.cuda.current_stream())
        return moved


class ComputedSource(ShardSource):
    """What `compute` makes of the features `inputs` of another source.

    Once they are held, no photo is computed twice. If they are too large for that, each batch is computed anew.
    """

    def __init__(
        self, cached: ShardSource, inputs: Collection[FeatureSpec], compute: Callable[[Features], Features]
    ) -> None:
        super().__init__(cached.cache, cached.dataset, cached.rows, cached.hardware)
        self._cached, self._inputs, self._compute = cached, inputs, compute
        self._held: Features = {}

    def subset(self, places: np.ndarray) -> "ComputedSource":
        return ComputedSource(self._cached.subset(places), self._inputs, self._compute)

    def hold(self, specs: Collection[FeatureSpec], budget: float) -> float:
        self._held = {}
        (first,) = self.batches(specs, [np.array([0])])
        size = len(self) * sum(values.nbytes for values in first.values())
        if size > budget:
            return self._cached.hold(self._inputs, budget)
        held = {spec: values.new_empty(len(self), *values.shape[1:]) for spec, values in first.items()}
        pieces = self._in_order(LOAD_AT_ONCE)
        for piece, features in zip(pieces, self.batches(specs, pieces)):
            for spec, values in features.items():
                held[spec][piece[0] : piece[-1] + 1] = values
        self._held = held
        return budget - size

    def batches(self, specs: Collection[FeatureSpec], batches: Sequence[np.ndarray]) -> Iterator[Features]:
        if self._held:
            for places in self._on_device(batches):
                yield {spec: self._held[spec].index_select(0, places) for spec in specs}
        else:
            for features in map(self._compute, self._cached.batches(self._inputs, batches)):
                yield {spec: features[spec] for spec in specs}
