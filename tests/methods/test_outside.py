"""A method of one's own, in a file of one's own."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from pipeline import api
from pipeline.methods import loop, registry
from pipeline.methods.steps import Stepper
from tests import tiny
from tests.conftest import REPOSITORY

MINE = "mine.py:Linear"


@pytest.fixture
def mine(project, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_imported", {})
    monkeypatch.setattr("sys.path", list(registry.sys.path))
    shutil.copy(REPOSITORY / "examples/linear.py", "mine.py")

    def run(command, *more, status=0):
        where = ["--cache", project.cache] if command != "predict" else []
        return cli(command, *more, *where, status=status)

    return run


def edit(old, new, path=Path("mine.py")):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_every_command_takes_it_with_its_own_settings(mine, project):
    assert set(re.findall(r"from (pipeline\S*)", Path("mine.py").read_text())) == {"pipeline.api"}
    run = mine("train", "--stage", MINE, "--set", "linear.epochs=30", "--set", "linear.lr=0.02", "--json")["run"]
    assert "scale: 20.0" in Path(run, "config.yaml").read_text()
    registry._imported.clear()
    assert mine("evaluate", "--json")["seen"] == mine("evaluate", "--stage", MINE, "--json")["seen"] > 90
    guesses = [(each["attribute"], each["object"]) for each in mine("predict", project.photo(), "--json")[0]["top"]]
    assert next(pair for pair in guesses if pair not in tiny.UNSEEN) == ("red", "disc")
    assert mine("export", "--out", "out", "--json")["agreement"] > 90
    mine("report")
    assert MINE in Path("report.html").read_text()
    assert "linear.scael" in mine("train", "--stage", "mine:Linear", "--set", "linear.scael=1", status=1)


def test_an_edit_to_it_or_to_what_it_imports_makes_another_run_and_stops_the_old_one(mine):
    Path("helper.py").write_text("SIGN = 1\n")
    edit("import torch.nn", "from helper import SIGN\nimport torch.nn")
    edit("pooled + self.layer(pooled)", "SIGN * pooled + self.layer(pooled)")
    line = ["train", "--stage", MINE, "--set", "linear.epochs=0", "--json"]
    first = mine(*line)
    edit("1", "-1.0", Path("helper.py"))
    assert "has been changed" in mine("evaluate", "--run", first["run"], status=1)
    second = mine(*line)
    assert second["run"] != first["run"] and second["val"] != first["val"]
    assert "is left out" in mine("report")
    edit("-1.0", "1", Path("helper.py"))
    assert mine(*line) == first


def test_a_colleagues_run_runs_no_code_until_the_user_names_it(mine, monkeypatch, tmp_path):
    edit("class LinearSettings", 'open("ran", "w").close()\n\n\nclass LinearSettings')
    run = mine("train", "--stage", MINE, "--set", "linear.epochs=1", "--json")["run"]
    shutil.copy("mine.py", run)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another user"))
    registry._imported.clear()
    Path("ran").unlink()
    assert "no command of yours has named that" in mine("evaluate", "--run", run, status=1)
    assert "lies in a run folder" in mine("evaluate", "--stage", f"{run}/{MINE}", status=1)
    assert not Path("ran").exists()
    assert mine("evaluate", "--run", run, "--stage", MINE, "--json")["auc"] is not None


@pytest.mark.parametrize(("mistake", "kind"), [("import absent_thing", ImportError), ("open('absent')", OSError)])
def test_an_error_in_the_users_file_keeps_its_traceback(mine, mistake, kind):
    edit("        seen = self", f"        {mistake}\n        seen = self")
    with pytest.raises(kind) as raised:
        mine("train", "--stage", MINE)
    assert Path(raised.traceback[-1].path).name == "mine.py"


def test_a_wrong_shape_is_named_before_a_step_is_taken(mine, monkeypatch):
    edit("classes[columns])", "classes)")
    monkeypatch.delattr(Stepper, "_step")
    assert "Linear.score gave [3, 5] for 3 photos and 2 columns" in mine("train", "--stage", MINE, status=1)


def test_an_edit_to_one_of_ours_counts_for_the_stages_that_use_that_file(project, monkeypatch):
    stages = ("closed-form", "zero-shot")
    before = [project.train(stage, runs="runs") for stage in stages]
    monkeypatch.setattr(registry, "_edited_files", lambda: {"closed_form.py": "edited"})
    assert [project.train(stage, runs="runs") == run for stage, run in zip(stages, before)] == [False, True]
    with pytest.raises(api.PipelineError, match="was edited after"):
        project.evaluate(before[0])


def test_the_digests_of_the_release_are_those_of_the_source():
    assert json.loads(registry.RELEASED.read_text()) == registry.file_digests(), "Run `make released`."


def test_the_history_is_written_after_each_epoch(project, monkeypatch):
    lengths, plan = [], loop.plan_epoch

    def watch(*given):
        (path,) = Path("runs").glob("*/*/history.json")
        lengths.append(len(json.loads(path.read_text())))
        return plan(*given)

    monkeypatch.setattr(loop, "plan_epoch", watch)
    project.train("prompts", runs="runs")
    assert lengths == [1, 2, 3]
    history = [{"auc": 68.0}, {"auc": 54.0}, {"loss": 1.0}]
    assert (
        loop._validation_note(loop.Progress(2, 0, 0, history[0], history)) == ", validation 54.0, best 68.0 in epoch 0"
    )


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_the_cache_is_a_torch_dataset(plain, dtype):
    plain.precompute({"tokens.dtype": dtype})
    found, rows = api.features(split="test"), [line.split(",") for line in plain.table.read_text().splitlines()]
    (batch,) = DataLoader(found, 99, num_workers=1)
    labelled = {str(Path(row[0]).absolute()): (row[1], row[2]) for row in rows if row[3] == "test"}
    assert dict(zip(found.images, (found.pairs[pair] for pair in batch["pair"]))) == labelled
    words = [(found.attributes[a], found.objects[o]) for a, o in zip(batch["attribute"], batch["object"])]
    assert words == list(map(labelled.get, found.images))
    assert {pair for pair, seen in zip(found.pairs, found.seen) if seen} == {
        (r[1], r[2]) for r in rows if r[3] == "train"
    }
    expected = api.Recognizer.load(plain.train("closed-form", {"tokens.dtype": dtype})).embed(found.images)
    for pooled in (batch["pooled"], found.pooled, batch["tokens"][:, 0]):
        np.testing.assert_allclose(pooled, expected, atol=0.03)
    one_by_one = default_collate([found[index] for index in range(len(found))])
    (own,) = DataLoader(found, 99, collate_fn=lambda items: [item["pair"] for item in items])
    torch.testing.assert_close(one_by_one, batch)
    assert own == batch["pair"].tolist()
    for shard in plain.cache.glob("shards/*/*.h5"):
        shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(api.PipelineError, match="is damaged"):
        found[0]
