"""Eq. 1: a prompt for each branch, learned through the frozen text tower."""

from collections.abc import Sequence
from functools import cache, cached_property

import torch
from torch import Tensor, nn

from pipeline.data.manifest import Pair, Vocabulary
from pipeline.errors import PipelineError
from pipeline.frozen import text
from pipeline.frozen.backbones.base import Packed, Token
from pipeline.methods.base import Context, TrainingWords

ATTRIBUTE, OBJECT, PAIR = range(3)
LONGEST_PREFIX = 16
USUAL_SPREAD = 0.02
"""The standard deviation that CLIP's token embeddings start from. SigLIP's are nine times that."""

Prompt = tuple[int, Pair]
"""A branch and its words. The attribute and object branches leave the other word empty."""


class Prompts(nn.Module):
    """Every learned token is its frozen embedding plus an offset that starts at zero.

    Untrained, the prompts are plain text. Weight decay pulls a word back to its meaning rather than to nothing, and
    a word that training never met is simply itself. A word of several tokens keeps them and has one offset.
    """

    features: Tensor

    def __init__(self, context: Context, training: TrainingWords, branches: Sequence[int]) -> None:
        super().__init__()
        self.context, self.branches = context, branches
        words, width = context.vocabulary, context.backbone.text_width
        self.prefixes = nn.Parameter(torch.zeros(3 * LONGEST_PREFIX, width))
        self.words = nn.Parameter(torch.zeros(len(words.attributes) + len(words.objects), width))
        named = [(ATTRIBUTE, word) for word in words.attributes] + [(OBJECT, word) for word in words.objects]
        self._slots = {word: 1 + len(self.prefixes) + index for index, word in enumerate(named)}
        self._rows = {prompt: row for row, prompt in enumerate(self.listing(words))}
        self._training = self.listing(training.vocabulary)
        self.register_buffer("features", torch.zeros(len(self._rows), context.backbone.width))
        self._tokenize = cache(lambda word: context.language.tower.tokenize(text.spoken(word)))

    def listing(self, words: Vocabulary) -> list[Prompt]:
        """The prompts of some words: attributes, then objects, then pairs."""
        attributes = [(ATTRIBUTE, Pair(word, "")) for word in words.attributes]
        objects = [(OBJECT, Pair("", word)) for word in words.objects]
        return [p for p in (*attributes, *objects, *((PAIR, pair) for pair in words.pairs)) if p[0] in self.branches]

    @property
    def learning(self) -> bool:
        return self.prefixes.requires_grad or self.words.requires_grad

    def of_training(self) -> Tensor:
        """Unit features of the training words' `listing`."""
        return self._encode(self._training_chunks) if self.learning else self.features[self._training_rows]

    def forward(self, prompts: Sequence[Prompt]) -> Tensor:
        """Unit features [prompts, D]. Once the prompts are fixed, only new ones need the tower."""
        rows = torch.tensor([-1 if self.learning else self._rows.get(prompt, -1) for prompt in prompts])
        features = self.features[rows.to(self.features.device)]
        if new := (rows < 0).nonzero()[:, 0].tolist():
            features[new] = self._afresh([prompts[index] for index in new])
        return features

    @torch.no_grad()
    def fix(self) -> None:
        """End learning, and keep the features of the whole vocabulary."""
        self.requires_grad_(False)
        self.features = self._afresh(list(self._rows))

    def _afresh(self, prompts: Sequence[Prompt]) -> Tensor:
        if self.prefixes.any() or self.words.any():
            return self._encode(self._pack(prompts))
        return self.context.language.embed([f"{self.context.config.prompts.prefix} {pair}" for _, pair in prompts])

    def _encode(self, chunks: Sequence[Packed]) -> Tensor:
        offsets = self.unit * torch.cat([torch.zeros_like(self.words[:1]), self.prefixes, self.words])
        with self.context.hardware.mixed():
            return text.encode(self.context.language.tower, chunks, offsets)

    def _pack(self, prompts: Sequence[Prompt]) -> list[Packed]:
        prefix = self._tokenize(self.context.config.prompts.prefix)
        if len(prefix) > LONGEST_PREFIX:
            raise PipelineError(f"prompts.prefix is {len(prefix)} tokens long; the limit is {LONGEST_PREFIX}.")
        starts = [[(token, 1 + branch * LONGEST_PREFIX + i) for i, token in enumerate(prefix)] for branch in range(3)]

        @cache
        def word(side: int, label: str) -> list[Token]:
            return [(token, self._slots.get((side, label), 0)) for token in self._tokenize(label)]

        sequences = [starts[branch] + word(ATTRIBUTE, pair[0]) + word(OBJECT, pair[1]) for branch, pair in prompts]
        return text.pack(self.context.language.tower, sequences)

    @cached_property
    def unit(self) -> float:
        """What offsets are multiplied by, so that one learning rate suits towers whose embeddings differ in size."""
        return float(self.context.language.tower.token_embedding.weight.std()) / USUAL_SPREAD

    @cached_property
    def _training_chunks(self) -> list[Packed]:
        return self._pack(self._training)

    @cached_property
    def _training_rows(self) -> Tensor:
        return torch.tensor([self._rows[prompt] for prompt in self._training], device=self.features.device)
