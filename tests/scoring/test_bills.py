"""From candidates to a bill, its confidence, and the figures of many bills."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from pipeline.scoring.bills import FoundPortion, make_bill
from pipeline.scoring.calibration import (
    ALWAYS_UNSURE,
    calibrate_bills,
    cuts_without_each,
    logistic,
    more_bills_could_do,
)
from pipeline.scoring.graded_trays import GradedTrays, Shown, map50
from pipeline.scoring.prediction import Evidence, decide
from pipeline.scoring.regions import bill_of_maps

APART = np.array([[place / 10, 0, (place + 1) / 10, 1] for place in range(10)])


def outputs(*trays, boxes=APART):
    portions = np.stack([np.r_[tray, np.zeros((10 - len(tray), len(tray[0])))] for tray in trays])
    logs = np.log(portions[..., :-1].max(1) + 1e-30)
    return Evidence(logs, np.zeros(len(trays), bool), None, portions, np.stack([boxes] * len(trays)))


def test_each_candidate_is_what_it_most_likely_is_and_the_confidence_is_their_product():
    (portions,) = outputs([[0.9, 0.05, 0], [0.8, 0.1, 0], [0.3, 0.35, 0.05], [0.2, 0.1, 0.1]]).portions
    bill = make_bill(portions, APART)
    assert (bill.counts, bill.unknown) == ({0: 2, 1: 1}, [])
    assert bill.confidence == pytest.approx(0.9 * 0.8 * 0.35 * 0.6)
    assert make_bill(portions, APART, 1, 2).confidence == pytest.approx(expit((logit(bill.confidence) + 1) / 2))


def test_a_tray_with_no_candidate_to_spare_has_no_confidence():
    assert make_bill(outputs([[1, 0]] * 9).portions[0], APART).confidence > 0.9
    assert make_bill(np.eye(2)[[0] * 10], APART).confidence == 0


def test_a_tray_is_unsure_below_the_threshold_or_with_unknown_food():
    trays = [[0.81, 0, 0]], [[0.79, 0, 0]], [[0.01, 0, 0]]
    assert decide(outputs(*trays), unsure_below=0.8).unsure.tolist() == [False, True, False]
    assert decide(outputs([[0.45, 0, 0.55]], [[0.55, 0, 0.45]]), unsure_below=0).unsure.tolist() == [True, False]


@pytest.mark.parametrize(("shared", "count"), [(0.69, 2), (0.71, 1)])
def test_a_second_box_on_the_same_food_is_dropped(shared, count):
    boxes = np.r_[[[0, 0, 0.5, 1], [0.5 - 0.1 * shared, 0, 0.6 - 0.1 * shared, 1]], APART[2:]]
    assert make_bill(outputs([[0.9, 0], [0.8, 0]]).portions[0], boxes).counts == {0: count}


@pytest.mark.parametrize(("look_alike", "counts", "unknown"), [(0.05, {1: 1}, 0), (0.04, {}, 1)])
def test_a_dish_that_is_not_served_goes_to_its_look_alike_or_is_unknown(look_alike, counts, unknown):
    (bill,) = decide(outputs([[0.9, look_alike, 0.01, 0]]), 0.9, only=[1]).bills
    assert (bill.counts, len(bill.unknown)) == (counts, unknown)


def test_the_logistic_regression_is_scikit_learns_and_starts_from_its_prior():
    generator = np.random.default_rng(0)
    cues = generator.normal(size=(200, 3))
    right = generator.random(200) < expit(cues @ [2, -1, 0])
    expected = LogisticRegression(fit_intercept=False, tol=1e-8).fit(cues, right).coef_[0]
    assert logistic(cues, right, (0, 0, 0)) == pytest.approx(expected, abs=1e-3)
    assert logistic(cues[:0], right[:0], (4, 5, 6)).tolist() == [4, 5, 6]


def test_the_confidence_is_calibrated_and_the_promise_is_kept_on_new_trays():
    generator, kept = np.random.default_rng(0), []
    for _ in range(40):
        odds = generator.normal(4, 4, (2, 1000))
        right = generator.random(odds.shape) < expit((odds - 1) / 2)
        found, _ = calibrate_bills(expit(odds[0]), right[0], 0.95)
        sure = expit((odds[1] + found.bias) / found.temperature) >= found.threshold
        kept.append([right[1][sure].sum(), sure.sum(), found.bias, found.temperature])
    hits, answered, bias, temperature = np.mean(kept, 0)
    assert 0.95 < hits / answered < 0.98 and answered > 100
    assert (bias, temperature) == pytest.approx((-1, 2), abs=0.25)


@pytest.mark.parametrize("wrong", [0, 1, 3])
def test_too_few_trays_promise_nothing_and_it_says_how_many_more_it_takes(wrong):
    enough = next(count for count in range(999) if stats.binom.cdf(wrong, count, 0.05) <= 0.2)

    def calibrated(count):
        return calibrate_bills(np.full(count, 0.99), np.arange(count) >= wrong, 0.95)

    assert (calibrated(enough - 1)[0].threshold, calibrated(enough - 1)[1]) == (ALWAYS_UNSURE, 1)
    assert calibrated(enough)[0].threshold < 1 and calibrated(enough)[1] == 0
    assert calibrate_bills(np.zeros(0), np.zeros(0, bool), 0.95)[1] == 32


@pytest.mark.parametrize("count", [100, 140, 600])
def test_bills_that_are_never_95_percent_right_are_promised_in_a_fifth_of_draws_at_most(count):
    generator = np.random.default_rng(0)
    draws = (
        calibrate_bills(generator.uniform(0.7, 1, count), generator.random(count) < 0.94, 0.95) for _ in range(300)
    )
    assert np.mean([calibration.threshold < ALWAYS_UNSURE for calibration, _ in draws]) <= 0.2


@pytest.mark.parametrize(("count", "wrong", "promised"), [(117, 1, False), (118, 1, True), (118, 2, False)])
def test_the_first_test_bears_one_wrong_bill_where_half_of_the_bills_are_enough_for_that(count, wrong, promised):
    calibration, _ = calibrate_bills(np.linspace(0.999, 0.9, count), np.arange(count) >= wrong, 0.95)
    assert (calibration.threshold < ALWAYS_UNSURE) == promised


def test_no_bill_has_a_say_in_the_cut_that_judges_it():
    """Two wrong bills end the sure ones at the second of them. Without either, the cut lets both pass."""
    confidence, right = np.linspace(0.999, 0.7, 140), ~np.isin(np.arange(140), [34, 62, *range(100, 140)])
    passed = confidence >= cuts_without_each(confidence, right, 0.95)
    assert np.flatnonzero(passed).tolist() == list(range(63))


def test_more_trays_are_asked_for_only_while_the_promise_may_hold():
    doubted = next(wrong for wrong in range(99) if stats.binom.sf(wrong - 1, 120, 0.05) <= 0.2)
    found = [more_bills_could_do(np.arange(120) >= wrong, 0.95) for wrong in (0, doubted - 1, doubted)]
    assert found == [True, True, False]


def test_the_figures_match_independent_computations():
    generator = np.random.default_rng(0)
    answered = generator.integers(0, 3, (200, 3))
    shown = np.where(generator.random(answered.shape) < 0.8, answered, generator.integers(0, 3, answered.shape))
    sure, strange = np.arange(200) < 50, np.arange(200) % 10 == 0
    trays = [
        np.r_[np.eye(4)[np.repeat(range(3), row)], np.zeros((1, 4))] * (0.999 if s else 0.6)
        for row, s in zip(answered, sure)
    ]
    truth = np.fromiter(([Shown(dish, None) for dish in np.repeat(range(3), row)] for row in shown), object)
    graded = GradedTrays(decide(outputs(*trays), unsure_below=0.9), truth, strange)
    right, sure = (answered == shown).all(1) & ~strange, sure | ~answered.any(1)
    expected = {
        "bill": right.mean(),
        "unattended": sure.mean(),
        "unattended_right": right[sure].mean(),
        "f1": f1_score(shown > 0, answered > 0, average="micro"),
        "whole": ((shown > 0) == (answered > 0)).all(1).mean(),
    }
    assert {key: graded.metrics()[key] / 100 for key in expected} == pytest.approx(expected)
    taps = [graded.metrics()[key] for key in ("taps", "taps_to_type")]
    assert taps == pytest.approx([abs(answered - shown).sum(1).mean(), shown.sum(1).mean()])
    for dish, found in enumerate(graded.details("abc")["dishes"]):
        common = np.minimum(shown, answered)[:, dish].sum()
        assert (found["missed"], found["invented"]) == (shown[:, dish].sum() - common, answered[:, dish].sum() - common)


def test_map_is_cocos():
    left, right, wide = (0, 0, 0.4, 1), (0.6, 0, 1, 1), (0, 0, 0.81, 1)
    answered = [
        [FoundPortion(0, 0.9, left), FoundPortion(0, 0.8, wide), FoundPortion(2, 0.9, left)],
        [FoundPortion(0, 0.7, right)],
    ]
    # Dish 0 has precision 1 up to half its recall and 2/3 from there. Dish 1 is never found.
    expected = 100 * (51 + 50 * 2 / 3) / 101 / 2
    assert map50(answered, [[Shown(0, left), Shown(1, left)], [Shown(0, right)]]) == pytest.approx(expected)
    assert map50([[]], [[Shown(0, left)]]) == 0


@given(st.integers(0, 1000))
def test_an_earlier_exports_regions_are_connected_components(seed):
    cells = np.random.default_rng(seed).random((8, 8)) > 0.6
    labels, _ = ndimage.label(cells)
    sizes = np.bincount(labels.ravel())[1:].clip(max=8)
    boxes = [(x.start / 8, y.start / 8, x.stop / 8, y.stop / 8) for y, x in ndimage.find_objects(labels)]
    expected = sorted(box for box, size in zip(boxes, sizes) if 2 * size >= sizes.max())
    np.testing.assert_allclose(
        sorted(each.box for each in bill_of_maps(np.ones(1), np.tile(cells, (1, 2, 1, 1))).portions), expected
    )


def test_a_faint_echo_is_no_second_portion():
    outline = np.diag([1.0, 0, 1, 0, 1])
    found = bill_of_maps(np.array([0.9]), np.stack([outline, outline * [2, 0, 10, 0, 8]])[None]).portions
    assert [(each.probability, each.box[0]) for each in found] == [
        pytest.approx((0.9, 0.4)),
        pytest.approx((0.72, 0.8)),
    ]


def test_two_dishes_in_one_box_are_both_billed():
    boxes = np.r_[[[0, 0, 0.5, 1]] * 2, APART[2:]]
    assert make_bill(outputs([[0.9, 0, 0], [0, 0.8, 0]]).portions[0], boxes).counts == {0: 1, 1: 1}


def test_a_promises_threshold_lets_through_no_bill_of_a_cut_that_fails():
    products, right = np.linspace(0.999, 0.9, 60), np.arange(60) < 40
    calibration, _ = calibrate_bills(products, right, 0.95)
    confidence = expit((logit(products) + calibration.bias) / calibration.temperature)
    assert (confidence >= calibration.threshold).tolist() == right.tolist()
