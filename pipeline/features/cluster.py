"""Run tasks on dask: in this process, in worker processes of our own, or on the user's cluster."""

import logging
import multiprocessing
import os
import signal
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import dask
import torch
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster, Worker, as_completed, get_worker
from tqdm import tqdm

from pipeline.config import Compute
from pipeline.features.tasks import Task
from pipeline.features.worker import Job, Report, release_models, run_task
from pipeline.utils.errors import PipelineError, first_line
from pipeline.utils.hardware import Hardware
from pipeline.utils.process import cores, set_up_process

log = logging.getLogger(__name__)

DASK_SETTINGS: dict[str, Any] = {
    # dask has its workers hand freed memory straight back, which makes every large tensor a run of page faults.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.worker.daemon": False,
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.worker-ttl": None,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # At their usual rates, the checks that feed dask's dashboard take a tenth of a core from the models.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.cycle": "10s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.large-graph-warning-threshold": "1GB",
}
LOOPBACK = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
SILENT = logging.CRITICAL + 1
"""dask logs a critical traceback if Ctrl-C closes a connection mid-message. Real faults reach us as exceptions."""


def worker_environments(workers: int, gpus: Sequence[str]) -> list[dict[str, str]]:
    """A GPU for each worker in turn, and an equal share of the cores."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(max(1, cores() // workers)))
    return [threads | ({"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}) for index in range(workers)]


def _local_cluster(compute: Compute) -> Any:
    gpus = [str(index) for index in range(torch.cuda.device_count())] if Hardware.find(compute.device).gpu else []
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(gpus)).split(",")[: len(gpus)]
    # While one of a worker's tasks loads or runs the models, another decodes its photos or writes its shard.
    options: dict[str, Any] = {"nthreads": 4 if gpus else 2, "memory_limit": 0, **LOOPBACK}
    if compute.workers is None and len(gpus) <= 1:
        # A lone worker lives in this process, which saves starting Python and torch a second time.
        place = {"protocol": "inproc"}
        workers = [{"cls": Worker, "options": options | place}]
    else:
        try:
            multiprocessing.get_context("spawn").Lock()
        except OSError as error:
            raise PipelineError(
                f"Worker processes need a writable /dev/shm ({error.strerror}). Leave out --workers, or mount one."
            ) from error
        place = {"protocol": "tcp", "host": "127.0.0.1"}
        environments = worker_environments(compute.workers or len(gpus), gpus)
        workers = [
            {"cls": Nanny, "options": options | place | {"env": env, "silence_logs": SILENT}} for env in environments
        ]
    scheduler = {"cls": Scheduler, "options": {**LOOPBACK, **place, "port": 0}}
    return SpecCluster(dict(enumerate(workers)), scheduler, silence_logs=SILENT)


def _close(cluster: Any) -> None:
    """On a busy machine, workers can take longer to exit than dask waits. Their shards are written by then."""
    with suppress(TimeoutError):
        cluster.close()


@contextmanager
def _children_ignore_ctrl_c() -> Iterator[None]:
    """A terminal sends Ctrl-C to every process. Workers that start meanwhile leave it to this one to stop them."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def connect(compute: Compute) -> Iterator[Any]:
    with ExitStack() as stack:
        if compute.scheduler:
            try:
                client = stack.enter_context(Client(compute.scheduler, timeout=15, set_as_default=False))
            except (OSError, ValueError) as error:
                raise PipelineError(f"Cannot reach the scheduler {compute.scheduler}: {first_line(error)}") from error
            if not client.nthreads():
                log.info("The scheduler has no workers yet; waiting for one")
        else:
            stack.enter_context(dask.config.set(DASK_SETTINGS))
            stack.callback(release_models)
            with _children_ignore_ctrl_c():
                cluster = _local_cluster(compute)
            stack.callback(_close, cluster)
            client = stack.enter_context(Client(cluster, set_as_default=False))
            if not cluster.scheduler_address.startswith("inproc"):
                client.run(set_up_process)
        yield client


def _fastest_precision(device: str, has_int8: bool) -> str:
    return Hardware.find(device).fastest_precision(has_int8)


def remote_precision(compute: Compute, has_int8: bool) -> str:
    """`Hardware.fastest_precision` on the user's cluster."""
    with connect(compute) as client:
        return client.submit(_fastest_precision, compute.device, has_int8, pure=False).result()


def _work(job: Job, task: Task, topic: str) -> Report:
    return run_task(job, task, partial(get_worker().log_event, topic))


def run_tasks(job: Job, tasks: Sequence[Task], compute: Compute) -> Report:
    """Workers write their shards themselves: only paths and counts pass through the scheduler."""
    if compute.workers and not compute.scheduler:
        # A script that uses the API has torch imported in each worker before the worker's environment is set.
        job = replace(job, threads=max(1, cores() // compute.workers))
    report, topic, waiting = Report(), f"pipeline-{uuid.uuid4().hex}", iter(enumerate(tasks))
    title = ", ".join(dict.fromkeys(extractor.name for task in tasks for extractor in task.extractors))
    total = sum(len(task.photos) for task in tasks)
    with (
        connect(compute) as client,
        tqdm(desc=title, total=total, unit=" photos", smoothing=0.05, mininterval=1) as bar,
    ):
        client.subscribe_topic(topic, lambda event: bar.update(min(event[1], total - bar.n)))
        running = as_completed(loop=client.loop)

        def top_up() -> None:
            # A short queue keeps the scheduler's memory flat, and still feeds workers that join later.
            room = 2 * sum(client.nthreads().values()) + 8 - running.count()
            for index, task in islice(waiting, max(room, 0)):
                running.add(client.submit(_work, job, task, topic, key=f"{topic}-{index}", priority=-index))

        top_up()
        for future in running:
            try:
                report.add(future.result())
            except KilledWorker as error:
                raise PipelineError(
                    "Workers keep dying, most likely for lack of memory. Finished shards are kept: run again with "
                    "fewer --workers or a smaller compute.batch_size."
                ) from error
            top_up()
        bar.update(total - bar.n)
    return report
