"""Bills for trays, from labels to an export."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import logit

from pipeline import api
from pipeline.encoders.backbones import find_backbone
from pipeline.features.cache import Cache
from pipeline.features.crops import CropEncoder
from pipeline.features.source import ShardSource
from pipeline.methods.locate import held_out
from pipeline.methods.locate.looks import Emptiness
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.scoring.calibration import Calibration, lowest_cut
from pipeline.serving.corrections import CorrectionStore
from pipeline.serving.live import LiveExport
from pipeline.utils.hardware import Hardware
from pipeline.workflows.evaluator import Evaluator
from tests import tiny

PHO, PORK, FISH, CORN = tiny.PORTIONS


def quarter(box):
    near = [abs(np.subtract(box, each)).max() <= 8 for each in tiny.QUARTERS]
    return near.index(True) if any(near) else box


def quarter_around(box):
    return int(box[0] + box[2] > 64) + 2 * int(box[1] + box[3] > 48)


def predict(recognizer, dishes, **options):
    return recognizer.predict(tiny.draw_tray(Path("tray.png"), dishes, 999), **options)[0]


def items(recognizer, dishes, **options):
    """The names and quarters of what is found on a new tray. Unknown food is named "?"."""
    found = predict(recognizer, dishes, **options)
    assert found.off_menu == (not found.items) and sum(found.counts.values()) == len(found.items)
    assert found.unsure or not found.unknown
    named = [*((item.name, item.box) for item in found.items), *(("?", food.box) for food in found.unknown)]
    return sorted(((name, quarter(box)) for name, box in named), key=str)


def test_it_finds_each_portion_and_none_on_an_empty_tray(trays):
    recognizer = api.Recognizer.load(trays.run)
    assert items(recognizer, [PHO, None, FISH, PORK]) == [(FISH, 2), (PHO, 0), (PORK, 3)]
    assert items(recognizer, []) == []
    assert not predict(recognizer, [PHO, None, FISH, PORK]).unsure


def test_a_portion_whose_crop_reads_as_an_empty_dish_is_left_off_a_bill_that_is_unsure(trays, monkeypatch):
    recognizer = api.Recognizer.load(trays.run)
    assert not predict(recognizer, [PHO, None, FISH]).unsure
    # The photo is one vector, and its crops are several.
    monkeypatch.setattr(Emptiness, "forward", lambda _, vectors: torch.full([len(vectors)], float(len(vectors) == 1)))
    found = predict(recognizer, [PHO, None, FISH])
    assert found.unsure and not found.items


@pytest.mark.parametrize("dataset", ["yolo", "lists.csv"])
def test_it_counts_equal_neighbours(trays, dataset):
    run = trays.train("locate", {"dataset": trays.folder / dataset})
    recognizer = api.Recognizer.load(run)
    assert items(recognizer, [None, PHO, PHO, None]) == [(PHO, 1), (PHO, 2)]
    assert predict(recognizer, [PHO, PHO, None, FISH]).counts == {PHO: 2, FISH: 1}


def test_food_that_is_not_on_the_menu_is_unknown_and_stops_the_tray(trays):
    recognizer = api.Recognizer.load(trays.run)
    assert items(recognizer, [PHO, None, None, CORN]) == [("?", 3), (PHO, 0)]
    assert items(recognizer, [PHO, None, FISH, None], only=[FISH.upper()]) == [("?", 0), (FISH, 2)]


def test_our_own_food_is_seldom_unknown(trays):
    for seed in range(100):
        dishes = np.random.default_rng(seed).permutation([PHO, FISH, PORK, None, None])[:4].tolist()
        tiny.draw_tray(Path(f"new/{seed}.png"), dishes, 1000 + seed)
    assert sum(bool(each.unknown) for each in api.Recognizer.load(trays.run).predict("new")) < 20


def test_folders_of_single_dishes_are_enough_and_no_edge_is_cropped(plain, models):
    for name in (PHO, PORK, FISH):
        for number in range(8):
            tiny.draw_tray(Path(f"photos/{name}/{number}.png"), [None] * (number % 4) + [name], number)
    plain.precompute(dataset="photos")  # With CLIP, which crops.
    run = plain.train("locate")
    assert items(api.Recognizer.load(run), [PHO, None, None, PORK]) == [(PHO, 0), (PORK, 3)]
    assert plain.evaluate(run)["f1"] > 90


def test_boxes_are_in_the_upright_photos_pixels(trays):
    picture = Image.open(tiny.draw_tray(Path("a.png"), [None, PHO])).resize((640, 480))
    (exif := Image.Exif())[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save("turned.jpg", exif=exif)
    for found in api.Recognizer.load(trays.run).predict(["turned.jpg", Image.open("turned.jpg")]):
        assert [item.box for item in found.items] == [pytest.approx([320, 0, 640, 240], abs=50)]


def test_the_menu_works_on_trays_and_outlives_the_run(trays, cli):
    run = shutil.copytree(trays.run, "run")
    with pytest.raises(api.PipelineError, match="needs an example photo"):
        api.Recognizer.load(run).add(CORN)
    photos = [tiny.draw_tray(Path(f"corn{number}.png"), [CORN] * 4, number) for number in range(3)]
    cli("menu", "add", CORN, *photos, "--run", run)
    cli("menu", "remove", PORK, "--run", run)
    cli("menu", "rename", PHO, "Soup", "--run", run)
    expected = [("?", 2), ("Soup", 0), (CORN, 1)]
    assert items(api.Recognizer.load(run), [PHO, CORN, PORK, None]) == expected
    runs = shutil.copytree(trays.runs, "runs")
    cli("train", "--stage", "locate", "--config", trays.config, "--cache", trays.cache, "--runs", runs, "--out", run)
    assert items(api.Recognizer.load(run), [PHO, CORN, PORK, None]) == expected
    assert {dish["name"] for dish in trays.evaluate(run, detailed=True)["dishes"] if dish["photos"]} == {"Soup", FISH}


def test_the_figures_come_from_fits_that_never_saw_the_photo_and_wrong_bills_stop_every_tray(trays):
    rows, generator = (trays.folder / "lists.csv").read_text().splitlines()[1:], np.random.default_rng(0)
    lines = [
        f"{trays.folder / image},{'|'.join(generator.choice(list('abcdef'), dishes.count('|') + 1, False))}"
        for image, dishes in (row.split(",") for row in rows)
        if dishes
    ]
    Path("random.csv").write_text("\n".join(["image,labels", *lines]))
    eager = {"steps": 300, "lr": 0.3, "dropout": 0}
    found = trays.evaluate(run := trays.train("locate", {"dataset": "random.csv", "locate": eager}))
    assert found["f1"] < 50 and found["bill"] < 20 and (found["unattended"], found["unattended_right"]) == (0, None)
    assert all(each.unsure for each in api.Recognizer.load(run).predict(trays.folder / "yolo/images"))


def test_evaluate_gives_the_figures_that_training_gave(trays):
    found = trays.evaluate(run := trays.run)
    assert found.pop("cross_validated") and found == pytest.approx(Run.open(run).about.val)
    assert min(found["bill"], found["f1"], found["whole"], found["map50"]) > 85


def test_a_training_photo_that_is_added_to_the_menu_does_not_answer_for_itself(trays):
    run, row = shutil.copytree(trays.run, "run"), 1
    photo, recognizer = Run.open(run).dataset.manifest.images[row], api.Recognizer.load(run)
    recognizer.add("rival", [photo])
    recognizer.save()
    evaluator = Evaluator(Run.open(run), Cache(trays.cache))
    rows, graded = evaluator.graded("test")
    held_out = graded.answers.prediction(rows.tolist().index(row), "", recognizer.menu)
    live, fair = ({g.name: g.probability for g in found.top} for found in (recognizer.predict(photo)[0], held_out))
    assert live["rival"] > 1000 * fair["rival"]


def assert_same_bill(found, expected):
    assert (found.counts, found.unsure, found.off_menu) == (expected.counts, expected.unsure, expected.off_menu)
    assert found.confidence == pytest.approx(expected.confidence, abs=0.05)
    ours, theirs = (np.reshape([each.box for each in side.items + side.unknown], (-1, 4)) for side in (found, expected))
    assert len(ours) == len(theirs) and all(abs(theirs - box).max(1).min() <= 2 for box in ours)


def test_an_export_answers_as_the_run_does(trays):
    api.export(run := trays.run, "out", cache=trays.cache)
    live, recognizer = LiveExport(Path("out"), 10**6), api.Recognizer.load(run)
    for dishes, only in (([PHO, FISH, None, PORK], ()), ([], ()), ([PHO, None, None, CORN], ()), ([PHO, FISH], [FISH])):
        expected = predict(recognizer, dishes, only=only or None)
        assert_same_bill(live.predict(Path("tray.png").read_bytes(), "", 5, only), expected)
    pixels = np.stack([live.read(path.read_bytes()).pixels for path in sorted(trays.folder.glob("yolo/images/?.png"))])
    together, alone = live.exported.run(pixels), live.exported.run(pixels[3:4])
    assert [each.shape for each in together] == [(10, 3), (10,), (10, 32, 4), (10, 32, 4)]
    assert together[1].tolist() == [number % 4 == 0 for number in range(10)]
    np.testing.assert_allclose(together[2][3, :3], alone[2][0, :3], atol=1e-3)


def test_a_crop_is_encoded_once_and_outlives_a_prune(trays, cli, monkeypatch):
    cache = shutil.copytree(trays.cache, "cache")
    api.precompute(trays.folder / "yolo", settings=trays.settings)
    cli("cache", "prune", "--yes")
    monkeypatch.setattr(CropEncoder, "_encode", None)
    assert api.evaluate(api.train("locate", cache=cache, settings=trays.settings))["bill"] > 85


def test_a_corrected_tray_gets_its_bill_with_counts_and_no_other_tray_does(trays, cli):
    line = ["learn", trays.folder / "yolo", "fixed", "--out", "model", "--config", trays.config, "--json"]
    store, wrong = CorrectionStore(Path("fixed"), 10**9), [PORK, PORK, FISH]
    Image.open(tiny.draw_tray(Path("a.png"), [PHO, FISH], 500)).resize((640, 480)).save("corrected.png")
    store.store(Path("corrected.png").read_bytes(), "PNG", wrong)
    for number in range(3):
        store.store(
            tiny.draw_tray(Path("b.png"), [None] * number + [PHO, CORN], number).read_bytes(), "PNG", [PHO, CORN]
        )
    learned = cli(*line)
    dishes = {dish["name"]: dish for dish in learned["bills"]["dishes"]}
    assert dishes[PORK]["missed"] >= 2 and learned["after"] == pytest.approx(learned["bills"]["bill"])
    assert json.loads(Path("model/history.jsonl").read_text())["figure"] == "bill"
    Image.open("corrected.png").resize((320, 240)).save("copy.jpg", quality=90)
    live, recognizer = LiveExport(Path("model"), 10**6), api.Recognizer.load("model")
    for photo in ("corrected.png", "copy.jpg"):
        for found in (recognizer.predict(photo)[0], live.predict(Path(photo).read_bytes(), "", 5)):
            assert found.counts == {PORK: 2, FISH: 1} and found.confidence > 0.9
    assert predict(recognizer, [PHO, FISH]).counts == {PHO: 1, FISH: 1}
    assert items(recognizer, [PHO, CORN]) == [(PHO, 0), (CORN, 1)]


def test_a_correction_beside_strange_food_boxes_the_real_portions_and_keeps_the_warning(trays, cli):
    store, bills = CorrectionStore(Path("fixed"), 10**9), {}
    for number, (shown, bill) in enumerate(
        [
            ([CORN, PHO, PHO, None], [PHO, PHO]),
            ([FISH, None, PORK, CORN], [FISH, PORK, PORK]),
            ([None, CORN, PHO, FISH], [PORK, FISH]),
        ]
    ):
        store.store(tiny.draw_tray(photo := Path(f"{number}.png"), shown, 600 + number).read_bytes(), "PNG", bill)
        bills[photo] = Counter(bill)
    cli("learn", trays.folder / "yolo", "fixed", "--out", "model", "--config", trays.config)
    recognizer = api.Recognizer.load("model")
    answers = recognizer.predict(list(bills))
    assert [each.counts for each in answers] == list(bills.values()) and all(each.unsure for each in answers)
    assert [[quarter(food.box) for food in each.unknown] for each in answers] == [[0], [3], [1]]
    assert [sorted((item.name, quarter_around(item.box)) for item in each.items) for each in answers] == [
        [(PHO, 1), (PHO, 2)],
        [(FISH, 0), (PORK, 2), (PORK, 2)],
        [(FISH, 3), (PORK, 2)],
    ]
    assert items(recognizer, [CORN, None, None, FISH]) == [("?", 0), (FISH, 3)]


@pytest.mark.parametrize("close", [True, False])
def test_a_canteen_that_learned_single_dishes_goes_on_with_boxed_trays(trays, cli, close):
    for name in (PHO, PORK, FISH):
        for number in range(8):
            shown = [name] * 4 if close else [None] * (number % 4) + [name]
            tiny.draw_tray(Path(f"photos/{name}/{number}.png"), shown, 700 + number)
    flags = ["--out", "model", "--config", trays.config, "--json"]
    assert cli("learn", "photos", *flags)["after"] == 100
    learned = cli("learn", "photos", trays.folder / "yolo", *flags)
    assert learned["replaced"] and learned["after"] > 90
    assert items(api.Recognizer.load("model"), [PHO, None, FISH, PORK]) == [(FISH, 2), (PHO, 0), (PORK, 3)]


def test_a_first_model_of_trays_is_not_faulted_for_counting_what_a_folder_only_named(trays, cli):
    for name in (PHO, PORK, FISH):
        for number in range(12):
            shown = [name, None, None, name] if number % 2 else [None, name]
            tiny.draw_tray(Path(f"photos/{name}/{number}.png"), shown, 700 + number)
    flags = ["--out", "model", "--config", trays.config]
    assert "Top-1 before: not known. After: 100.0." in cli("learn", "photos", *flags)
    assert "Top-1 before: 100.0. After: 100.0." in cli("learn", "photos", trays.folder / "yolo", *flags)
    assert api.Recognizer.load("model").predict(f"photos/{FISH}/1.png")[0].counts == {FISH: 2}
    tiny.draw_tray(Path(f"photos/{PHO}/new.png"), [PHO], 900)
    said = cli("learn", "photos", trays.folder / "yolo", *flags)
    assert "Bills right before" in said and "model holds the new model" in said


def test_learn_says_how_many_more_trays_it_needs(trays, cli):
    tiny.save_trays(Path("few"), 20)
    said = cli("learn", "few/yolo", "--out", "model", "--config", trays.config)
    needed = Run.open("model").about.chosen["trays_needed"]
    assert 32 - 15 <= needed <= 32 and f"at least {needed:.0f} more" in said and "invented" in said
    assert predict(api.Recognizer.load("model"), [PHO, FISH]).unsure


def test_learn_chooses_the_backbones_for_trays_unless_one_is_named(trays, models, monkeypatch):
    monkeypatch.setattr("pipeline.workflows.learn.command.TRAY_BACKBONES", f"{models / 'vit'}+{models / 'siglip'}")
    tiny.save_trays(Path("few"), 20)
    settings = {"locate": tiny.LOCATE}
    both = api.learn("few/yolo", "both", settings=settings)
    one = api.learn("few/yolo", "one", backbone=models / "vit", settings=settings)
    assert [len(Run.open(each.run).about.backbones) for each in (both, one)] == [2, 1]
    (recognizer := api.Recognizer.load("both")).add("green bar")
    assert recognizer.menu[-1].name == "green bar" and items(recognizer, [None, PHO]) == [(PHO, 1)]


def test_the_confidence_is_that_of_the_calibration_that_was_fitted(trays, monkeypatch):
    def answer(calibration, runs):
        monkeypatch.setattr("pipeline.methods.locate.held_out.calibrate_bills", lambda *_: (calibration, 0))
        run = trays.train("locate", {"locate": {"steps": 0, "folds": 2}}, runs=Path(runs))
        return predict(api.Recognizer.load(run), [PHO, FISH])

    plain, moved = answer(Calibration(0, 1, 0.01), "plain"), answer(Calibration(-3, 4, 0.99), "moved")
    assert logit(moved.confidence) == pytest.approx((logit(plain.confidence) - 3) / 4, abs=1e-3)
    assert (plain.unsure, moved.unsure) == (False, True)


@pytest.mark.parametrize(("right", "published"), [(19, True), (18, False)])
def test_a_promise_that_the_held_out_trays_break_is_not_published(trays, monkeypatch, cli, right, published):
    monkeypatch.setattr("pipeline.methods.locate.held_out.calibrate_bills", lambda *_: (Calibration(0, 1, 0.01), 0))
    monkeypatch.setattr("pipeline.methods.locate.model.unattended", lambda *_: np.arange(20) < right)
    tiny.save_trays(Path("few"), 12)
    said = cli("learn", "few/yolo", "--out", "model", "--config", trays.config)
    assert (Model.load(Run.open("model")).calibration.threshold < 1) == published
    assert ("were right (90%)" in said) != published and "at least" not in said


@pytest.mark.parametrize("wrong", [1, 2, 5])
def test_the_cut_meets_every_sure_bill_however_many_of_them_the_other_folds_odds_get_wrong(monkeypatch, wrong):
    """The fitted odds keep the promise with no bill to spare, so without any one right bill they would not."""
    places = np.arange(140)
    confidence, right = np.linspace(0.999, 0.9, 140) - 0.1 * (places >= 59), (places != 10) & (places < 59)
    bills = {"whole": right, "others": (places >= wrong) & (places < 59)}
    monkeypatch.setattr(held_out, "tried", lambda folds: held_out.Tried(confidence, bills[folds[0][1]], places >= 0))
    whole = held_out.HeldOutBills("whole", Calibration(threshold=lowest_cut(confidence, right, 0.95)[0]), 0, right)
    fold = SimpleNamespace(held=SimpleNamespace(dishes=places))
    passed = held_out.unattended([(fold, "others", Calibration())], whole, 0.95)
    assert passed.tolist() == [False] * wrong + [True] * (59 - wrong)


def test_its_csv_loads_as_a_table_of_trays(trays, cli):
    Path("guessed.csv").write_text(cli("predict", trays.folder / "yolo/images", "--run", trays.run, "--csv"))
    tables = ("guessed.csv", trays.folder / "lists.csv")
    assert len({str(cli("check", "--dataset", table, "--json")["labels"]) for table in tables}) == 1


def test_what_cannot_work_is_refused(trays, canteen):
    with pytest.raises(api.PipelineError, match="Train --stage locate"):
        trays.train("best")
    with pytest.raises(api.PipelineError, match="several dishes"):
        canteen.evaluate(canteen.train("best"), on=trays.folder / "lists.csv")
    with pytest.raises(api.PipelineError, match="one by one"):
        api.Recognizer.load(trays.run).predict(trays.folder / "yolo/images/1.png", transductive=True)
    api.precompute(trays.folder / "yolo", settings=trays.settings | {"tokens.grid": 2})
    with pytest.raises(api.PipelineError, match="needs every patch"):
        api.train("locate")


def test_a_crop_that_one_backbone_has_encoded_is_not_taken_for_anothers(trays, models):
    dataset, hardware = Run.open(trays.run).dataset, Hardware.find("cpu")
    source, box = (
        ShardSource(Cache(Path(shutil.copytree(trays.cache, "cache"))), dataset, [0], hardware),
        [[0, 0, 0.5, 0.5]],
    )
    backbones = [find_backbone(str(models / name)) for name in ("vit", "siglip")]
    one, other = (CropEncoder(b, lambda b=b: b, "float32", hardware)(source, [0], torch.tensor(box)) for b in backbones)
    assert one.shape == other.shape and not torch.allclose(one, other, atol=0.1)
