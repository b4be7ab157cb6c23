import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline.api import Recognizer
from pipeline.encoders import clip
from pipeline.model.run import Run
from pipeline.utils.errors import PipelineError
from tests import tiny


def test_streaming_from_shards_trains_the_same_model(project, tmp_path):
    held = Run.open(project.train("fusion", runs=tmp_path / "held"))
    streamed = Run.open(project.train("fusion", {"compute.resident_gb": 0}, runs=tmp_path / "streamed"))
    torch.testing.assert_close(streamed.tensors("method"), held.tensors("method"), atol=1e-4, rtol=0)


def test_later_stages_load_no_tower_and_leave_earlier_parts_alone(project, tmp_path, monkeypatch):
    monkeypatch.setattr(clip, "Images", None)
    prompts = Run.open(project.train("prompts", runs=tmp_path)).tensors("method")
    monkeypatch.setattr(clip, "Text", None)
    fusion, debias = (Run.open(project.train(s, runs=tmp_path)).tensors("method") for s in ("fusion", "debias"))
    assert torch.equal(fusion["prompts.features"], prompts["prompts.features"])
    assert all(torch.equal(debias[name], value) for name, value in fusion.items())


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
        assert after.about.calibrated.plain == before.about.calibrated.plain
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
