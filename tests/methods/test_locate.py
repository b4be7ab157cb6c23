"""Several dishes in a photo, from labels to an export."""

import shutil
from itertools import combinations, product
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from scipy.special import expit, logit
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss, roc_curve

from pipeline import api
from pipeline.data.images import load_image
from pipeline.data.manifest import Label, Portion
from pipeline.features.cache import Cache
from pipeline.methods.locate.mixture import Mixture, PatchLabels, affine
from pipeline.model.run import Run
from pipeline.model.first_tray_head import Fold, deal_trays
from pipeline.scoring.calibration import Calibration, calibrate_trays
from pipeline.scoring.graded import GradedTrays, Shown, map50
from pipeline.scoring.prediction import Answers, FoundPortion, find_portions
from pipeline.serving.exported import Exported
from pipeline.workflows.evaluator import Evaluator
from tests import tiny

PHO, PORK, FISH, CORN = tiny.PORTIONS


def items(recognizer, dishes, **options):
    """The names and quarters of what is found on a new tray."""
    (found,) = recognizer.predict(tiny.draw_tray(Path("tray.png"), dishes, 999), **options)
    assert found.off_menu == (not found.items)
    near = [[abs(np.subtract(item.box, box)).max() <= 6 for box in tiny.QUARTERS] for item in found.items]
    return sorted((item.name, each.index(True) if any(each) else item.box) for item, each in zip(found.items, near))


@pytest.mark.parametrize("dataset", ["yolo", "lists.csv"])
def test_it_finds_each_portion_and_none_on_an_empty_tray(trays, dataset):
    recognizer = api.Recognizer.load(trays.train("locate", {"dataset": trays.folder / dataset}))
    assert items(recognizer, [PHO, None, FISH, PORK]) == [(FISH, 2), (PHO, 0), (PORK, 3)]
    assert items(recognizer, [None, PHO, PHO, None]) == [(PHO, 1), (PHO, 2)]
    assert items(recognizer, []) == []
    assert items(recognizer, [PHO, None, FISH, PORK], only=[FISH.upper()]) == [(FISH, 2)]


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
    cli("train", "--stage", "locate", "--config", trays.config, "--seed", 1, "--cache", trays.cache, "--out", run)
    assert items(api.Recognizer.load(run), [PHO, CORN, None, PORK]) == [("Soup", 0), (CORN, 1)]
    assert {dish["name"] for dish in trays.evaluate(run, detailed=True)["dishes"]} == {"Soup", FISH}


def test_the_figures_come_from_fits_that_never_saw_the_photo(trays):
    rows, generator = (trays.folder / "lists.csv").read_text().splitlines()[1:], np.random.default_rng(0)
    lines = [
        f"{trays.folder / row.split(',')[0]},{'|'.join(generator.choice(list('abcdef'), 2, False))}" for row in rows
    ]
    Path("random.csv").write_text("\n".join(["image,labels", *lines]))
    run = trays.train("locate", {"dataset": "random.csv", "locate": {"steps": 300, "lr": 0.3, "dropout": 0}})
    found = [
        {item.name for item in each.items} for each in api.Recognizer.load(run).predict(trays.folder / "yolo/images")
    ]
    assert trays.evaluate(run)["f1"] < 45 and len(found) == 60
    right = trays.evaluate(trays.run)
    assert right["cross_validated"] and min(right["f1"], right["whole"], right["map50"]) > 90


def test_a_training_photo_that_is_added_to_the_menu_does_not_answer_for_itself(trays):
    def answer():
        rows, graded = Evaluator(Run.open(run), Cache(trays.cache)).graded("test")
        return graded.answers.probabilities[rows.tolist().index(row)].tolist()

    run = shutil.copytree(trays.run, "run")
    manifest = Run.open(run).dataset.manifest
    row = max(range(len(manifest)), key=lambda row: len(manifest.shown(row)))
    before, recognizer = answer(), api.Recognizer.load(run)
    recognizer.add("rival", [manifest.images[row]])
    recognizer.save()
    assert "rival" in {item.name for item in recognizer.predict(manifest.images[row])[0].items}
    assert answer() == pytest.approx([*before, 0], abs=1e-6)


def test_an_export_answers_as_the_run_does(trays):
    api.export(trays.run, "out", cache=trays.cache)
    exported, photo = Exported.open(Path("out")), tiny.draw_tray(Path("a.png"), [PHO, FISH, None, PHO])
    about = exported.description
    outputs = exported.run(np.stack([about.frame.cut(load_image(str(photo)))[0]] * 3))
    found = Answers.of(*outputs, unsure_below=about.unsure_below).prediction(2, "", about.dishes, (64, 48))
    (expected,) = api.Recognizer.load(trays.run).predict(photo)
    assert [each.shape for each in outputs] == [(3, 3), (3,), (3, 3, 2, 4, 4)] and len(found.items) == 3
    for ours, theirs in zip(*(sorted(each.items, key=lambda item: item.box) for each in (found, expected))):
        assert [*ours.box, 20 * ours.probability] == pytest.approx([*theirs.box, 20 * theirs.probability], abs=1)


def test_learn_chooses_it_and_takes_corrected_trays(trays, cli):
    line = ["learn", trays.folder / "lists.csv", "fixed", "--out", "model", "--config", trays.config, "--json"]
    Path("fixed").mkdir()
    first = cli(*line)
    for dish, number in product((PHO, CORN), range(3)):
        tiny.draw_tray(Path("fixed", dish, f"{number:032}.png"), [None] * number + [PHO, CORN], number)
    second = cli(*line)
    assert Path(first["run"]).name.startswith("locate") and min(first["after"], second["before"], second["after"]) > 90
    assert items(api.Recognizer.load(second["run"]), [PHO, CORN]) == [(PHO, 0), (CORN, 1)]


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


def test_with_every_patch_labelled_the_mixture_is_linear_discriminant_analysis():
    torch.manual_seed(0)
    truth = torch.arange(90) % 3
    patches = torch.randn(90, 4, 5) @ torch.randn(5, 5) + 2 * torch.randn(3, 5)[truth, None]
    labels, mixture = PatchLabels(truth[:, None], torch.ones(90, 4, 1), torch.zeros(90, 1)), Mixture()
    mixture.fit(patches, labels, 3, 2, 0, 5)
    expected = LinearDiscriminantAnalysis("lsqr").fit(patches.flatten(0, 1), truth.repeat_interleave(4))
    found = affine(patches, mixture.weights(mixture.means, mixture.log_shares)).softmax(-1).flatten(0, 1)
    np.testing.assert_allclose(found, expected.predict_proba(patches.flatten(0, 1)), atol=2e-3)


@given(st.lists(st.integers(0, 40), min_size=2, max_size=2, unique=True), st.integers(0, 15))
def test_a_box_covers_its_area_and_is_found_again(sides, top):
    box, dish = (min(sides) / 40, top / 40, max(sides) / 40, 0.9), Label("", "a")
    covered = PatchLabels.of([[Portion(dish, box)]], {dish: 0}, 10).allowed[0, :, 1].numpy()
    assert covered.mean() == pytest.approx((box[2] - box[0]) * (box[3] - box[1]), abs=1e-5)
    (found,) = find_portions(np.ones(1), np.tile(covered.reshape(10, 10), (1, 2, 1, 1)))
    assert found.box == pytest.approx(box, abs=0.02 if box[2] - box[0] >= 0.3 else 0.08)


@given(st.integers(0, 1000))
def test_regions_are_connected_components(seed):
    cells = np.random.default_rng(seed).random((8, 8)) > 0.6
    labels, _ = ndimage.label(cells)
    sizes = np.bincount(labels.ravel())[1:].clip(max=8)
    boxes = [(x.start / 8, y.start / 8, x.stop / 8, y.stop / 8) for y, x in ndimage.find_objects(labels)]
    expected = sorted(box for box, size in zip(boxes, sizes) if 2 * size >= sizes.max())
    np.testing.assert_allclose(
        sorted(each.box for each in find_portions(np.ones(1), np.tile(cells, (1, 2, 1, 1)))), expected
    )


def test_a_faint_echo_is_no_second_portion():
    outline = np.diag([1.0, 0, 1, 0, 1])
    found = find_portions(np.array([0.9]), np.stack([outline, outline * [2, 0, 10, 0, 8]])[None])
    assert [(each.probability, each.box[0]) for each in found] == [
        pytest.approx((0.9, 0.4)),
        pytest.approx((0.72, 0.8)),
    ]


def test_f1_and_map_match_independent_computations():
    generator = np.random.default_rng(0)
    probabilities, shown = generator.random((30, 4)), generator.random((30, 4)) > 0.5
    answers = Answers.of(probabilities, np.zeros(30), np.ones((30, 4, 2, 2, 2)), unsure_below=0)
    truth = np.fromiter(([Shown(dish, None) for dish in np.flatnonzero(row)] for row in shown), object)
    found = GradedTrays(answers, truth).metrics()
    assert found["f1"] == pytest.approx(100 * f1_score(shown, probabilities >= 0.5, average="micro"))
    assert (
        found["whole"] == pytest.approx(100 * (shown == (probabilities >= 0.5)).all(1).mean()) and "map50" not in found
    )
    left, right, wide = (0, 0, 0.4, 1), (0.6, 0, 1, 1), (0, 0, 0.81, 1)
    answered = [
        [FoundPortion(0, 0.9, left), FoundPortion(0, 0.8, wide), FoundPortion(2, 0.9, left)],
        [FoundPortion(0, 0.7, right)],
    ]
    # Dish 0 has precision 1 up to half its recall and 2/3 from there. Dish 1 is never found.
    expected = 100 * (51 + 50 * 2 / 3) / 101 / 2
    assert map50(answered, [[Shown(0, left), Shown(1, left)], [Shown(0, right)]]) == pytest.approx(expected)
    assert map50([[]], [[Shown(0, left)]]) == 0


def test_calibration_recovers_a_known_bias_and_temperature():
    generator = np.random.default_rng(0)
    scores = generator.normal(0, 4, (1000, 20))
    found = calibrate_trays(scores, generator.random(scores.shape) < 1 / (1 + np.exp(-(scores + 1.5) / 2)))
    assert (found.bias, found.temperature) == pytest.approx((1.5, 2), rel=0.1)


def test_the_calibration_of_trays_finds_the_true_odds_and_parts_right_from_wrong():
    generator = np.random.default_rng(0)
    scores = generator.normal(0, 8, (4000, 5))
    shown = generator.random(scores.shape) < expit((scores - 3) / 2)
    shown, scores = shown[shown.sum(1) != 1], scores[shown.sum(1) != 1]
    found, expected = (
        calibrate_trays(scores, shown),
        LogisticRegression(C=1e6).fit(scores.reshape(-1, 1), shown.ravel()),
    )
    slope, intercept = expected.coef_[0, 0], expected.intercept_[0]
    assert (found.bias, found.temperature) == pytest.approx((intercept / slope, 1 / slope), rel=0.02)
    probabilities = expit((scores + found.bias) / found.temperature)
    right = ((probabilities >= 0.5) == shown).all(1)
    wrongly_sure, rightly_sure, cuts = roc_curve(right, (0.5 + abs(probabilities - 0.5)).min(1))
    assert found.threshold == pytest.approx(cuts[(rightly_sure - wrongly_sure).argmax()], abs=1e-3)


def test_predict_gives_the_probabilities_of_the_calibration_that_was_fitted(trays, monkeypatch):
    def log_odds(calibration, runs):
        monkeypatch.setattr("pipeline.model.first_tray_head.calibrate_trays", lambda *_: calibration)
        settings = {"dataset": trays.folder / "lists.csv", "locate": {"steps": 0, "folds": 2}}
        recognizer = api.Recognizer.load(trays.train("locate", settings, runs=Path(runs)))
        (found,) = recognizer.predict(tiny.draw_tray(Path("tray.png"), [PHO, FISH], 999))
        return logit([guess.probability for guess in found.top]), found.unsure

    plain, unsure = log_odds(Calibration(bias=0, temperature=100, threshold=0.5), "plain")
    moved, all_unsure = log_odds(Calibration(bias=30, temperature=200, threshold=1), "moved")
    assert moved == pytest.approx((100 * plain + 30) / 200, abs=1e-3)
    assert (unsure, all_unsure) == (False, True)


def test_a_tray_is_as_sure_as_its_least_sure_dish_whether_that_is_there_or_not():
    probabilities = np.array([[0.99, 0.81, 0.19], [0.99, 0.79, 0.01], [0.99, 0.99, 0.21], [0.01, 0.01, 0.01]])
    answers = Answers.of(probabilities, np.zeros(4), np.ones((4, 3, 2, 2, 2)), unsure_below=0.8)
    assert answers.unsure.tolist() == [False, True, True, False]


@given(st.lists(st.sets(st.sampled_from("abcdefg"), min_size=2), min_size=60, max_size=60), st.integers(40, 59))
def test_a_combination_stays_in_one_fold_and_a_correction_moves_no_tray(trays, filed):
    lists, names = (
        [list(pair) for pair in combinations("abcdef", 2)] + list(map(sorted, trays)),
        list(map(str, range(75))),
    )
    corrections = np.arange(75) >= filed
    dealt = deal_trays(lists, names, corrections, 3)
    assert len(set(zip(map(tuple, lists), dealt))) == len(set(map(tuple, lists))) and set(dealt) == {0, 1, 2}
    assert deal_trays(lists[:-1], names[:-1], corrections[:-1], 3).tolist() == dealt[:-1].tolist()


def test_the_lists_correct_what_the_mixture_gets_wrong(trays):
    def loss(steps):
        run = Run.open(
            trays.train(
                "locate",
                {
                    "dataset": trays.folder / "lists.csv",
                    "locate": {"steps": steps, "folds": 2, "lr": 0.1, "agreement": 0},
                },
            )
        )
        evaluator = Evaluator(run, Cache(trays.cache))
        fold = Fold(evaluator.examples(evaluator.manifest.rows("train")), evaluator.model.method)
        return log_loss(fold.shown.ravel(), expit(fold.scores.astype(float)).ravel())

    assert loss(40) < loss(0) / 2
