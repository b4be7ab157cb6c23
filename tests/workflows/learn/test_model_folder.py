"""The photos and the model folder are all that must survive."""

import json
import shutil
from pathlib import Path

import pytest

from pipeline.api import Recognizer
from pipeline.workflows.learn import update
from tests import tiny
from tests.cli.test_outputs import contents
from tests.model.test_menu import others
from tests.workflows.learn.conftest import FOUR, read_history, served, tap


def verdicts():
    return [attempt.verdict for attempt in read_history(Path("model"))]


def test_the_menu_and_the_gate_hold_in_another_place_with_nothing_else(learn, cli, monkeypatch):
    learn()
    cli("menu", "add", "pea stew", *others(3), "--model", "model")
    Path("photos/soup/0.png").unlink()
    for name in ("photos", "model"):
        shutil.move(name, Path("moved", name))
    for name in ("runs", "cache", "other"):
        shutil.rmtree(name)
    monkeypatch.chdir("moved")
    assert "Put them back, or learn again" in cli("evaluate", "--model", "model", status=1)
    assert learn()["before"] == 100 and served() == FOUR | {"soup": 7, "pea stew": 3}
    shutil.rmtree("cache")
    assert cli("evaluate", "--model", "model", "--json")["top1"] == 100
    assert "An earlier model is left out" in cli("report", "--model", "model")
    assert cli("predict", *others(1, start=9), "--model", "model", "--json")[0]["top"][0]["name"] == "pea stew"
    shutil.rmtree("runs")
    shutil.rmtree("photos/Pho Bò")
    assert "The photos of 1 dishes are gone: Pho Bò." in learn(status=1, as_json=False)
    cli("menu", "remove", "Pho Bò", "--model", "model")
    assert learn()["replaced"] and verdicts() == ["replaced", "replaced", "refused", "replaced"]
    refusal = read_history(Path("model"))[2]
    assert (refusal.photos, len(refusal.menu), refusal.compared) == (23, 4, 23) and "are gone" in refusal.reasons[0]


def test_two_canteens_keep_their_own_menus(learn, cli):
    learn(out="north")
    cli("menu", "rename", "soup", "Borscht")
    learn(out="south")
    cli("menu", "remove", "Pho Bò", "--model", "south")
    tiny.save_menu(Path("photos"), photos=1, start=20)
    learn(out="north"), learn(out="south")
    assert set(served("north")) ^ set(FOUR) == {"soup", "Borscht"} and set(FOUR) - set(served("south")) == {"Pho Bò"}


def test_one_photo_of_each_dish_is_refused_and_force_goes_on_after_a_prune(learn, cli):
    learn()
    for path in Path("photos").glob("*/[1-7].png"):
        path.unlink()
    assert "fewer than two photos" in learn(status=1, as_json=False) and served() == FOUR
    assert learn("--force")["replaced"]
    cli("cache", "prune", "--yes")
    cli("rollback", "model")
    tiny.save_menu(Path("photos"), photos=9)
    assert learn()["before"] == 100 and verdicts()[1:] == ["refused", "forced", "rolled back", "replaced"]


@pytest.mark.parametrize("new_photos", [0, 1])
def test_a_change_that_is_rolled_back_stays_undone_and_a_later_one_does_not(learn, cli, new_photos):
    learn()
    cli("menu", "rename", "soup", "Borscht")
    tiny.save_menu(Path("photos"), photos=new_photos, start=20)
    learn()
    cli("rollback", "model")
    cli("rollback", "model")
    assert "Borscht" in served() and not learn()["replaced"]
    cli("menu", "remove", "Pho Bò")
    cli("rollback", "model")
    assert [dish["name"] for dish in cli("menu", "list", "--json")] == ["Fish & <Chips>", "soup", "红烧肉"]
    assert set(served()) == set(FOUR)
    tiny.save_menu(Path("photos"), photos=2 * new_photos, start=20)
    learn()
    assert set(served()) == set(FOUR) - {"Pho Bò"}


@pytest.mark.parametrize("new_photos", [0, 1])
def test_a_change_that_is_made_during_the_export_is_served_the_next_night(learn, monkeypatch, new_photos):
    learn()
    (recognizer := Recognizer.load("model")).remove("soup")
    recognizer.save()
    tiny.save_menu(Path("photos"), photos=new_photos, start=20)

    def prepare(*arguments, real=update.prepare):
        recognizer.rename("Pho Bò", "Pho")
        recognizer.save()
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(update, "prepare", prepare)
        learn()
    assert "soup" not in served() and learn()["replaced"] and "Pho" in served()


def test_two_models_are_kept_however_many_nights_pass(learn):
    learn()
    recognizer = Recognizer.load("model")
    for night in range(3):
        tiny.save_menu(Path("photos"), photos=1, start=20 + night)
        learn()
    assert len(list(Path("model/learned/runs").iterdir())) == 2 and not list(Path("runs").glob("*/*"))
    recognizer.remove("soup")  # Its run is long gone, and the record is the same.
    recognizer.save()
    assert learn()["replaced"] and "soup" not in served()


def test_a_folder_may_be_missing_until_it_has_been_read(learn):
    assert "corrections is not there yet" in learn("corrections", as_json=False)
    assert "fixes.csv does not exist" in learn("fixes.csv", status=1, as_json=False)
    tap("soup", *others(1, tiny.MENU["soup"]))
    learn("corrections")
    Path("corrections").rename("away")
    for name in ("corrections", "elsewhere/corrections"):
        assert "is gone, though the live model learned from it" in learn(name, "--force", status=1, as_json=False)
    assert served()["soup"] == 9 and verdicts()[-1] == "stopped"


def test_another_threshold_only_exports(learn, cli):
    def turned_away():
        return sum(found.off_menu for found in Recognizer.load("model").predict("new"))

    first, _ = learn(), tiny.save_menu(Path("new"), start=50)
    few, said = turned_away(), learn("--set", "menu.keep=0.3", as_json=False)
    assert "Training" not in said and first["run"] in said and "holds the new model" in said
    assert turned_away() > few + 10
    cli("rollback", "model")
    assert turned_away() == few and "went back from" in learn("--set", "menu.keep=0.3", status=1, as_json=False)


def test_a_model_whose_run_is_not_known_is_not_replaced_unasked(learn, cli, canteen):
    cli("export", "--run", canteen.train("closed-form"), "--out", "model", "--cache", canteen.cache)
    assert "cannot be compared" in learn(status=1, as_json=False)
    assert learn("--force")["replaced"]
    cli("menu", "remove", "soup")
    cli("export", "--out", "model", "--int8")
    assert not learn()["replaced"]


@pytest.mark.parametrize("name", ["history.jsonl", "learned.json", "previous.onnx"])
def test_a_users_file_is_never_replaced(learn, name):
    Path("model").mkdir()
    Path("model", name).write_text(mine := json.dumps({"mine": 1}))
    assert "did not write it" in learn(status=1, as_json=False)
    assert {path.name: path.read_text() for path in Path("model").iterdir()} == {name: mine}


def two_nights(learn, cli):
    learn()
    cli("menu", "add", "pea stew", *others(3))
    cli("menu", "remove", "Pho Bò")
    shutil.copytree("model", "yesterday")
    tiny.save_menu(Path("photos"), photos=1, start=20)
    learn()
    return served()


def test_a_refusal_deletes_nothing(learn, cli):
    menu = two_nights(learn, cli)
    shutil.copy("yesterday/record.sqlite", "model")
    files = set(Path("model").rglob("*"))
    for night in range(2):
        tiny.save_menu(Path("photos"), photos=1, start=21 + night)
        assert "does not know the model there" in learn(status=1, as_json=False)
    assert files <= set(Path("model").rglob("*")) and served() == menu
    assert learn("--force")["replaced"] and served().keys() == menu.keys()


@pytest.mark.parametrize("left", [None, 0, 5000])
def test_without_its_record_learn_stops_and_changes_nothing(learn, cli, left):
    two_nights(learn, cli)
    record = Path("model/record.sqlite")
    record.unlink() if left is None else record.write_bytes(record.read_bytes()[:left])
    before = contents("model")
    assert "restore it from a backup" in learn("--force", status=1, as_json=False) and contents("model") == before


def test_all_but_the_record_is_made_again(learn, cli):
    menu, history = two_nights(learn, cli), Path("model/history.jsonl").read_bytes()
    whole = {Path("model/record.sqlite"), Path("model/learned/learn.lock")}
    for path in {*contents("model"), Path("runs/last.json")} - whole:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    learn()
    assert served() == menu and Path("model/history.jsonl").read_bytes().startswith(history)
    assert cli("predict", *others(1, start=9), "--json")[0]["top"][0]["name"] == "pea stew"


def test_a_photo_that_is_withdrawn_is_deleted(learn, cli):
    two_nights(learn, cli)
    gone, kept = (photo.read_bytes()[200:260] for photo in others(2))
    cli("menu", "withdraw", *others(1))
    stored = b"".join(contents("model").values())
    assert gone not in stored and kept in stored


def test_an_older_graph_that_is_restored_is_made_again(learn, cli):
    menu = two_nights(learn, cli)
    shutil.copy("yesterday/model.onnx", "model")
    assert learn()["replaced"] and served() == menu
