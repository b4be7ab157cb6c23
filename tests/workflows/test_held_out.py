"""What a run says of itself comes from photos that chose nothing."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest

from pipeline.api import PipelineError, Recognizer
from pipeline.methods.best.blend import Best
from pipeline.methods.closed_form import ClosedForm
from pipeline.model import held_out
from pipeline.model.run import Run
from pipeline.scoring.calibration import score_held_out
from tests import tiny


def noise(count):
    for number, pixels in enumerate(np.random.default_rng(0).integers(255, size=(count, 4, 4, 3), dtype=np.uint8)):
        Image.fromarray(pixels).resize((32, 32)).save(f"{number}.png")


def label(table, labels):
    table.write_text("\n".join(["image,label", *(f"{number}.png,{name}" for number, name in enumerate(labels))]))


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1), st.integers(2, 5), st.booleans())
def test_no_fit_sees_a_photo_that_it_is_asked_about(rows, folds, whole):
    truth, groups = np.array(rows).T
    parts = score_held_out(lambda *both: both, truth, list(map(str, groups)), folds, whole_classes=whole)
    for rest, asked in parts:
        assert not set(rest) & set(asked)
        assert whole or (set(truth[asked]) <= set(truth[rest]) and not set(groups[rest]) & set(groups[asked]))


@pytest.mark.parametrize(("stage", "kind"), [("best", Best), ("closed-form", ClosedForm)])
def test_each_photo_is_scored_by_a_whole_fit_that_never_had_it(canteen, stage, kind, monkeypatch):
    fit, fitted = kind.fit, []
    monkeypatch.setattr(kind, "fit", lambda self, data: fitted.append((self, data.train)) or fit(self, data))
    run = Run.open(canteen.train(stage, runs=Path("runs")))
    saved, (_, every), folds = run.tensors("held_out"), fitted[0], fitted[1:]
    assert sorted(saved["rows"].tolist()) == list(range(32))
    for method, rest in folds:
        asked = ~np.isin(saved["rows"], rest.source.rows)
        assert 6 <= asked.sum() <= 7
        scorer = held_out.Scorer(method, run.about.vocabulary.labels)
        np.testing.assert_allclose(
            saved["scores"][asked], scorer.matrix(every.source.subset(saved["rows"].numpy()[asked])), atol=1e-4
        )
    assert len(folds) == 5


def test_random_labels_are_reported_at_chance(plain):
    noise(24)
    label(plain.table, "abc" * 8)
    plain.precompute()
    figures = []
    for seed in range(20):
        label(plain.table, np.random.default_rng(seed).permutation(list("abc" * 8)))
        figures.append(Run.open(plain.train("best", {"best.ingredients": ["means", "text", "hubs"]})).about.val["top1"])
    assert np.mean(figures) == pytest.approx(100 / 3, abs=4.5)


def test_the_off_menu_threshold_is_judged_on_photos_that_did_not_set_it(canteen, monkeypatch):
    run, fit, used = canteen.train("best"), held_out.fit_calibration, []
    monkeypatch.setattr(
        "pipeline.model.dish_head.fit_calibration", lambda parts, *rest: used.append(parts) or fit(parts, *rest)
    )
    found = canteen.evaluate(run, detailed=True)
    assert [len(parts) for parts in used] == [4] * 5 and len({id(part) for parts in used for part in parts}) == 5
    interval = binomtest(round(found["top1"] * 0.32), 32).proportion_ci(method="wilson")
    assert found["intervals"]["top1"] == pytest.approx([100 * interval.low, 100 * interval.high], abs=0.01)


def test_a_run_without_a_test_split_is_judged_with_its_menu_as_it_is(canteen):
    run = shutil.copytree(canteen.train("best"), "run")
    recognizer = Recognizer.load(run)
    recognizer.rename("soup", "Borscht")
    recognizer.remove("红烧肉")
    recognizer.add("rival", [tiny.draw(Path(f"{seed}.png"), *tiny.MENU["Pho Bò"], seed) for seed in range(50, 90)])
    recognizer.save()
    found = canteen.evaluate(run, detailed=True)
    dishes = {dish["name"]: dish["top1"] for dish in found["dishes"]}
    assert dishes.keys() == {"Borscht", "Pho Bò", "Fish & <Chips>"} and dishes["Pho Bò"] < 100 == dishes["Borscht"]
    assert found["turned_away"]["others"] == 100


def test_a_test_photo_that_was_added_to_the_menu_is_said_to_flatter_the_figures(plain, cli):
    plain.precompute()
    manifest = Run.open(run := plain.train("closed-form")).dataset.manifest
    assert "flatter" not in cli("evaluate", "--run", run)
    row = manifest.rows("test")[0]
    cli("menu", "add", manifest.spelling(manifest.labels[row]), manifest.images[row], "--run", run)
    assert "learned from 1 of these photos" in cli("evaluate", "--run", run)


def test_the_stored_answers_of_format_2_follow_the_menu_too(canteen, caplog):
    run = Run.open(canteen.train("best"))
    saved, tensors = run.tensors("held_out"), run._tensors
    best = (saved["scores"].double() / run.about.calibrated.plain.temperature).softmax(1).topk(3)
    old = {"answers.rows": saved["rows"], "answers.choices": best.indices, "answers.probabilities": best.values}
    old |= {key: value for key, value in tensors.items() if "held_out" not in key}
    Run.write(Path("old"), run.about.model_copy(update={"format_version": 2}), run.dataset, old)
    recognizer = Recognizer.load("old")
    recognizer.remove("soup")
    recognizer.save()
    found = canteen.evaluate("old", detailed=True)
    assert (found["top1"], len(found["dishes"])) == (100, 3)


@pytest.mark.parametrize("dishes", [1, 2, 4])
def test_with_one_photo_a_dish_it_says_that_it_cannot_judge(plain, cli, dishes):
    for name in list(tiny.MENU)[:dishes]:
        tiny.draw(Path("menu", name, "0.png"), *tiny.MENU[name])
    plain.precompute(dataset="menu")
    for said in (cli("train", "--stage", "best"), cli("evaluate")):
        assert "cannot judge" in said and "at least 2" in said
    assert cli("evaluate", "--json")["top1"] is None
    assert cli("predict", tiny.draw(Path("lasagna.png"), "deep-blue", "bar"), "--json")[0]["unsure"]


def test_unseen_classes_without_validation_photos_get_a_warning(plain, cli):
    plain.table.write_text(plain.table.read_text().replace(",val,", ",test,"))
    plain.precompute()
    assert "bias for such classes stays at 0" in cli("train", "--stage", "closed-form")


@pytest.mark.parametrize("stage", ["closed-form", "best"])
def test_the_names_of_test_classes_shape_nothing(plain, stage):
    def odds():
        (found,) = Recognizer.load(plain.train(stage)).predict(plain.photo(), top=99)
        seen = {
            g.name: np.log(g.probability)
            for g in found.top
            if (g.attribute, g.object) not in (*tiny.UNSEEN, ("aaa", "fox"))
        }
        temperature = Run.open(plain.train(stage)).about.calibrated.plain.temperature
        return [temperature * (seen[name] - seen["disc royale red"]) for name in sorted(seen)]

    plain.precompute()
    before = odds()
    plain.table.write_text(plain.table.read_text().replace(",red,cross,real", ",aaa,fox,real"))
    np.testing.assert_allclose(odds(), before, rtol=2e-3)


def test_a_run_of_a_newer_method_is_refused(canteen):
    run = Run.open(canteen.train("best"))
    Run.write(Path("new"), run.about.model_copy(update={"method_version": 99}), run.dataset, run._tensors)
    with pytest.raises(PipelineError, match="Upgrade"):
        Recognizer.load("new")
