import torch

from pipeline.data.manifest import Label
from pipeline.encoders.backbones import find_backbone
from pipeline.features.text import TextEncoder
from pipeline.methods.salientfusion.prompts import PAIR
from pipeline.model.model import Model
from pipeline.model.run import Run
from pipeline.utils.hardware import Hardware

EXACT, HALF = (Hardware(torch.device("cpu"), half) for half in (False, True))
TEXTS = [f"a photo of {colour} {shape}" for colour in ("red", "deep blue", "green") for shape in ("disc", "x", "boots")]


def test_a_texts_feature_does_not_depend_on_what_earlier_runs_stored(models, tmp_path):
    backbone = find_backbone(str(models / "clip"))
    for some in (TEXTS[:1], TEXTS[4:7], TEXTS[::2]):
        TextEncoder(backbone, HALF, tmp_path).embed(some)
    stored, fresh = (TextEncoder(backbone, HALF, store).embed(TEXTS) for store in (tmp_path, None))
    torch.testing.assert_close(stored, fresh, atol=1e-6, rtol=0)


def test_clips_texts_are_the_same_with_and_without_16_bit_arithmetic(models, tmp_path):
    backbone = find_backbone(str(models / "clip"))
    exact = TextEncoder(backbone, EXACT, tmp_path).embed(TEXTS)
    assert torch.equal(TextEncoder(backbone, HALF).embed(TEXTS), exact)
    (sharing := TextEncoder(backbone, HALF, tmp_path)).embed(TEXTS)
    assert "tower" not in vars(sharing)


def test_a_learned_prompts_feature_does_not_depend_on_the_labels_beside_it(project, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "find", lambda *_: HALF)
    prompts = Model.load(Run.open(project.train("csp", runs=tmp_path))).method.prompts
    new = [(PAIR, Label(colour, food)) for colour in ("red", "green", "pale") for food in ("rice", "egg", "fox")]
    torch.testing.assert_close(torch.cat([prompts([each]) for each in new]), prompts(new), atol=1e-6, rtol=0)
