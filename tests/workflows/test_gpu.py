"""The GPU's fast paths against the plain ones. Every other test also runs on the GPU when there is one."""

import numpy as np
import pytest
import torch

from pipeline.features.cache import Cache
from pipeline.features.catalog import find_dataset
from pipeline.model.run import Run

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
    np.testing.assert_allclose(*([entry["loss"] for entry in run.record.history[1:]] for run in runs), rtol=2e-2)


def test_a_run_trained_on_the_gpu_scores_alike_on_the_cpu(project):
    from pipeline.api import Recognizer

    run = project.train("debias")
    on_gpu, on_cpu = (
        Recognizer.load(run, settings={"compute.device": device}).predict(project.photo(), top=99)[0].top
        for device in ("cuda", "cpu")
    )
    expected = {(guess.attribute, guess.object): guess.probability for guess in on_cpu}
    assert {(guess.attribute, guess.object): guess.probability for guess in on_gpu} == pytest.approx(expected, abs=0.03)
