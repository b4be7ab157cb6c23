"""What every stage must do. A new stage is picked up from the registry."""

import shutil

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline import api
from pipeline.cli import common
from pipeline.evaluation.candidates import make_trial
from pipeline.methods.stages import STAGES
from pipeline.store.cache import Cache
from pipeline.training.evaluate import Judge, Protocol
from pipeline.training.loop import plan_epoch
from pipeline.training.runs import Run
from pipeline.training.train import Trainer

every_stage = pytest.mark.parametrize("stage", STAGES)
every_stage_with_steps = pytest.mark.parametrize("stage", [name for name, stage in STAGES.items() if stage.schedule])


def test_the_command_line_lists_every_stage():
    assert set(common.STAGES) == set(STAGES)


@every_stage
def test_a_saved_run_validates_as_it_did_in_training(project, stage):
    run = project.train(stage)
    assert project.evaluate(run, split="val") == pytest.approx(Run.open(run).val)


@every_stage
@pytest.mark.parametrize("world", ["closed", "real", "open"])
def test_chunk_sizes_change_no_score(project, stage, world):
    run = project.train(stage)
    metrics = project.evaluate(run, world=world)
    assert list(metrics) == ["seen", "unseen", "hm", "auc", "attr", "obj"]
    assert metrics["auc"] <= metrics["seen"] * metrics["unseen"] / 100 + 1e-9
    assert project.evaluate(run, world=world, settings={"compute.chunk": 3}) == pytest.approx(metrics)


@every_stage
def test_predict_scores_a_photo_as_the_cache_does(project, stage, tmp_path):
    run = Run.open(project.train(stage))
    manifest = run.entry.manifest
    trial = make_trial(manifest, "real", "val")
    cached = np.exp(Judge(run, Cache(project.cache), Protocol("real")).log_probabilities(trial))[:5]
    copied = shutil.copytree(run.path, tmp_path / "copied")
    predictions = api.Recognizer.load(copied).predict([manifest.images[row] for row in trial.rows[:5]], top=99)
    for prediction, expected in zip(predictions, cached, strict=True):
        found = {(guess.attribute, guess.object): guess.probability for guess in prediction.top}
        assert [found[pair] for pair in trial.pairs] == pytest.approx(expected, abs=5e-3)


@every_stage
def test_words_outside_the_vocabulary_can_be_added(project, stage):
    recognizer = api.Recognizer.load(project.train(stage))
    recognizer.add(("braised", "tofu"))
    recognizer.add("paella")
    (prediction,) = recognizer.predict(project.photo(), top=99)
    assert {("braised", "tofu"), ("", "paella")} < {(guess.attribute, guess.object) for guess in prediction.top}
    assert sum(guess.probability for guess in prediction.top) == pytest.approx(1)


@every_stage
def test_the_same_seed_gives_the_same_weights(project, stage, tmp_path):
    first, second = (Run.open(project.train(stage, runs=runs)).tensors("method") for runs in (None, tmp_path / "runs"))
    for name, tensor in first.items():
        np.testing.assert_allclose(second[name], tensor, atol=1e-4, err_msg=name)


@every_stage_with_steps
def test_training_lowers_the_loss(project, stage):
    losses = [entry["loss"] for entry in Run.open(project.train(stage)).history[1:]]
    assert losses[-1] < losses[0]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.names.add(operation.overloadpacket.__name__)
        if operation is torch.ops.aten.index.Tensor and any(
            i is not None and i.dtype == torch.bool for i in arguments[1]
        ):
            self.names.add("nonzero")
        return operation(*arguments, **(options or {}))


@every_stage_with_steps
def test_a_step_moves_no_value_to_or_from_the_host(project, stage):
    """Such a step could not be captured as a CUDA graph."""
    trainer = Trainer(Cache(project.cache), project.runs, project.settings)
    method = STAGES[stage].build(trainer.context).to(trainer.hardware.device)
    method.prepare()
    rows = plan_epoch(method, trainer.labels, 4, 0, 0)[0]
    inputs = next(trainer.features(method, trainer.rows).batches([rows]))
    labels = trainer.hardware.put(torch.from_numpy(trainer.labels[rows]))
    for operations in (Operations(), Operations()):  # The first step may fill caches.
        with operations, trainer.hardware.heads():
            method.loss(inputs, labels).backward()
    assert "_log_softmax" in operations.names
    assert not operations.names & {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "_unique2"}
