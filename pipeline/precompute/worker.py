"""What a dask worker does with one task: photos in, shards on disk, a short report out."""

import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import torch

from pipeline.data.images import Unreadable
from pipeline.errors import PipelineError
from pipeline.files import digest_value
from pipeline.hardware import Hardware, cores
from pipeline.precompute.graph import Arrays, Batch, File, Models, Prepared, Source, Stage, prepare, upstream
from pipeline.precompute.plan import Task
from pipeline.store.cache import Cache
from pipeline.store.shard import write_shard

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
    batch_size: int | None
    compiled: bool
    stages: tuple[str, ...]


@dataclass
class Report:
    computed: Counter[str] = field(default_factory=Counter)
    flags: Counter[str] = field(default_factory=Counter)
    faults: dict[str, Unreadable] = field(default_factory=dict)

    def add(self, other: "Report") -> None:
        self.computed += other.computed
        self.flags += other.flags
        self.faults |= other.faults


def default_batch_size(hardware: Hardware) -> int:
    if not hardware.gpu:
        return 4 if cores() <= 4 else 16
    return 128 if torch.cuda.get_device_properties(hardware.device).total_memory > 20e9 else 32


def release_models() -> None:
    with _turn:
        _models.clear()


def run_task(job: Job, task: Task, advance: Callable[[int], None]) -> Report:
    """Safe to run twice: that writes the same rows again."""
    cache = Cache(job.cache)
    if not cache.exists():
        raise PipelineError(f"A worker cannot see the cache {job.cache}. All need the same paths on a shared disk.")
    hardware = Hardware.find(job.device, job.precision)
    size = job.batch_size or default_batch_size(hardware)
    needed = upstream(task.stages, stop=task.stored).values()
    sources = [stage for stage in needed if isinstance(stage, Source) and stage.id not in task.stored]
    report, kept = Report(), list[int]()
    outputs: dict[str, Arrays] = {stage.id: {} for stage in task.stages}
    with ThreadPoolExecutor(min(cores(), 8)) as pool:
        decoded = pool.map(prepare, task.photos, [sources] * len(task.photos))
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
                stored = {stage: rows[list(ready)].read_all() for stage, rows in task.stored.items()}
                # Compiled blocks are kept to one shape: compiling again for a last, short batch never pays.
                eager = job.compiled and len(ready) < size
                with _turn, torch.compiler.set_stance("force_eager") if eager else nullcontext():
                    batch = Batch(_models_for(job, hardware), task.stages, list(ready.values()), stored)
                    for stage in task.stages:
                        _collect(outputs[stage.id], _with_finite(batch[stage]), len(kept), len(task.photos))
                    done = torch.cuda.current_stream().record_event() if hardware.gpu else None
                kept += ready
            advance(len(span))
    if kept:
        if done:
            done.synchronize()
        for stage in task.stages:
            _store(cache, stage, [stage.key(task.photos[index]) for index in kept], outputs.pop(stage.id), report)
    return report


def _models_for(job: Job, hardware: Hardware) -> Models:
    """This job's models. Those of an earlier job are dropped, so a long-lived worker does not fill up."""
    key = digest_value([job.stages, job.device, job.precision, job.compiled])
    if key not in _models:
        _models.clear()
        _models[key] = Models(hardware, job.compiled)
    return _models[key]


def _with_finite(arrays: Arrays) -> Arrays:
    """Check for overflow where the arrays are, which on a GPU costs next to nothing."""
    sums = [a.reshape(len(a), -1).sum(1, dtype=torch.float32) for a in arrays.values() if a.is_floating_point()]
    return arrays | ({"finite": torch.stack(sums).isfinite().all(0)} if sums else {})


def _collect(outputs: Arrays, arrays: Arrays, start: int, capacity: int) -> None:
    for name, array in arrays.items():
        if name not in outputs:
            outputs[name] = torch.empty((capacity, *array.shape[1:]), dtype=array.dtype, pin_memory=array.is_cuda)
        outputs[name][start : start + len(array)].copy_(array, non_blocking=True)


def _store(cache: Cache, stage: Stage, keys: list[str], outputs: Arrays, report: Report) -> None:
    arrays = {name: array[: len(keys)].numpy() for name, array in outputs.items()}
    if "finite" in arrays and not arrays.pop("finite").all():
        raise PipelineError(f"{stage.name} came out as NaN or infinite. Check the weights, or --set precision=float32.")
    write_shard(cache.shelf(stage.id).folder, keys, arrays)
    report.computed[stage.name] += len(keys)
    report.flags.update({name: int(arrays[name].sum()) for name in FLAGS if name in arrays})
