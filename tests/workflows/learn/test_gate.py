"""The gate, on tables of numbers near each of its thresholds."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from pipeline.scoring.metrics import difference, f1_share
from pipeline.workflows.learn.corrections import nearly_alike
from pipeline.workflows.learn.gate import (
    HeldOutAnswer,
    PhotoCounts,
    Standing,
    by_likeliest_dish,
    judge,
    judge_against_best,
    old_dish_renamed,
)


def model(photos=1000, wrong=(), unfamiliar=(), dishes=10, **fields):
    """Photo n shows dish n % `dishes`."""
    answers = {
        str(n): HeldOutAnswer(
            Counter([f"d{n % dishes}"]), Counter([f"d{(n + (n in wrong)) % dishes}"]), n in unfamiliar
        )
        for n in range(photos)
    }
    return Standing({f"d{n}": PhotoCounts(photos // dishes) for n in range(dishes)}, answers, **fields)


def having(standing, **dishes):
    """None takes a dish away, with its photos."""
    kept = {name: photos for name, photos in (standing.dishes | dishes).items() if photos}
    return replace(
        standing, dishes=kept, answers={k: a for k, a in standing.answers.items() if a.shown.keys() <= kept.keys()}
    )


def reasons(live, new):
    return " ".join(judge(live, new).reasons)


@pytest.mark.parametrize(("lost", "refused"), [(0, False), (19, False), (21, True)])
def test_the_margin_is_two_points(lost, refused):
    verdict = judge(model(), model(wrong=range(lost)))
    assert (verdict.before, verdict.after, verdict.photos) == (100, pytest.approx(100 - lost / 10), 1000)
    assert bool(verdict.reasons) == refused and (verdict.interval[1] < 0) == bool(lost)


@pytest.mark.parametrize(("gained", "refused"), [(30, True), (140, False)])
def test_the_same_loss_passes_if_its_interval_reaches_a_gain(gained, refused):
    live, new = model(wrong=range(gained)), model(wrong=range(500, 500 + gained + 25))
    verdict = judge(live, new)
    assert verdict.after - verdict.before == pytest.approx(-2.5)
    assert ("clearly worse" in reasons(live, new)) == refused


def test_the_interval_is_the_paired_one_at_95_percent():
    before, after = np.random.default_rng(0).random((2, 2000)) < [[0.8], [0.75]]
    after[:1200] = before[:1200]
    found = difference(*([(right, 1) for right in side] for side in (before, after)))
    expected = stats.ttest_rel(100 * after, 100 * before).confidence_interval(0.95)
    assert (found.low, found.high) == pytest.approx(expected, abs=0.15)


def test_f1_counts_dishes_and_not_trays():
    shares = [f1_share({"a", "b"}, {"a"}), f1_share(set(), {"c"}), f1_share({"a"}, {"a"})]
    precision, recall = 2 / 3, 2 / 3
    assert difference(shares, shares).after == pytest.approx(200 * precision * recall / (precision + recall))


@pytest.mark.parametrize(
    ("bill", "refused"), [(["d0", "d0"], False), (["d0", "d1"], False), (["d1", "d0"], True), ([], True)]
)
def test_a_first_model_of_trays_must_put_each_earlier_photos_dish_first(bill, refused):
    live, tray = model(), HeldOutAnswer(Counter(["d1", "d2"]), Counter(["d1", "d2"]))
    billed = {str(n): HeldOutAnswer(Counter(["d0"]), Counter(bill)) for n in range(0, 300, 10)}
    new = by_likeliest_dish(replace(live, answers=live.answers | billed | {"new": tray}), live)
    assert judge(live, new).after == pytest.approx(97 if refused else 100)
    assert bool(reasons(live, new)) == refused and new.answers["new"] == tray


def test_trays_are_judged_by_their_bills_though_every_dish_is_found():
    def trays(miscounted):
        answers = {
            str(n): HeldOutAnswer(Counter(d0=2, d1=1), Counter(d0=2 - (n < miscounted), d1=1)) for n in range(200)
        }
        return replace(model(), answers=answers)

    verdict = judge(trays(0), trays(20))
    assert (verdict.before, verdict.after) == (100, 90) and "clearly worse" in verdict.reasons[0]


def test_new_labels_of_the_earlier_photos_do_not_count():
    swapped = {key: answer._replace(shown=answer.answered) for key, answer in model(wrong=range(100)).answers.items()}
    assert judge(model(), replace(model(), answers=swapped)).after == 90


@pytest.mark.parametrize(("lost", "refused"), [(5, False), (6, True)])
def test_one_dish_that_is_forgotten_is_not_hidden_by_a_long_menu(lost, refused):
    new = model(dishes=100, wrong=range(0, 100 * lost, 100))
    assert ("misses most of the photos of d0" in reasons(model(dishes=100), new)) == refused


@pytest.mark.parametrize(("more", "refused"), [(49, False), (51, True)])
def test_five_points_more_of_our_photos_may_be_doubted(more, refused):
    assert ("Not ours" in reasons(model(unfamiliar=range(100)), model(unfamiliar=range(100 + more)))) == refused


@pytest.mark.parametrize(("ours", "strangers", "refused"), [(4, 0, False), (5, 4, True), (5, 5, False)])
def test_many_marks_on_photos_that_look_like_ours_are_refused(ours, strangers, refused):
    earlier = dict.fromkeys("abcdefgh", True)
    marks = earlier | {str(n): n < ours for n in range(ours + strangers)}
    assert ("newly marked" in reasons(model(not_ours=earlier), model(not_ours=marks))) == refused


@pytest.mark.parametrize(("wrong", "partly", "refused"), [(1, 0, False), (2, 2, True), (2, 3, False)])
def test_new_trays_whose_lists_share_nothing_with_what_is_seen_are_refused(wrong, partly, refused):
    listed = [{"d3"}] * wrong + [{"d1", "d3"}] * partly + [{"a new dish"}] * 3
    trays = {f"new {n}": HeldOutAnswer(Counter(dishes), Counter(["d1", "d2"])) for n, dishes in enumerate(listed)}
    assert ("none of those" in reasons(model(), replace(model(), answers=model().answers | trays))) == refused


def test_a_dish_may_vanish_only_if_it_was_removed_or_rested_on_a_few_corrections():
    live, new = model(), having(model(), d0=None)
    assert "photos of 1 dishes are gone: d0." in reasons(live, new)
    assert "are gone" in reasons(live, having(model(), d0=PhotoCounts(0)))
    assert not reasons(live, replace(new, removed=frozenset(["d0"])))
    assert not reasons(having(live, d0=PhotoCounts(0, 4)), new) and reasons(having(live, d0=PhotoCounts(0, 5)), new)


@pytest.mark.parametrize(
    ("had", "has", "refused"),
    [((20,), (10,), False), ((20,), (9,), True), ((6,), (2,), False), ((3,), (1,), True), ((20,), (0, 20), False)],
)
def test_a_dish_may_lose_half_of_its_photos(had, has, refused):
    said = reasons(having(model(), d0=PhotoCounts(*had)), having(model(), d0=PhotoCounts(*has)))
    assert ("lost more than half" in said) == refused


@pytest.mark.parametrize(
    ("had", "has", "refused"), [(29, (9, 0), False), (30, (9, 0), True), (80, (9, 40), False), (80, (89, 0), False)]
)
def test_corrections_may_be_moved_but_not_lost_in_bulk(had, has, refused):
    assert bool(reasons(having(model(), d0=PhotoCounts(9, had)), having(model(), d0=PhotoCounts(*has)))) == refused


def test_what_cannot_be_judged_is_refused():
    def with_answers(count, **fields):
        return replace(model(), answers=dict(list(model().answers.items())[:count]), **fields)

    assert "cannot be checked" in reasons(model(), with_answers(0))
    assert "only 499 of the 1000" in reasons(model(), with_answers(499)) and not reasons(model(), with_answers(500))
    assert "cannot be checked" in reasons(with_answers(0, fit="a"), with_answers(0, fit="b"))
    assert not reasons(with_answers(0, fit="a"), with_answers(0, fit="a"))
    assert not reasons(with_answers(0), model()) and not reasons(None, with_answers(0))


@pytest.mark.parametrize(
    ("typed", "name", "alike"),
    [
        ("suop", "Soup", True),
        ("红烧内", "红烧肉", True),
        ("chiken cury", "chicken curry", True),
        ("beef stew", "beef soup", False),
        ("test", "toast", False),
        ("A", "B", False),
    ],
)
def test_names_that_are_nearly_alike(typed, name, alike):
    assert nearly_alike(typed, name) == alike


def test_a_loss_that_creeps_in_is_refused_beside_the_best_model():
    best, live, new = (model(wrong=range(lost)) for lost in (0, 15, 21))
    assert not (reasons(live, new) or judge_against_best(best, live).reasons)
    assert "worse than the best recent one" in judge_against_best(best, new).reasons[0]


def test_photos_that_go_to_a_dish_added_since_do_not_count_against_the_best_model():
    new = model()
    taken = {str(n): new.answers[str(n)]._replace(answered=Counter(["added"])) for n in range(100)}
    new = replace(new, dishes=new.dishes | {"added": PhotoCounts(9)}, answers=new.answers | taken)
    assert not judge_against_best(model(), new).reasons


@pytest.mark.parametrize(("sure", "photos", "refused"), [(2, 2, False), (3, 5, True), (3, 6, False), (7, 12, True)])
def test_a_new_dish_is_an_old_one_if_most_of_its_photos_and_three_are_surely_named_so(sure, photos, refused):
    answers = [{"soup"}] * sure + [{"pho"}] * min(2, photos - sure)
    assert bool(list(old_dish_renamed("new", answers, photos))) == refused


def test_a_dish_that_was_removed_counts_on_a_tray_for_neither_model():
    def trays(answered, dishes):
        answers = {str(n): HeldOutAnswer(Counter(d0=1, d1=1), Counter(answered)) for n in range(50)}
        return Standing({dish: PhotoCounts(50) for dish in dishes}, answers, frozenset(["d1"]))

    verdict = judge(trays(["d0", "d1"], ["d0", "d1"]), trays(["d0"], ["d0"]))
    assert (verdict.before, verdict.after, verdict.reasons) == (100, 100, [])
