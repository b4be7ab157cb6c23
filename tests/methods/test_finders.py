"""The parts of the finder, each against an independent computation."""

from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss
from torchvision.ops import box_iou

from pipeline.data.manifest import NO_DISH, Label, Portion
from pipeline.data.sameness import SIDE
from pipeline.features.cache import Cache
from pipeline.features.crops import cut, rounded
from pipeline.methods.locate.held_out import deal_trays, divided
from pipeline.methods.locate.listed import CorrectedTrays, matched
from pipeline.methods.locate.looks import EMPTY, FOOD, Emptiness, heaviest_regions
from pipeline.methods.locate.mixture import Mixture, PatchLabels, affine, covered
from pipeline.methods.locate.odds import KEEPING, Candidates, cues, overlaps, softmax_weights, unknown_from
from pipeline.methods.locate.training import company, repeated
from pipeline.methods.locate.votes import Votes
from pipeline.model.run import Run
from pipeline.workflows.evaluator import Evaluator


def test_with_every_patch_labelled_the_mixture_is_linear_discriminant_analysis():
    torch.manual_seed(0)
    truth = torch.arange(90) % 3
    patches = torch.randn(90, 4, 5) @ torch.randn(5, 5) + 2 * torch.randn(3, 5)[truth, None]
    labels, mixture = PatchLabels(truth[:, None], torch.ones(90, 4, 1), torch.zeros(90, 1)), Mixture()
    mixture.fit(patches, labels, 3, 2, 0)
    expected = LinearDiscriminantAnalysis("lsqr").fit(patches.flatten(0, 1), truth.repeat_interleave(4))
    found = affine(patches, mixture.weights(mixture.means, mixture.log_shares)).softmax(-1).flatten(0, 1)
    np.testing.assert_allclose(found, expected.predict_proba(patches.flatten(0, 1)), atol=2e-3)


@given(st.lists(st.integers(0, 40), min_size=2, max_size=2, unique=True), st.integers(0, 15))
def test_a_box_covers_its_area_and_is_found_again(sides, top):
    box = (min(sides) / 40, top / 40, max(sides) / 40, 0.9)
    heights = torch.tensor(covered(box, 10)).float()[None]
    assert heights.mean() == pytest.approx((box[2] - box[0]) * (box[3] - box[1]), abs=1e-5)
    found = heaviest_regions(heights / heights.max(), heights, 1)[1][0, 0]
    assert found.tolist() == pytest.approx(box, abs=1e-3 if box[2] - box[0] >= 0.2 else 0.1)


@given(st.integers(0, 1000))
def test_regions_are_the_heaviest_connected_components(seed):
    generator = np.random.default_rng(seed)
    cells, mass = generator.random((24, 24)) > 0.5, generator.random((24, 24))
    labels, count = ndimage.label(cells)
    heaviest = np.argsort(-ndimage.sum(mass, labels, range(1, count + 1)))[:4]
    (regions,), (boxes,) = heaviest_regions(*(torch.tensor(each).float()[None] for each in (cells, mass)), 4)
    np.testing.assert_array_equal(regions, labels == heaviest[:, None, None] + 1)
    slices = [ndimage.find_objects(labels)[each] for each in heaviest]
    np.testing.assert_allclose(24 * boxes, [(x.start, y.start, x.stop, y.stop) for y, x in slices], atol=1e-4)


@given(st.floats(0.15, 0.4), st.floats(0, 0.5))
def test_true_votes_are_gathered_into_their_boxes_though_these_touch(width, top):
    boxes, votes = [(0.1, top, 0.1 + width, top + 0.4), (0.1 + width, top, 0.1 + 2 * width, top + 0.4)], Votes(1, 24)
    targets = votes.targets(torch.tensor(boxes), torch.zeros(576, 2))
    given = torch.cat([targets[:, :1].logit(1e-6), targets[:, 1:]], dim=1)[None]
    found = votes.gather(given, torch.ones(1, 576, 1), (targets[None, :, 0] > 0).float())
    np.testing.assert_allclose(sorted(found.boxes[0, :2].tolist()), boxes, atol=1e-3)
    assert found.fill[0, :3].tolist() == pytest.approx([1, 1, 0], abs=0.08)


def test_patches_that_vote_for_one_box_are_two_portions_if_they_show_two_dishes():
    votes = Votes(1, 24)
    targets, right = votes.targets(torch.tensor([[0.2, 0.2, 0.8, 0.8]]), torch.zeros(576, 1)), votes.centres[:, 0] > 0.5
    given, food = torch.cat([targets[:, :1].logit(1e-6), targets[:, 1:]], dim=1)[None], targets[None, :, 0] > 0
    for second, sides in ((0.96, [1, 1]), (0.94, [2, 0])):  # Those are alike by 0.083 and by 0.127.
        dishes = torch.where(right[:, None], torch.tensor([1 - second, second]), torch.tensor([second, 1 - second]))
        taken = votes.gather(given, dishes[None], food.float()).weights[0, :2] > 1e-3
        assert [len(right[each].unique()) for each in taken] == sides


def test_a_turned_target_is_the_target_of_the_turned_box():
    votes, seen = Votes(1, 8), set()
    mirrored = [(left, top, left + 0.4, top + 0.5) for left in (0.1, 0.5) for top in (0.2, 0.3)]
    turned = [*mirrored, *((top, left, bottom, right) for left, top, right, bottom in mirrored)]
    expected = [votes.targets(torch.tensor([box]), torch.zeros(64, 1)) for box in turned]
    torch.manual_seed(0)
    for _ in range(80):
        patches, targets = votes._turned(expected[0][None, :, :1], expected[0][None].clone())
        (which,) = (number for number, each in enumerate(expected) if torch.allclose(each, targets[0], atol=1e-5))
        assert torch.equal(patches, targets[..., :1])
        seen.add(which)
    assert len(seen) == 8


@given(st.lists(st.floats(-0.2, 1.2), min_size=4, max_size=4))
def test_a_crop_is_what_pillow_cuts(sides):
    pixels = np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    box = rounded(torch.tensor([sides]))
    expected = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR, tuple((96 * box[0]).tolist()))
    np.testing.assert_allclose(cut(torch.tensor(pixels)[None], box, 32)[0].int(), np.asarray(expected), atol=1)


@pytest.mark.parametrize(("change", "is_copy"), [(10, True), (11, False)])
def test_a_copy_of_a_corrected_tray_may_differ_by_six_levels_of_brightness_in_any_one_place(change, is_copy):
    corrected, pixels = CorrectedTrays(), torch.full((1, SIDE, SIDE, 3), 100, dtype=torch.uint8)
    thumbnails = torch.cat([pixels // 2, pixels]).flatten(1)
    corrected.keep(thumbnails=thumbnails, dishes=torch.tensor([[0, 0], [1, -1]]), boxes=torch.ones(2, 2, 4))
    pixels[0, 5, 5, 1] += change  # Green is 59% of the brightness.
    portions, _ = corrected(pixels, torch.zeros(1, 2, 4), torch.zeros(1, 2, 4), torch.tensor([0, 2]))
    assert portions[0].tolist() == [[0, 0, is_copy, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize(("spread", "cut_at"), [(0.0, 0.03), (0.1, 0.149)])
def test_a_photo_is_empty_if_its_text_says_so_more_than_of_any_training_food(spread, cut_at):
    def photos(emptiness):
        return torch.stack([emptiness, 0 * emptiness, (1 - emptiness**2).sqrt()], dim=1)

    texts = torch.eye(3)[[0] * len(EMPTY) + [1] * len(FOOD)]
    text = SimpleNamespace(embed=lambda _: texts)
    context = SimpleNamespace(backbone=SimpleNamespace(has_text=True), text=text, numbers=torch.tensor)
    (emptiness := Emptiness()).fit(context, photos(torch.linspace(0, spread, 101)))
    food = emptiness(photos(cut_at + torch.tensor([-0.03, 0, 0.03])))
    assert food.tolist() == pytest.approx([1, 0.5, 0], abs=0.06)


def test_the_cut_for_unknown_food_is_bayes_rule_unless_our_own_crops_are_all_alike():
    generator = np.random.default_rng(0)
    ours, strangers = generator.normal([[0], [2]], 1, (2, 20_000))
    assert unknown_from(ours, strangers) == pytest.approx((2, 1 + np.log(19) / 2), rel=0.05)
    assert unknown_from(ours / 100, strangers + 8)[1] == pytest.approx(3 * 2.326 / 100, rel=0.05)


@given(st.integers(0, 1000))
def test_overlaps_are_torchvisions(seed):
    corners = torch.rand(7, 2, generator=torch.manual_seed(seed))
    boxes = torch.cat([corners, corners + 0.05 + torch.rand(7, 2)], dim=1)
    of_union, of_smaller = overlaps(boxes[:3], boxes[3:])
    torch.testing.assert_close(of_union, box_iou(boxes[:3], boxes[3:]))
    inner = torch.lerp(boxes, boxes.roll(2, 1), 0.3)
    assert (of_smaller >= of_union).all() and overlaps(boxes, inner)[1].diagonal().tolist() == pytest.approx([1] * 7)


def test_evidence_gets_the_weight_that_it_has_and_none_if_it_misleads():
    torch.manual_seed(0)
    evidence = torch.randn(5000, 4, 3)
    truth = torch.multinomial((evidence @ torch.tensor([2.0, 0.5, -0.2])).softmax(1), 1)[:, 0]
    assert softmax_weights(evidence, truth, torch.ones(3)).tolist() == pytest.approx([2, 0.5, 0], abs=0.1)
    assert softmax_weights(evidence[:0], truth[:0], torch.ones(3)).tolist() == [1, 1, 1]


def test_a_further_candidate_of_a_dish_has_cues_of_its_own():
    boxes = torch.tensor([[[0, 0, 0.4, 0.4], [0, 0, 0.2, 0.4], [0.1, 0, 0.3, 0.4]]])
    named, support = torch.tensor([[[0.9, 0.1], [0.2, 0.8], [0.7, 0.3]]]), torch.arange(24.0).view(1, 3, 2, 4)
    found = cues(Candidates(boxes, torch.zeros(1, 3, 5), support, *[None] * 5), named).view(3, len(KEEPING), 2)
    assert found.abs().sum(1).bool().tolist() == [[True, False], [True, False], [False, True]]
    by_name = dict(zip(KEEPING, found.sum(2).T.tolist()))
    assert (by_name["mass"], by_name["overlap"]) == ([0, 12, 16], pytest.approx([0, 0.5, 0.5]))
    assert by_name["repeat"] == pytest.approx([0, 0.9 * 0.2 + 0.1 * 0.8, 0.9 * 0.7 + 0.1 * 0.3])


def test_company_is_the_pointwise_mutual_information_of_two_dishes():
    trays = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [1, 0, 0, 0]]).repeat(3000, 1).bool()
    expected = [0, np.log((1 / 3) / (2 / 3 * 1 / 3)), np.log((1 / 3) / (2 / 3 * 2 / 3))]
    assert company(trays)[0, :3].tolist() == pytest.approx(expected, abs=1e-3) and company(trays)[0, 3] < -7


@pytest.mark.parametrize(
    ("listed", "weak", "expected"),
    [
        ("a", 0.01, {"a": [0], NO_DISH: [1]}),
        ("aa", 0.028, {"a": [0, 0], NO_DISH: [1]}),
        ("aa", 0.029, {"a": [0, 2], NO_DISH: [1]}),
        ("b", 0.01, {"b": [0], NO_DISH: [1]}),
        ("ab", 0.01, {"a": [0], "b": [1]}),
        ("an", 0.9, {"a": [0], "n": [1]}),
        ("", 0.01, {NO_DISH: [1]}),
    ],
)
def test_a_listed_portion_takes_the_candidate_that_looks_like_it(listed, weak, expected):
    """The candidates are a sure "a", unknown food, and a weak "a". No photo has shown "n"."""
    found = torch.tensor([[0.99, 0, 0], [0, 0, 0.99], [weak, 0, 0]])
    boxes, places = torch.tensor([[left / 3, 0, (left + 1) / 3, 0.2] for left in range(3)]), {}
    for label, (left, _, right, _) in matched([Portion(each, None) for each in listed], ["a", "b"], found, boxes):
        places.setdefault(label, []).append(int(1.5 * (left + right)))
    assert places == expected


def test_food_that_a_held_out_tray_shows_again_is_not_learned_from():
    torch.manual_seed(0)
    vectors, truth = F.normalize(torch.randn(60, 400)), np.arange(60) % 2
    vectors[50:53] = F.normalize(vectors[[0, 1, 3]] + 0.04 * torch.randn(3, 400))
    namer = SimpleNamespace(whiten=lambda each: each, residual=lambda each: each)
    assert np.flatnonzero(repeated(namer, vectors, truth, np.arange(60) >= 40)).tolist() == [0, 1]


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


def test_a_held_out_tray_is_asked_about_unless_it_has_a_dish_that_the_others_lack():
    lists = [["rice", "fish"], ["rice"], ["rice", "corn"], [], ["fish", "rice"]]
    rest, asked = divided(lists, np.array([False, True, True, True, True]))
    assert (rest.tolist(), asked.tolist()) == ([0], [1, 3, 4])


def test_a_dish_with_only_a_name_stands_with_the_patches_runner_up(trays):
    evaluator = Evaluator(Run.open(trays.run), Cache(trays.cache))
    finder, (features,) = evaluator.model.method.finder, evaluator.source([3]).stream(evaluator.model.method.reads)
    menu = finder.patch_menu([*evaluator.model.vocabulary.seen, Label("", "new")], {})
    found = finder.proposed(finder.patches.of(features), menu._replace(by_name=torch.arange(4) == 3))
    mixture, patches = found.evidence[0, :3, :, 0], found.evidence[0, :3, :, 1]
    assert torch.equal(mixture[:, 3], mixture[:, :3].median(1).values)
    assert (patches[:, 3] < patches[:, :3].amax(1) - 0.3).all()


def test_the_lists_correct_what_the_mixture_gets_wrong(trays):
    def loss(steps):
        settings = {"steps": steps, "folds": 2, "lr": 0.1, "agreement": 0}
        run = Run.open(trays.train("locate", {"dataset": trays.folder / "lists.csv", "locate": settings}))
        evaluator, seen = Evaluator(run, Cache(trays.cache)), run.about.vocabulary.seen
        finder = evaluator.model.method.finder
        (features,) = evaluator.source(np.arange(60)).stream(finder.reads)
        logs = affine(finder.patches.of(features), finder.weights()).log_softmax(-1)
        scores = finder.presence(logs[..., :-1])
        shown = [label in evaluator.manifest.shown(row) for row in range(60) for label in seen]
        return log_loss(shown, scores.double().sigmoid().ravel())

    assert loss(40) < loss(0) / 2
