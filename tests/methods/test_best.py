"""`best`: its ingredients against independent computations, and what it chooses."""

import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from sklearn.kernel_ridge import KernelRidge

from pipeline.api import Recognizer
from pipeline.data.manifest import Label
from pipeline.methods.best.ingredients import Classes, Kernel, Words
from pipeline.methods.best.stacking import Round, helps, stack
from pipeline.recognition.model import Model
from pipeline.recognition.run import Run


def test_the_kernel_is_kernel_ridge_regression():
    generator, truth = torch.manual_seed(0), torch.arange(60) % 3
    vectors = F.normalize(torch.randn(70, 16, generator=generator))
    words = torch.tensor([[0, 0], [0, 1], [1, 1], [1, 0], [2, 0]])
    texts, rows, kernel = [torch.zeros(count, 1) for count in (3, 3, 2, 2)], torch.tensor([0, 1, 2, -1, -1]), Kernel()
    classes = Classes(*texts, words, rows)
    kernel.fit(vectors[:60], truth, Classes(*texts, words[:3], rows[:3]))
    attribute, _, own = kernel.score(kernel.encode_images(vectors[60:]), kernel.encode_labels(classes), torch.arange(5))
    whitened = F.normalize((vectors - kernel.centre) @ kernel.whitening)
    for found, marks, places in (
        (attribute, F.one_hot(words[truth, 0]), [0, 0, 1, 1, 2]),
        (own, F.one_hot(truth), [0, 1, 2, 3, 3]),
    ):
        reference = KernelRidge(alpha=Kernel.RIDGE, kernel="rbf", gamma=Kernel.SHARPNESS / 2)
        expected = reference.fit(whitened[:60], marks - marks.float().mean(0)).predict(whitened[60:])
        np.testing.assert_allclose(found, np.pad(expected, ((0, 0), (0, 1)))[:, places], atol=2e-3)


def test_word_heads_recognise_a_pair_that_they_never_saw_and_are_neutral_about_a_new_word():
    words, directions = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1], [2, 0]]), torch.eye(8)
    truth, texts = torch.arange(400) % 4, [torch.zeros(count, 8) for count in (3, 3, 3, 2)]
    vectors = (
        directions[words[truth, 0]]
        + directions[4 + words[truth, 1]]
        + 0.1 * torch.randn(400, 8, generator=torch.manual_seed(0))
    )
    (heads := Words()).fit(vectors[truth < 3], truth[truth < 3], Classes(*texts, words[:3], torch.arange(3)))
    classes = heads.encode_labels(Classes(*texts, words, torch.tensor([0, 1, 2, -1, -1])))
    attribute, object_ = heads.score(heads.encode_images(vectors), classes, torch.arange(5))
    assert torch.equal((attribute + object_).argmax(1), truth) and not attribute[:, 4].any()


def test_stacking_recovers_known_weights_and_gives_noise_none():
    scores, unseen = torch.randn(6000, 6, 3, generator=torch.manual_seed(0)), torch.arange(6) > 2
    truth = torch.multinomial((scores @ torch.tensor([1.5, 0.5, 0.0])).softmax(1), 1)[:, 0]
    rounds = [Round(scores.permute(2, 0, 1), truth, unseen, 1.0)]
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
    plain.precompute({"backbone": models / "vit"})
    plain.precompute({"backbone": blind})
    trained = cli("train", "--stage", "best", "--json")
    assert trained["val"]["seen"] == 100 and trained["chosen"][f"class means, {models / 'vit'}"] > 0
    assert Recognizer.load(trained["run"]).predict(plain.photo())[0].top[0].object == "disc"

    plain.precompute({"backbone": models / "vit"})
    run = Run.open(cli("train", "--stage", "best", "--json")["run"])
    assert len(run.record.backbones) == 2 and not any("blind" in name for name in run.record.chosen)
    shutil.rmtree(blind)
    assert Recognizer.load(run.path).predict(plain.photo())[0].top[0].object == "disc"


def test_its_prompts_follow_the_photos_and_not_the_datasets_name(project):
    model = Model.load(Run.open(project.train("best")))
    wording = model.method.wordings[0]
    shoes = model.contexts[0].text.embed(["a photo of footwear"])
    assert wording.choose(shoes.expand(5, -1)) == "footwear"
    texts = model.contexts[0].text.embed(["a photo of red boots", "a photo of red boots, a type of footwear"])
    torch.testing.assert_close(wording.classes([Label("red", "boots")]).texts[0], F.normalize(texts.sum(0), dim=0))


def test_the_quick_setting_fits_less(project):
    quick, full = (Run.open(project.train("best", {"best.quick": flag})).record for flag in (True, False))
    assert "class kernel" in full.chosen.keys() - quick.chosen.keys()
    assert quick.val["auc"] > Run.open(project.train("zero-shot")).record.val["auc"] + 20
