import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline.config import Schedule
from pipeline.errors import PipelineError
from pipeline.evaluation.candidates import make_trial
from pipeline.frozen.backbones import clip
from pipeline.methods.stages import STAGES
from pipeline.store.cache import Cache
from pipeline.training import loop
from pipeline.training.evaluate import Judge, Protocol
from pipeline.training.runs import Run
from pipeline.training.scoring import Scorer
from pipeline.training.train import Trainer
from tests import tiny


def fitted(project, stage, checkpoint, schedule, validate=None, settings=None):
    trainer = Trainer(Cache(project.cache), project.runs, settings or {})
    torch.manual_seed(0)
    method = STAGES[stage].build(trainer.context).to(trainer.hardware.device)
    method.prepare()
    before = {name: value.clone() for name, value in method.state_dict().items()}
    features = trainer.features(method, trainer.rows)
    progress = loop.fit(method, features, trainer.labels, schedule, 0, validate, checkpoint)
    return method, before, features, progress


def test_at_the_papers_learning_rate_every_gate_moves_and_every_view_counts(project, tmp_path):
    # Whole batches, so that a gate's steps do not cancel by chance.
    method, before, features, _ = fitted(project, "joint", tmp_path / "c", Schedule(epochs=5, batch_size=32))
    assert [name for name, value in method.named_parameters() if torch.equal(value, before[name])] == []
    assert (method.debias.gates - 0.1).abs().min() > 3e-4
    scorer, inputs = Scorer(method, method.context.vocabulary.pairs), next(features.in_order(8))
    for view in ("original", "foreground", "depth"):
        assert np.abs(scorer.matrix([inputs]) - scorer.matrix([inputs | {view: inputs[view].roll(3, 0)}])).max() > 1e-6


def test_the_best_epoch_on_validation_is_kept(project, tmp_path):
    results = iter([10, 30, 20, 5])
    best, _, _, progress = fitted(project, "fusion", tmp_path / "a", Schedule(epochs=3), lambda: {"auc": next(results)})
    after_one, *_ = fitted(project, "fusion", tmp_path / "b", Schedule(epochs=1))
    assert progress.best_epoch == 1
    torch.testing.assert_close(best.state_dict(), after_one.state_dict())


def test_an_interruption_in_mid_epoch_changes_nothing(project, tmp_path, monkeypatch):
    schedule, cpu = Schedule(epochs=3, batch_size=5, lr=1e-3, decay_every=1), {"compute.device": "cpu"}
    whole, *_ = fitted(project, "hdaoe", tmp_path / "a", schedule, settings=cpu)
    saves, save = iter(range(10)), loop.save_tensors

    def save_then_die(*arguments):
        save(*arguments)
        if next(saves) == 9:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "SAVE_EVERY", 0)
        patch.setattr(loop, "save_tensors", save_then_die)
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
    for settings in ({}, {}, {"fusion.alpha": 0.2}, {"seed": 1, "prompts.seed": 0}):
        project.train("debias", settings, runs=tmp_path)
    stages = sorted(Run.open(path).stage for path in tmp_path.glob("labels/*"))
    assert stages == ["debias"] * 3 + ["fusion"] * 3 + ["prompts"]


def test_test_labels_choose_nothing(plain):
    plain.precompute()
    first = {stage: Run.open(plain.train(stage)) for stage in ("fusion", "best")}
    lines = plain.table.read_text().replace("green,ring,test", "@").replace("deep-blue,disc,test", "green,ring,test")
    header, *rows = lines.replace("@", "deep-blue,disc,test").splitlines()
    plain.table.write_text("\n".join([header, *(row.rsplit(",", 1)[0] for row in rows)]))
    for stage, before in first.items():
        after = Run.open(plain.train(stage))
        assert after.entry.manifest.pairs != before.entry.manifest.pairs
        assert after.fitted["plain"] == before.fitted["plain"]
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
    Path("glove.txt").unlink()
    assert plain.evaluate(run, world="open", feasibility=True)["seen"] > 50


def test_candidates_of_each_world(project):
    manifest = Run.open(project.train("zero-shot")).entry.manifest
    trials = [
        make_trial(manifest, *how)
        for how in (("closed", "val"), ("closed", "test"), ("real", "test"), ("open", "test"))
    ]
    assert [(len(t.rows), len(t.pairs), t.seen.sum()) for t in trials] == [
        (22, 9, 8),
        (28, 10, 8),
        (34, 11, 8),
        (28, 12, 8),
    ]


def test_the_feasibility_filter_is_chosen_on_validation(project):
    judge = Judge(Run.open(project.train("hdaoe")), Cache(project.cache), Protocol("open", feasibility=True))
    trial, tried = judge._contest("val")
    assert [len(set(finalists.unseen_choice)) <= n for n, finalists in enumerate(tried, 1)] == [True] * 4
    unfiltered = judge.under(Protocol("open"))
    np.testing.assert_array_equal(tried[-1].unseen_choice, unfiltered.finalists("val")[1].unseen_choice)
    assert judge.metrics("val")["auc"] >= unfiltered.metrics("val")["auc"]
    assert len(trial.pairs) == 12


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
    (run / "run.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(PipelineError, match="format version 2"):
        project.evaluate(run)


def test_an_experiment_table_gives_the_mean_of_its_runs(project, cli):
    rows = [
        {"label": "a|b", "stage": "fusion", "set": {"fusion.residual": False}},
        {"label": "z", "stage": "zero-shot"},
    ]
    sweep = {"stage": "hdaoe", "setting": "hdaoe.tau", "values": [0.05, 1.0], "log": True}
    tables = {"t": {"title": "T", "rows": rows}, "s": {"title": "S", "worlds": ["open"], "sweep": sweep}}
    Path("e.yaml").write_text(json.dumps({"seeds": [0, 1], "tables": tables}))
    line = ["--out", "out", "--config", project.config, "--cache", project.cache, "--runs", project.runs, "--json"]
    trained, fixed = cli("experiment", "e.yaml", "t", *line)["rows"]
    values = [project.evaluate(run, world="real")["auc"] for run in trained["runs"]]
    summary = trained["worlds"]["real"]["auc"]
    assert (summary["mean"], summary["std"]) == pytest.approx((np.mean(values), abs(values[0] - values[1]) / 2**0.5))
    assert fixed["worlds"]["real"]["auc"]["std"] is None
    assert "| a\\|b | real |" in Path("out/t.md").read_text()
    cli("experiment", "e.yaml", "s", *line)
    assert "hdaoe.tau" in Path("out/s.svg").read_text()
