"""The GPU's fast paths against the plain ones. Every other test also runs on the GPU when there is one."""

from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline import api
from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.features.source import memory_budget
from pipeline.methods.base import Fit
from pipeline.model.run import Run
from pipeline.serving.exported import Exported
from pipeline.utils.hardware import Hardware
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("compiled", ["never", "always"])
def test_half_precision_tokens_match_fp32_on_the_cpu(plain, compiled):
    tokens = []
    for settings in (
        {"compute.compile": compiled, "compute.batch_size": 6},
        {"compute.device": "cpu", "precision": "float32"},
    ):
        plain.precompute(settings)
        cache = Cache(plain.cache)
        tokens.append(
            torch.from_numpy(find_dataset(cache, {})[0][0].rows(cache, "tokens-original").read("tokens")).float()
        )
    assert torch.cosine_similarity(*tokens, dim=-1).min() >= 0.999


@pytest.mark.parametrize("stage", ["fusion", "debias", "joint", "hdaoe", "tail"])
def test_graphs_and_streaming_train_like_plain_steps(project, stage, tmp_path):
    shared = {f"{stage}.batch_size": 5, f"{stage}.epochs": 3, f"{stage}.lr": 1e-3, "hdaoe.dropout": 0}
    fast, slow = ({"compute.compile": "always", "compute.resident_gb": 0}, {"compute.compile": "never"})
    runs = [Run.open(project.train(stage, shared | how, runs=tmp_path / str(i))) for i, how in enumerate((fast, slow))]
    np.testing.assert_allclose(*([entry["loss"] for entry in run.about.history[1:]] for run in runs), rtol=2e-2)


def test_a_run_trained_on_the_gpu_scores_alike_on_the_cpu(project):
    from pipeline.api import Recognizer

    run = project.train("debias")
    on_gpu, on_cpu = (
        Recognizer.load(run, settings={"compute.device": device}).predict(project.photo(), top=99)[0].top
        for device in ("cuda", "cpu")
    )
    expected = {(guess.attribute, guess.object): guess.probability for guess in on_cpu}
    assert {(guess.attribute, guess.object): guess.probability for guess in on_gpu} == pytest.approx(expected, abs=0.03)


def test_hdaoes_two_attempts_draw_the_same_dropout(project, monkeypatch, tmp_path):
    draws = []
    monkeypatch.setattr(
        "pipeline.methods.hdaoe.model.descend",
        lambda *_, **__: draws.append(torch.rand(3, device="cuda").tolist()) or Fit([{"auc": 1.0}]),
    )
    project.train("hdaoe", runs=tmp_path)
    assert len(draws) == 2 and draws[0] == draws[1]


def test_memory_that_torch_has_cached_counts_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (15e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 60e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 5e9)
    assert memory_budget(Hardware.find(), None) == pytest.approx(0.9 * 60e9)


def test_learn_encodes_on_the_gpu_and_exports_in_int8(models):
    photos = tiny.save_menu(Path("photos"))
    run = Run.open(api.learn(photos, "model", backbone=models / "siglip").run)
    assert (run.dataset.main.precision, Exported.open(Path("model")).description.precision) == ("float16", "int8")


def test_a_dataset_that_was_begun_on_a_cpu_goes_on_in_int8(plain):
    plain.precompute({"compute.device": "cpu"})
    tiny.draw(plain.photo(), seed=50)
    assert plain.precompute().computed == {"tokens-original": 1}
    assert plain.evaluate(plain.train("best"))["seen"] == 100


@pytest.mark.parametrize("scorer", ["vit", "siglip"])
def test_masks_are_those_of_the_cpu(plain, models, scorer):
    plain.table.write_text("\n".join(plain.table.read_text().splitlines()[:9]))
    masks, asked = [], {"views": ["original", "foreground"], "masks.scorer": models / scorer}
    for settings in ({}, {"compute.device": "cpu", "precision": "float32"}):
        plain.precompute(asked | settings)
        masks.append(
            np.unpackbits(find_dataset(cache := Cache(plain.cache), {})[0][0].rows(cache, "masks").read("mask"))
        )
    assert (masks[0] == masks[1]).mean() > 0.98


def test_trays_are_learned_and_billed(trays):
    assert trays.evaluate(trays.run)["bill"] >= 80
