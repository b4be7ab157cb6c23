"""Which precision `precompute` takes, and what int8 gives."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from pipeline.api import Recognizer
from pipeline.encoders.backbones import find_backbone
from pipeline.encoders.onnx import Session
from pipeline.features.graph import Frozen, Models
from pipeline.utils.hardware import Hardware
from tests import tiny
from tests.features.test_precompute import ALL, arrays, precisions, work


def test_a_cpu_encodes_in_int8_by_default(plain):
    plain.precompute({"compute.device": "cpu"})
    assert precisions(plain) == {"int8"}
    assert work(plain.precompute({"precision": "int8"})) == {}
    plain.precompute()
    assert plain.train("zero-shot", {"precision": "int8"}) == plain.train("zero-shot")


@pytest.mark.parametrize("change", [{"family": "timm"}, {"blocks": 64, "hidden_width": 1792}])
def test_a_backbone_with_no_fit_int8_graph_keeps_torch_by_default(models, change):
    backbone, cpu = find_backbone(str(models / "clip")), Hardware.find("cpu", "float32")
    assert cpu.fastest_precision(backbone.suits_int8) == "int8"
    assert cpu.fastest_precision(replace(backbone, **change).suits_int8) == "float32"


@pytest.mark.parametrize("begun", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_dataset_goes_on_in_the_precision_that_it_was_begun_in(plain, monkeypatch, begun, bfloat16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
    plain.precompute({"precision": begun, "compute.device": "cpu"})
    shutil.rmtree(plain.cache / "datasets")  # As after a kill.
    tiny.draw(plain.photo(), seed=50)
    assert work(plain.precompute()) == {"tokens-original": 1}
    assert precisions(plain) == {begun}


def test_other_photos_in_the_same_cache_get_the_fastest_precision(plain):
    plain.precompute({"precision": "float32"})
    plain.precompute({"compute.device": "cpu"}, dataset=tiny.save_menu(plain.folder / "menu", photos=2, start=50))
    assert precisions(plain) == {"float32", "int8"}


def test_a_cpu_adds_to_rows_from_a_gpu_in_float32_and_never_in_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert [Hardware.find("cpu", each).frozen_precision for each in ("float16", "bfloat16")] == ["float32", "bfloat16"]


def test_int8_rows_are_the_same_with_and_without_bfloat16_instructions(plain, monkeypatch, tmp_path):
    def on_a_cpu_with(bfloat16):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"graphs-{bfloat16}"))
        shutil.rmtree(plain.cache, ignore_errors=True)
        plain.precompute({"precision": "int8", "compute.device": "cpu"})
        return arrays(plain, name="pooled")

    np.testing.assert_equal(on_a_cpu_with(True), on_a_cpu_with(False))


def test_int8_has_rows_of_its_own_that_stay_close_and_that_predict_matches(fresh):
    (warm := fresh).precompute({"precision": "float32"})
    exact = {
        name: arrays(warm, *name) for name in [("tokens-original", "pooled"), ("depth", "depth"), ("masks", "mask")]
    }
    assert work(warm.precompute({"precision": "int8"})) == dict.fromkeys(ALL, 88)
    (pooled, found), depth, masks = (
        [np.stack(list(rows.values())) for rows in (exact[name], arrays(warm, *name))] for name in exact
    )
    assert 0.98 < torch.cosine_similarity(torch.tensor(pooled).float(), torch.tensor(found).float()).min() < 1
    assert abs(depth[0].astype(int) - depth[1]).mean() < 5
    assert (np.unpackbits(masks[0]) == np.unpackbits(masks[1])).mean() > 0.9
    np.testing.assert_array_equal(
        Recognizer.load(warm.train("zero-shot")).embed(warm.photo())[0], arrays(warm, name="pooled")[str(warm.photo())]
    )


def test_int8_takes_large_batches_and_a_model_without_a_graph_takes_them_in_parts(plain, monkeypatch):
    sizes, call = [], Session.__call__
    monkeypatch.setattr(Session, "__call__", lambda session, pixels: sizes.append(len(pixels)) or call(session, pixels))
    plain.precompute({"precision": "int8", "compute": {"shard_size": 88, "batch_size": None}})
    assert sorted(sizes) == [24, 64]
    recognizer = Recognizer.load(plain.train("zero-shot", {"precision": "int8", "compute.batch_size": None}))
    sizes.clear()
    recognizer.predict([plain.photo()] * 70)
    assert sizes == [64, 6]

    layer, parts = torch.nn.Identity(), []
    layer.forward = lambda pixels: parts.append(len(pixels)) or (pixels,)
    pixels = torch.arange(64.0)
    (found,) = Models(Hardware.find("cpu"), int8=True).run(Frozen("any", lambda: layer, in_int8=False), pixels)
    assert torch.equal(found, pixels) and max(parts) <= 16
