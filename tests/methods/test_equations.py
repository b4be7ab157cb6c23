"""Each equation of the two papers, against a computation written out independently."""

import numpy as np
import open_clip
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pipeline.config import build, merge
from pipeline.data.manifest import Label, Vocabulary
from pipeline.encoders import text
from pipeline.encoders.backbones import find_backbone, load_image_encoder
from pipeline.features.source import FeatureSpec
from pipeline.features.text import TextEncoder
from pipeline.methods.base import Context, RunBackbone
from pipeline.methods.hdaoe.embeddings import draw_partners
from pipeline.methods.hdaoe.words import word_vectors
from pipeline.methods.registry import method_class
from pipeline.methods.salientfusion import model as salientfusion
from pipeline.methods.scorer import Scorer
from pipeline.utils.errors import PipelineError
from pipeline.utils.hardware import Hardware
from tests import tiny

SEEN = [Label("braised", "pork"), Label("stir-fried", "egg"), Label("stir-fried", "pork")]
WORDS = Vocabulary.of(SEEN, [Label("braised", "egg"), Label("braised", "tofu")])
LABELS = torch.tensor([0, 2, 1, 2])
ATTRIBUTES, OBJECTS = torch.tensor([0, 1, 1, 1]), torch.tensor([1, 1, 0, 1])


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected.detach(), atol=2e-4, rtol=1e-3)


def cos(features, texts):
    return F.cosine_similarity(features[:, None], texts, dim=-1)


@pytest.fixture
def make(models):
    def make(stage, settings=None, shaken=True, backbone="clip"):
        torch.manual_seed(0)
        hardware, found = Hardware.find("cpu", "float32"), find_backbone(str(models / backbone))
        config = build(merge(tiny.settings(models), settings or {}))
        method = method_class(stage)(
            Context(WORDS, hardware, [RunBackbone(0, found, TextEncoder(found, hardware), config, "float32")])
        )
        if hasattr(method, "start"):
            method.start()
            if hasattr(method, "prompts") and not method.prompts.learning:
                method.prompts.fix()
        for parameter in method.parameters() if shaken else ():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return method.eval()

    return make


@pytest.fixture
def inputs():
    views = dict(zip(("original", "foreground", "depth"), torch.randn(3, 4, 5, 32, generator=torch.manual_seed(1))))
    return views | {"pooled": views["original"][:, 0]}


def batch(inputs):
    return {FeatureSpec(0) if name == "pooled" else FeatureSpec(0, name, "tokens"): x for name, x in inputs.items()}


class OneBatch:
    def __init__(self, inputs):
        self.stream = lambda specs: [batch(inputs)]


def multi_head(attention, query, key, value):
    reference = nn.MultiheadAttention(32, attention.heads, batch_first=True)
    layers = (attention.query, attention.key, attention.value)
    reference.in_proj_weight.data = torch.cat([layer.weight for layer in layers])
    reference.in_proj_bias.data = torch.cat([layer.bias for layer in layers])
    reference.out_proj.load_state_dict(attention.out.state_dict())
    return reference(query, key, value)


def test_eq_1_learned_prompts_are_open_clips_text_tower_on_moved_embeddings(make, models):
    prompts, reference = (
        make("prompts", {"prompts.form": "tokens"}).prompts,
        open_clip.create_model(f"local-dir:{models / 'clip'}").eval(),
    )
    offsets = torch.zeros(1, 40, 24)
    offsets[0, 1:4] = prompts.prefixes[32:35]
    offsets[0, 4:6], offsets[0, 6] = prompts.words[1], prompts.words[3]
    reference.token_embedding.register_forward_hook(
        lambda module, ids, output: output + offsets * module.weight.std() / 0.02
    )
    expected = reference.encode_text(open_clip.tokenize("a photo of stir fried pork", 40), normalize=True)
    close(prompts([(2, Label("stir-fried", "pork"))]), expected)


def test_output_prompts_are_the_plain_text_plus_the_offsets_of_its_branch_and_words(make):
    prompts = make("prompts").prompts
    plain = text.embed(prompts.context.text.tower, ["a photo of stir fried pork", "a photo of braised kale"])
    moves = torch.stack([prompts.words[1] + prompts.words[3], prompts.words[0]]) + prompts.prefixes[2]
    found = prompts([(2, Label("stir-fried", "pork")), (2, Label("braised", "kale"))])
    close(found, F.normalize(plain + prompts.unit * moves))


@pytest.mark.parametrize("backbone", ["clip", "siglip", "siglip2"])
def test_an_untrained_prompt_has_the_tokens_of_its_sentence(make, backbone):
    prompts = make("csp", shaken=False, backbone=backbone).prompts
    tower, label = prompts.context.text.tower, Label("stir-fried", "pork", "red disc")
    (packed,) = prompts._prepare([(2, label)])
    whole = tower.pack([[(token, 0) for token in tower.tokenize("a photo of stir fried pork red disc")]])
    assert torch.equal(packed.ids, whole.ids)


def test_a_shortlisted_loss_is_the_softmax_over_the_truth_and_its_nearest_rival(make, inputs):
    method = make("troika", {"debias.shortlist": 2, "loss": {"attribute": 0, "object": 0}})
    texts = method.prompts.of_training()[-3:]
    rival = cos(inputs["pooled"], texts).scatter(1, LABELS[:, None], -9).argmax(1)
    logits = method.scale * cos(inputs["pooled"], debiased(method.debias, texts, inputs["original"], 2))
    close(method.loss(batch(inputs), LABELS), F.softplus(logits[range(4), rival] - logits[range(4), LABELS]).mean())


@pytest.mark.parametrize("backbone", ["clip", "siglip"])
def test_an_untrained_model_is_zero_shot(make, inputs, backbone):
    joint, zero_shot = (make(s, {"score.product": 0}, shaken=False, backbone=backbone) for s in ("joint", "zero-shot"))
    texts = text.embed(joint.context.text.tower, [f"a photo of {pair}" for pair in WORDS.labels])
    expected = joint.scale * cos(inputs["pooled"], texts)
    close(Scorer(zero_shot, WORDS.labels).matrix(OneBatch(inputs)), expected)
    close(joint.prompts.of_training()[-3:], texts[[1, 3, 4]])
    torch.testing.assert_close(
        torch.tensor(Scorer(joint, WORDS.labels).matrix(OneBatch(inputs))), expected, atol=0.15, rtol=0
    )


@pytest.mark.parametrize("residual", [True, False])
@pytest.mark.parametrize("views", ["foreground depth", "foreground", "depth", ""])
def test_eqs_7_and_8(make, inputs, residual, views):
    fusion = make("fusion", {"fusion.alpha": 0.3, "fusion.residual": residual}).fusion
    given = {name: inputs[name] for name in ("pooled", "original", *views.split())}
    f, d = (inputs[name] for name in (views.split() * 2 or ["original"] * 2)[:2])
    attended, weights = multi_head(fusion.attention, 0.3 * d + 0.7 * f, 0.3 * f + 0.7 * d, inputs["original"])
    expected = attended + residual * inputs["original"]
    for found, wanted in zip(
        (*fusion(given), *fusion.summary(given)), (expected[:, 0], expected, expected[:, 0], weights[:, 0])
    ):
        close(found, wanted)


def debiased(debias, texts, tokens, branch):
    texts = texts.expand(len(tokens), -1, -1)
    tilde = debias.first_norm(texts + multi_head(debias.attention, texts, tokens, tokens)[0])
    prime = debias.second_norm(tilde + debias.feed_forward(tilde))
    return texts + debias.gates[branch] * prime / prime.norm(dim=-1, keepdim=True)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(("count", "projected"), [(2, False), (500, True)])
def test_debias_for_a_few_texts_projects_no_token_and_has_the_same_gradients(make, shared, count, projected):
    debias = make("troika").debias
    width = debias.attention.query.in_features
    tokens, texts = torch.randn(4, 50, width), torch.randn((2, width) if shared else (4, 2, width))
    memory = debias.remember(tokens, count)
    assert memory.projected == projected
    found, projecting = debias(texts, memory, 2), debias(texts, debias.remember(tokens, None), 2)
    close(found, debiased(debias, texts, tokens, 2))
    weights = [debias.attention.key.weight, debias.attention.value.weight, debias.attention.query.weight]
    for pair in zip(*(torch.autograd.grad(each.sin().sum(), weights) for each in (found, projecting))):
        close(*pair)


def test_eqs_2_to_4_9_and_10_and_the_score(make, inputs):
    method = make("joint", {"loss": {"attribute": 0.2, "object": 0.5, "pair": 2}, "score": {"pair": 0.5, "product": 3}})
    composition, tokens = method.fusion(inputs)
    features = [composition + decomposer.layers(composition) for decomposer in method.decomposers] + [composition]
    texts = method.prompts(method.prompts.listing(WORDS)).split([2, 3, 5])
    logits = [
        method.scale * cos(x, debiased(method.debias, t, tokens, k)) for k, (x, t) in enumerate(zip(features, texts))
    ]
    trained = (logits[0], logits[1][:, :2], logits[2][:, [1, 3, 4]])
    losses = [
        -(z.exp() / z.exp().sum(1, keepdim=True))[range(4), y].log().mean()
        for z, y in zip(trained, (ATTRIBUTES, OBJECTS, LABELS))
    ]
    close(method.loss(batch(inputs), LABELS), 0.2 * losses[0] + 0.5 * losses[1] + 2 * losses[2])
    product = logits[0].softmax(1)[:, [0, 0, 0, 1, 1]] * logits[1].softmax(1)[:, [0, 1, 2, 0, 1]]
    close(Scorer(method, WORDS.labels).matrix(OneBatch(inputs)), 0.5 * logits[2] + 3 * product)


def test_working_in_chunks_changes_no_gradient(make, inputs, monkeypatch):
    def gradients():
        method = make("joint")
        return torch.autograd.grad(method.loss(batch(inputs), LABELS), list(method.parameters()))

    whole = gradients()
    monkeypatch.setattr(text, "CHUNK_TOKENS", 100)
    monkeypatch.setitem(salientfusion.REFINED_AT_ONCE, "cpu", 4)
    for found, expected in zip(gradients(), whole):
        close(found, expected)


def test_a_shortlist_finds_the_exact_scores_of_the_pairs_it_keeps(make, inputs):
    scorer, groups = Scorer(make("joint"), WORDS.labels), [np.array([1, 3, 4]), np.array([0, 2])]
    matrix = scorer.matrix(OneBatch(inputs))
    scores, choices = scorer.best(OneBatch(inputs), groups, shortlist=2)
    np.testing.assert_allclose(scores, np.take_along_axis(matrix, choices, 1), atol=1e-5)
    np.testing.assert_array_equal(choices, scorer.best(OneBatch(inputs), groups)[1])


@pytest.mark.parametrize("shortcut", [False, True])
def test_hda_oe_eqs_1_to_5_and_7_to_13(make, inputs, shortcut):
    method = make("hdaoe", {"hdaoe": {"tau": 0.2, "alpha": 2, "beta": 0.5, "shortcut": shortcut, "mixing": True}})
    e, sdde, cat = method.embeddings, method.sdde, lambda *parts: torch.cat(parts, -1)

    def embed(x):
        s_a, s_o = (shortcut * F.normalize(x) @ layer.weight.T for layer in method.prototypes)
        f_a, f_o = F.normalize(e.attribute_encoder(x) + s_a), F.normalize(e.object_encoder(x) + s_o)
        f_c = F.normalize(e.composite_encoder(cat(f_o, f_a)))
        v_a, v_o, v_c = f_a + sdde.attribute_code(f_a), f_o + sdde.object_code(f_o), f_c + sdde.pair_code(cat(f_o, f_a))
        new_a, new_o = (v + v * (f_c / 0.2).softmax(1) for v in (v_a, v_o))
        return (f_a, f_o, f_c), (new_a, new_o, e.label_network(cat(e.composite_encoder(cat(new_o, new_a)), v_c)))

    w_a, w_o = (layer(F.normalize(v - v.mean(0))) for layer, v in zip(method.prototypes, method.vectors.split([2, 3])))
    a, o = [0, 0, 0, 1, 1], [0, 1, 2, 0, 1]
    w_c, x = e.label_network(cat(w_o[o], w_a[a])), inputs["pooled"]
    new = embed(x)[1]
    close(
        Scorer(method, WORDS.labels).matrix(OneBatch(inputs)),
        (cos(new[0], w_a)[:, a] + cos(new[1], w_o)[:, o] + cos(new[2], w_c)) / 0.2,
    )

    synthetic = torch.cat([x, (x[:2] + x[2:]) / 2 + method.connector.layers(cat(x[:2], x[2:]))])
    soft = [F.one_hot(y).float() for y in (ATTRIBUTES, OBJECTS, LABELS)]
    soft = [torch.cat([y, (y[:2] + y[2:]) / 2]) for y in soft]
    base, embedded = (
        sum(F.cross_entropy(cos(f, w) / 0.2, y) for f, w, y in zip(triple, (w_a, w_o[:2], w_c[[1, 3, 4]]), soft))
        for triple in embed(synthetic)
    )
    close(method.loss(batch(inputs), LABELS), 2 * base + 0.5 * embedded)


def test_eq_6_draws_another_attribute_by_inverse_frequency():
    words, labels = np.array([[0, 0], [1, 0], [2, 0], [0, 1]]), np.repeat(range(4), [6000, 10, 30, 5])
    drawn = labels[draw_partners(labels, words, "object", np.random.default_rng(0))]
    assert np.bincount(drawn[labels == 0], minlength=4) / 6000 == pytest.approx([0, 0.75, 0.25, 0], abs=0.02)
    assert set(drawn[labels == 3]) == {3}
    assert set(labels[draw_partners(labels, words, "attribute", np.random.default_rng(0))][labels == 0]) == {3}
    assert set(labels[draw_partners(labels, words, "both", np.random.default_rng(0))][labels == 0]) == {1, 2, 3}


@pytest.mark.parametrize("header", ["", "5 2\n"])
def test_glove_and_word2vec_files(tmp_path, header):
    path = tmp_path / "vectors.txt"
    path.write_text(header + "Fur 9 9\nfaux 1 0\nfaux pas 7 7\nfur 0 -1e0 \nstir-fried .5 4\n")
    np.testing.assert_array_equal(word_vectors(path, ["Faux.Fur", "stir fried"], {}), [[0.5, -0.5], [0.5, 4]])
    with pytest.raises(PipelineError, match="no vector for: nubuck, tofu"):
        word_vectors(path, ["tofu", "Nubuck fur"], {})
    np.testing.assert_array_equal(
        word_vectors(path, ["Nubuck", "tofu fur"], {"nubuck": "fur", "Tofu": "faux"}), [[0, -1], [0.5, -0.5]]
    )


@pytest.mark.parametrize("newline", [b"", b"\n"])
def test_binary_word2vec_files(tmp_path, newline):
    vectors = {"Fur": [9, 9], "crème": [32, 1e-19], "fur": [0, -1]}
    content = b"3 2\n" + b"".join(f"{w} ".encode() + np.float32(v).tobytes() + newline for w, v in vectors.items())
    (path := tmp_path / "vectors.bin").write_bytes(content)
    np.testing.assert_array_equal(word_vectors(path, ["fur", "Crème"], {}), np.float32([[0, -1], [32, 1e-19]]))
    path.write_bytes(content[:-3])
    with pytest.raises(PipelineError, match="ends before its 3 words"):
        word_vectors(path, ["fur"], {})


@pytest.mark.parametrize("backbone", ["clip", "siglip"])
def test_an_untrained_tail_reproduces_the_ordinary_tokens(make, backbone):
    method = make("tail", {"tokens.tail": [1]}, shaken=False, backbone=backbone)
    tokens, hidden = load_image_encoder(method.context.backbone)(torch.randint(256, (2, 32, 32, 3)), [1])
    close(method.visual({method.reads[0]: hidden})[0], tokens[:, 0])
    assert not any("blocks" in name for name in method.state_dict())


def test_closed_form_against_numpy(make):
    method, generator = make("closed-form"), np.random.default_rng(0)
    labels = np.arange(60) % 3
    pooled = generator.normal(size=(3, 32))[labels] + generator.normal(size=(60, 32)) * np.linspace(0.1, 2, 32)
    inputs = {"pooled": torch.tensor(pooled).float()}
    method.estimate(inputs["pooled"], labels)

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    x, t, seen = unit(pooled), unit(method.texts.numpy() - method.texts.numpy()[[1, 3, 4]].mean(0)), [1, 3, 4]
    means = np.stack([x[labels == pair].mean(0) for pair in range(3)])
    covariance = np.cov((x - means[labels]).T, bias=True)
    root = np.linalg.cholesky(np.linalg.inv(covariance + 3 * np.trace(covariance) / 32 * np.eye(32)))
    x, means, varying = x - means.mean(0), means - means.mean(0), t - t[seen].mean(0)
    prior = varying * np.linalg.lstsq(varying[seen].reshape(-1, 1), means.ravel())[0]
    predicted = prior + t @ t[seen].T @ np.linalg.solve(t[seen] @ t[seen].T + 2 * np.eye(3), means - prior[seen])
    predicted[seen] = means
    visual, textual = unit(x @ root) @ unit(predicted @ root).T, unit(x) @ t.T
    expected = sum(weight * s / np.sqrt((s[:, seen] ** 2).mean()) for weight, s in ((1, visual), (0.5, textual)))
    close(Scorer(method, WORDS.labels).matrix(OneBatch(inputs)), torch.tensor(expected).float())


def test_heads_must_divide_the_width(make):
    with pytest.raises(PipelineError, match="5 heads"):
        make("fusion", {"fusion.heads": 5})
