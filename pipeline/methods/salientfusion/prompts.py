"""Eq. 1: a learned prompt for each branch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Label, Vocabulary
from pipeline.encoders import text
from pipeline.encoders.base import Packed
from pipeline.methods.base import Context
from pipeline.methods.parts import TrainingWords
from pipeline.methods.settings import PromptSettings
from pipeline.utils.errors import PipelineError

ATTRIBUTE, OBJECT, PAIR = range(3)
LONGEST_PREFIX = 16
USUAL_SPREAD = 0.02
"""The standard deviation that CLIP's token embeddings start from. SigLIP's are nine times that."""

Prompt = tuple[int, Label]
"""A branch and its words. The attribute and object branches leave the other word empty."""


class Prompts(nn.Module, ABC):
    """Each branch's prefix and each word has a learned offset, which starts at zero.

    Untrained, the prompts are plain text. Weight decay pulls a word back to its meaning rather than to nothing, and
    a word that training never met is simply itself.
    """

    features: Tensor
    """Of the whole vocabulary's prompts, once they are fixed."""

    def __init__(
        self, context: Context, training: TrainingWords, branches: Sequence[int], prefixes: int, width: int
    ) -> None:
        super().__init__()
        self.context, self.branches, words = context, branches, context.vocabulary
        self.prefix = context.config.section(PromptSettings).prefix
        self.prefixes = nn.Parameter(torch.zeros(prefixes, width))
        self.words = nn.Parameter(torch.zeros(len(words.attributes) + len(words.objects), width))
        named = [(ATTRIBUTE, word) for word in words.attributes] + [(OBJECT, word) for word in words.objects]
        self._slots = {word: 1 + prefixes + index for index, word in enumerate(named)}
        self._rows = {prompt: row for row, prompt in enumerate(self.listing(words))}
        self._training = self.listing(training.vocabulary)
        self.register_buffer("features", torch.zeros(len(self._rows), context.backbone.width))

    def listing(self, words: Vocabulary) -> list[Prompt]:
        """The prompts of some words: attributes, then objects, then pairs."""
        attributes = [(ATTRIBUTE, Label(word, "")) for word in words.attributes]
        objects = [(OBJECT, Label("", word)) for word in words.objects]
        return [p for p in (*attributes, *objects, *((PAIR, label) for label in words.labels)) if p[0] in self.branches]

    @property
    def learning(self) -> bool:
        return self.prefixes.requires_grad or self.words.requires_grad

    def of_training(self) -> Tensor:
        """Unit features of the training words' `listing`."""
        return self._encode(self._training_input) if self.learning else self.features[self._training_rows]

    def forward(self, prompts: Sequence[Prompt]) -> Tensor:
        """Unit features [prompts, D]. Once the prompts are fixed, only new ones are encoded."""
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
        return self._encode(self._prepare(prompts)) if self.prefixes.any() or self.words.any() else self._plain(prompts)

    def _plain(self, prompts: Sequence[Prompt]) -> Tensor:
        return self.context.text.embed([f"{self.prefix} {label}" for _, label in prompts])

    def _offsets(self) -> Tensor:
        """Row 0 is no offset."""
        return torch.cat([torch.zeros_like(self.words[:1]), self.prefixes, self.words])

    def _word_slots(self, label: Label) -> list[int]:
        return [self._slots.get((side, word), 0) if word else 0 for side, word in enumerate(label[:2])]

    @abstractmethod
    def _prepare(self, prompts: Sequence[Prompt]) -> Sequence[object]:
        """All of some prompts that does not change with learning."""

    @abstractmethod
    def _encode(self, prepared: Sequence[Any]) -> Tensor: ...

    @cached_property
    def _training_input(self) -> Sequence[object]:
        return self._prepare(self._training)

    @cached_property
    def _training_rows(self) -> Tensor:
        return self.context.numbers([self._rows[prompt] for prompt in self._training])


class TokenPrompts(Prompts):
    """The paper's form: offsets move the tokens' embeddings, so every step runs the text tower forward and back.

    A word of several tokens keeps them all, and has one offset.
    """

    def __init__(self, context: Context, training: TrainingWords, branches: Sequence[int]) -> None:
        super().__init__(context, training, branches, 3 * LONGEST_PREFIX, context.backbone.text_width)

    def _prepare(self, prompts: Sequence[Prompt]) -> list[Packed]:
        tower, sequences = self.context.text.tower, []
        for branch, label in prompts:
            prefix, *words = text.tokenize(tower, [self.prefix, *label])
            if len(prefix) > LONGEST_PREFIX:
                raise PipelineError(f"prompts.prefix is {len(prefix)} tokens long; the limit is {LONGEST_PREFIX}.")
            start = [(token, 1 + branch * LONGEST_PREFIX + index) for index, token in enumerate(prefix)]
            slots = (*self._word_slots(label), 0)
            sequences.append(start + [(token, slot) for word, slot in zip(words, slots) for token in word])
        return text.pack(tower, sequences)

    def _encode(self, prepared: Sequence[Packed]) -> Tensor:
        hardware = self.context.hardware if self.learning else self.context.text.arithmetic
        with hardware.mixed():
            return text.encode(self.context.text.tower, prepared, self.unit * self._offsets())

    @cached_property
    def unit(self) -> float:
        """What offsets are multiplied by, so that one learning rate suits towers whose embeddings differ in size."""
        return float(self.context.text.tower.token_embedding.weight.std()) / USUAL_SPREAD


class OutputPrompts(Prompts):
    """A far quicker form: offsets move the tower's output, so it runs only once for each prompt."""

    unit = 0.1
    """What offsets are multiplied by, so that one learning rate suits both forms."""

    def __init__(self, context: Context, training: TrainingWords, branches: Sequence[int]) -> None:
        super().__init__(context, training, branches, 3, context.backbone.width)

    def _prepare(self, prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor]:
        slots = [[1 + branch, *self._word_slots(label)] for branch, label in prompts]
        return self._plain(prompts), self.context.numbers(slots)

    def _encode(self, prepared: Sequence[Tensor]) -> Tensor:
        plain, slots = prepared
        moves = self._offsets().index_select(0, slots.flatten()).unflatten(0, slots.shape)
        return F.normalize(plain + self.unit * moves.sum(1), dim=-1)
