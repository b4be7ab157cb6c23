"""The parts put together, with the probabilities and losses of Eqs. 2-4."""

from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Pair, Vocabulary
from pipeline.hardware import one_at_a_time
from pipeline.methods.base import Context, Inputs, Method, Targets, cosine
from pipeline.methods.salientfusion.debias import DebiasAT
from pipeline.methods.salientfusion.decomposer import Decomposer
from pipeline.methods.salientfusion.prompts import ATTRIBUTE, OBJECT, PAIR, Prompts
from pipeline.methods.salientfusion.salientformer import SalientFormer

Memory = tuple[Tensor, Tensor] | None
REFINED_AT_ONCE = {"cuda": 2**17, "cpu": 2**15}
"""Photo-text combinations whose DebiasAT activations are held at one time."""


@dataclass(frozen=True)
class Observed:
    composition: Tensor
    memory: Memory
    attributes: Tensor | None = None
    """[B, A] p(a | x)"""
    objects: Tensor | None = None


class SalientFusion(Method):
    """Built from any of the `parts` decomposers, fusion and debias. With none, it is one prompt and a cosine.

    `trains` names the parts to learn, among those and prompts (or just prompts.prefixes or prompts.words).
    """

    scale: Tensor

    def __init__(self, context: Context, parts: Collection[str], trains: Collection[str]) -> None:
        super().__init__(context)
        config, width = context.config, context.backbone.width
        self.branches = (ATTRIBUTE, OBJECT, PAIR) if "decomposers" in parts else (PAIR,)
        self.prompts = Prompts(context, self.training_words, self.branches)
        self.decomposers = nn.ModuleList(Decomposer(width) for _ in self.branches[:-1])
        self.fusion = SalientFormer(width, config.fusion) if "fusion" in parts else None
        self.debias = DebiasAT(width, config.debias) if "debias" in parts else None
        self.register_buffer("scale", torch.ones(()))
        self.reads = ("pooled", *(config.views if self.fusion else ["original"] if self.debias else []))
        self.refines = self.debias is not None
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.startswith(tuple(trains)))

    def prepare(self) -> None:
        self.scale.fill_(self.context.language.logit_scale())
        if not self.prompts.learning:
            self.prompts.fix()

    def conclude(self) -> None:
        if self.prompts.learning:
            self.prompts.fix()

    def see(self, inputs: Inputs) -> tuple[Tensor, Memory]:
        """x^c [B, D], and x_s as DebiasAT remembers it."""
        if not self.debias:
            return (self.fusion.summary(inputs)[0] if self.fusion else inputs["pooled"]), None
        composition, tokens = self.fusion(inputs) if self.fusion else (inputs["pooled"], inputs["original"])
        return composition, self.debias.remember(tokens)

    def logits(self, branch: int, composition: Tensor, memory: Memory, texts: Tensor) -> Tensor:
        """The exponents of Eq. 2, [B, N]."""
        feature = composition if branch == PAIR else self.decomposers[branch](composition)
        if not (self.debias and memory):
            return self.scale * cosine(feature, texts)
        refine = partial(self._refined_cosine, branch, feature, memory)
        chunks = texts.split(max(1, REFINED_AT_ONCE[texts.device.type] // len(feature)), dim=-2)
        return self.scale * torch.cat(one_at_a_time(refine, chunks), dim=1)

    def _refined_cosine(self, branch: int, feature: Tensor, memory: tuple[Tensor, Tensor], texts: Tensor) -> Tensor:
        assert self.debias
        return cosine(feature, self.debias(texts, memory, branch))

    def loss(self, inputs: Inputs, labels: Tensor) -> Tensor:
        """Eqs. 3 and 4."""
        composition, memory = self.see(inputs)
        texts = self._by_branch(self.prompts.of_training(), self.training_words.vocabulary)
        truths, betas = (*self.training_words.labels[labels].T, labels), astuple(self.context.config.loss)
        terms = [
            betas[branch] * F.cross_entropy(self.logits(branch, composition, memory, texts[branch]), truths[branch])
            for branch in self.branches
        ]
        return torch.stack(terms).sum()

    def targets(self, pairs: Sequence[Pair]) -> Targets:
        attributes, objects, places = self.widen(pairs)
        words = Vocabulary(attributes, objects, [], list(pairs))
        attribute_texts, object_texts, pair_texts = self._by_branch(self.prompts(self.prompts.listing(words)), words)
        return Targets(attribute_texts, object_texts, pair_texts, places)

    def _by_branch(self, features: Tensor, words: Vocabulary) -> Sequence[Tensor]:
        sizes = (len(words.attributes), len(words.objects), len(words.pairs))
        return features.split([size if branch in self.branches else 0 for branch, size in enumerate(sizes)])

    def observe(self, inputs: Inputs, targets: Targets) -> Observed:
        composition, memory = self.see(inputs)
        words = zip(self.branches[:-1], (targets.attributes, targets.objects))
        return Observed(composition, memory, *(self.logits(b, composition, memory, t).softmax(-1) for b, t in words))

    def score(self, observed: Observed, targets: Targets, columns: Tensor) -> Tensor:
        return self._score(observed, observed.memory, targets, columns)

    def rough_score(self, observed: Observed, targets: Targets, columns: Tensor) -> Tensor:
        return self._score(observed, None, targets, columns)

    def _score(self, observed: Observed, memory: Memory, targets: Targets, columns: Tensor) -> Tensor:
        """The pair's logit plus p(a | x) · p(o | x), as the authors score."""
        logits = self.logits(PAIR, observed.composition, memory, targets.pairs[columns])
        if observed.attributes is None or observed.objects is None:
            return logits
        attributes, objects = targets.words[columns].expand(len(logits), -1, -1).unbind(-1)
        product = observed.attributes.gather(1, attributes) * observed.objects.gather(1, objects)
        weights = self.context.config.score
        return weights.pair * logits + weights.product * product
