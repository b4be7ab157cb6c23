import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline.api import Recognizer, score
from pipeline.config import Schedule
from pipeline.encoders import clip
from pipeline.features.cache import Cache
from pipeline.methods import loop
from pipeline.methods.base import TrainingData
from pipeline.methods.registry import method_class
from pipeline.methods.salientfusion.prompts import OutputPrompts
from pipeline.methods.scorer import Scorer
from pipeline.methods.settings import PromptSettings
from pipeline.model.run import Run, run_identity
from pipeline.scoring.candidates import evaluation_set, feasibility
from pipeline.utils.errors import PipelineError
from pipeline.workflows import train as training
from pipeline.workflows.evaluator import Evaluator, Protocol
from pipeline.workflows.train import Trainer
from tests import tiny
from tests.cli.test_outputs import contents


def fitted(project, stage, checkpoint, schedule, validate=None, settings=None):
    trainer = Trainer.of(Cache(project.cache), project.runs, settings or {})
    method, examples = trainer.build(stage), trainer.examples(trainer.manifest.rows("train"))
    method.start()
    if stage == "fusion":
        method.prompts.fix()
    before, partners = (
        {name: value.clone() for name, value in method.state_dict().items()},
        getattr(method, "partners", None),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "validate", lambda *_: validate())
        data = TrainingData(examples, examples.subset([0]) if validate else None, checkpoint)
        progress = loop.descend(method, method.loss, data, schedule, partners)
    return method, before, examples.source, progress


def test_at_the_papers_learning_rate_every_gate_moves_and_every_view_counts(project, tmp_path):
    # Whole batches, so that a gate's steps do not cancel by chance.
    method, before, source, _ = fitted(project, "joint", tmp_path / "c", Schedule(epochs=5, batch_size=32))
    assert [name for name, value in method.named_parameters() if torch.equal(value, before[name])] == []
    assert (method.debias.gates - 0.1).abs().min() > 3e-4
    scorer, features = Scorer(method, method.context.vocabulary.labels), next(source.stream(method.reads, 8))
    assert len(features) == 4
    for spec in features:
        assert (scorer(features) - scorer(features | {spec: features[spec].roll(3, 0)})).abs().max() > 1e-6


@pytest.mark.parametrize("average_epochs", [0, 1.5])
def test_the_steps_are_those_of_torchs_adam_and_their_average_is_kept(project, average_epochs):
    schedule = Schedule(epochs=2, batch_size=16, lr=0.01, weight_decay=0.1, average_epochs=average_epochs)
    method, before, source, _ = fitted(project, "fusion", None, schedule)
    ours = {name: value.clone() for name, value in method.state_dict().items()}
    trainer = Trainer.of(Cache(project.cache), project.runs, {})
    truth = trainer.examples(trainer.manifest.rows("train")).truth(trainer.manifest.vocabulary.seen)
    method.load_state_dict(before)
    optimizer = torch.optim.Adam(method.parameters(), 0.01, weight_decay=0.1, fused=True)
    batches = [rows for epoch in range(2) for rows in loop.plan_epoch(truth, 16, 0, epoch, None)]
    span, average = average_epochs * len(batches) / 2, dict(before)
    for rows, features in zip(batches, source.batches(method.reads, batches)):
        optimizer.zero_grad()
        with trainer.hardware.heads():
            loss = method.loss(features, method.context.numbers(truth[rows]))
        loss.backward()
        optimizer.step()
        average = {name: (span * average[name] + value) / (span + 1) for name, value in method.state_dict().items()}
    assert any(not torch.equal(ours[name], before[name]) for name in ours)
    torch.testing.assert_close(ours, average, atol=1e-4, rtol=1e-4)


def test_training_stops_once_validation_has_stopped_improving(project):
    results, schedule = iter([10, 30, 20, 25, 99]), Schedule(epochs=9, batch_size=1, patience=2)
    *_, progress = fitted(project, "fusion", None, schedule, lambda: {"auc": next(results)})
    assert (progress.best_epoch, len(progress.history)) == (1, 4)


def test_the_best_epoch_on_validation_is_kept(project, tmp_path):
    results = iter([10, 30, 20, 5])
    best, _, _, progress = fitted(project, "fusion", tmp_path / "a", Schedule(epochs=3), lambda: {"auc": next(results)})
    after_one, *_ = fitted(project, "fusion", tmp_path / "b", Schedule(epochs=1))
    assert progress.best_epoch == 1
    torch.testing.assert_close(best.state_dict(), after_one.state_dict())


@pytest.mark.parametrize(("with_partners", "expected"), [(30.1, "object"), (30, "none"), (29.9, "none")])
def test_hdaoe_keeps_partners_only_if_they_validate_better(project, tmp_path, monkeypatch, with_partners, expected):
    def trained(pairing, *figures):
        results = iter(figures)
        monkeypatch.setattr(loop, "validate", lambda *_: {"auc": next(results)})
        settings = {"compute.device": "cpu", "hdaoe": {"epochs": 1, "pairing": pairing}}
        return Run.open(project.train("hdaoe", settings, runs=tmp_path)).tensors("method")

    torch.testing.assert_close(trained("auto", 0, 30, 0, with_partners), trained(expected, 0, 1), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("photos", "epochs", "every"), [(50, 400, 20), (1024, 400, 20), (1025, 200, 10), (22_998, 18, 1)]
)
def test_prompts_through_the_tower_get_400_steps_however_few_the_photos(photos, epochs, every):
    schedule = PromptSettings().schedule(through_tower=True, photos=photos)
    assert (schedule.epochs, schedule.validate_every, schedule.patience) == (epochs, every, 3)
    assert schedule.average_epochs == epochs / 20


@pytest.mark.parametrize("through_tower", [True, False])
def test_what_is_set_for_the_prompts_is_kept_even_if_it_is_zero(through_tower):
    own = {"epochs": 0, "lr": 0, "average_epochs": 0, "batch_size": 7, "validate_every": 2, "patience": None}
    assert PromptSettings(**own).schedule(through_tower, photos=100).model_dump(include=set(own)) == own


def test_hdaoe_trains_once_if_a_partner_would_not_be_used(project, tmp_path, monkeypatch):
    validations = []
    monkeypatch.setattr(loop, "validate", lambda *_: validations.append(1) or {"auc": 0})
    project.train("hdaoe", {"hdaoe": {"epochs": 1, "partner": False}}, runs=tmp_path)
    assert len(validations) == 2


def test_an_interruption_in_mid_epoch_changes_nothing(project, tmp_path, monkeypatch):
    schedule, cpu = (
        Schedule(epochs=3, batch_size=5, lr=1e-3, decay_every=1, average_epochs=1),
        {"compute.device": "cpu"},
    )
    whole, *_ = fitted(project, "hdaoe", tmp_path / "a", schedule, settings=cpu)
    saves, save = iter(range(10)), loop.write_bytes

    def save_then_die(*arguments):
        save(*arguments)
        if next(saves) == 9:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_EVERY", 0)
        patch.setattr(loop, "write_bytes", save_then_die)
        fitted(project, "hdaoe", tmp_path / "b", schedule, settings=cpu)
    resumed, *_ = fitted(project, "hdaoe", tmp_path / "b", schedule, settings=cpu)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_streaming_from_shards_trains_the_same_model(project, tmp_path):
    held = Run.open(project.train("fusion"))
    streamed = Run.open(project.train("fusion", {"compute.resident_gb": 0}, runs=tmp_path))
    torch.testing.assert_close(streamed.tensors("method"), held.tensors("method"), atol=1e-4, rtol=0)


def test_later_stages_load_no_tower_and_leave_earlier_parts_alone(project, tmp_path, monkeypatch):
    monkeypatch.setattr(clip, "Images", None)
    prompts = Run.open(project.train("prompts", runs=tmp_path)).tensors("method")
    monkeypatch.setattr(clip, "Text", None)
    fusion, debias = (Run.open(project.train(s, runs=tmp_path)).tensors("method") for s in ("fusion", "debias"))
    assert torch.equal(fusion["prompts.features"], prompts["prompts.features"])
    assert all(torch.equal(debias[name], value) for name, value in fusion.items())


def test_changing_alpha_trains_from_fusion_on_and_overwrites_nothing(project, tmp_path):
    changes = ({}, {}, {"fusion.alpha": 0.2}, {"seed": 1, "prompts.seed": 0})
    first, again, *others = (Run.open(project.train("debias", settings, runs=tmp_path)) for settings in changes)
    stages = sorted(Run.open(path).record.stage for path in tmp_path.glob("labels/*"))
    assert stages == ["debias"] * 3 + ["fusion"] * 3 + ["prompts"]
    assert again.record == first.record == Run.open(first.path).record
    for other in others:
        weights = [run.tensors("method") for run in (first, other)]
        assert torch.equal(*(each["prompts.features"] for each in weights))
        assert [e["loss"] for e in other.record.history[1:]] != [e["loss"] for e in first.record.history[1:]]


@pytest.mark.parametrize("stage", ["fusion", "hdaoe", "closed-form", "best"])
def test_every_setting_of_a_method_and_its_version_count_towards_its_identity(project, stage, monkeypatch):
    trainer, kind = Trainer.of(Cache(project.cache), project.runs, project.settings), method_class(stage)
    method = trainer.build(stage)

    def identity(settings):
        return run_identity(stage, method, trainer.config.updated(settings), trainer.cache, trainer.dataset, None)

    numbers = {
        f"{section.key}.{key}": not value
        if isinstance(value, bool)
        else value + 1
        if isinstance(value, int)
        else value / 2 or 0.5
        for section in kind.sections
        for key, value in trainer.config.section(section).model_dump().items()
        if isinstance(value, int | float)
    }
    found = {identity({}), *(identity({key: value}) for key, value in numbers.items())}
    assert len(numbers) > 2 and len(found) == 1 + len(numbers)
    assert identity({"compute.chunk": 5, "tail.rank": 3}) in found
    monkeypatch.setattr(kind, "version", kind.version + 1)
    assert identity({}) not in found


def test_forcing_a_parent_to_other_weights_leaves_no_stale_child(project, tmp_path, monkeypatch):
    def train(stage, force=False):
        return training.train(stage, project.settings, project.cache, tmp_path, force)

    before = train("debias")
    monkeypatch.setattr(OutputPrompts, "unit", 0.5 * OutputPrompts.unit)
    prompts = train("prompts", force=True).tensors("method")["prompts.features"]
    after = train("debias")
    assert not torch.equal(before.tensors("method")["prompts.features"], prompts)
    assert after.path != before.path and torch.equal(after.tensors("method")["prompts.features"], prompts)


@pytest.mark.parametrize("change", [{"masks.threshold": 0.3}, {"depth.resolution": 70}, {"precision": "int8"}])
def test_a_run_is_stale_once_a_feature_that_it_read_is_made_another_way(fresh, project, change):
    shutil.copytree(project.cache, fresh.cache)
    trainers = []
    for settings in ({}, change | {"views": ["original"]} if "precision" in change else change):
        fresh.precompute(settings)
        trainers.append(
            Trainer.of(Cache(fresh.cache), fresh.runs, {"views": ["original"]} if "precision" in change else {})
        )
    config = trainers[0].config
    assert len({run_identity("best", t.build("best"), config, t.cache, t.dataset, None) for t in trainers}) == 2


def test_a_run_is_stale_once_a_photo_changes_and_is_otherwise_left_as_it_is(plain):
    plain.precompute()
    before = contents(run := plain.train("closed-form"))
    assert contents(plain.train("closed-form")) == before
    plain.precompute({"tokens.grid": 2})
    assert [path.name for path, was in contents(plain.train("closed-form")).items() if was != before[path]] == [
        "dataset.json.gz"
    ]
    tiny.draw(plain.photo(), seed=77)
    plain.precompute()
    assert plain.train("closed-form") != run


def test_a_copy_never_replaces_another_run(project, cli):
    line = ["--cache", project.cache, "--config", project.config, "--json"]
    before = contents(other := cli("train", "--stage", "zero-shot", *line)["run"])
    assert "another run's own folder" in cli("train", "--stage", "closed-form", "--out", other, *line[:-1], status=1)
    assert contents(other) == before


def test_a_diverging_run_ends_with_advice(project, cli):
    line = [
        "--cache",
        project.cache,
        "--set",
        "hdaoe.lr=1e9",
        "--set",
        "hdaoe.weight_decay=1e9",
        "--set",
        "hdaoe.alpha=1e9",
    ]
    assert "lower learning rate" in cli("train", "--stage", "hdaoe", *line, status=1)


def test_each_cached_dataset_can_be_trained_by_its_name(plain, cli):
    plain.precompute()
    plain.precompute(dataset=tiny.save_menu(Path("elsewhere/lunch")))
    plain.precompute(dataset=tiny.save_menu(Path("elsewhere/dinner"), start=20))
    shutil.copy(plain.table, "relabelled.csv")
    for name in ("lunch", "elsewhere/dinner", "labels", "relabelled.csv"):
        run = cli("train", "--stage", "zero-shot", "--dataset", name, "--json")["run"]
        assert Path(run).parent.name == Path(name).stem


def test_test_labels_choose_nothing(plain):
    plain.precompute()
    first = {stage: Run.open(plain.train(stage)) for stage in ("fusion", "best")}
    lines = plain.table.read_text().replace("green,ring,test", "@").replace("deep-blue,disc,test", "green,ring,test")
    header, *rows = lines.replace("@", "deep-blue,disc,test").splitlines()
    plain.table.write_text("\n".join([header, *(row.rsplit(",", 1)[0] for row in rows)]))
    for stage, before in first.items():
        after = Run.open(plain.train(stage))
        assert after.dataset.manifest.labels != before.dataset.manifest.labels
        assert after.record.calibrated.plain == before.record.calibrated.plain
        torch.testing.assert_close(after.tensors("method"), before.tensors("method"))


def test_training_says_when_the_cache_is_behind(plain, cli):
    plain.precompute()
    tiny.draw(plain.photo(), seed=9)
    assert "Photos have changed" in cli("train", "--stage", "zero-shot")
    assert "with views=" in cli("train", "--stage", "fusion", "--views", "original,depth", status=1)
    assert "tokens.tail=[2]" in cli("train", "--stage", "tail", status=1)
    plain.table.write_text(plain.table.read_text() + "new.png,red,disc,train\n")
    assert "1 photos of labels have not been precomputed" in cli("train", "--stage", "fusion", status=1)


def test_a_backbone_without_text_refuses_up_front_but_trains_hda_oe_from_word_vectors(plain, models, cli):
    vit = {"backbone": models / "vit"}
    plain.precompute(vit)
    assert "needs a text tower" in cli("train", "--stage", "fusion", status=1)
    assert "hdaoe.vectors" in cli("train", "--stage", "hdaoe", status=1)
    assert not plain.runs.exists()
    words, generator = ["red", "green", "deep", "blue", *tiny.SHAPES], np.random.default_rng(0)
    Path("glove.txt").write_text("".join(f"{w} {' '.join(map(str, generator.normal(size=10)))}\n" for w in words))
    run = plain.train("hdaoe", vit | {"hdaoe.vectors": ["glove.txt"], "hdaoe.epochs": 15, "hdaoe.batch_size": 4})
    recognizer = Recognizer.load(run)
    with pytest.raises(PipelineError, match="'paella' needs an example photo"):
        recognizer.add("paella")
    recognizer.add("paella", [tiny.draw(Path(f"{n}.png"), "green", "ring", 30 + n) for n in range(3)])
    assert "paella" in [guess.name for guess in recognizer.predict(plain.photo("green/ring/0.png"), top=2)[0].top]
    Path("glove.txt").unlink()
    assert plain.evaluate(run, world="open", feasibility=True)["seen"] > 50


def test_candidates_of_each_world(project):
    manifest = Run.open(project.train("zero-shot")).dataset.manifest
    trials = [
        evaluation_set(manifest, *how)
        for how in (("closed", "val"), ("closed", "test"), ("real", "test"), ("open", "test"))
    ]
    assert [(len(t.rows), len(t.labels), t.seen.sum()) for t in trials] == [
        (22, 9, 8),
        (28, 10, 8),
        (34, 11, 8),
        (28, 12, 8),
    ]


def test_the_feasibility_filter_is_chosen_on_validation(project):
    run, cache = Run.open(project.train("hdaoe")), Cache(project.cache)
    evaluator = Evaluator(run, cache, Protocol(world="open", feasibility=True))
    photos, tried = evaluator.options("val")
    scores = evaluator.scorer(photos).matrix(evaluator.source(photos.rows))
    table = feasibility(*(v.cpu().numpy() for v in evaluator.model.method.word_vectors()), photos.words[photos.seen])
    order = sorted(np.flatnonzero(~photos.seen), key=lambda column: -table[tuple(photos.words[column])])
    aucs = []
    for count, top_candidates in enumerate(tried, 1):
        allowed = np.where(photos.seen | np.isin(range(12), order[:count]), scores, -np.inf)
        np.testing.assert_array_equal(top_candidates.unseen_choice, np.where(photos.seen, -np.inf, allowed).argmax(1))
        aucs.append(score(allowed, photos.truth, photos.words, photos.seen)["auc"])
    assert len(tried) == 4 and evaluator.metrics("val")["auc"] == pytest.approx(max(aucs))
    chosen = max(index for index, auc in enumerate(aucs) if auc == max(aucs))
    assert evaluator.top_candidates("test")[1] is evaluator.options("test")[1][chosen]


def test_extra_knowledge_is_asked_for_and_marked(project, cli):
    line = ["evaluate", "--run", project.train("best"), "--cache", project.cache, "--world", "real", "--json"]
    plain = cli(*line)
    for flag in ("names", "transductive"):
        marked = cli(*line, f"--{flag}")
        assert marked.pop(flag) is True and marked.keys() == plain.keys()
    detailed = cli(*line, "--detailed")
    assert detailed["intervals"]["auc"][0] <= plain["auc"] <= detailed["intervals"]["auc"][1]
    assert 0 <= detailed["ece"] <= 100 and 0 <= detailed["hm_fixed"] <= 100


def test_a_damaged_or_newer_run_is_refused(project):
    run = shutil.copytree(project.train("fusion"), Path("run"))
    weights = run / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(PipelineError, match="damaged"):
        project.evaluate(run)
    (run / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(PipelineError, match="format version 99"):
        project.evaluate(run)
