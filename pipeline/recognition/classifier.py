"""From features to the probabilities of a menu's dishes. `predict`, `evaluate` and `export` all run this."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import Label
from pipeline.errors import PipelineError
from pipeline.features.source import Features, FeatureSource
from pipeline.formats.run_1 import apply_examples
from pipeline.menu.menu import Item, Menu, unpack
from pipeline.methods.scorer import Scorer, finite
from pipeline.recognition.model import Model


def method_scores(model: Model, label: Label) -> bool:
    """Whether the method scores a dish that training did not know. Otherwise the prototypes do.

    A method can place a new composition only if its bias for unseen classes was calibrated on some.
    """
    words = model.vocabulary
    return not model.prototypes or (label.composed and len(words.seen) < len(words.labels))


class Classifier:
    """The method divides the probability among the classes that it knows, and the prototypes see to any change.

    A known dish that was given more photos moves by as much as its prototype's score moved. A new dish gets the
    odds that the prototypes give it against all the known ones together. So neither change reorders the other
    dishes, and a dish is treated alike whether it has no photo or hundreds.
    """

    def __init__(self, model: Model, items: Sequence[Item]) -> None:
        self.model, self.items, words, numbers = model, items, model.vocabulary, model.contexts[0].numbers
        added = [item.label for item in items if item.trained is None and method_scores(model, item.label)]
        known, seen = [*words.labels, *added], set(words.seen)
        place = {label: column for column, label in enumerate(known)}
        self._scorer = Scorer(model.method, known)
        self._bias = numbers([0.0 if label in seen else model.calibration.bias for label in known])
        self._columns = numbers([place.get(item.label, 0) for item in items])
        self._new = numbers([item.label not in place for item in items])
        self.changed = any(item.examples or item.label not in place for item in items)
        if model.prototypes:
            self._before, self._now = model.trained_directions(known), self._directions()
        else:
            self._old_examples = {
                place[item.label]: (model.whitening(self._examples(item)[0]), item.label.composed)
                for item in items
                if item.examples
            }

    @classmethod
    def of(cls, model: Model, menu: Menu, only: Sequence[str] | None = None) -> "Classifier":
        """For a run's menu as it stands, or for some of its dishes."""
        for context, texts in zip(model.contexts, menu.texts):
            new = texts.keys() - context.text.memory.keys()
            context.text.memory |= {key: torch.from_numpy(unpack(texts[key])) for key in new}
        if not (items := list(menu) if only is None else menu.find(only)):
            raise PipelineError("There is no dish to choose among. Name at least one.")
        return cls(model, items)

    def _examples(self, item: Item) -> Sequence[Tensor]:
        """The pooled vectors [K, D] of a dish's added photos, for each backbone in use."""
        widths = [self.model.contexts[spec.backbone].backbone.width for spec in self.model.pooled]
        return self.model.contexts[0].numbers(np.stack(list(map(unpack, item.examples)))).split(widths, dim=1)

    def _directions(self) -> Tensor:
        labels, parts = [item.label for item in self.items], []
        texts = [label if label.composed else label.object for label in labels]
        examples = {row: self._examples(item) for row, item in enumerate(self.items) if item.examples}
        for index, prototypes in enumerate(self.model.prototypes):
            sums, counts = prototypes.trained(labels)
            for row, vectors in examples.items():
                sums[row] += F.normalize(vectors[index], dim=-1).sum(0)
                counts[row] += len(vectors[index])
            parts.append(prototypes.directions(prototypes.describe(texts), sums, counts))
        return torch.cat(parts, dim=1)

    @torch.no_grad()
    def __call__(self, features: Features) -> tuple[Tensor, Tensor]:
        """Log-probabilities [B, dishes], and whether each photo is off the menu [B]."""
        model = self.model
        logs = ((self._scorer(features) + self._bias) / model.calibration.temperature).log_softmax(1)
        if not (menu := model.calibrated.menu):
            whitened = model.whitening(features[model.pooled[0]])
            logs = apply_examples(logs, whitened, self._old_examples, model.calibrated.examples[model.names])
            return logs[:, self._columns].log_softmax(1), logs[:, 0] > 1e30
        evidence = model.evidence(features)
        now, logits = evidence @ self._now.T, logs[:, self._columns]
        if self.changed:
            before = evidence @ self._before.T / menu.temperature
            baseline = torch.where(self._new, before.logsumexp(1, keepdim=True), before[:, self._columns] - logits)
            logits = now / menu.temperature - baseline
        return logits.log_softmax(1), now.amax(1) < model.off_menu_below

    def stream(self, source: FeatureSource) -> Iterator[tuple[np.ndarray, np.ndarray, Features]]:
        """The results of each batch, and the features that they came from."""
        for features in source.stream(self.model.reads):
            logs, off_menu = (part.cpu().numpy() for part in self(features))
            yield finite(logs).astype(float), off_menu, features
