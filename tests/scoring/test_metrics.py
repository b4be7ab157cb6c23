import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

from pipeline.api import PipelineError, score
from pipeline.scoring import metrics
from pipeline.scoring.calibration import calibrate, calibration_error
from pipeline.scoring.candidates import feasibility
from pipeline.scoring.curve import TopCandidates
from pipeline.scoring.graded import GradedDishes
from pipeline.scoring.prediction import Evidence, decide
from pipeline.scoring.transduction import adapt


def problem(seed, images=120):
    generator = np.random.default_rng(seed)
    pairs, seen, truth = np.argwhere(np.ones((3, 4))), generator.permutation(12) < 7, np.arange(images) % 12
    scores = generator.normal(size=(images, 12)) + 1.5 * np.eye(12)[truth]
    return scores, truth, pairs, seen


def by_brute_force(scores, truth, seen, biases):
    right = np.array([(scores + bias * ~seen).argmax(1) == truth for bias in biases])
    s, u = right[:, seen[truth]].mean(1), right[:, ~seen[truth]].mean(1)
    area = sum((u[i + 1] - u[i]) * (s[i + 1] + s[i]) / 2 for i in range(len(s) - 1))
    return {"seen": 100 * s.max(), "unseen": 100 * u.max(), "hm": 100 * (2 * s * u / (s + u)).max(), "auc": 100 * area}


@given(st.integers(0, 999))
def test_both_sweeps_equal_trying_each_bias_on_the_whole_matrix(seed):
    scores, truth, pairs, seen = problem(seed, 240)
    gaps = scores[:, seen].max(1) - scores[:, ~seen].max(1)
    margins = np.sort(gaps[~seen[truth] & ((scores + 1e3 * ~seen).argmax(1) == truth)]) - 1e-4
    sweeps = {False: [*margins[:: max(len(margins) // 20, 1)], 1e3], True: [-1e3, *np.sort(gaps) + 1e-9]}
    words = 100 * (pairs[scores.argmax(1)] == pairs[truth]).mean(0)
    for exact, biases in sweeps.items():
        expected = by_brute_force(scores, truth, seen, biases) | dict(zip(("attr", "obj"), words))
        assert score(scores, truth, pairs, seen, exact=exact) == pytest.approx(expected)


def test_agrees_with_the_standard_evaluator(shared, cli):
    for name, expected in json.loads((shared / "metrics/expected.json").read_text()).items():
        assert cli("score", shared / f"metrics/{name}.npz", "--json") == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("save", "order"), [(np.savez, "C"), (np.savez_compressed, "C"), (np.savez, "F")])
def test_a_file_is_scored_like_its_arrays(cli, monkeypatch, save, order):
    scores, truth, pairs, seen = problem(0)
    expected = score(scores, truth, pairs, seen)
    monkeypatch.setattr("pipeline.scoring.score_file.BLOCK_CELLS", 100)
    save("s.npz", scores=np.asarray(scores, order=order), truth=truth, pairs=pairs.astype(str), seen=seen.astype(int))
    assert cli("score", "s.npz", "--json") == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"truth": np.arange(120)}, "from 0 to 11"),
        ({"seen": np.ones(5)}, "seen has shape"),
        ({"scores": np.full((120, 12), np.nan)}, "Row 0 .* NaN"),
        ({"scores": np.zeros(3)}, "shape"),
        ({"pairs": np.array([{}], dtype=object)}, "plain arrays"),
    ],
)
def test_bad_score_files_are_refused(change, cause):
    from pipeline.scoring.score_file import score_file

    np.savez("s.npz", **dict(zip(("scores", "truth", "pairs", "seen"), problem(0))) | change)
    with pytest.raises(PipelineError, match=cause):
        score_file("s.npz")


def test_without_unseen_images_there_is_no_auc():
    result = score([[2, 1], [0, 1]], [0, 0], [[0, 0], [0, 1]], [True, True])
    assert result == {"seen": 50, "unseen": None, "hm": None, "auc": None, "attr": 100, "obj": 50}


def test_the_best_bias_reaches_the_best_hm_and_intervals_narrow_with_more_images():
    widths = []
    for images in (120, 1920):
        scores, truth, pairs, seen = problem(1, images)
        top_candidates = TopCandidates.of(scores, truth, seen)
        measured = metrics.measure(top_candidates, pairs, exact=True, bias=top_candidates.best_bias())
        assert measured["hm_fixed"] == pytest.approx(measured["hm"])
        low, high = metrics.intervals([top_candidates], pairs, [0.0])["attr"]
        assert low < measured["attr"] < high
        widths.append(high - low)
    assert widths[0] / widths[1] == pytest.approx(4, rel=0.2)


def test_calibration_recovers_a_known_temperature_and_bias():
    generator, seen = np.random.default_rng(0), np.arange(10) < 5
    logits = 2 * generator.normal(size=(6000, 10))
    truth = (logits + generator.gumbel(size=logits.shape)).argmax(1)
    scores = 7 * logits - 20 * ~seen
    fitted = calibrate(scores, truth, seen)
    assert (fitted.temperature, fitted.bias) == pytest.approx((7, 20), rel=0.15)
    probabilities = np.exp(fitted.log_probabilities(scores, seen))
    right, sure = probabilities.argmax(1) == truth, probabilities.max(1) >= fitted.threshold
    assert calibration_error(probabilities.max(1), right) < 3 < calibration_error(softmax(scores, 1).max(1), right)
    assert right[sure].mean() > right[~sure].mean() + 0.2
    assert calibration_error(np.array([0.9, 0.9, 0.2, 0.2]), np.array([1, 0, 0, 0])) == pytest.approx(30)


def test_feasibility_by_hand():
    compass = np.array([[1.0, 0], [0, 1], [-1, 0], [0, -1]])
    table = feasibility(compass, compass, np.array([[0, 0], [1, 2]]))
    assert [table[0, 0], table[0, 2], table[0, 1], table[2, 0], table[3, 3]] == pytest.approx([1, -0.5, 0, -1, 1])


def clusters(counts, seed=0):
    generator, truth = np.random.default_rng(seed), np.repeat(np.arange(len(counts)), counts)
    vectors = generator.normal(size=(len(counts), 64))[truth] + 1.5 * generator.normal(size=(len(truth), 64))
    logs = log_softmax(
        1.5 * (generator.normal(size=(len(truth), len(counts))) + 1.5 * np.eye(len(counts))[truth]), axis=1
    )
    return logs, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), truth


@pytest.mark.parametrize("counts", [[20] * 10, [120, 40, 20, 10, 5, 2, 1, 1, 0, 0], [60] + [0] * 9])
def test_transduction_helps_on_even_and_on_skewed_batches(counts):
    logs, vectors, truth = clusters(counts)
    adapted = adapt(logs, vectors)
    assert (adapted.argmax(1) == truth).mean() > (logs.argmax(1) == truth).mean()
    order = np.random.default_rng(0).permutation(len(truth))
    np.testing.assert_allclose(adapt(logs[order], vectors[order]), adapted[order], atol=1e-6)


@pytest.mark.parametrize("name", ["scores", "truth"])
@pytest.mark.parametrize("by_columns", [False, True])
def test_a_header_that_claims_more_than_the_file_holds_is_refused(cli, name, by_columns):
    with zipfile.ZipFile("s.npz", "w") as archive:
        for each, array in {"scores": np.eye(2), "truth": [0, 1], "pairs": np.eye(2), "seen": [1, 0]}.items():
            with archive.open(f"{each}.npy", "w") as file:
                if each == name:
                    np.lib.format.write_array_header_1_0(
                        file, {"descr": "<f8", "fortran_order": by_columns, "shape": (10**12, 2)}
                    )
                else:
                    np.save(file, array)
    assert f"{name} claims the shape [1000000000000, 2]" in cli("score", "s.npz", status=1)


def test_answers_by_hand():
    probabilities = np.array([[0.9, 0.1, 0], [0.4, 0.6, 0], [0.2, 0.8, 0], [0.3, 0, 0.7], [0.5, 0.5, 0]])
    given, truth = (
        decide(Evidence(np.log(probabilities + 1e-30), np.array([0, 1, 0, 0, 1], bool), np.zeros(5, bool)), 0),
        np.array([0, 0, 1, 2, -1]),
    )
    answers = GradedDishes(given, TopCandidates.of(probabilities, truth, np.ones(probabilities.shape[1], bool)))
    details = answers.details("abc")
    assert answers.accuracy() == {"top1": 75, "top5": 100}
    assert [tuple(dish.values()) for dish in details["dishes"]] == [("a", 2, 50), ("b", 1, 100), ("c", 1, 100)]
    assert [(row["answered"], row["top1"]) for row in details["coverage"]] == [(100, 75), (75, 100), (50, 100)]
    assert details["turned_away"] == {"on_menu": 25, "others": 100}


@given(st.integers(0, 1000), st.integers(1, 30), st.floats(0.3, 1))
def test_a_doubted_photo_is_unsure_and_keeps_its_guesses_on_any_part_of_the_menu(seed, dishes, threshold):
    probabilities = (random := np.random.default_rng(seed)).dirichlet([0.2] * dishes, 20) + 1e-12
    evidence = Evidence(np.log(probabilities), np.zeros(20, bool), np.ones(20, bool))
    for only in (np.arange(dishes), np.sort(random.permutation(dishes)[: random.integers(1, dishes + 1)])):
        found = decide(evidence, threshold, dishes, only.tolist())
        assert found.unsure.all() and (found.choices[:, 0] == only[probabilities[:, only].argmax(1)]).all()
        assert len(only) < 4 or found.probabilities.sum(1) == pytest.approx(1)
        assert (found.off_menu == (probabilities[:, only].sum(1) < 0.5)).all()


@pytest.mark.parametrize(
    ("probabilities", "unfamiliar", "expected"),
    [
        ([0.70, 0.28, 0.01, 0.01], False, (False, False)),
        ([0.70, 0.28, 0.01, 0.01], True, (True, False)),
        ([0.49, 0.49, 0.01, 0.01], False, (False, False)),
        ([0.47, 0.51, 0.01, 0.01], False, (True, True)),
    ],
)
def test_leaving_a_dish_out_makes_no_doubted_photo_sure(probabilities, unfamiliar, expected):
    evidence = Evidence(np.log([probabilities]), np.array([False]), np.array([unfamiliar]))
    found = decide(evidence, 0.8, only=[0, 2, 3])
    assert (found.unsure[0], found.off_menu[0]) == expected
    assert found.unsure[0] or found.probabilities[0, 0] == pytest.approx(probabilities[0] / (1 - probabilities[1]))


def test_answers_are_doubted_only_as_far_as_accuracy_needs():
    generator = np.random.default_rng(0)
    margins = generator.exponential(6, 20_000)
    truth = (generator.random(20_000) > 1 / (1 + 2 * np.exp(-margins))).astype(int)
    scores, seen = np.c_[margins, np.zeros((20_000, 2))], np.ones(3, bool)
    found = calibrate(scores, truth, seen)
    sure = np.exp(found.log_probabilities(scores, seen).max(1)) >= found.threshold
    assert (truth[sure] == 0).mean() == pytest.approx(0.97, abs=0.001)
