import shutil

import pytest
import torch

from pipeline.features.cache import Cache
from pipeline.methods.registry import method_class
from pipeline.methods.salientfusion.prompts import OutputPrompts
from pipeline.model.run import Run, run_identity
from pipeline.workflows import train as training
from pipeline.workflows.train import Trainer
from tests import tiny
from tests.cli.test_outputs import contents


def test_changing_alpha_trains_from_fusion_on_and_overwrites_nothing(project, tmp_path):
    changes = ({}, {}, {"fusion.alpha": 0.2}, {"seed": 1, "prompts.seed": 0})
    first, again, *others = (Run.open(project.train("debias", settings, runs=tmp_path)) for settings in changes)
    stages = sorted(Run.open(path).about.stage for path in tmp_path.glob("labels/*"))
    assert stages == ["debias"] * 3 + ["fusion"] * 3 + ["prompts"]
    assert again.about == first.about == Run.open(first.path).about
    for other in others:
        weights = [run.tensors("method") for run in (first, other)]
        assert torch.equal(*(each["prompts.features"] for each in weights))
        assert [e["loss"] for e in other.about.history[1:]] != [e["loss"] for e in first.about.history[1:]]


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


@pytest.mark.parametrize("change", [{"masks.threshold": 0.3}, {"depth.resolution": 70}, {"precision": "float32"}])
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


def test_a_label_that_changes_makes_another_run(plain):
    plain.precompute()
    before = plain.train("closed-form")
    plain.table.write_text(plain.table.read_text().replace("red/disc/0.png,red,disc", "red/disc/0.png,green,disc"))
    plain.table.write_text(
        plain.table.read_text().replace(
            "0.png,green,disc,train,disc royale red", "0.png,green,disc,train,disc royale green"
        )
    )
    plain.precompute()
    assert plain.train("closed-form") != before
