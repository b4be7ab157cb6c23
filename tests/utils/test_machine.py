"""Machines as users have them: containers with a quota, and GPUs that do not work."""

import logging
import re
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from pipeline.utils import hardware, process
from pipeline.utils.errors import PipelineError
from pipeline.utils.hardware import Hardware
from tests.features.test_survival import wait_for


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_a_containers_quota_counts(monkeypatch, tmp_path, files, expected):
    Path("cpu").mkdir()
    for name, text in files.items():
        Path(name).write_text(text)
    monkeypatch.setattr(process, "CGROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert process.cores() == expected


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("CUDA error: no kernel image is available"), "this build of torch cannot run on it"),
        (RuntimeError("CUDA error: out of memory"), "its memory is full"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"), "its memory is full"),
        (RuntimeError("CUDA error: device is busy"), "it does not compute (CUDA error: device is busy)"),
    ],
)
def test_a_gpu_that_cannot_compute_is_not_chosen_and_the_cause_is_named(monkeypatch, caplog, error, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    monkeypatch.setattr(hardware, "why_gpu_fails", hardware.why_gpu_fails.__wrapped__)
    monkeypatch.setattr(hardware, "log", logging.getLogger("test"))
    (found := Hardware.find()).announce("auto")
    assert found.device.type == "cpu" and cause in caplog.text
    with pytest.raises(PipelineError, match=re.escape(cause)):
        Hardware.find("cuda")


def test_int8_beside_a_gpu_says_where_it_runs(monkeypatch, caplog):
    monkeypatch.setattr(hardware, "log", logging.getLogger("test"))
    Hardware(torch.device("cuda"), True).announce("auto", "int8")
    assert "GPU stands idle" in caplog.text


def test_training_out_of_gpu_memory_ends_with_advice(project, cli, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("pipeline.methods.steps.Stepper._step", fail)
    assert "batch_size" in cli("train", "--stage", "hdaoe", "--cache", project.cache, status=1)


def test_onnx_runtime_is_imported_only_once_its_telemetry_is_off():
    script = "import os, sys, pipeline.workflows.export, pipeline.encoders.int8, pipeline.serving.app\n"
    script += "assert 'onnxruntime' not in sys.modules; os.environ.pop('ORT_DISABLE_TELEMETRY', 0)\n"
    script += "try: pipeline.encoders.runtime.start_session(b'', 1)\n"
    script += "except Exception: print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@pytest.mark.parametrize(
    ("bfloat16", "amx", "expected"), [(True, False, "bf16"), (True, True, "none"), (False, False, "none")]
)
def test_products_take_onednns_road_only_where_they_stay_float32(monkeypatch, bfloat16, amx, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    with Hardware.find("cpu").fast_products():
        assert torch.backends.mkldnn.matmul.fp32_precision == expected
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_fast_products_are_as_exact_as_float32():
    one, other = torch.randn(2, 256, 256, generator=torch.manual_seed(0))
    with Hardware.find("cpu").fast_products():
        assert (one @ other - one.double() @ other.double()).abs().max() < 1e-3


@pytest.mark.parametrize(("waited", "teams"), [(0.29, 0), (0.31, 2)])
def test_other_threads_start_teams_only_once_this_one_waits_for_a_core(monkeypatch, waited, teams):
    looks, started = defaultdict(int), []

    def schedule(path):
        looks[threading.get_ident()] += 1
        return f"0 {int(looks[threading.get_ident()] * waited * 0.01 * 1e9)} 0"

    for target, value in {"LOOK_EVERY": 0.01, "Path.read_text": schedule, "Path.exists": lambda _: True}.items():
        monkeypatch.setattr(f"pipeline.utils.hardware.{target}", value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "ones", lambda size: started.append(size) or torch.zeros(1))
    with hardware.polite_when_crowded():
        wait_for(lambda: len(started) == 2 or sum(looks.values()) > 6)
    assert len(started) == teams
