"""What a dask worker does with one task: photos in, shards on disk, a short report out."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from pipeline.data.images import Unreadable
from pipeline.encoders.views import NEARLY_ALL
from pipeline.features.cache import Cache
from pipeline.features.graph import (
    Arrays,
    Batch,
    Extractor,
    File,
    Models,
    Prepared,
    Reader,
    check_finite,
    default_batch_size,
    prepare,
    upstream,
)
from pipeline.features.shard import write_shard
from pipeline.features.tasks import Task
from pipeline.features.tokens import Encoding
from pipeline.utils.digests import digest_value
from pipeline.utils.errors import PipelineError
from pipeline.utils.hardware import Hardware
from pipeline.utils.process import cores

FLAGS = ("whole", "flat")

# Tasks of one worker take turns at its models; meanwhile the others decode and write.
_turn = threading.Lock()
_models: dict[str, Models] = {}


@dataclass(frozen=True)
class Job:
    """What all tasks of one command have in common."""

    cache: Path
    device: str
    precision: str
    """The arithmetic that the recipes name."""
    threads: int | None
    batch_size: int | None
    compiled: bool
    extractors: tuple[str, ...]


@dataclass
class Report:
    computed: Counter[str] = field(default_factory=Counter)
    photos: set[str] = field(default_factory=set)
    flags: Counter[str] = field(default_factory=Counter)
    faults: dict[str, Unreadable] = field(default_factory=dict)

    def add(self, other: "Report") -> None:
        self.computed += other.computed
        self.photos |= other.photos
        self.flags += other.flags
        self.faults |= other.faults


def release_models() -> None:
    with _turn:
        _models.clear()


def run_task(job: Job, task: Task, advance: Callable[[int], None]) -> Report:
    """Safe to run twice: that writes the same rows again."""
    cache = Cache(job.cache)
    if not cache.exists():
        raise PipelineError(f"A worker cannot see the cache {job.cache}. All need the same paths on a shared disk.")
    hardware = Hardware.find(job.device, job.precision)
    if job.threads and job.threads != torch.get_num_threads():
        torch.set_num_threads(job.threads)
    needed = upstream(task.extractors, stop=task.stored).values()
    backbones = [each.backbone for each in needed if isinstance(each, Encoding)]
    size = job.batch_size or default_batch_size(hardware, backbones, int8=job.precision == "int8")
    readers = [extractor for extractor in needed if isinstance(extractor, Reader) and extractor.id not in task.stored]
    report, kept, watched = Report(), list[int](), list[tuple[str, torch.Tensor]]()
    outputs: dict[str, Arrays] = {extractor.id: {} for extractor in task.extractors}
    with ThreadPoolExecutor(min(cores(), 8)) as pool:
        decoded = pool.map(prepare, task.photos, [readers] * len(task.photos))
        for start in range(0, len(task.photos), size):
            span = range(start, min(start + size, len(task.photos)))
            ready: dict[int, Prepared] = {}
            for index, result in zip(span, decoded):
                if isinstance(result, Unreadable):
                    source = task.photos[index].source
                    assert isinstance(source, File)
                    report.faults[source.path] = result
                else:
                    ready[index] = result
            if ready:
                stored = {extractor: rows[list(ready)].read_all() for extractor, rows in task.stored.items()}
                with _turn:
                    batch = Batch(_models_for(job, hardware), task.extractors, list(ready.values()), stored)
                    for extractor in task.extractors:
                        _collect(outputs[extractor.id], batch[extractor], len(kept), len(task.photos))
                    done = torch.cuda.current_stream().record_event() if hardware.gpu else None
                kept += ready
                watched += batch.finite
            advance(len(span))
    if kept:
        if done:
            done.synchronize()
        check_finite(watched)
        for extractor in task.extractors:
            _store(
                cache,
                extractor,
                [extractor.key(task.photos[index]) for index in kept],
                outputs.pop(extractor.id),
                report,
            )
    return report


def _models_for(job: Job, hardware: Hardware) -> Models:
    """This job's models. Those of an earlier job are dropped, so a long-lived worker does not fill up."""
    key = digest_value([job.extractors, job.device, job.precision, job.compiled])
    if key not in _models:
        _models.clear()
        _models[key] = Models(hardware, job.compiled, int8=job.precision == "int8")
    return _models[key]


def _collect(outputs: Arrays, arrays: Arrays, start: int, capacity: int) -> None:
    for name, array in arrays.items():
        if name not in outputs:
            outputs[name] = torch.empty((capacity, *array.shape[1:]), dtype=array.dtype, pin_memory=array.is_cuda)
        outputs[name][start : start + len(array)].copy_(array, non_blocking=array.is_cuda)  # Only CUDA is waited for.


def _store(cache: Cache, extractor: Extractor, keys: list[str], outputs: Arrays, report: Report) -> None:
    arrays = {name: array[: len(keys)].numpy() for name, array in outputs.items()}
    write_shard(cache.shard_set(extractor.id).folder, keys, arrays)
    report.computed[extractor.name] += len(keys)
    report.photos.update(() if extractor.imports else keys)
    report.flags.update({name: int(arrays[name].sum()) for name in FLAGS if name in arrays})
    if "mask" in arrays:
        report.flags["nearly all"] += int((np.unpackbits(arrays["mask"], axis=-1).mean((1, 2)) > NEARLY_ALL).sum())
