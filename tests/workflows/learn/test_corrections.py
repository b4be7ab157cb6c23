"""What `learn` makes of corrections."""

import shutil
from pathlib import Path

import pytest
from PIL import Image

from pipeline import api
from pipeline.api import Recognizer
from pipeline.serving.corrections import CorrectionStore
from tests import tiny
from tests.model.test_menu import answers, others
from tests.workflows.learn.conftest import FOUR, read_history, served, tap

SOUP = tiny.MENU["soup"]


def shrunk(photo, side):
    """As the page sends it."""
    (picture := Image.open(photo)).thumbnail((side, side))
    picture.save(path := Path(f"{side}.jpeg"), quality=92)
    return path


def large(path, look):
    Image.open(tiny.draw(path, *look, seed=90)).resize((480, 400)).save(path)
    return path


def test_a_mistyped_name_is_held_back_until_it_is_meant(learn, cli):
    learn("corrections")
    first, second, third = others(3)
    tap("suop", first), tap("Lemon tart", third)
    said = learn("corrections", as_json=False)
    assert "New dishes: Lemon tart." in said and "'suop' has one correction, and is spelled nearly like 'soup'" in said
    assert served() == FOUR | {"Lemon tart": 1}
    tap("suop", second)
    assert "New dishes: suop." in learn("corrections", as_json=False) and served()["suop"] == 2


def test_the_latest_word_wins_over_copies(learn):
    photo = large(Path("photos/soup/large.png"), SOUP)
    tap("Pho Bò", shrunk(photo, 200))
    learn("corrections")
    assert served() == FOUR | {"Pho Bò": 9} and answers(Recognizer.load("model"), photo) == ["Pho Bò"]
    last = tap("红烧肉", shrunk(photo, 300))
    learn("corrections")
    assert served() == FOUR | {"红烧肉": 9} and answers(Recognizer.load("model"), photo) == ["红烧肉"]
    CorrectionStore(Path("corrections"), 10**9).take_back(last)
    learn("corrections")
    assert served() == FOUR | {"Pho Bò": 9}


@pytest.mark.parametrize("last", ["menu", "correction"])
def test_the_latest_word_wins_between_the_menu_and_a_correction(learn, cli, last):
    learn("corrections")
    photo = large(Path("large.png"), SOUP)
    words = [lambda: cli("menu", "off-menu", photo), lambda: tap("soup", shrunk(photo, 200))]
    for say in words if last == "correction" else reversed(words):
        say()
    learn("corrections", "--force")
    assert [found.off_menu for found in Recognizer.load("model").predict([photo, "200.jpeg"])] == [last == "menu"] * 2
    assert served()["soup"] == 8 + (last == "correction")


def test_a_correction_follows_its_dish_and_not_its_name(learn, cli):
    first, second, third = others(3, SOUP)
    tap("soup", first)
    learn("corrections")
    cli("menu", "rename", "soup", "Borscht")
    cli("menu", "add", "soup", *others(2, start=5))
    tap("soup", second)  # The cashier still sees the earlier menu.
    learn("corrections")
    assert (served()["Borscht"], served()["soup"]) == (10, 2)
    tap("soup", *others(1, start=8)), tap("Borscht", third)
    learn("corrections")
    assert (served()["Borscht"], served()["soup"]) == (11, 3)


def test_a_correction_follows_a_folder_that_is_renamed(learn):
    tap("soup", *others(1, SOUP))
    learn("corrections")
    shutil.move("photos/soup", "photos/Borscht")
    for seed in range(4):
        tiny.draw(Path(f"photos/soup/{seed}.png"), "green", "ring", seed)
    for _ in range(2):
        learn("corrections")
        assert (served()["Borscht"], served()["soup"]) == (9, 4)
        tiny.draw(Path("photos/Pho Bò/new.png"), seed=30)


def test_wrong_taps_on_not_ours_are_refused(learn):
    learn("corrections")
    for photo in tiny.save_menu(Path("new"), photos=2, start=50).glob("*/*"):
        tap("off-menu", photo)
    assert 'newly marked "Not ours" look like your own' in learn("corrections", status=1, as_json=False)


def test_a_few_validation_photos_do_not_blind_the_gate(learn):
    shutil.move("photos", "sets/train")
    tiny.draw(Path("sets/val/红烧肉/0.png"), *tiny.MENU["红烧肉"], 40)
    learn(photos="sets")
    for old, new in (("soup", "x"), ("Pho Bò", "soup"), ("x", "Pho Bò")):
        Path("sets/train", old).rename(Path("sets/train", new))
    assert "clearly worse" in learn(photos="sets", status=1, as_json=False)


def test_a_correction_that_is_rolled_back_stays_out_until_it_is_made_again(learn, cli):
    wrong, right = others(2, SOUP)
    learn("corrections")
    tap("Pho Bò", wrong)
    learn("corrections")
    cli("rollback", "model")
    tap("soup", right)
    for more in ([], ["--force"]):
        learn("corrections", *more)
        assert served() == FOUR | {"soup": 9}
    tap("Pho Bò", wrong)
    learn("corrections")
    assert served() == FOUR | {"soup": 9, "Pho Bò": 9}


def test_no_order_rests_on_a_files_times_and_a_photo_in_two_folders_makes_no_tray(learn):
    (photo,) = others(1, SOUP)
    Path("corrections/红烧肉").mkdir(parents=True)
    shutil.copy(photo, "corrections/红烧肉/by hand.png")
    tap("Pho Bò", photo)
    learn("corrections")
    Path("corrections/红烧肉/by hand.png").touch()
    assert not learn("corrections")["replaced"] and served() == FOUR | {"Pho Bò": 9}
    shutil.copytree("corrections", "backup")
    Path("corrections/Pho Bò").rename("corrections/soup")
    learn("corrections")
    shutil.copytree("backup", "corrections", dirs_exist_ok=True)
    assert "best-" in learn("corrections")["run"] and served() == FOUR | {"soup": 9}


def test_a_correction_that_is_merely_missing_is_a_loss(learn):
    first, second, third = others(3, SOUP)
    withdrawn, *_ = (tap("soup", photo) for photo in (first, second, third))
    learn("corrections")
    CorrectionStore(Path("corrections"), 10**9).take_back(withdrawn)
    min(Path("corrections/soup").iterdir()).unlink()
    assert learn("corrections")["replaced"] and served()["soup"] == 9
    Path("corrections").rename("away")
    CorrectionStore(Path("corrections"), 10**9)
    assert "1 corrections that the live model learned from are gone" in learn("corrections", status=1, as_json=False)
    assert served()["soup"] == 9


def test_an_old_dish_under_a_new_name_is_refused_until_it_is_meant(learn, cli):
    learn()
    for seed in range(50, 56):
        tiny.draw(Path(f"photos/soupe du jour/{seed}.png"), *SOUP, seed)
    assert "'soupe du jour' seems to be 'soup'" in learn(status=1, as_json=False)
    cli("menu", "add", "soupe du jour")
    learn("--force")
    assert "seems to be" not in str(read_history("model")[-1].reasons)


def test_a_tray_with_one_mistyped_name_keeps_its_other_counts(trays, models):
    photo = tiny.draw_tray(Path("a.png"), ["Pho Bò", "Pho Bò", "红烧肉"], 500)
    CorrectionStore(Path("fixed"), 10**9).store(photo.read_bytes(), "PNG", ["Pho Bò", "Pho Bò", "Fish & <Chisp>"])
    settings = {"locate": tiny.LOCATE}
    found = api.learn([trays.folder / "yolo", "fixed"], "model", backbone=models / "vit", settings=settings)
    assert list(found.held_back) == ["Fish & <Chisp>"] and Recognizer.load("model").predict(photo)[0].counts == {
        "Pho Bò": 2
    }
