"""Photos whose answer the user has given. A copy of one gets that answer, and those that are not ours teach more."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.data.manifest import NO_DISH, Label
from pipeline.model.item import Pin, unpack
from pipeline.model.model import Model

RAMP, SUREST = 0.05, 0.999
"""Certainty rises over this share of the usual distance, so that rounding cannot flip an answer."""


class Pins:
    def __init__(self, model: Model, labels: Sequence[Label], pins: Sequence[Pin]) -> None:
        """Each pin is of one of `labels`, or of no dish."""
        self.model, numbers, place = model, model.contexts[0].numbers, {label: i for i, label in enumerate(labels)}
        vectors, prototypes = numbers(np.stack([unpack(pin.vector) for pin in pins])), model.prototypes[0]
        self._photos = prototypes.whiten(model.by_backbone(vectors)[prototypes.spec])
        self._peculiar = prototypes.peculiar(self._photos)
        self._owners, self._columns = (
            numbers([place.get(pin.label, -1) for pin in pins]),
            numbers(np.arange(len(labels))),
        )
        self._any_strangers = any(pin.label == NO_DISH for pin in pins)

    def __call__(
        self, whitened: Tensor, logs: Tensor, familiarity: Tensor, nearest_dish: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Log-probabilities [B, dishes] and familiarity [B] anew. `nearest_dish` is the best match to a dish's mean."""
        prototypes = self.model.prototypes[0]
        cosines, constants = whitened @ self._photos.T, prototypes.constants
        if self._any_strangers:
            stranger = torch.where(self._owners < 0, cosines, -1).amax(1)
            familiarity = familiarity - constants.stranger * (stranger - nearest_dish).clamp(min=0)
        cosine, which = torch.minimum(cosines, prototypes.peculiar(whitened) @ self._peculiar.T).max(1)
        same = ((constants.same_photo - (1 - cosine) / prototypes.usual) / RAMP + 0.5).clamp(0, 1)
        owner = self._owners[which]
        share = (SUREST * same * (owner >= 0))[:, None]
        given = (owner[:, None] == self._columns) * share
        logs = torch.where(
            given > 0, (given + (1 - share) * logs.exp()).clamp(min=1e-30).log(), logs + (1 - share).log()
        )
        return logs, torch.where(same > 0.5, torch.where(owner >= 0, 1e12, -1e12), familiarity)
