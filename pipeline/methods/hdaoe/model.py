"""The parts put together, with the losses of Eqs. 4, 5 and 10-12 and the score of Eq. 13."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.data.manifest import Pair
from pipeline.errors import PipelineError
from pipeline.methods.base import Context, Inputs, Method, Targets, cosine, zeroed
from pipeline.methods.hdaoe.adds import Connector, draw_partners
from pipeline.methods.hdaoe.embeddings import Embeddings, Triple
from pipeline.methods.hdaoe.sdde import SDDE
from pipeline.methods.hdaoe.words import word_vectors

PAIRS_AT_ONCE = 16_384


class HdaOe(Method):
    vectors: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.settings = settings = context.config.hdaoe
        if not (settings.vectors or context.backbone.has_text):
            raise PipelineError(
                f"{context.backbone.name} has no text tower, so HDA-OE needs word vectors: "
                "--set hdaoe.vectors=[glove.txt], a GloVe or word2vec text file."
            )
        self.embeddings = Embeddings(context.backbone.width, settings)
        self.aligned = settings.shortcut and not settings.vectors
        for encoder in (self.embeddings.attribute_encoder, self.embeddings.object_encoder) if self.aligned else ():
            zeroed(cast(nn.Linear, encoder[-1]))
        self.sdde = SDDE(settings)
        self.connector = Connector(context.backbone.width)
        self.pairs_up = settings.pairing != "none" and (settings.partner or settings.mixing)
        self.connector.requires_grad_(self.pairs_up and settings.mixing)
        self.sdde.requires_grad_(bool(settings.losses))
        # The word vectors' width is known only from their source, or from a saved run.
        self.register_load_state_dict_pre_hook(lambda _, state, *__: self._size_words(state["vectors"]))

    def _size_words(self, vectors: Tensor) -> None:
        if not hasattr(self, "vectors"):
            self.register_buffer("vectors", vectors.to(self.context.hardware.device))
            width, device = self.settings.width, self.vectors.device
            self.prototypes = nn.ModuleList(nn.Linear(vectors.shape[1], width, False, device) for _ in range(2))

    def prepare(self) -> None:
        words = self.context.vocabulary
        self._size_words(self._look_up([*words.attributes, *words.objects]))
        # Starting on the words' principal directions keeps the angles between them; a random start blurs those.
        for layer, vectors in zip(self.prototypes, self.word_vectors()):
            directions = torch.linalg.svd(vectors - vectors.mean(0)).Vh[: self.settings.width]
            cast(nn.Linear, layer).weight.data[: len(directions)] = directions

    def _look_up(self, labels: Sequence[str]) -> Tensor:
        if not self.settings.vectors:
            return self.context.language.embed([f"a photo of {label}" for label in labels])
        parts = [torch.from_numpy(word_vectors(Path(path), labels)) for path in self.settings.vectors]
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

    def partners(self, labels: np.ndarray, generator: np.random.Generator) -> np.ndarray | None:
        words = self.training_words.labels.cpu().numpy()
        return draw_partners(labels, words, self.settings.pairing, generator) if self.pairs_up else None

    def _synthesize(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """D_C: features [N, D], and two labels for each [N, 2], which differ only for mixed ones."""
        if not self.pairs_up:
            return features, torch.stack([labels, labels], dim=1)
        (anchor, partner), (own, other) = features.chunk(2), labels.chunk(2)
        samples = [(anchor, own, own)]
        if self.settings.partner:
            samples.append((partner, other, other))
        if self.settings.mixing:
            samples.append((self.connector(anchor, partner), own, other))
        features, first, second = (torch.cat(column) for column in zip(*samples))
        return features, torch.stack([first, second], dim=1)

    def loss(self, inputs: Inputs, labels: Tensor) -> Tensor:
        settings, words = self.settings, self.training_words
        features, labels = self._synthesize(inputs["pooled"], labels)
        attributes, objects = self._prototypes(0)[words.attributes], self._prototypes(1)[words.objects]
        w = Triple(attributes, objects, self._pair_prototypes(attributes, objects, words.labels))
        truths = Triple(*words.labels[labels].unbind(-1), labels)  # type: ignore[call-arg]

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

    def targets(self, pairs: Sequence[Pair]) -> Targets:
        attribute_names, object_names, places = self.widen(pairs)
        known = self.context.vocabulary
        attributes = self._prototypes(0, attribute_names[len(known.attributes) :])
        objects = self._prototypes(1, object_names[len(known.objects) :])
        return Targets(attributes, objects, self._pair_prototypes(attributes, objects, places), places)

    def observe(self, inputs: Inputs, targets: Targets) -> Triple:
        """Cosines to every attribute and object, and the pair embedding. A space without Eq. 10's loss keeps f."""
        f = self._embed(inputs["pooled"])
        refined = zip(Triple._fields, self.sdde(f, self.embeddings), f)
        attribute, object_, pair = (new if space in self.settings.losses else old for space, new, old in refined)
        return Triple(cosine(attribute, targets.attributes), cosine(object_, targets.objects), pair)

    def score(self, observed: Triple, targets: Targets, columns: Tensor) -> Tensor:
        """Eq. 13, over τ so that it is a logit."""
        attributes, objects = targets.words[columns].T
        pairs = cosine(observed.pair, targets.pairs[columns])
        return (observed.attribute[:, attributes] + observed.object[:, objects] + pairs) / self.settings.tau
