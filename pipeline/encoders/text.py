"""Turn labels into prompts, and prompts into unit features."""

import logging
import re
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.encoders.base import Packed, TextTower, Token
from pipeline.utils.hardware import one_at_a_time

log = logging.getLogger(__name__)

CHUNK_TOKENS = 12_288


def as_prompt(label: str) -> str:
    """A label as a text tower should read it: `Faux.Fur` is "faux fur". SigLIP would delete a hyphen outright."""
    return " ".join(re.sub(r"[-_.]", " ", label).lower().split())


def tokenize(tower: TextTower, parts: Sequence[str]) -> list[list[int]]:
    """The tokens of a sentence, divided among the `parts` that it is joined from.

    Some tokenizers keep a space as part of the next token, so a part must not be tokenised on its own.
    """
    words = [as_prompt(part) for part in parts]
    sentence = " ".join(filter(None, words))
    tokens = tower.tokenize(sentence[: 50 * tower.longest])
    if len(tokens) > tower.longest:
        log.warning("The text tower reads only the first %d tokens of '%s'", tower.longest, sentence[:200])
        del tokens[tower.longest :]
    ends = [len(tower.tokenize(" ".join(filter(None, words[:count])))) for count in range(1, len(words))]
    return [tokens[start:end] for start, end in pairwise([0, *ends, len(tokens)])]


def pack(tower: TextTower, prompts: Sequence[Sequence[Token]]) -> list[Packed]:
    """Prompts in chunks small enough to differentiate through."""
    budget = CHUNK_TOKENS if tower.token_embedding.weight.is_cuda else CHUNK_TOKENS // 2
    sample = prompts[:512]
    fitting = budget * len(sample) // tower.pack(sample).ids.numel()
    # Several chunks are recomputed whatever their size, so they may as well be small.
    size = fitting if len(prompts) <= fitting and torch.is_grad_enabled() else max(1, fitting // 2)
    return [tower.pack(prompts[start : start + size]) for start in range(0, len(prompts), size)]


def encode(tower: TextTower, chunks: Sequence[Packed], offsets: Tensor | None = None) -> Tensor:
    """Unit features [prompts, D] in fp32. `offsets` [slots, width] are added to the tokens that name them."""

    def run(packed: Packed) -> Tensor:
        embeddings = tower.token_embedding(packed.ids)
        if offsets is not None:
            embeddings = embeddings + offsets.index_select(0, packed.slots.flatten()).view_as(embeddings)
        return F.normalize(tower(embeddings, packed).float(), dim=-1)

    return torch.cat(one_at_a_time(run, chunks))


@torch.no_grad()
def embed(tower: TextTower, texts: Sequence[str]) -> Tensor:
    """Unit features [texts, D] of plain texts."""
    return encode(tower, pack(tower, [[(token, 0) for token in tokenize(tower, [text])[0]] for text in texts]))
