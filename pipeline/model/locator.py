"""From features to the dishes on a tray, over a menu. It stands in for the `Classifier` in a run of `locate`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.data.manifest import NO_DISH, Label
from pipeline.features.source import Features
from pipeline.methods.base import Examples
from pipeline.methods.locate.model import NEVER, Locate
from pipeline.model.answerer import Answerer
from pipeline.model.item import MenuItem, Pin, unpack
from pipeline.model.model import Model
from pipeline.scoring.graded import GradedTrays, Shown
from pipeline.scoring.prediction import LIKELY, Answers


class Locator(Answerer):
    """A dish that is not asked for still claims its patches, so that they are not given to another."""

    outputs = (*Answerer.outputs, "regions")

    def __init__(
        self, model: Model, items: Sequence[MenuItem], pins: Iterable[Pin] = (), others: Sequence[MenuItem] = ()
    ) -> None:
        assert isinstance(model.method, Locate)
        self.model, self.items, self.method, numbers = model, items, model.method, model.contexts[0].numbers
        *rows, background = self.method.weights()
        columns, absent = [], F.pad(torch.zeros_like(background[1:]), (0, 1), value=NEVER)
        for item, place in zip(
            every := [*items, *others], model.contexts[0].seen_rows([i.label for i in every]).tolist()
        ):
            row = self.method.weights_with(numbers(item.added), place) if len(item.added) else None
            if place < 0:
                rows.append(absent)
            columns.append(place if place >= 0 else len(rows) - 1)
            rows[columns[-1]] = rows[columns[-1]] if row is None else row
        strangers = [numbers(unpack(pin.vector))[None] for pin in pins if pin.label == NO_DISH]
        self._weights = torch.stack([*rows, *(self.method.weights_with(each, -1) for each in strangers), background])
        self._columns = numbers(columns[: len(items)])

    @torch.no_grad()
    def __call__(self, features: Features, scores: Tensor | None = None) -> tuple[Tensor, ...]:
        """Each dish's log-probability [B, dishes], whether there is none [B], and `Locate.regions`."""
        every, calibration = self.method.logs(features, self._weights), self.model.calibration
        own = every[..., self._columns]
        logs = -F.softplus(-(self.method.presence(own) + calibration.bias) / calibration.temperature)
        return logs, logs.amax(1).exp() < LIKELY, self.method.regions(own, every[..., -1:])

    def grade(
        self,
        photos: Examples,
        known: Mapping[Label, Label] | None = None,
        transductive: bool = False,
        scores: np.ndarray | None = None,
    ) -> GradedTrays:
        place = self.places(known)
        truth = ([Shown(place[label], box) for label, box in own if label in place] for own in photos.portions)
        answers = Answers.join([self.answers(*batch) for batch in self.stream(photos.source, transductive)])
        return GradedTrays(answers, np.fromiter(truth, object))
