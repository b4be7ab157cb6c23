"""What every stage that chooses one dish must do. A new stage is picked up from the registry."""

import shutil

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline import api, methods
from pipeline.config import Schedule, build, merge
from pipeline.features.cache import Cache
from pipeline.methods.base import Fit, TrainingData
from pipeline.methods.loop import plan_epoch
from pipeline.methods.registry import STAGES, method_class
from pipeline.model.run import Run
from pipeline.scoring.candidates import evaluation_set
from pipeline.workflows.evaluator import Evaluator, Protocol
from pipeline.workflows.train import Trainer
from tests import tiny
from tests.conftest import REPOSITORY, Project

ONE_DISH = [name for name in STAGES if not method_class(name).locates]
every_stage = pytest.mark.parametrize("stage", ONE_DISH)
STEPPED = [name for name in STAGES if any(issubclass(s, Schedule) for s in method_class(name).sections)]
every_stage_with_steps = pytest.mark.parametrize("stage", sorted(set(STEPPED) - {"zero-shot", "closed-form"}))


@pytest.mark.parametrize("stage", STAGES)
def test_a_saved_run_validates_as_it_did_in_training(project, stage):
    run = project.train(stage)
    assert project.evaluate(run, split="val") == pytest.approx(Run.open(run).about.val)


@every_stage
@pytest.mark.parametrize("world", ["closed", "real", "open"])
def test_chunk_sizes_change_no_score(project, stage, world):
    run = project.train(stage)
    metrics = project.evaluate(run, world=world)
    assert list(metrics) == ["seen", "unseen", "hm", "auc", "attr", "obj", "top1", "top5"]
    assert metrics["auc"] <= metrics["seen"] * metrics["unseen"] / 100 + 1e-9
    assert project.evaluate(run, world=world, settings={"compute.chunk": 3}) == pytest.approx(metrics)


@every_stage
def test_predict_scores_a_photo_as_the_cache_does(project, stage, tmp_path):
    run = Run.open(project.train(stage))
    manifest = run.dataset.manifest
    photos = evaluation_set(manifest, "real", "val")
    cached = np.exp(Evaluator(run, Cache(project.cache), Protocol(world="real")).log_probabilities(photos))[:5]
    copied = shutil.copytree(run.path, tmp_path / "copied")
    predictions = api.Recognizer.load(copied, settings={"menu.sure": None}).predict(
        [manifest.images[row] for row in photos.rows[:5]], top=99
    )
    for prediction, expected in zip(predictions, cached, strict=True):
        found = {(guess.attribute, guess.object): guess.probability for guess in prediction.top}
        assert [found[label[:2]] for label in photos.labels] == pytest.approx(expected, abs=5e-3)


@every_stage
def test_words_outside_the_vocabulary_can_be_added(project, stage):
    recognizer = api.Recognizer.load(project.train(stage))
    recognizer.add(("braised", "tofu"))
    (before,) = recognizer.predict(project.photo(), top=3)
    recognizer.add("paella")
    (prediction,) = recognizer.predict(project.photo(), top=99)
    found = {guess.name: guess.probability for guess in prediction.top}
    assert len(found) == 14 and found["braised tofu"] != found["paella"]
    # A new dish does not change how the others stand to one another.
    odds = [found[guess.name] / guess.probability for guess in before.top]
    assert odds == pytest.approx([odds[0]] * 3, rel=1e-3)
    assert sum(guess.probability for guess in prediction.top) == pytest.approx(1)


@every_stage
def test_the_same_seed_gives_the_same_weights(project, stage, tmp_path):
    # Both folders start empty: a text that another run stored came from another batch, and can differ in its last bits.
    first, second = (Run.open(project.train(stage, runs=tmp_path / runs)).tensors("method") for runs in ("one", "runs"))
    assert first and first.keys() == second.keys()
    for name, tensor in first.items():  # A GPU's sums vary in their last bits.
        np.testing.assert_allclose(second[name], tensor, atol=1e-3 * torch.cuda.is_available(), rtol=0, err_msg=name)
    if method_class(stage).seed(build(project.settings)) is not None:
        other = Run.open(project.train(stage, {"seed": 5, "prompts.batch_size": 16}, tmp_path / "runs")).about.history
        same = Run.open(project.train(stage, {"prompts.batch_size": 16}, tmp_path / "runs")).about.history
        assert other[-1]["loss"] != same[-1]["loss"]


@every_stage_with_steps
def test_training_lowers_the_loss(project, stage):
    losses = [entry["loss"] for entry in Run.open(project.train(stage)).about.history[1:]]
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
def test_a_step_moves_no_value_to_or_from_the_host(project, stage, monkeypatch):
    """Such a step could not be captured as a CUDA graph."""
    trainer = Trainer.of(Cache(project.cache), project.runs, project.settings)
    method, examples = trainer.build(stage), trainer.examples(trainer.manifest.rows("train"))
    truth, steps = examples.truth(trainer.manifest.vocabulary.seen), []

    def descend(method, loss, data, schedule, partners=None, **_):
        rows = plan_epoch(truth, 4, 0, 0, partners)[0]
        features, right = next(examples.source.batches(method.reads, [rows])), method.context.numbers(truth[rows])
        for operations in (Operations(), Operations()):  # The first step may fill caches.
            with operations, trainer.hardware.heads():
                loss(features, right).backward()
        steps.append(operations.names)
        return Fit()

    for module in ("salientfusion", "hdaoe"):
        monkeypatch.setattr(f"pipeline.methods.{module}.model.descend", descend)
    method.fit(TrainingData(examples, None))
    (names,) = steps
    assert {"_log_softmax", "_log_softmax_backward_data"} <= names
    assert not names & {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "_unique2"}


@every_stage
def test_a_stage_trains_on_plain_dishes_without_a_split_or_says_why_not(canteen, stage):
    if stage == "hdaoe":
        with pytest.raises(api.PipelineError, match="no dish of this dataset has a composition"):
            canteen.train(stage)
        return
    run = canteen.train(stage, {"menu.folds": 2})
    assert canteen.evaluate(run)["cross_validated"]
    assert {dish.name: dish.photos for dish in api.Recognizer.load(run).menu} == dict.fromkeys(tiny.MENU, 8)


@pytest.fixture(scope="module")
def two(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("two")
    tiny.save_dataset(folder)
    both = {"views": ["original"], "backbone": f"{models / 'clip'}+{models / 'siglip'}"}
    project = Project(folder, merge(tiny.settings(models), both))
    project.precompute()
    return project


@pytest.mark.parametrize("stage", sorted(set(ONE_DISH) - {"best"}))
def test_two_backbones_give_the_mean_of_each_ones_scores(two, models, stage):
    def scores(run):
        evaluator = Evaluator(Run.open(run), Cache(two.cache))
        photos = evaluation_set(evaluator.manifest, "closed", "test")
        return evaluator.scorer(photos).matrix(evaluator.source(photos.rows))

    run = two.train(stage)
    alone = [scores(two.train(stage, {"backbone": models / name})) for name in ("clip", "siglip")]
    np.testing.assert_allclose(scores(run), np.mean(alone, axis=0), atol=1e-3)
    assert len(api.Recognizer.load(run).predict(two.photo())[0].top) == 5


def test_a_method_can_join_the_package(project, monkeypatch, tmp_path):
    monkeypatch.setattr(methods, "__path__", [*methods.__path__, str(REPOSITORY / "examples")])
    monkeypatch.setitem(STAGES, "linear", "linear:Linear")
    run = project.train("linear", {"linear.epochs": 30, "linear.lr": 0.02}, runs=tmp_path / "runs")
    assert project.evaluate(run)["seen"] > 90
