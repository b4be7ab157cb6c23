"""Damage to a run gives the right answer or one clear error, and the error's advice works."""

import errno
import fcntl
import shutil
from pathlib import Path

import h5py
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.api import PipelineError, Recognizer
from tests.mutate import mutations


def outcome(canteen, run):
    return Recognizer.load(run).predict(canteen.folder / "photos/soup/0.png", top=99)


@pytest.fixture(scope="module")
def intact(canteen, tmp_path_factory):
    run = shutil.copytree(canteen.train("best"), tmp_path_factory.mktemp("damage") / "run")
    recognizer = Recognizer.load(run)
    for name in ("tofu", "stew"):
        recognizer.add(name, canteen.folder / "photos/soup/1.png")
        recognizer.save()
    return run, outcome(canteen, run)


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "dataset.json.gz", "record.sqlite", "config.yaml"])
@given(data=st.data())
def test_no_damaged_byte_changes_an_answer(canteen, intact, name, data):
    run = shutil.copytree(intact[0], Path("run"), dirs_exist_ok=True)
    (run / name).write_bytes(data.draw(mutations((run / name).read_bytes())))
    try:
        assert outcome(canteen, run) == intact[1]
    except PipelineError as error:
        assert f"{run / name} is damaged" in str(error)


def test_an_interrupted_change_of_the_menu_loses_nothing_before_it(canteen, intact, monkeypatch):
    run = shutil.copytree(intact[0], Path("run"))
    (recognizer := Recognizer.load(run)).remove("tofu")
    recognizer.withdraw(dish="stew")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("pipeline.model.record.Record.forget_photos", lambda *_: 1 / 0)
        recognizer.save()
    assert outcome(canteen, run) == intact[1]
    recognizer.save()
    assert len(Recognizer.load(run).menu) == 5


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "dataset.json.gz"])
def test_training_again_mends_a_damaged_run(canteen, name):
    run = canteen.train("best", runs=Path("runs"))
    before = outcome(canteen, run)
    (run / name).write_bytes((run / name).read_bytes()[:-9])
    with pytest.raises(PipelineError, match="`pipeline train`"):
        outcome(canteen, run)
    assert outcome(canteen, canteen.train("best", runs=Path("runs"))) == before


def test_damaged_texts_and_checkpoints_are_made_again(project, cli):
    line = ["train", "--stage", "hdaoe", "--cache", project.cache, "--config", project.config, "--json"]
    first = cli(*line)
    for path in Path("runs/.texts").rglob("*.h5"):
        with h5py.File(path) as shard:
            offset = shard["features"].id.get_offset()
        path.write_bytes(path.read_bytes()[:offset] + b"oops" + path.read_bytes()[offset + 4 :])
    Path(first["run"], "run.json").rename(Path(first["run"], "checkpoint.safetensors"))
    assert cli(*line) == first


def test_without_flock_reading_works_and_writing_names_a_way_on(canteen, cli, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    run, line = canteen.train("best"), ["train", "--stage", "zero-shot", "--cache", canteen.cache]
    monkeypatch.setattr(fcntl, "flock", refuse)
    assert canteen.evaluate(run)["top1"] == 100
    assert "PIPELINE_NO_LOCKS=1" in cli(*line, status=1)
    monkeypatch.setenv("PIPELINE_NO_LOCKS", "1")
    assert "The run is" in cli(*line)
