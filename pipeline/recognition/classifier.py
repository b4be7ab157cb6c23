"""From features to the probabilities of a menu's dishes. `predict`, `evaluate` and `export` all run this."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.answers.prediction import Answers, Dish
from pipeline.data.manifest import NO_DISH, Label
from pipeline.errors import PipelineError
from pipeline.evaluation.curve import TopCandidates
from pipeline.evaluation.graded import Graded
from pipeline.evaluation.transduction import adapt, check_size
from pipeline.features.source import Features, FeatureSource
from pipeline.formats.run_1 import apply_examples
from pipeline.menu.item import MenuItem, Pin, unpack
from pipeline.menu.menu import Menu
from pipeline.methods.scorer import Scorer, finite
from pipeline.recognition.model import Model
from pipeline.recognition.pins import Pins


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

    def __init__(self, model: Model, items: Sequence[MenuItem], pins: Iterable[Pin] = ()) -> None:
        self.model, self.items, words, numbers = model, items, model.vocabulary, model.contexts[0].numbers
        added = [item.label for item in items if item.trained is None and method_scores(model, item.label)]
        self._known, labels = [*words.labels, *added], [item.label for item in items]
        place = {label: column for column, label in enumerate(self._known)}
        self._bias = model.calibration.bias * (model.contexts[0].seen_rows(self._known) < 0)
        self._columns = numbers([place.get(label, 0) for label in labels])
        self._new = numbers([label not in place for label in labels])
        examples = {row: numbers(item.added) for row, item in enumerate(items) if len(item.added)}
        self._changed = bool(examples) or not set(labels) <= set(place)
        self._width = model.contexts[model.pooled[0].backbone].backbone.width
        wanted = {*labels, NO_DISH} if model.prototypes else set()
        self._pins = Pins(model, labels, own) if (own := [pin for pin in pins if pin.label in wanted]) else None
        if model.prototypes:
            self._before, self._now = model.directions(self._known), model.directions(labels, examples)
        else:
            self._old_examples = {
                place[labels[row]]: (model.whiten(model.by_backbone(vectors)), labels[row].composed)
                for row, vectors in examples.items()
            }

    @classmethod
    def of(cls, model: Model, menu: Menu, only: Sequence[str] | None = None) -> "Classifier":
        """For a run's menu as it stands, or for some of its dishes."""
        for context, texts in zip(model.contexts, menu.texts):
            new = texts.keys() - context.text.memory.keys()
            context.text.memory |= {key: torch.from_numpy(unpack(texts[key])) for key in new}
        if not (items := list(menu) if only is None else menu.find(only)):
            raise PipelineError("There is no dish to choose among. Name at least one.")
        return cls(model, items, menu.pins.values())

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.model.method, self._known)

    @cached_property
    def dishes(self) -> list[Dish]:
        return [item.dish for item in self.items]

    @torch.no_grad()
    def __call__(self, features: Features, scores: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Log-probabilities [B, dishes], and whether each photo is off the menu [B].

        `scores` are the method's for the classes of its training, if they are known already.
        """
        model = self.model
        if scores is None:
            scores = self.scorer(features)
        elif scores.shape[1] < len(self._known):
            scores = torch.cat([scores, self.scorer(features)[:, scores.shape[1] :]], dim=1)
        logs = ((scores + self._bias) / model.calibration.temperature).log_softmax(1)
        if not (menu := model.calibrated.menu):
            logs = apply_examples(
                logs, model.whiten(features), self._old_examples, model.calibrated.examples[model.names]
            )
            return logs[:, self._columns].log_softmax(1), logs[:, 0] > 1e30
        evidence = model.evidence(features)
        now, logits = evidence @ self._now.T, logs[:, self._columns]
        if self._changed:
            before = evidence @ self._before.T / menu.temperature
            baseline = torch.where(self._new, before.logsumexp(1, keepdim=True), before[:, self._columns] - logits)
            logits = now / menu.temperature - baseline
        logs, familiarity = logits.log_softmax(1), now.amax(1)
        if self._pins:
            whitened = model.whiten(features)
            logs, familiarity = self._pins(
                whitened, logs, familiarity, (whitened @ self._now[:, : self._width].T).amax(1)
            )
        return logs, familiarity < model.off_menu_below

    def stream(
        self, source: FeatureSource, transductive: bool = False, scores: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """That, for each batch of some photos. If they are to inform one another, they are one batch."""
        model, start, batches = self.model, 0, []
        recalled = scores is not None and scores.shape[1] == len(self._known)
        for features in source.stream(model.pooled if recalled else model.reads):
            rows = slice(start, start := start + len(features[model.pooled[0]]))
            logs, off_menu = self(features, None if scores is None else model.contexts[0].numbers(scores[rows]))
            batch = finite(logs.cpu().numpy()).astype(float), off_menu.cpu().numpy()
            if transductive:
                check_size(start, len(self.items))
                batches.append((*batch, model.whiten(features).cpu().numpy()))
            else:
                yield batch
        if batches:
            every, flags, vectors = map(np.concatenate, zip(*batches))
            yield adapt(every, vectors), flags

    def answers(self, logs: np.ndarray, off_menu: np.ndarray, top: int = 5) -> Answers:
        return Answers.of(np.exp(logs), off_menu, self.model.calibration.threshold, top)

    def grade(
        self,
        source: FeatureSource,
        labels: Sequence[Label | None],
        transductive: bool = False,
        scores: np.ndarray | None = None,
    ) -> Graded:
        """The answers for some photos, beside their `labels`."""
        place, start, parts = {item.label: column for column, item in enumerate(self.items)}, 0, []
        truth = np.array([place.get(label, -1) if label else -1 for label in labels])
        seen = np.array([bool(item.trained) for item in self.items])
        for logs, off_menu in self.stream(source, transductive, scores):
            own = truth[start : (start := start + len(logs))]
            parts.append(Graded(self.answers(logs, off_menu), TopCandidates.of(logs, own, seen)))
        return Graded.join(parts)
