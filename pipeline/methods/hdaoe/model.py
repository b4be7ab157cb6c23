"""The parts put together, with the losses of Eqs. 4, 5 and 10-12 and the score of Eq. 13."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config import Config
from pipeline.data.manifest import Label
from pipeline.features.source import Features
from pipeline.methods.base import Context, Fit, Method, TrainingData
from pipeline.methods.hdaoe.embeddings import SDDE, Connector, Embeddings, Triple, draw_partners
from pipeline.methods.hdaoe.words import word_vectors
from pipeline.methods.loop import descend
from pipeline.methods.parts import TrainingWords, cosine, zeroed
from pipeline.methods.settings import HdaOeSettings
from pipeline.scoring.metrics import auc_or_accuracy
from pipeline.utils.errors import PipelineError

log = logging.getLogger(__name__)

PAIRS_AT_ONCE = 16_384


class WordEmbeddings(NamedTuple):
    w: Triple
    """w_a [A, width], w_o [O, width] and w_c [P, width]."""
    words: Tensor
    """[P, 2] each pair's row in w_a and in w_o."""


class HdaOe(Method[WordEmbeddings, Triple]):
    version = 2
    sections = (HdaOeSettings,)
    vectors: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = settings = context.config.section(HdaOeSettings)
        self.training_words = TrainingWords(context.vocabulary, context.hardware.device)
        if not any(label.composed for label in context.vocabulary.seen):
            raise PipelineError(
                "HDA-OE learns attributes and objects, and no dish of this dataset has a composition. "
                "Train --stage best, or give some with --compositions FILE."
            )
        if not (settings.vectors or context.backbone.has_text):
            raise PipelineError(
                f"{context.backbone.name} has no text tower, so HDA-OE needs word vectors: "
                "--set hdaoe.vectors=[glove.txt], a GloVe or word2vec file."
            )
        self.embeddings = Embeddings(context.backbone.width, settings)
        self.aligned = settings.shortcut and not settings.vectors
        for encoder in (self.embeddings.attribute_encoder, self.embeddings.object_encoder) if self.aligned else ():
            zeroed(cast(nn.Linear, encoder[-1]))
        self.sdde = SDDE(settings)
        self.connector = Connector(context.backbone.width)
        self.pairing: str = "object" if settings.pairing == "auto" else settings.pairing
        self.connector.requires_grad_(self.pairs_up and settings.mixing)
        self.sdde.requires_grad_(bool(settings.losses))
        # The word vectors' width is known only from their source, or from a saved run.
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *__: self._size_words(state[f"{prefix}vectors"])
        )

    @property
    def pairs_up(self) -> bool:
        return self.pairing != "none" and (self.settings.partner or self.settings.mixing)

    def _size_words(self, vectors: Tensor) -> None:
        if not hasattr(self, "vectors"):
            self.register_buffer("vectors", vectors.to(self.context.hardware.device))
            width, device = self.settings.width, self.vectors.device
            self.prototypes = nn.ModuleList(nn.Linear(vectors.shape[1], width, False, device) for _ in range(2))

    @classmethod
    def files(cls, config: Config) -> list[str]:
        return config.section(HdaOeSettings).vectors

    def fit(self, data: TrainingData) -> Fit:
        if any(label.dish for label in self.context.vocabulary.labels):
            log.warning("HDA-OE knows a dish only by its composition, so it cannot tell apart those that share one")
        self.start()
        if self.settings.pairing != "auto" or not self.pairs_up:
            return self._descend(data, self.pairing)
        return self._with_better_pairing(data) if data.val else self._descend(data, "none")

    def _descend(self, data: TrainingData, pairing: str) -> Fit:
        self.pairing = pairing
        partners = self.partners if self.pairs_up else None
        return descend(self, self.loss, data, self.settings, partners, attempt=pairing)

    def _with_better_pairing(self, data: TrainingData) -> Fit:
        """Train without partners and with the paper's, from the same start, and keep what validates better."""
        start, fits, weights = deepcopy(self.state_dict()), {}, {}
        for pairing in ("none", "object"):
            self.load_state_dict(start)
            with self.context.hardware.same_random_numbers():
                fits[pairing] = self._descend(data, pairing)
            weights[pairing] = deepcopy(self.state_dict())
        figures = {pairing: auc_or_accuracy(fit.history[fit.best_epoch]) for pairing, fit in fits.items()}
        self.pairing = max(figures, key=figures.__getitem__)
        self.load_state_dict(weights[self.pairing])
        verdict = "Partners help" if self.pairs_up else "Partners do not help"
        note = f"{verdict}: validation gives {figures['object']:.1f} with them, and {figures['none']:.1f} without"
        return replace(fits[self.pairing], notes=[note])

    def start(self) -> None:
        """Look the vocabulary's words up. A saved run holds them already."""
        words = self.context.vocabulary
        self._size_words(self._look_up([*words.attributes, *words.objects]))
        # Starting on the words' principal directions keeps the angles between them; a random start blurs those.
        for layer, vectors in zip(self.prototypes, self.word_vectors()):
            directions = torch.linalg.svd(vectors - vectors.mean(0)).Vh[: self.settings.width]
            cast(nn.Linear, layer).weight.data[: len(directions)] = directions

    def _look_up(self, labels: Sequence[str]) -> Tensor:
        if not self.settings.vectors:
            return self.context.text.embed([f"a photo of {label}" for label in labels])
        parts = [
            torch.from_numpy(word_vectors(Path(path), labels, self.settings.aliases)) for path in self.settings.vectors
        ]
        return torch.cat([F.normalize(part, dim=-1) for part in parts], dim=1).to(self.context.hardware.device)

    def word_vectors(self) -> tuple[Tensor, Tensor]:
        count = len(self.context.vocabulary.attributes)
        return self.vectors[:count], self.vectors[count:]

    def _prototypes(self, side: int, new: Sequence[str] = ()) -> Tensor:
        """w_a or w_o for the vocabulary and then `new` words. Vectors are centred: most of each is common to all."""
        known = self.word_vectors()[side]
        vectors = torch.cat([known, self._look_up(new)]) if new else known
        return self.prototypes[side](F.normalize(vectors - known.mean(0), dim=-1))

    def _embed(self, features: Tensor) -> Triple:
        """Words from the text tower share a space with the image. Sending it through their layers keeps that."""
        if not self.aligned:
            return self.embeddings(features)
        return self.embeddings(features, [layer(F.normalize(features, dim=-1)) for layer in self.prototypes])

    def _pair_prototypes(self, attributes: Tensor, objects: Tensor, places: Tensor) -> Tensor:
        parts = places.split(PAIRS_AT_ONCE)
        return torch.cat([self.embeddings.label(objects[part[:, 1]], attributes[part[:, 0]]) for part in parts])

    def partners(self, truth: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        return draw_partners(truth, self.training_words.places.cpu().numpy(), self.pairing, generator)

    def _synthesize(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """D_C: features [N, D], and two labels for each [N, 2], which differ only for mixed ones."""
        if not self.pairs_up:
            return features, torch.stack([labels, labels], dim=1)
        (photo, partner), (own, other) = features.chunk(2), labels.chunk(2)
        samples = [(photo, own, own)]
        if self.settings.partner:
            samples.append((partner, other, other))
        if self.settings.mixing:
            samples.append((self.connector(photo, partner), own, other))
        features, first, second = (torch.cat(column) for column in zip(*samples))
        return features, torch.stack([first, second], dim=1)

    def loss(self, batch: Features, truth: Tensor) -> Tensor:
        settings, words = self.settings, self.training_words
        features, labels = self._synthesize(batch[self.reads[0]], truth)
        attributes, objects = self._prototypes(0)[words.attributes], self._prototypes(1)[words.objects]
        w = Triple(attributes, objects, self._pair_prototypes(attributes, objects, words.places))
        truths = Triple(*words.places[labels].unbind(-1), labels)  # type: ignore[call-arg]

        def total(embedded: Triple, spaces: Sequence[str]) -> Tensor:
            """Eq. 4, or Eq. 10, summed over `spaces`."""
            terms = [
                -(cosine(f, prototypes) / settings.tau).log_softmax(-1).gather(1, truth).mean()
                for space, f, prototypes, truth in zip(Triple._fields, embedded, w, truths)
                if space in spaces
            ]
            return torch.stack(terms).sum()

        f = self._embed(features)
        base = settings.alpha * total(f, Triple._fields)
        return base + settings.beta * total(self.sdde(f, self.embeddings), settings.losses) if settings.losses else base

    def encode_labels(self, labels: Sequence[Label]) -> WordEmbeddings:
        known, words = self.context.vocabulary, self.context.vocabulary.extended(labels)
        attributes = self._prototypes(0, words.attributes[len(known.attributes) :])
        objects = self._prototypes(1, words.objects[len(known.objects) :])
        places = self.context.numbers(words.number(labels))
        return WordEmbeddings(Triple(attributes, objects, self._pair_prototypes(attributes, objects, places)), places)

    def encode_images(self, features: Features, classes: WordEmbeddings) -> Triple:
        """Cosines to every attribute and object, and the pair embedding. A space without Eq. 10's loss keeps f."""
        f = self._embed(features[self.reads[0]])
        refined = zip(Triple._fields, self.sdde(f, self.embeddings), f)
        attribute, object_, pair = (new if space in self.settings.losses else old for space, new, old in refined)
        return Triple(cosine(attribute, classes.w.attribute), cosine(object_, classes.w.object), pair)

    def score(self, images: Triple, classes: WordEmbeddings, columns: Tensor) -> Tensor:
        """Eq. 13, over τ so that it is a logit."""
        attributes, objects = classes.words[columns].unbind(-1)
        pairs = cosine(images.pair, classes.w.pair[columns])
        return (images.attribute[:, attributes] + images.object[:, objects] + pairs) / self.settings.tau
