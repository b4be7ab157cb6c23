"""Caches, runs and exports that earlier releases stored, opened in another place."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from pipeline import api
from pipeline.data.corrections import read_notes
from pipeline.model.last import old_state, published
from pipeline.serving.corrections import CorrectionStore
from pipeline.serving.exported import Exported
from pipeline.serving.live import LiveExport
from tests import tiny
from tests.formats.make import ARCHIVE, CORRECTED, PHOTO, STAGES, TRAY, inputs, learn_menu, outcome, tray_outcome
from tests.workflows.learn.conftest import read_history

ARCHIVES, TRAY_ARCHIVES = (sorted(ARCHIVE.parent.glob(f"{kind}-*.tar.xz")) for kind in ("cache", "locate"))


def unpack(archive, folder):
    with tarfile.open(archive) as stored:
        stored.extractall(folder, filter="data")
    return archive in TRAY_ARCHIVES or json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_a_stored_cache_and_its_runs_open_whole(archive, tmp_path, cli):
    expected = unpack(archive, tmp_path)
    assert len(expected) == len(STAGES)
    cli("cache", "verify")
    for run, figures in expected.items():
        found = outcome(tmp_path, tmp_path / run)
        assert found.keys() - figures.keys() <= {"top1", "top5"}
        assert {key: found[key] for key in figures} == pytest.approx(figures, abs=1e-3)
    again = api.precompute(settings=inputs(tmp_path))
    assert (again.images, set(again.computed.values())) == (32, {0})


@pytest.mark.parametrize("archive", [path for path in ARCHIVES if "export" in path.name], ids=lambda path: path.name)
def test_a_stored_export_answers_as_it_did(archive, tmp_path):
    (figures,) = (figures for run, figures in unpack(archive, tmp_path).items() if "/best-" in run)
    guesses = LiveExport(tmp_path / "export", 10**6).predict((tmp_path / PHOTO).read_bytes(), "", 99).top
    assert len(guesses) == 13
    assert [g.probability for g in guesses] == pytest.approx(
        [figures[f"{g.attribute} {g.object}"] for g in guesses], abs=0.02
    )


@pytest.mark.parametrize(
    "archive",
    [path for path in ARCHIVES + TRAY_ARCHIVES if not re.search("run-[12]", path.name)],
    ids=lambda path: path.name,
)
def test_what_learn_stored_for_trays_opens_whole(archive, tmp_path):
    unpack(archive, tmp_path)
    (run,) = *tmp_path.glob("runs/*/locate-*"), *tmp_path.glob("learned/learned/runs/locate-*")
    expected = json.loads((tmp_path / "trays.json").read_text())
    outcome = tray_outcome(tmp_path, run)
    assert {key: outcome[key] for key in expected} == pytest.approx(expected, abs=0.01)
    found = LiveExport(tmp_path / "learned", 10**6).predict((tmp_path / TRAY).read_bytes(), "", 9)
    assert [g.probability for g in found.top] == pytest.approx([expected[g.name] for g in found.top], abs=0.02)
    live = published(tmp_path / "learned").live
    assert found.items and Path(live.run if live else old_state(tmp_path / "learned")["run"]).name == run.name


@pytest.mark.parametrize(
    "archive", [path for path in ARCHIVES if not re.search("run-[123]", path.name)], ids=lambda path: path.name
)
def test_a_stored_model_folder_goes_on_with_its_menu_corrections_and_history(archive, tmp_path):
    unpack(archive, tmp_path)
    model, photo = tmp_path / "canteen/model", (tmp_path / PHOTO).read_bytes()
    assert [each.dishes for each in read_notes(tmp_path / "canteen/corrections").values()] == [["红烧肉"], ["soup"]]
    CorrectionStore(tmp_path / "canteen/corrections", 10**9)
    tiny.draw(tmp_path / "canteen/photos/soup/new.png", *tiny.MENU["soup"], seed=99)
    assert learn_menu(tmp_path).replaced
    menu = {dish.name: dish.photos for dish in Exported.open(model).description.dishes}
    assert menu == {"Pho Bò": 6, "红烧肉": 6, "Fish & <Chips>": 6, "Broth": 8, "brown fox": 1}
    assert LiveExport(model, 10**6).predict(photo, "", 1).top[0].name == "Broth"
    assert [(night.verdict, night.photos) for night in read_history(model)] == [("replaced", n) for n in (24, 25, 26)]


def test_the_first_tray_run_and_its_export_give_the_items_that_they_gave(tmp_path):
    unpack(ARCHIVE.with_name("cache-1-dataset-3-run-3-export-2.tar.xz"), tmp_path)
    (run,), here = Path("runs").glob("*/locate-*"), {"backbone": tmp_path / "model"}
    api.export(run, "again", photos=["trays/yolo/images"], settings=here)
    answers = [LiveExport(Path(out), 10**6).predict(Path(TRAY).read_bytes(), "", 9) for out in ("learned", "again")]
    for found in (*answers, *api.Recognizer.load(run, settings=here).predict(TRAY)):
        assert (found.counts, found.unsure, found.unknown) == ({"Pho Bò": 1, "Fish & <Chips>": 1}, False, [])
        np.testing.assert_allclose([item.box for item in found.items], [[0, 1, 59, 43], [0, 3, 59, 48]], atol=1)


def test_a_stored_run_of_heaped_food_and_a_stored_corrected_tray_keep_their_answers(tmp_path):
    unpack(ARCHIVE.with_name("cache-1-dataset-4-run-4-export-3.tar.xz"), tmp_path)
    (run,), expected = Path("heaped").glob("*/locate-*"), json.loads(Path("heaped.json").read_text())
    found = tray_outcome(tmp_path, run)
    assert found.keys() - expected.keys() == {"surest_third", "taps", "taps_to_type"}
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=0.01)
    assert LiveExport(Path("learned"), 10**6).predict(Path(CORRECTED).read_bytes(), "", 9).counts == {"红烧肉": 2}


def test_a_model_folder_whose_answers_have_no_counts_is_judged_on_bills(tmp_path):
    unpack(ARCHIVE.with_name("cache-1-dataset-3-run-4-export-2.tar.xz"), tmp_path)
    before = api.evaluate("learned", cache="trays/cache", settings={"backbone": tmp_path / "model"})["bill"]
    quick = {"backbone": "model", "precision": "float32", "locate": tiny.LOCATE}
    result = api.learn("trays/yolo", "learned", cache="trays/cache", settings=quick)
    assert (result.replaced, result.figure, result.before) == (True, "bill", pytest.approx(before))


def test_a_model_folder_that_kept_its_run_elsewhere_goes_on(tmp_path, cli):
    unpack(ARCHIVE.with_name("cache-1-dataset-3-run-3-export-2.tar.xz"), tmp_path)
    (run,), here = Path("runs").glob("*/locate-*"), ["--set", f"backbone={tmp_path / 'model'}"]
    cli("menu", "rename", "Pho Bò", "Pho", "--run", run, *here)
    quick = {"backbone": "model", "precision": "float32", "locate": tiny.LOCATE}
    result = api.learn("trays/yolo", "learned", cache="trays/cache", settings=quick)
    assert result.replaced and result.before <= result.after
    shutil.rmtree("runs")
    assert "Pho" in Exported.open(Path("learned")).description.labels
    api.rollback("learned")
    assert "Pho Bò" in [dish["name"] for dish in cli("menu", "list", "--json", *here)]


def test_a_run_of_format_1_takes_menu_changes_and_exports(tmp_path):
    (run,) = (tmp_path / run for run in unpack(ARCHIVE.with_name("cache-1-run-1.tar.xz"), tmp_path) if "/best-" in run)
    here = {"backbone": tmp_path / "model"}
    recognizer = api.Recognizer.load(run, settings=here)
    recognizer.rename("brown fox", "Fox")
    recognizer.add("Lazy Dogs", tmp_path / PHOTO)
    recognizer.save()
    assert [(dish.name, dish.photos) for dish in api.Recognizer.load(run, settings=here).menu[-2:]] == [
        ("Fox", 2),
        ("Lazy Dogs", 1),
    ]
    assert api.export(run, "out", photos=[tmp_path / "images"], settings=here).shift < 1


def test_rows_that_the_first_release_called_auto_are_used_and_never_added_to(plain, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.utils.hardware.Hardware.fastest_precision", lambda *_: "auto")
        plain.precompute()
    (older,) = Path("cache/shards").iterdir()
    shards = set(older.iterdir())
    assert plain.precompute().computed == {"tokens-original": 0}
    tiny.draw(plain.photo(), seed=50)
    assert plain.precompute().computed == {"tokens-original": 1}
    (newer,) = set(Path("cache/shards").iterdir()) - {older}
    assert set(older.iterdir()) == shards
    assert json.loads((newer / "recipe.json").read_text())["needs"][0]["precision"] in (
        "float32",
        "bfloat16",
        "float16",
    )
    cli("cache", "prune", "--yes")
    cli("cache", "verify")
    assert plain.evaluate(plain.train("best"))["seen"] == 100
