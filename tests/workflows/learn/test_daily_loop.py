"""The second day and every one after: correct it, learn again, and know whether it got better."""

import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline import api
from pipeline.api import PipelineError, Recognizer
from pipeline.serving.exported import Exported
from tests import tiny
from tests.cli.test_outputs import contents
from tests.data.test_menus import read
from tests.model.test_menu import answers, others
from tests.workflows.learn.conftest import correct, served


def test_the_first_days(learn, cli, models):
    first = learn()
    assert first == {"run": first["run"], "encoded": 32, "replaced": True, "before": None, "after": 100}
    before = contents("model")
    script = "import sys; from pipeline.cli import main; main(sys.argv[1:], standalone_mode=False)"
    script += "; print('torch' in sys.modules)"
    line = ["learn", "photos", "--out", "model", "--backbone", models / "siglip", "--set", "best.quick=true", "--json"]
    again, torch = subprocess.check_output([sys.executable, "-c", script, *line], text=True).splitlines()
    assert (json.loads(again), torch) == (first | {"encoded": 0, "replaced": False, "before": 100}, "False")
    assert contents("model") == before

    cli("menu", "add", "pea stew", *others(3))
    cli("menu", "rename", "soup", "Borscht")
    cli("menu", "remove", "红烧肉")
    assert learn() == first | {"encoded": 0, "before": 100}
    tiny.save_menu(Path("photos"), photos=1, start=20)
    said = learn(as_json=False)
    assert "4 new photos, 0 gone" in said and "1 additions, 1 new names, 1 removals" in said and "Encoded 4" in said
    assert "'红烧肉' stays removed, though it has 1 new photos" in said
    assert served() == {"Fish & <Chips>": 9, "Pho Bò": 9, "Borscht": 9, "pea stew": 3}
    assert {dish["name"]: dish["photos"] for dish in cli("menu", "list", "--json")} == served()

    cli("rollback", "model")
    assert (
        served()["Borscht"] == {dish["name"]: dish["photos"] for dish in cli("menu", "list", "--json")}["Borscht"] == 8
    )
    assert "went back from" in learn(status=1, as_json=False)
    assert learn("--force")["replaced"] and served()["Borscht"] == 9

    shutil.rmtree("other")
    Path("model/model.json").unlink()
    learn(backbone="clip")
    assert served()["pea stew"] == 3 and "pea stew" in Path("model/model.json").read_text()
    assert cli("predict", *others(1, start=7), "--json")[0]["top"][0]["name"] == "pea stew"


@pytest.mark.parametrize("mistake", ["new photos", "swapped folders"])
def test_a_model_that_is_clearly_worse_stays_out(learn, cli, mistake):
    first, before, history = learn(), contents("model"), Path("model/history.jsonl")
    if mistake == "new photos":
        for seed in range(100, 160):
            tiny.draw(Path(f"photos/Pho Bò/{seed}.png"), *tiny.MENU["soup"], seed)
    else:
        for old, new in (("soup", "x"), ("Pho Bò", "soup"), ("x", "Pho Bò")):
            Path("photos", old).rename(Path("photos", new))
    found = learn(status=1)
    assert (found["replaced"], found["before"]) == (False, 100) and found["after"] <= 85
    assert "clearly worse on the earlier photos, above all on " in learn(status=1, as_json=False)
    assert {path for path in before if contents("model")[path] != before[path]} == {
        history,
        Path("model/record.sqlite"),
    }
    assert first["run"] in cli("menu", "list")
    assert learn("--force")["replaced"] and Path("model/previous.onnx").read_bytes() == before[Path("model/model.onnx")]


def test_corrections_stick_under_the_names_that_the_menu_gives(learn, cli):
    Path("corrections").mkdir()
    learn("corrections")
    cli("menu", "rename", "Pho Bò", "Phở / Bò")
    misfiled, (odd, stranger) = Path("photos/soup/0.png"), others(2, tiny.MENU["红烧肉"])
    for dish, photo in (("Phở / Bò", misfiled), ("soup", odd), ("off-menu", stranger), ("test", others(1)[0])):
        correct(dish, photo)
    run = learn("corrections")["run"]
    assert served() == {"Fish & <Chips>": 8, "Phở / Bò": 9, "soup": 8, "红烧肉": 8, "test": 1}
    recognizer = Recognizer.load(run)
    assert answers(recognizer, [misfiled, odd]) == ["Phở / Bò", "soup"]
    assert [found.off_menu for found in recognizer.predict([misfiled, odd, stranger])] == [False, False, True]
    exported = Exported.open(Path("model"))
    probabilities, off_menu, _ = exported.run(
        np.stack([exported.description.frame.cut(Image.open(p))[0] for p in (odd, stranger)])
    )
    assert (exported.description.labels[probabilities[0].argmax()], off_menu.tolist()) == ("soup", [False, True])


def test_a_photo_that_is_added_gets_its_latest_dish_and_others_keep_theirs(canteen):
    recognizer, (photo, *rest) = Recognizer.load(canteen.train("best")), others(9, tiny.MENU["soup"])
    for dish in ("Pho Bò", "红烧肉"):
        recognizer.add(dish, photo)
        (found,) = recognizer.predict(Image.open(photo))
        assert (found.top[0].name, found.unsure, found.off_menu) == (dish, False, False)
    assert answers(recognizer, rest).count("soup") >= 7
    assert answers(recognizer, photo, only=["soup", "Pho Bò"]) == ["soup"]


def test_not_ours_can_be_taught(canteen, cli):
    run, keep = shutil.copytree(canteen.train("best"), "run"), {"menu.keep": 1, "menu.sure": None}
    own = tiny.save_menu(Path("own"), photos=3, start=50)
    for seed in range(9):
        pixels = np.array(Image.open(tiny.draw(Path("x.png"), *tiny.MENU["soup"], 60 + seed)))
        pixels[: 6 + seed % 2, : 6 + seed % 2] = 255
        Image.fromarray(pixels).save(f"{seed}.png")

    def familiar(photos):
        return np.mean([not found.off_menu for found in Recognizer.load(run, settings=keep).predict(photos)])

    strangers, kept = [f"{seed}.png" for seed in range(3, 9)], familiar(own)
    before = familiar(strangers)
    assert len(cli("menu", "off-menu", "0.png", "1.png", "2.png", "--run", run, "--json")) == 4
    assert familiar(strangers) < before / 2 and familiar(own) > kept - 0.1
    assert "is no dish" in cli("menu", "add", "Off Menu", "--run", run, status=1)


def test_plain_training_takes_the_menu_over_and_names_each_conflict(plain, cli):
    tiny.save_menu(Path("photos"))
    line = ["train", "--stage", "closed-form", "--out", "copy"]
    plain.precompute(dataset="photos")
    cli(*line)
    for words in (["rename", "soup", "Stew"], ["rename", "Pho Bò", "Pho"], ["add", "红烧肉", *others(1)]):
        cli("menu", *words)
    cli("menu", "add", "tofu", "--run", "copy")
    tiny.draw(Path("photos/stew/0.png"), seed=70)
    shutil.copy(*others(1), "photos/soup/new.png")
    shutil.move("photos/Pho Bò", "away")
    plain.precompute(dataset="photos")
    said = cli(*line)
    assert all(words in said for words in ("has 'stew' already", "no longer has it", "1 photos of 'soup' were given"))
    names = {"Fish & <Chips>", "soup", "stew", "红烧肉", "tofu"}
    assert {dish.name for dish in Recognizer.load("copy").menu} == names
    shutil.move("away", "photos/Pho Bò")
    plain.precompute(dataset="photos")
    assert {dish.name for dish in Recognizer.load(api.train("closed-form")).menu} == {*names, "Pho"}

    plain.precompute()
    assert "menu of a run on other photos" in cli(*line, status=1)


def test_two_runs_are_compared_on_photos_that_neither_learned_from(plain, cli):
    tiny.save_menu(Path("photos"))
    plain.precompute(dataset="photos")
    good = plain.train("best", {"best.quick": True})
    for old, new in (("soup", "x"), ("Pho Bò", "soup"), ("x", "Pho Bò")):
        Path("photos", old).rename(Path("photos", new))
    plain.precompute(dataset="photos")
    bad = plain.train("best", {"best.quick": True})
    tiny.save_menu(Path("later/test"), photos=5, start=6)
    found = cli("evaluate", "--run", good, "--on", "later", "--against", bad, "--json")["against"]
    assert (found["photos"], found["top1"], found["difference"], found["held_out"]) == (12, 50, 50, False)
    assert (
        15 < found["interval"][0] < 30
        and 70 < found["interval"][1] < 85
        and found["gained"] == {"soup": 3, "Pho Bò": 3}
    )
    assert plain.precompute(dataset="later").computed == {"tokens-original": 0}
    held = plain.evaluate(bad, against=good)["against"]
    assert (held["photos"], held["difference"], held["held_out"]) == (32, 50, True)
    plain.precompute()
    assert "cannot tell" in cli("evaluate", "--run", good, "--against", plain.train("closed-form"))


def test_it_says_when_far_more_is_turned_away_than_was_meant(canteen, cli):
    for path in tiny.save_menu(Path("second"), photos=3, start=50).rglob("*.png"):
        Image.open(path).point(lambda value: value // 3).save(path)
    said = cli("evaluate", "--run", canteen.train("best"), "--on", "second")
    assert "where the threshold was set for 1%" in said and "HM" not in said


@pytest.mark.parametrize("column", ["name", "object"])
@pytest.mark.parametrize("top", [1, 3])
def test_edited_answers_load_as_a_label_table(canteen, cli, column, top):
    photos = [
        tiny.draw(Path("dump", name), *tiny.MENU["soup"], seed)
        for seed, name in enumerate(["=a.png", "b.png", "c.png"])
    ]
    Path("dump/broken.png").write_text("")
    rows = list(
        csv.DictReader(io.StringIO(cli("predict", "dump", "--run", canteen.train("best"), "--top", top, "--csv")))
    )
    rows[top][column] = "tofu"
    (table := Path("tables/sorted.csv")).parent.mkdir()
    with table.open("w") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    manifest = read(table)
    assert dict(zip(manifest.images, map(manifest.spelling, manifest.labels))) == dict(
        zip(map(str, map(Path.absolute, photos)), ["soup", "tofu", "soup"])
    )


def test_frames_from_a_camera(canteen):
    recognizer, buffer = Recognizer.load(canteen.train("best")), np.empty((40, 48, 3), np.uint8)

    def camera():
        for name in tiny.MENU:
            buffer[:] = Image.open(canteen.folder / "photos" / name / "0.png")
            yield buffer

    assert answers(recognizer, camera()) == list(tiny.MENU)
    assert answers(recognizer, buffer) + answers(recognizer, buffer[None]) == ["soup"] * 2
    with pytest.raises(PipelineError, match="uint8"):
        recognizer.predict(buffer / 255)
