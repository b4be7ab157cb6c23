"""Hardware that is short of something."""

import logging

import pytest
import torch
from torch import nn

from pipeline.features.graph import Frozen, Models
from pipeline.utils import hardware
from pipeline.utils.errors import PipelineError
from pipeline.utils.hardware import Hardware

CPU = Hardware.find("cpu", "float32")


class Doubling(nn.Module):
    def __init__(self, room=99):
        super().__init__()
        self.room, self.sizes, self.blocks = room, [], nn.ModuleList([nn.Sequential(nn.ReLU())])

    def forward(self, pixels):
        self.sizes.append(len(pixels))
        if len(pixels) > self.room:
            raise torch.OutOfMemoryError
        return (2 * self.blocks[0](pixels),)


def test_running_out_of_memory_halves_the_batch_for_good():
    model, models, pixels = Doubling(room=3), Models(CPU), torch.arange(8.0)
    for _ in range(2):
        assert torch.equal(*models.run(Frozen("x", lambda: model), pixels), 2 * pixels)
    assert model.sizes == [8, 4, *[2] * 8]
    with pytest.raises(PipelineError, match="One photo does not fit"):
        models.run(Frozen("y", lambda: Doubling(room=0)), pixels)


def test_without_a_compiler_the_models_run_uncompiled(monkeypatch):
    def no_compiler(graph, inputs):
        calls.append(1)
        raise RuntimeError("No working C++ compiler found")

    calls, compile_ = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: compile_(lambda x: function(x) + 0, backend=no_compiler)
    )
    models, pixels = Models(CPU, compiled=True), torch.arange(4.0)
    for _ in range(2):
        assert torch.equal(*models.run(Frozen("x", Doubling), pixels), 2 * pixels)
    assert calls == [1]


def test_the_device_is_logged_and_an_unusable_gpu_is_warned_of(monkeypatch, caplog):
    monkeypatch.setattr(hardware.Path, "glob", lambda *_: ["/dev/nvidia0"])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(logging.getLogger("pipeline"), "propagate", True)
    with caplog.at_level(logging.INFO, "pipeline"):
        CPU.announce("auto", "float32")
    assert "CPU threads, in float32" in caplog.text and "driver may be too old for CUDA 13.0" in caplog.text
