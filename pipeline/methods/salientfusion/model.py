"""The parts put together, with the probabilities and losses of Eqs. 2-4."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Schedule, Section
from pipeline.data.manifest import Label, Vocabulary
from pipeline.features.source import Features
from pipeline.methods.base import Context, Fit, Method, TrainingData
from pipeline.methods.loop import descend
from pipeline.methods.parts import TrainingWords, cosine
from pipeline.methods.salientfusion.fusion import DebiasAT, Decomposer, Memory, SalientFormer
from pipeline.methods.salientfusion.prompts import ATTRIBUTE, OBJECT, PAIR, OutputPrompts, TokenPrompts
from pipeline.methods.settings import (
    TOWER_LR,
    DebiasSettings,
    FusionSettings,
    LossWeights,
    PromptSettings,
    ScoreWeights,
)
from pipeline.utils.hardware import one_at_a_time

REFINED_AT_ONCE = {"cuda": 2**17, "cpu": 2**15, "mps": 2**15}
"""Photo-text combinations whose DebiasAT activations are held at one time."""


class Texts(NamedTuple):
    attributes: Tensor
    """[A, D]"""
    objects: Tensor
    """[O, D]"""
    pairs: Tensor
    """[P, D]"""
    words: Tensor
    """[P, 2] each pair's row in `attributes` and in `objects`."""


class Visual(NamedTuple):
    composition: Tensor
    """[B, D] x^c"""
    memory: Memory | None
    attributes: Tensor | None = None
    """[B, A] p(a | x)"""
    objects: Tensor | None = None


class SalientFusion(Method[Texts, Visual]):
    """Each stage in `stages.py` says which parts it has and trains. With none, this is one prompt and a cosine."""

    sections: ClassVar[tuple[type[Section], ...]] = (LossWeights, ScoreWeights, PromptSettings)
    parts: ClassVar[tuple[str, ...]] = ()
    """Some of decomposers, fusion and debias."""
    trains: ClassVar[tuple[str, ...]] = ()
    """Some of those and prompts, or just prompts.prefixes or prompts.words."""
    schedule: ClassVar[type[Schedule] | None] = None
    exact: ClassVar[bool] = False
    """Whether it takes no short cut in training: prompts are learned through the text tower, with no shortlist."""
    tower_lr: ClassVar[float] = TOWER_LR
    """The rate of prompts that are learned through the text tower, unless `prompts.lr` is set."""

    scale: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        context.need_text()
        config, width = context.config, context.backbone.width
        self.training_words = TrainingWords(context.vocabulary, context.hardware.device)
        self.branches = (ATTRIBUTE, OBJECT, PAIR) if "decomposers" in self.parts else (PAIR,)
        tokens = self.exact or config.section(PromptSettings).form == "tokens"
        self.prompts = (TokenPrompts if tokens else OutputPrompts)(context, self.training_words, self.branches)
        self.decomposers = nn.ModuleList(Decomposer(width) for _ in self.branches[:-1])
        self.fusion = SalientFormer(width, config.section(FusionSettings)) if "fusion" in self.parts else None
        self.debias = DebiasAT(width, config.section(DebiasSettings)) if "debias" in self.parts else None
        self.register_buffer("scale", torch.ones(()))
        self.betas, self.weights = list(config.section(LossWeights).model_dump().values()), config.section(ScoreWeights)
        views = config.views if self.fusion else ["original"] if self.debias else []
        self.reads = (context.spec(), *(context.spec("tokens", view) for view in views))
        self.refines = self.debias is not None
        self.shortlist = config.section(DebiasSettings).shortlist if self.debias and not self.exact else None
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.startswith(self.trains))

    def start(self) -> None:
        """Take what comes from the pretrained model. A parent's weights, or a saved run's, hold it already."""
        self.scale.fill_(self.context.text.logit_scale())

    def fit(self, data: TrainingData) -> Fit:
        if not self.parent:
            self.start()
        fit = Fit()
        if self.schedule:
            schedule = self.context.config.section(self.schedule)
            if isinstance(schedule, PromptSettings):
                through_tower = isinstance(self.prompts, TokenPrompts)
                schedule = schedule.schedule(through_tower, len(data.train.source), self.tower_lr)
            # DebiasAT is the one head that is heavy enough for 16 bits to pay on a CPU too.
            hardware = self.context.hardware
            with hardware.mixed() if self.debias and not hardware.gpu else nullcontext():
                fit = descend(self, self.loss, data, schedule, shortlist=self.shortlist)
        if not self.parent:
            self.prompts.fix()
        return fit

    def by_view(self, features: Features) -> dict[str, Tensor]:
        """The pooled vector under `pooled`, and each view's tokens under its name."""
        return {"pooled" if spec.kind == "pooled" else spec.view: features[spec] for spec in self.reads}

    def visual(self, features: Features, texts: int | None = None) -> tuple[Tensor, Memory | None]:
        """x^c [B, D], and x_s as DebiasAT remembers it, for at most so many texts a photo."""
        inputs = self.by_view(features)
        if not self.debias:
            return (self.fusion.summary(inputs)[0] if self.fusion else inputs["pooled"]), None
        composition, tokens = self.fusion(inputs) if self.fusion else (inputs["pooled"], inputs["original"])
        return composition, self.debias.remember(tokens, texts)

    def logits(self, branch: int, composition: Tensor, memory: Memory | None, texts: Tensor) -> Tensor:
        """The exponents of Eq. 2, [B, N]."""
        feature = composition if branch == PAIR else self.decomposers[branch](composition)
        if not (self.debias and memory):
            return self.scale * cosine(feature, texts)
        refine = partial(self._refined_cosine, branch, feature, memory)
        chunks = texts.split(max(1, REFINED_AT_ONCE[texts.device.type] // len(feature)), dim=-2)
        return self.scale * torch.cat(one_at_a_time(refine, chunks), dim=1)

    def _refined_cosine(self, branch: int, feature: Tensor, memory: Memory, texts: Tensor) -> Tensor:
        assert self.debias
        return cosine(feature, self.debias(texts, memory, branch))

    def loss(self, features: Features, truth: Tensor) -> Tensor:
        """Eqs. 3 and 4."""
        composition, memory = self.visual(features, self.shortlist and self.shortlist * len(self.branches))
        all_texts = self._by_branch(self.prompts.of_training(), self.training_words.vocabulary)
        truths, terms = (*self.training_words.places[truth].T, truth), []
        for branch in self.branches:
            texts, right = all_texts[branch], truths[branch]
            if self.shortlist and self.shortlist < len(texts):
                # The softmax runs over the right text and its nearest rivals, which hold nearly all of its mass.
                rough = self.logits(branch, composition, None, texts).detach().scatter(1, right[:, None], torch.inf)
                texts, right = texts[rough.topk(self.shortlist).indices], torch.zeros_like(right)
            terms.append(self.betas[branch] * F.cross_entropy(self.logits(branch, composition, memory, texts), right))
        return torch.stack(terms).sum()

    def encode_labels(self, labels: Sequence[Label]) -> Texts:
        words = self.context.vocabulary.extended(labels)
        attributes, objects, pairs = self._by_branch(self.prompts(self.prompts.listing(words)), words)
        return Texts(attributes, objects, pairs, self.context.numbers(words.number(labels)))

    def _by_branch(self, features: Tensor, words: Vocabulary) -> Sequence[Tensor]:
        sizes = (len(words.attributes), len(words.objects), len(words.labels))
        return features.split([size if branch in self.branches else 0 for branch, size in enumerate(sizes)])

    def encode_images(self, features: Features, classes: Texts) -> Visual:
        composition, memory = self.visual(features)
        words = zip(self.branches[:-1], (classes.attributes, classes.objects))
        return Visual(composition, memory, *(self.logits(b, composition, memory, t).softmax(-1) for b, t in words))

    def score(self, images: Visual, classes: Texts, columns: Tensor) -> Tensor:
        """The pair's logit plus p(a | x) · p(o | x), as the authors score."""
        logits = self.logits(PAIR, images.composition, images.memory, classes.pairs[columns])
        if images.attributes is None or images.objects is None:
            return logits
        attributes, objects = classes.words[columns].expand(logits.shape[0], -1, -1).unbind(-1)
        product = images.attributes.gather(1, attributes) * images.objects.gather(1, objects)
        return self.weights.pair * logits + self.weights.product * product

    def rough_score(self, images: Visual, classes: Texts, columns: Tensor) -> Tensor:
        return self.score(images._replace(memory=None), classes, columns)
