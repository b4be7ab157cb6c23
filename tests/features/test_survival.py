"""Killed processes, full disks, damaged files and company. These tests really do those things."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from distributed import Client

from pipeline.config import Compute
from pipeline.features import cluster, worker
from pipeline.features.cache import Cache
from pipeline.model.run import Run
from pipeline.utils.errors import PipelineError
from tests import tiny
from tests.features.test_precompute import arrays, work

SLOW = ("--set", "compute.shard_size=2")


def command(project, *arguments):
    line = [sys.executable, "-m", "pipeline", *arguments, "--config", project.config, "--cache", project.cache]
    return [str(part) for part in line]


def precompute(project, *arguments):
    return command(project, "precompute", "--dataset", project.table, *arguments)


@contextmanager
def running(line, **options):
    with open(f"output-{time.time_ns()}.log", "w") as output:
        process = psutil.Popen(line, stdout=output, stderr=output, start_new_session=True, **options)
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)
    return result


def shards(project):
    return sorted(project.cache.glob("shards/*/*.h5"))


def uninterrupted(project):
    shutil.rmtree(project.cache)
    project.precompute({"compute.shard_size": 2})
    return arrays(project)


def test_after_kill_9_only_the_unfinished_shards_are_redone(plain):
    with running(precompute(plain, *SLOW)) as process:
        wait_for(lambda: len(shards(plain)) >= 5)
        process.kill()
    finished = {path: path.stat().st_mtime_ns for path in shards(plain)}
    assert len(finished) < 44
    assert work(plain.precompute({"compute.shard_size": 2})) == {"tokens-original": 88 - 2 * len(finished)}
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert Cache(plain.cache).unfinished() == []
    np.testing.assert_equal(arrays(plain), uninterrupted(plain))


def test_local_workers_stay_on_loopback_and_a_killed_one_is_replaced(plain):
    with running(precompute(plain, *SLOW, "--workers", "2")) as process:
        wait_for(lambda: len(shards(plain)) >= 3)
        family = [process, *process.children(recursive=True)]
        listening = {p: [c.laddr.ip for c in p.net_connections() if c.status == "LISTEN"] for p in family}
        workers = [p for p in family[1:] if listening[p]]
        workers[0].kill()
        assert len(shards(plain)) < 44
        assert process.wait(240) == 0
    assert len(workers) == 2
    assert {address for addresses in listening.values() for address in addresses} == {"127.0.0.1"}
    np.testing.assert_equal(arrays(plain), uninterrupted(plain))


def test_a_real_cluster_finishes_when_one_of_its_workers_is_killed(plain, tmp_path):
    dask, file = [sys.executable, "-m", "dask"], str(tmp_path / "scheduler.json")
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    join = [*dask, "worker", *local, "--nthreads", "1", "--no-nanny"]
    with (
        running([*dask, "scheduler", *local, "--port", "0"]),
        running(join) as doomed,
        running(join),
        Client(scheduler_file=file, timeout=120) as client,
    ):
        client.wait_for_workers(2, timeout=120)
        with running(precompute(plain, *SLOW, "--scheduler", client.scheduler.address)) as process:
            wait_for(lambda: len(shards(plain)) >= 3)
            doomed.kill()
            assert len(shards(plain)) < 44
            assert process.wait(240) == 0
    np.testing.assert_equal(arrays(plain), uninterrupted(plain))


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_models_load_once_and_no_array_passes_through_the_scheduler(plain, monkeypatch, precision):
    import pickle

    from pipeline.features import graph, tokens

    loader = (graph, "Session") if precision == "int8" else (tokens, "load_image_encoder")
    loads, messages, load = [], [], getattr(*loader)

    def spy(job, task, advance):
        report = worker.run_task(job, task, advance)
        messages.extend(len(pickle.dumps(message)) for message in ((job, task), report))
        return report

    monkeypatch.setattr(*loader, lambda given: loads.append(1) or load(given))
    monkeypatch.setattr(cluster, "run_task", spy)
    plain.precompute({"compute.shard_size": 44, "precision": precision})
    assert (len(loads), len(messages)) == (1, 4)
    assert max(messages) < shards(plain)[0].stat().st_size / 4


def test_the_default_cluster_listens_on_loopback_only():
    with cluster.connect(Compute(device="cpu")):
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
    assert listening <= {"127.0.0.1"}


def test_a_worker_takes_its_share_of_the_cores_whatever_its_environment_said(plain, monkeypatch):
    def spy(job, task, advance):
        report = worker.run_task(job, task, advance)
        threads.append(torch.get_num_threads())
        return report

    threads, connect = [], cluster.connect
    monkeypatch.setattr(cluster, "connect", lambda _: connect(Compute(device="cpu")))
    monkeypatch.setattr(cluster, "cores", lambda: 4)
    monkeypatch.setattr(cluster, "run_task", spy)
    plain.precompute({"compute.workers": 2, "compute.shard_size": 88})
    torch.set_num_threads(1)
    assert threads == [2]


def test_workers_that_are_slow_to_exit_do_not_fail_a_finished_job(plain, monkeypatch):
    close = cluster.SpecCluster.close

    def too_slow(self):
        close(self)
        raise TimeoutError

    monkeypatch.setattr(cluster.SpecCluster, "close", too_slow)
    plain.precompute()
    assert len(list((plain.cache / "datasets").iterdir())) == 1


def test_each_worker_gets_a_gpu_in_turn():
    environments = cluster.worker_environments(3, ["4", "6"])
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["4", "6", "4"]


def test_a_full_disk_is_a_clear_error_and_leaves_the_cache_valid(plain, cli):
    lines = plain.table.read_text()
    plain.table.write_text("\n".join(lines.splitlines()[:9]))
    plain.precompute()
    plain.table.write_text(lines)

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    line = precompute(plain, "--set", "compute.shard_size=40")
    result = subprocess.run(line, preexec_fn=limit, capture_output=True, text=True)
    assert result.returncode == 1
    assert "The disk is full" in result.stderr and "Traceback" not in result.stderr
    assert cli("cache", "verify", "--json") == {"shards": 1, "damaged": [], "missing": {}}
    assert work(plain.precompute()) == {"tokens-original": 80}


def test_two_commands_at_once_compute_each_photo_once(plain):
    with running(precompute(plain)) as first, running(precompute(plain)) as second:
        assert (first.wait(240), second.wait(240)) == (0, 0)
    counts = [
        re.search(r"tokens-original: (\d+) computed", log.read_text())[1] for log in plain.folder.glob("output-*")
    ]
    assert sorted(counts) == ["0", "88"]


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete"])
def test_damage_stops_training_is_named_by_verify_and_is_rebuilt_alone(plain, cli, damage):
    plain.precompute({"compute.shard_size": 22})
    before, victim = arrays(plain), shards(plain)[0]
    content = victim.read_bytes()
    if damage == "delete":
        victim.unlink()
    else:
        victim.write_bytes(content[:9000] + (bytes(12_000) + content[21_000:] if damage == "flip" else b""))
    with pytest.raises(PipelineError, match=r"damaged|missing"):
        plain.train("fusion")
    for _ in range(2):
        said = cli("cache", "verify", status=1)
        assert "missing: 22 rows" in said and (damage == "delete" or f"damaged: {victim}" in said)
    assert work(plain.precompute({"compute.shard_size": 22})) == {"tokens-original": 22}
    assert "All 4 shards are intact" in cli("cache", "verify")
    np.testing.assert_equal(arrays(plain), before)


def test_training_needs_no_photos_and_writes_nothing_to_the_cache(plain):
    plain.precompute()
    shutil.rmtree(plain.folder / "images")
    plain.table.unlink()
    paths = [plain.cache, *plain.cache.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    # Permissions do not bind root, so also see that nothing was touched.
    before = {path: path.stat().st_ctime_ns for path in paths}
    assert plain.evaluate(plain.train("fusion"))["auc"] is not None
    assert {path: path.stat().st_ctime_ns for path in [plain.cache, *plain.cache.rglob("*")]} == before


def test_prune_shows_first_and_touches_only_its_own_files(plain, cli):
    plain.precompute()
    tiny.draw(plain.photo(), seed=77)
    plain.precompute({"tokens.grid": 2})
    tiny.draw(plain.photo(), seed=78)
    plain.precompute({"tokens.grid": 2})
    kept, size = arrays(plain), cli("cache", "status", "--json")["bytes"]
    mine = [folder / "notes.h5" for folder in (plain.cache, *(plain.cache / "shards").iterdir())]
    for path in mine:
        path.write_text("mine")

    said = cli("cache", "prune")
    assert "all 88 rows of tokens-original" in said and " 1 rows of tokens-original" in said
    assert cli("cache", "status", "--json")["bytes"] == size
    with Cache(plain.cache).reading():
        assert "Another command is reading" in cli("cache", "prune", "--yes", status=1)
    assert cli("cache", "prune", "--yes", "--json")["removed"]
    assert [shelf["rows"] for shelf in cli("cache", "status", "--json")["shelves"]] == [88]
    assert all(path.read_text() == "mine" for path in mine)
    np.testing.assert_equal(arrays(plain), kept)
    assert "nothing to prune" in cli("cache", "prune")


def test_training_killed_with_kill_9_resumes_to_the_same_weights(plain, cli):
    plain.precompute()
    settings = ["--stage", "hdaoe", "--set", "hdaoe.epochs=25", "--set", "compute.device=cpu"]
    with running(command(plain, "train", *settings)) as process:
        (checkpoint,) = wait_for(lambda: list(plain.runs.glob("*/*/checkpoint*.safetensors")))
        process.kill()
    with pytest.raises(PipelineError, match="unfinished"):
        Run.open(checkpoint.parent)
    assert "Resuming after epoch" in cli("train", *settings, "--config", plain.config)
    whole = Run.open(cli("train", *settings, "--config", plain.config, "--runs", "other", "--json")["run"])
    resumed = Run.open(checkpoint.parent)
    assert [entry["loss"] for entry in resumed.about.history] == [entry["loss"] for entry in whole.about.history]
    for name, tensor in whole.tensors("method").items():
        np.testing.assert_array_equal(resumed.tensors("method")[name], tensor)


def test_status_tells_two_forms_of_one_dataset_apart(plain, cli):
    plain.precompute()
    plain.precompute({"tokens": {"grid": 2, "dtype": "int8"}})
    held = cli("cache", "status", "--json")
    small, full = (dataset["bytes"] for dataset in held["datasets"])
    assert (small < full, small + full) == (True, held["bytes"])
    newest, older = cli("cache", "status").splitlines()[1:3]
    assert ("2×2, int8" in newest, "all, float16" in older) == (True, True)


def test_ctrl_c_stops_workers_without_a_traceback(plain):
    with running(
        precompute(plain, *SLOW, "--workers", "2"), preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_for(lambda: len(shards(plain)) >= 3)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 1
    (log,) = plain.folder.glob("output-*")
    assert "Aborted" in log.read_text() and "Traceback" not in log.read_text()


def test_the_local_scheduler_does_not_log_a_client_that_left_mid_message():
    script = """
import logging
from pipeline.config import Compute
from pipeline.features.cluster import connect
with connect(Compute()):
    logging.getLogger("distributed.scheduler").critical("Closed comm")
"""
    assert (
        "Closed comm"
        not in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    )
