"""A canteen's day: change the menu, choose among today's dishes, and know what to expect."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline import api
from pipeline.api import Recognizer
from pipeline.features.text import TextEncoder
from pipeline.model.model import Model
from pipeline.model.run import Run
from tests import tiny


@pytest.fixture
def run(canteen):
    return shutil.copytree(canteen.train("best"), Path("run"))


def others(count, look=("green", "disc"), start=100):
    return [tiny.draw(Path("other", *look, f"{seed}.png"), *look, seed) for seed in range(start, start + count)]


def answers(recognizer, photos, **options):
    return [prediction.top[0].name for prediction in recognizer.predict(photos, **options)]


def test_the_menu_commands_save_at_once(run, cli):
    def menu(*words, status=0):
        return cli("menu", *words, "--run", run, *["--json"] * (not status), status=status)

    assert {"name": "Pho Bò", "attribute": "", "object": "pho bò", "photos": 8} in menu("list")
    menu("add", "Tarte Tatin", *others(2))
    menu("add", "tarte_tatin", *others(3))
    menu("rename", "pho bò", "Phở Bò")
    menu("remove", "SOUP")
    menu("add", "Pho Bò")
    assert {dish["name"]: dish["photos"] for dish in menu("list")} == {
        "Fish & <Chips>": 8,
        "Phở Bò": 8,
        "红烧肉": 8,
        "Tarte Tatin": 3,
        "Pho Bò": 0,
    }
    assert {dish["name"]: dish["photos"] for dish in menu("add", "soup")}["soup"] == 8
    assert "Did you mean 'Tarte Tatin'" in menu("remove", "Tarte Tatn", status=1)
    assert "has 'soup' already" in menu("rename", "红烧肉", "Soup", status=1)
    photos = [*others(1, start=7), *others(1, ("red", "disc"))]
    assert [p["top"][0]["name"] for p in cli("predict", *photos, "--run", run, "--json")] == ["Tarte Tatin", "Phở Bò"]


def test_only_chooses_among_todays_dishes(canteen, run, cli):
    Path("today.txt").write_bytes("\ufeffPHO BÒ \r\n\r\n红烧肉\r\n".encode())
    line = ["predict", canteen.folder / "photos/soup/0.png", "--run", run, "--only", "today.txt"]
    (found,) = cli(*line, "--json")
    assert {guess["name"] for guess in found["top"]} == {"Pho Bò", "红烧肉"} and found["off_menu"]
    assert sum(guess["probability"] for guess in found["top"]) == pytest.approx(1)
    Path("today.txt").write_text("soup\nsushi\n")
    assert "Not on the menu: 'sushi'" in cli(*line, status=1)


@pytest.mark.parametrize("count", [1, 5, 200])
def test_a_new_dish_is_learned_and_harms_no_other(run, count):
    recognizer, questions = Recognizer.load(run), tiny.save_menu(Path("questions"), start=50)
    before = answers(recognizer, questions)
    recognizer.add("pea soup", others(count))
    assert answers(recognizer, others(5, start=400)) == ["pea soup"] * 5
    recognizer.add("soup", others(count, tiny.MENU["soup"]))
    assert answers(recognizer, questions) == before == [name for name in sorted(tiny.MENU) for _ in range(8)]


def test_prototypes_against_numpy(canteen, run):
    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    recognizer, (prototypes,) = Recognizer.load(run), Model.load(Run.open(run)).prototypes
    k, labels = prototypes.constants, prototypes.context.vocabulary.labels
    x = unit(
        recognizer.embed([canteen.folder / "photos" / dish.name for dish in recognizer.menu]).astype(float)
    ).reshape(4, 8, -1)
    texts = prototypes.describe(every := [*labels, labels[0]._replace(object="stew")]).cpu().numpy()
    centre, covariance = x.mean((0, 1)), np.cov((x - x.mean(1, keepdims=True)).reshape(32, -1).T, bias=True)
    root = np.linalg.cholesky(np.linalg.inv(covariance + 3 * np.trace(covariance) / 32 * np.eye(32)))
    t, means = unit(texts - texts[:4].mean(0)), x.mean(1) - centre
    prior = (t - t[:4].mean(0)) * np.linalg.lstsq((t[:4] - t[:4].mean(0)).reshape(-1, 1), means.ravel())[0]
    predicted = prior + t @ t[:4].T @ np.linalg.solve(t[:4] @ t[:4].T + 2 * np.eye(4), means - prior[:4])
    within, between = np.trace(root.T @ covariance @ root), ((means @ root) ** 2).sum(1).mean()
    ranks = (means @ texts[:4].T).argsort(1).argsort(1).diagonal()
    assert float(prototypes.trust) == pytest.approx(max(0, 2 * ranks.mean() / 3 - 1) ** 4, abs=1e-5)
    prototypes.trust.fill_(0.5)
    counts, question = np.array([8, 8, 8, 8, 0]), x[:, 0]
    shrunk = 8 * np.vstack([means, np.zeros(32)]) + 0.5 * k.text_photos * predicted
    lift = np.sqrt(1 + k.lift * within / between / (counts + k.text_photos))
    visual = unit((question - centre) @ root) @ unit(shrunk @ root).T * lift
    directions = prototypes.directions(every)
    found = prototypes.evidence(prototypes.context.numbers(question).float()) @ directions.T
    np.testing.assert_allclose(found.cpu(), visual + 0.5 * k.text_weight * question @ texts.T, atol=0.03)


def test_off_menu_keeps_the_stated_share_and_turns_other_photos_away(run):
    own = tiny.save_menu(Path("questions"), photos=25, start=50)
    kept = {
        keep: np.mean([not p.off_menu for p in Recognizer.load(run, settings={"menu.keep": keep}).predict(own)])
        for keep in (0.5, 0.9)
    }
    assert 0.25 < kept[0.5] < 0.75 < kept[0.9]
    assert all(prediction.off_menu for prediction in Recognizer.load(run).predict(others(5, ("deep-blue", "bar"))))


def test_threads_may_add_and_predict_at_once(canteen, run):
    recognizer, photo = Recognizer.load(run), canteen.folder / "photos/soup/0.png"

    def work(number):
        recognizer.add(f"dish {number}", [example] * (number % 2))
        recognizer.save()
        return answers(recognizer, photo)

    (example,) = others(1)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(24))) == [["soup"]] * 24
    assert len(Recognizer.load(run).menu) == 28


def test_two_recognizers_lose_none_of_each_others_changes(run):
    first, second = Recognizer.load(run), Recognizer.load(run)
    first.add("stew", others(1))
    second.add("Stew", others(1, start=3))
    second.remove("soup")
    first.save()
    second.save()
    for recognizer in (second, Recognizer.load(run)):
        assert {dish.object: dish.photos for dish in recognizer.menu if dish.photos != 8} == {"stew": 2}
        assert len(recognizer.menu) == 4


def test_an_add_encodes_one_text_and_needs_no_tower_later(canteen, run, monkeypatch):
    encoded, encode = [], TextEncoder._encode
    monkeypatch.setattr(TextEncoder, "_encode", lambda self, texts: encoded.append(len(texts)) or encode(self, texts))
    recognizer, files = Recognizer.load(run), set(Path().rglob("*"))
    for number in range(100, 130):
        recognizer.add(f"dish {number}")
        recognizer.save()
    assert len(Recognizer.load(run).predict(canteen.folder / "photos/soup/0.png", top=99)[0].top) == 34
    assert encoded == [1] * 30
    assert set(Path().rglob("*")) - files == {run / "record.sqlite"}


@pytest.mark.parametrize("stage", ["best", "fusion"])
def test_evaluate_counts_what_predict_answers(project, stage):
    run = shutil.copytree(project.train(stage), "copy")
    recognizer, manifest = Recognizer.load(run), Run.open(run).dataset.manifest
    recognizer.add("rival", [project.photo(f"green/ring/{number}.png") for number in range(6)])
    recognizer.save()
    rows = manifest.rows("test")
    predictions = recognizer.predict([manifest.images[row] for row in rows])
    hits = np.array(
        [[g.name == manifest.spelling(manifest.labels[row]) for g in p.top] for row, p in zip(rows, predictions)]
    )
    expected = {"top1": 100 * hits[:, 0].mean(), "top5": 100 * hits.any(1).mean()}
    assert expected["top1"] < 100
    for found in (project.evaluate(run), api.evaluate(run, on=project.table)):
        assert {key: found[key] for key in expected} == pytest.approx(expected)


def test_a_second_collection_is_matched_by_label(run, cli):
    second = tiny.save_menu(Path("second"), photos=3, start=50)
    (second / "soup").rename(second / "SOUP")
    (second / "SOUP/50.png").rename(second / "红烧肉/misfiled.png")
    (second / "SOUP/broken.png").write_text("")
    tiny.draw(second / "sushi/1.png", "deep-blue", "bar")
    found = cli("evaluate", "--run", run, "--on", second, "--detailed", "--json")
    assert (found["photos"], found["unmatched"], found["skipped"], found["top1"]) == (
        12,
        1,
        1,
        pytest.approx(100 * 11 / 12),
    )
    assert {dish["name"]: dish["top1"] for dish in found["dishes"]}["红烧肉"] == 75
    assert found["turned_away"]["others"] == 100


@pytest.mark.parametrize(("noise", "needs_column"), [(0, False), (25, True)])
def test_cross_validation_never_scores_a_photo_with_its_own_group(plain, noise, needs_column):
    """Labels are drawn at random for each group of near copies, so only a leak could predict them."""
    generator, rows = np.random.default_rng(0), ["image,label,group"]
    for group in range(40):
        pixels, label = generator.integers(250, size=(4, 4, 3), dtype=np.uint8), "abcdefghijklmnopqrst"[group % 20]
        for copy in range(3):
            grainy = Image.fromarray(pixels + copy).resize((32, 32)) + generator.normal(0, noise, (32, 32, 3))
            Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(f"{group}-{copy}.png")
            rows.append(f"{group}-{copy}.png,{label},{group}")
    found = []
    for columns in (3, 2):
        plain.table.write_text("\n".join(",".join(row.split(",")[:columns]) for row in rows))
        plain.precompute()
        found.append(plain.evaluate(plain.train("best"))["top1"])
    assert found[0] < 25 and (found[1] > 50 if needs_column else found[1] < 25)


@pytest.mark.parametrize(("dishes", "photos"), [(1, 2), (2, 1), (4, 1), (2, 2)])
def test_the_smallest_menus_reach_an_answer(plain, models, cli, dishes, photos):
    for name in list(tiny.MENU)[:dishes]:
        for number in range(photos):
            tiny.draw(Path("menu", name, f"{number}.png"), *tiny.MENU[name], number)
    # The name outweighs a single photo, and the small text tower is random. So one photo is tried without a tower.
    plain.precompute({"backbone": models / ("clip" if photos > 1 else "vit")}, dataset="menu")
    assert answers(Recognizer.load(api.train("best")), "menu/Pho Bò") == ["Pho Bò"] * photos
    assert cli("evaluate", "--json")["top5"] == (100 if photos > 1 else None)
    assert all(len({Path(image).parent for image in group}) == 1 for group in cli("review", "--json")["duplicates"])


def test_a_test_split_without_validation_is_measured_after_cross_validation(plain, cli):
    tiny.save_menu(Path("menu/Train"))
    tiny.draw(tiny.save_menu(Path("menu/Test"), photos=1, start=50) / "soup/misfiled.png")
    plain.precompute(dataset="menu")
    assert "Cross-validated" in cli("train", "--stage", "best")
    found = cli("evaluate", "--detailed", "--json")
    assert (found["top1"], "cross_validated" in found) == (80, False)
    assert "soup" in cli("evaluate") and cli("evaluate", "--split", "val", "--json")["cross_validated"]


def test_a_change_is_checked_against_the_menu_as_it_is_when_it_is_saved(run):
    first, second = Recognizer.load(run), Recognizer.load(run)
    for recognizer, kept, gone in ((first, "soup", "红烧肉"), (second, "Pho Bò", "Fish & <Chips>")):
        recognizer.rename(kept, "Stew")
        recognizer.remove(gone)
    first.save()
    with pytest.raises(api.PipelineError, match="has 'Stew' already"):
        second.save()
    assert (
        {dish.name for dish in second.menu} == {dish.name for dish in Recognizer.load(run).menu} == {"Stew", "Pho Bò"}
    )

    first = Recognizer.load(run)
    first.remove("Stew")
    second.remove("Pho Bò")
    first.save()
    with pytest.raises(api.PipelineError, match="last dish"):
        second.save()
    first.rename("Pho Bò", "Tofu")
    second.add("tofu", others(1))
    first.save()
    second.save()
    assert [(dish.name, dish.photos) for dish in Recognizer.load(run).menu] == [("Tofu", 9)]


def test_photos_are_told_apart_by_their_bytes(canteen, run):
    recognizer, photo = Recognizer.load(run), canteen.folder / "photos/soup/0.png"
    recognizer.add("soup", [photo, photo.read_bytes()])
    assert {dish.photos for dish in recognizer.menu} == {8}
    recognizer.add("soup", photo.read_bytes() + b"another file, with the same vector")
    assert {dish.name: dish.photos for dish in recognizer.menu}["soup"] == 9


@pytest.mark.parametrize(("dish", "photos"), [("soup", 11), ("pea stew", 3)])
def test_a_removed_dish_comes_back_with_its_photos(run, cli, dish, photos):
    for words in (["add", dish, *others(3)], ["rename", dish, "Special"], ["remove", "special"], ["add", "Special"]):
        menu = cli("menu", *words, "--run", run, "--json")
    assert {each["name"]: each["photos"] for each in menu}["Special"] == photos


def test_photos_that_were_given_can_be_withdrawn(canteen, cli):
    run, photos = shutil.copytree(canteen.train("best"), "run"), others(4)
    before = Recognizer.load(run).predict(photos)

    def soup(*words, **options):
        return {dish["name"]: dish["photos"] for dish in cli("menu", *words, "--run", run, "--json", **options)}["soup"]

    assert soup("add", "soup", *photos[:3]) == 11
    assert soup("off-menu", *photos[2:]) == 10
    assert soup("withdraw", photos[0]) == 9
    assert "was not given to" in cli("menu", "withdraw", photos[0], "--run", run, status=1)
    assert soup("withdraw", "--dish", "Off Menu") == 9
    assert soup("withdraw", "--dish", "soup") == 8
    assert Recognizer.load(run).predict(photos) == before


def test_an_unfamiliar_photo_is_unsure_long_before_it_is_off_the_menu(canteen):
    own = tiny.save_menu(Path("own"), photos=10, start=50)
    plain, doubting = (
        Recognizer.load(canteen.train("best"), settings={"menu.sure": sure}).predict(own) for sure in (None, 0.5)
    )
    assert [found.top[0].name for found in plain] == [found.top[0].name for found in doubting]
    assert [found.off_menu for found in plain] == [found.off_menu for found in doubting]
    assert not any(found.unsure for found in plain)
    assert 10 <= sum(found.unsure for found in doubting) <= 30 and sum(found.off_menu for found in doubting) <= 4
