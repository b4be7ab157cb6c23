"""`best`: its ingredients against independent computations, and what it chooses."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from pipeline.api import Recognizer, export
from pipeline.data.manifest import Label
from pipeline.methods.best.ingredients import (
    Adapters,
    ClassTexts,
    Hubs,
    Neighbours,
    Plausibility,
    Prior,
    TrainingPhotos,
    Words,
    even_sample,
)
from pipeline.methods.best.stacking import IngredientFolds, ScoredPhotos, helps, stack
from pipeline.methods.class_means import ClassMeans, Ridges
from pipeline.methods.scorer import Scorer
from pipeline.model.model import Model
from pipeline.model.run import Run


@pytest.fixture
def drawn():
    """300 photos of the seen classes 0, 1 and 3, a seen class without photos, and an unseen one."""
    torch.manual_seed(0)
    texts, words = F.normalize(torch.randn(5, 8)), torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1], [2, 0]])
    rows, truth = torch.tensor([0, 1, 2, 3, -1]), torch.tensor([0] * 200 + [1] * 90 + [3] * 10)
    seen, every = (ClassTexts(texts[:n], texts[:n], texts[:3], texts[:2], words[:n], rows[:n]) for n in (4, 5))
    vectors, asked = F.normalize(torch.randn(300, 8) + texts[truth]), F.normalize(torch.randn(6, 8))

    def scores(kind):
        (fitted := kind()).fit(TrainingPhotos(vectors, truth, seen, Ridges()))
        return fitted.score(fitted.encode_images(asked), fitted.encode_labels(every), torch.arange(5))[0].numpy()

    return scores, vectors.double().numpy(), truth.numpy(), asked.double().numpy(), texts.double().numpy()


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_neighbours_are_the_nearest_photos_under_the_shared_covariance(drawn):
    scores, vectors, truth, asked, _ = drawn
    means = {c: vectors[truth == c].mean(0) for c in (0, 1, 3)}
    covariance = np.cov((vectors - [means[c] for c in truth]).T, bias=True)
    root = np.linalg.cholesky(np.linalg.inv(covariance + 3 * np.trace(covariance) / 8 * np.eye(8)))
    photos, questions = (unit((each - np.mean([*means.values()], 0)) @ root) for each in (vectors, asked))
    nearest, expected = np.array([(questions @ photos[truth == c].T).max(1) for c in means]).T, np.zeros((6, 5))
    expected[:, [0, 1, 3]] = nearest - nearest.mean(1, keepdims=True)
    np.testing.assert_allclose(scores(Neighbours), expected, atol=1e-5)


def test_adapters_start_from_the_texts_and_learn_the_photos(drawn, monkeypatch):
    scores, vectors, truth, asked, texts = drawn
    monkeypatch.setattr(Adapters, "RATE", 0.0)
    untrained = 15 * asked @ (texts + texts[[0, 0, 1, 1, 2]] + texts[[0, 1, 0, 1, 0]]).T
    np.testing.assert_allclose(scores(Adapters), untrained, atol=1e-4)

    monkeypatch.setattr(Adapters, "RATE", 0.01)
    monkeypatch.setattr(Adapters, "BATCH", 4)
    means = unit(np.array([vectors[truth == c].mean(0) for c in (0, 1)]))
    words, misleading = torch.tensor([[0, 0], [1, 1]]), torch.tensor(means[::-1].copy()).float()
    seen, rows = ClassTexts(*[misleading] * 4, words, torch.arange(2)), truth < 2
    (fitted := Adapters()).fit(
        TrainingPhotos(torch.tensor(vectors[rows]).float(), torch.tensor(truth[rows]), seen, Ridges())
    )
    found = fitted.encode_images(torch.tensor(means).float()) @ fitted.encode_labels(seen).T
    assert found.argmax(1).tolist() == [0, 1]


def test_adapters_train_for_two_epochs_on_half_their_hidden_units(drawn, monkeypatch):
    calls = []
    monkeypatch.setattr(Adapters, "BATCH", 1)
    monkeypatch.setattr(
        "pipeline.methods.best.ingredients.descend_in_memory",
        lambda _, gradients, steps, rate: calls.append((steps, gradients()[1], gradients()[1])),
    )
    drawn[0](Adapters)
    [(steps, *downs)] = calls
    first, second = ((down == 0).all(2).float() for down in downs)
    assert steps == 600
    assert first.mean(1).tolist() == pytest.approx([0.5] * 3, abs=0.1)
    assert (first * second).mean().item() == pytest.approx(0.25, abs=0.1)


@pytest.mark.parametrize("spare", [0, 1])
def test_adapters_join_with_enough_photos_and_survive_saving_and_export(plain, monkeypatch, spare):
    monkeypatch.setattr("pipeline.methods.best.blend.LEAST_ADAPTED", 32 + spare)
    monkeypatch.setattr(Adapters, "BATCH", 8)
    plain.precompute({"precision": "float32"})
    run = plain.train("best", {"best.adapter_weight": 0.7})
    method = Model.load(Run.open(run)).method
    assert [each.ingredient for each in method.components].count("adapters") == 1 - spare
    assert (method.weights[:, -1].tolist() == pytest.approx([0.7, 0.7])) == (not spare)
    assert export(run, "out", cache=plain.cache).shift < 0.1


def test_a_hub_is_measured_on_the_photos_of_other_classes(drawn):
    scores, vectors, truth, _, texts = drawn
    cosines = unit(texts - texts[[0, 1, 3]].mean(0)) @ unit(vectors - vectors.mean(0)).T
    best = np.array([np.sort(cosines[c, truth != c])[-3:].mean() for c in range(5)])
    np.testing.assert_allclose(scores(Hubs), best - best[:4].mean(), atol=1e-5)


def test_a_pictured_class_is_as_likely_as_its_photos_and_another_as_its_words(drawn):
    own = np.log([200, 90, 10]) - np.log([200, 90, 10]).mean()
    np.testing.assert_allclose(drawn[0](Prior), [own[0], own[1], 0, own[2], 0], atol=1e-5)
    attributes, objects = (each - each[:2].mean() for each in map(np.log1p, ([290, 10, 0], [200, 100])))
    expected = [0, 0, attributes[1] + objects[0], 0, attributes[2] + objects[0]]
    np.testing.assert_allclose(drawn[0](Plausibility), expected, atol=1e-5)


def test_a_sample_of_photos_keeps_the_rare_classes():
    truth = torch.tensor([4] * 90 + [0] * 2 + [2] * 8)
    rows = even_sample(truth, 14)
    assert len(rows.unique()) == 14 and truth[rows].bincount().tolist() == [2, 0, 6, 0, 6]


def test_learned_words_compose_to_a_pair_that_had_no_photo():
    generator = torch.manual_seed(0)
    words, truth = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1], [2, 0]]), torch.arange(400) % 4
    directions, rows = torch.eye(64), torch.tensor([0, 1, 2, -1, -1])
    vectors = F.normalize(
        directions[words[truth, 0]] + directions[4 + words[truth, 1]] + 0.02 * torch.randn(400, 64, generator=generator)
    )

    def classes(count):
        """All texts are the same, so they say nothing."""
        return ClassTexts(*(directions[[9] * size] for size in (count, count, 3, 2)), words[:count], rows[:count])

    (ingredient := Words()).fit(TrainingPhotos(vectors[truth < 3], truth[truth < 3], classes(3), Ridges()))
    scores = ingredient.score(ingredient.encode_images(vectors), ingredient.encode_labels(classes(5)), torch.arange(5))
    assert torch.equal(sum(scores).argmax(1), truth)
    assert not ingredient.attributes[2].any()


def test_a_photo_within_rounding_error_of_the_centre_has_no_direction():
    same, aside = torch.eye(8)[:2]
    estimator = ClassMeans().fit(same.expand(6, -1), torch.arange(6) % 3, torch.eye(8)[2:5], Ridges())
    whitened = estimator.whiten(torch.stack([same + 1e-7 * aside, same + 1e-3 * aside]))
    assert whitened.norm(dim=1).tolist() == pytest.approx([0, 1])


def test_stacking_recovers_known_weights_and_gives_noise_none():
    scores, unseen = torch.randn(6000, 6, 3, generator=torch.manual_seed(0)), torch.arange(6) > 2
    truth = torch.multinomial((scores @ torch.tensor([1.5, 0.5, 0.0])).softmax(1), 1)[:, 0]
    rounds = [ScoredPhotos(scores.permute(2, 0, 1), truth, unseen, 1.0)]
    (_, one), (weights, two), (_, three) = (
        stack(rounds, torch.arange(3) < count, torch.zeros(3)) for count in (1, 2, 3)
    )
    np.testing.assert_allclose(weights, [[1.5, 0.5, 0]] * 2, atol=0.1)
    assert helps(two, one) and not helps(three, two)


def test_it_tries_every_cached_backbone_and_keeps_one_that_sees_what_the_first_cannot(plain, models, cli):
    blind = shutil.copytree(models / "clip", Path("blind"))
    tensors = load_file(blind / "open_clip_model.safetensors")
    save_file(
        tensors | {"visual.conv1.weight": 0 * tensors["visual.conv1.weight"]}, blind / "open_clip_model.safetensors"
    )
    plain.precompute({"backbone": blind})
    assert cli("train", "--stage", "best", "--json")["val"]["top1"] < 40

    plain.precompute({"backbone": models / "vit"})
    plain.precompute({"backbone": blind})
    trained = cli("train", "--stage", "best", "--json")
    assert trained["val"]["seen"] > 90 and trained["val"]["top1"] > 80
    assert trained["chosen"][f"class means, {models / 'vit'}"] > 0
    assert Recognizer.load(trained["run"]).predict(plain.photo())[0].top[0].object == "disc"

    plain.precompute({"backbone": models / "vit"})
    run = Run.open(cli("train", "--stage", "best", "--set", "best.ingredients=[means]", "--json")["run"])
    assert len(run.about.backbones) == 2 and not any("blind" in name for name in run.about.chosen)
    shutil.rmtree(blind)
    assert Recognizer.load(run.path).predict(plain.photo())[0].top[0].object == "disc"


def test_its_prompts_follow_the_photos_and_not_the_datasets_name(project):
    model = Model.load(Run.open(project.train("best")))
    wording = model.method.wordings[0]
    shoes = model.context.text.embed(["a photo of footwear"])
    assert wording.choose(shoes.expand(5, -1)) == "footwear"
    texts = model.context.text.embed(["a photo of red boots", "a photo of red boots, a type of footwear"])
    torch.testing.assert_close(wording.classes([Label("red", "boots")]).texts[0], F.normalize(texts.sum(0), dim=0))


def test_the_quick_setting_fits_less(project):
    quick, full = (Run.open(project.train("best", {"best.quick": flag})).about for flag in (True, False))
    assert "learned words" in full.chosen.keys() - quick.chosen.keys()
    assert quick.val["auc"] > Run.open(project.train("zero-shot")).about.val["auc"] + 20


def test_words_take_the_steps_of_torchs_adam(drawn):
    scores, vectors, truth, asked, texts = drawn
    offsets, generator = torch.zeros(5, 8, requires_grad=True), torch.Generator().manual_seed(0)
    optimizer, words = torch.optim.Adam([offsets]), torch.tensor([[0, 3], [0, 4], [1, 3], [1, 4], [2, 3]])
    for step in range(100):
        optimizer.param_groups[0]["lr"] = Words.RATE * (1 - step / 100)
        optimizer.zero_grad()
        rows, moved = torch.randint(300, (128,), generator=generator), torch.tensor(texts) + offsets[words].sum(1)
        logits = 100 * torch.tensor(vectors)[rows] @ moved.T - torch.tensor([0, 0, 1e4, 0, 1e4])
        F.cross_entropy(logits, torch.tensor(truth)[rows]).backward()
        optimizer.step()
    moved = texts + offsets[words].sum(1).detach().numpy()
    np.testing.assert_allclose(scores(Words), asked @ (moved - moved[[0, 1, 3]].mean(0)).T, atol=1e-3)


def test_its_folds_hold_out_whole_classes_to_imitate_unseen_ones(project, monkeypatch):
    fold, held = IngredientFolds.fold, []
    monkeypatch.setattr(IngredientFolds, "fold", lambda self, *rows: held.append(fold(self, *rows)) or held[-1])
    project.train("best", runs=Path("runs"))
    whole = [set(each.truth[each.unseen[each.truth]].tolist()) for each in held]
    assert [len(each) for each in whole] == [2] * 4 and len(set().union(*whole)) == 8


def test_seen_and_unseen_classes_each_get_their_own_weights(project):
    run = Run.open(project.train("best"))
    method, words = Model.load(run).method, run.about.vocabulary
    method.weights[1] = 0
    scores = Scorer(method, words.labels)(
        {spec: torch.ones(1, 32, device=method.weights.device) for spec in method.reads}
    )[0]
    assert [bool(score) for score in scores] == [label in words.seen for label in words.labels]
